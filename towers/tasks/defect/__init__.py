"""Defect detection: verdicts, regions, thresholds, and the guard against unusable frames."""
