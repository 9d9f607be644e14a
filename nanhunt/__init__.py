"""A post-mortem debugger for PyTorch runs that went to NaN."""

# Every recorded Python process imports this module at start-up: keep it free of eager imports.
__version__ = "0.1.0"
