"""Rewrite any tile program into one in which each tile has one home, and each dot is an MMA."""

from dataclasses import replace

from tvm import tirx

from ...tile_ir.program import Program
from .choose_copies import choose_copies, read_vectors
from .fit_operations import fit_operations
from .inline_tiles import inline_tiles
from .order_stores import order_stores
from .place_tiles import place_tiles
from .separate_values import separate_values
from .start_sums import start_sums

STEPS = (
    separate_values,
    start_sums,
    fit_operations,
    read_vectors,
    inline_tiles,
    order_stores,
    choose_copies,
    inline_tiles,
    place_tiles,
)


def legalise(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    program = Program.of(func)
    for step in STEPS:
        program = replace(program, body=step(program, arch))
    return program.to_func()
