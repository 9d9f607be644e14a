"""Metric series, and where in them the trouble began."""
