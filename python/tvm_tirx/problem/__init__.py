"""Recognise what a function computes."""

from .graph import (
    Access,
    Blocks,
    Contraction,
    Output,
    Problem,
    ProblemAxis,
    Prologue,
    Read,
    Scale,
    Sparsity,
    Windows,
)
from .recognise import recognise, recognise_any

__all__ = [
    "Access",
    "Blocks",
    "Contraction",
    "Output",
    "Problem",
    "ProblemAxis",
    "Prologue",
    "Read",
    "Scale",
    "Sparsity",
    "Windows",
    "recognise",
    "recognise_any",
]
