"""Quantised weights, whose codes mean something only together with their scales."""
