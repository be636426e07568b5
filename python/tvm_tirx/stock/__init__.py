"""The stock path: right, if not fast, for every function that we do not accelerate."""

from .syntax import is_explicit_tirx

__all__ = ["is_explicit_tirx"]
