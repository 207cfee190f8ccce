"""Accounts for the files that a layout has left unread."""
