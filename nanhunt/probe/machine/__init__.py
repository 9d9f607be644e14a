"""Cuts a script's events into batches. It needs no torch, so stored events can test it."""
