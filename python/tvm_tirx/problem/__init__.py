"""Recognise what a function computes."""

from .graph import (
    Access,
    Axis,
    Blocks,
    Contraction,
    Output,
    Problem,
    Prologue,
    Read,
    Scale,
    Sparsity,
    Windows,
)
from .recognise import recognise, recognise_any

__all__ = [
    "Access",
    "Axis",
    "Blocks",
    "Contraction",
    "Output",
    "Problem",
    "Prologue",
    "Read",
    "Scale",
    "Sparsity",
    "Windows",
    "recognise",
    "recognise_any",
]
