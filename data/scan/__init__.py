"""Checks the files that a layout lists, and settles their classes, labels and masks."""
