"""Dtypes, tensors that are still on disk, and the one-pass hash and statistics scan."""
