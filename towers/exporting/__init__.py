"""Turns a trained run into a model that runs without this package."""
