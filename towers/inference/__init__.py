"""Scoring a model on a split, over any number of towers and hosts."""
