"""Rewrite any plain tile program into one in which each tile has one home, and each dot is an MMA.

Before, for fp8 on Hopper:

    for k in range(32):
        a = load(A, [m * 128, k * 128]); b = load(B, [n * 128, k * 128])
        total += dot(a, b.T) * load(SA, [m * 128, k], (128, 1))

After:

    next_scale = SA[m * 128 + i, 0]
    for k in range(32):
        a: shared = load(A, ...); b: shared = load(B, ...)
        partial = dot(a, b.T)
        scale = next_scale; next_scale = SA[m * 128 + i, k + 1]
        total = total + partial * scale

`legalise_formats` runs first, and then `PLACEMENT_STEPS`. A kernel in the blocked layout takes
`BLOCKED_STEPS` instead. A step returns a work item's new body.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from tvm import ir, tirx

from ...plan import PLAN_ATTRIBUTE, requested_fields
from ...target import architecture
from ...tile_ir.mma import ALLOW_TF32
from ...tile_ir.program import OWN_ELEMENTS, Program
from .arrange_positions import arrange_positions
from .block_tiles import block_operations, inline_indices, load_to_registers, pick_by_reduction
from .choose_copies import choose_copies, follow_hints, read_vectors
from .decode_narrow_tiles import decode_narrow_tiles
from .expand_scans import expand_scans
from .fetch_ahead import fetch_ahead
from .fit_operations import fit_operations, trim_dots
from .free_slots_early import free_slots_early
from .inline_tiles import inline_tiles
from .lower_scaled_dots import lower_scaled_dots
from .order_accesses import order_accesses
from .pack_in_pieces import pack_in_pieces
from .pad_rows import pad_rows
from .pair_steps import pair_steps, paired_depths
from .place_tiles import place_tiles
from .promote_sums import promote_sums
from .repack_operands import repack_operands
from .separate_values import separate_values
from .split_float32 import split_float32
from .start_sums import start_sums

type Step = Callable[[Program, str], tirx.Stmt]

_BLOCKED = "blocked"
FORMAT_STEPS: tuple[Step, ...] = promote_sums, lower_scaled_dots, arrange_positions
PLACEMENT_STEPS: tuple[Step, ...] = (
    separate_values,
    pad_rows,
    start_sums,
    trim_dots,
    fit_operations,
    read_vectors,
    inline_tiles,
    order_accesses,
    choose_copies,
    inline_tiles,
    pair_steps,
    fetch_ahead,
    place_tiles,
    free_slots_early,
    pack_in_pieces,
    follow_hints,
)
BLOCKED_STEPS: tuple[Step, ...] = (
    separate_values,
    load_to_registers,
    inline_indices,
    pick_by_reduction,
    order_accesses,
    block_operations,
)


def legalise(func: tirx.PrimFunc) -> tirx.PrimFunc:
    arch = architecture(func.attrs["target"])
    flags = tuple(name for name in (OWN_ELEMENTS, ALLOW_TF32) if func.attrs.get(name))
    flags += (_BLOCKED,) if requested_fields(func).get("threads") else ()
    tile_k = requested_fields(func).get("tile_k", 0)
    paired_k = tile_k if tile_k in paired_depths(func) else 0
    body = _legalised(tuple(func.params), func.body, arch, flags, paired_k)
    return func.with_body(body).without_attr(OWN_ELEMENTS)


@lru_cache(maxsize=32)  # The planner and the launcher read the result too.
def _legalised(
    params: tuple[ir.Var, ...], body: tirx.Stmt, arch: str, flags: tuple[str, ...], paired_k: int
) -> tirx.Stmt:
    """The arguments are all that the steps read of a function."""
    attrs: dict[str, object] = dict.fromkeys(flags, True)
    attrs |= {PLAN_ATTRIBUTE: {"tile_k": paired_k}} if paired_k else {}
    func = tirx.PrimFunc(params, body).with_attr(attrs)
    if _BLOCKED in flags:
        return _run(BLOCKED_STEPS, decode_narrow_tiles(func), arch).body
    return _run(PLACEMENT_STEPS, legalise_formats(func, arch), arch).body


def legalise_formats(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    """The first half, which leaves only plain dots, and narrow tiles only as their operands."""
    func = _run((expand_scans,), func, arch)
    func = repack_operands(split_float32(func, arch))
    return decode_narrow_tiles(_run(FORMAT_STEPS, func, arch))


def _run(steps: tuple[Step, ...], func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    program = Program.of(func)
    for step in steps:
        program = replace(program, body=step(program, arch))
    return program.to_func()
