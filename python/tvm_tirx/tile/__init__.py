"""The tile program: whole-tile operations in ordinary loops, with no thread, barrier or stage."""

from .language import alloc, dot, load, store

__all__ = ["alloc", "dot", "load", "store"]
