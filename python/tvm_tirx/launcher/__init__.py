"""The host code around a kernel: its arguments, their checks, its memory and its launch."""
