"""Sorts a module's functions, cuts them into kernels, lowers each, and remembers the builds."""

NAME = "tvm_tirx"  # of the TIR pipeline, and of the Relax one
