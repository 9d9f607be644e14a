"""Experiments on a recorded run: its cause, the fixes that work, and a reproducer."""
