"""Chooses how a kernel computes its tiles, with no GPU."""
