"""Readers for on-disk layouts, splits, sampling and the input pipeline."""
