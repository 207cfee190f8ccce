"""Divides a data set into splits and folds."""
