"""Give each tile a memory and a layout, from the operations that touch it.

    a: shared[128, 64]        becomes        a: shared[128, 64] {atom: K_SW128, bits: 16}
    total: tile[128, 256]                    total: fragment[128, 256], or tmem on Blackwell

A dot's operands take the widest swizzle that fits (PTX ISA, "wgmma.mma_async"), unless
they are packed. Its result goes to tensor memory where there is any. Every tile that has no home
yet is a fragment, spread over the consumers' registers.

With no dot, the tiles are `blocked` instead: `inference.py` chooses how each is spread over the
threads, and `conversions.py` adds the copies through shared memory that this leaves necessary.
"""

from math import gcd

import tvm_ffi
from tvm import tirx

from ...backend.cuda import hardware
from ...errors import DescriptorError
from ...ir import map_blocks, seq, substitute
from ...tile_ir.addressing import has_taps, panel_bytes
from ...tile_ir.mma import shared_bits
from ...tile_ir.ops import Dot, Load, Store, is_tile, mistake, shape, tile_like
from ..kernel import Kernel
from ..tensor_runs import Alignment
from .conversions import with_conversions
from .inference import Dataflow

type Notes = dict[str, object]  # what `SharedLayout` reads


def assign_layouts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    if kernel.plan.threads:
        return _as_blocked(kernel).to_func()
    dots = [op for op in kernel.ops if isinstance(op, Dot)]
    copies = {op.tile: op for op in kernel.ops if isinstance(op, Load | Store)}
    layouts = {
        tile: _for_threads(tile, copies.get(tile))
        for tile in kernel.allocations
        if tile.scope() == "shared"
    }
    for dot in dots:
        layouts |= _for_dot(dot, copies)
    results = {dot.result for dot in dots}

    def scope(tile: tirx.Buffer) -> str:
        if tile.scope() == "packed":
            return "packed"
        if tile in layouts:
            return "shared"
        return "tmem" if tile in results and kernel.has_tensor_memory else "fragment"

    def annotate(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        notes = {**allocation.annotations, **layouts.get(allocation.buffer, {})}
        return tirx.AllocBuffer(allocation.buffer, notes)

    placed = {t: tile_like(t, scope=scope(t)) for t in filter(is_tile, kernel.allocations)}
    body = tvm_ffi.structural_map(seq(kernel.device), (tirx.AllocBuffer, annotate))
    return kernel.with_device(substitute(body, placed)).to_func()


def _as_blocked(kernel: Kernel) -> Kernel:
    *definitions, loop = kernel.device
    flow = Dataflow(loop.body, Alignment(kernel.func.body))
    layouts = flow.layouts(kernel.plan.team_threads)
    loop = map_blocks(loop, lambda body: with_conversions(body, layouts, kernel.plan.split_k > 1))

    def annotate(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        notes = layouts[stmt.buffer].notes if is_tile(stmt.buffer) else {}
        return tirx.AllocBuffer(stmt.buffer, {**stmt.annotations, **notes})

    placed = {x: tile_like(x, scope="blocked") for x in layouts if x.scope() != "shared"}
    loop = tvm_ffi.structural_map(loop, (tirx.AllocBuffer, annotate))
    return kernel.with_device(definitions, substitute(loop, placed))


def _for_threads(tile: tirx.Buffer, copy: Load | Store | None) -> Notes:
    """A swizzle spreads a fragment's rows over the banks."""
    bits = max(tile.dtype.bits, 8) if copy is None or copy.box.padded_fp4 else tile.dtype.bits
    span = panel_bytes(copy) if copy else gcd(shape(tile)[1] * bits // 8, 128)
    # Only the MMA and `ldmatrix` need the panels of 16 bytes of a tile with no swizzle.
    way = (copy.copy, copy.read, copy.box.swizzle_bytes) if isinstance(copy, Load) else None
    if span < 16 or way == ("tma", "none", 0):
        return {"bits": bits}
    return {"atom": hardware.choose_atom("uint8", span, mn_major=False).name, "bits": bits}


def _for_dot(dot: Dot, copies: dict[tirx.Buffer, Load | Store]) -> dict[tirx.Buffer, Notes]:
    layouts: dict[tirx.Buffer, Notes] = {tile: {} for tile in dot.side_inputs}
    if dot.positions is not None:
        layouts[dot.positions] = {"atom": hardware.SmemLayoutAtom.K_INTER.name}
    for tile, other, mn_major in (
        (dot.a, dot.b, dot.transpose_a),
        (dot.b, dot.a, not dot.transpose_b),
    ):
        bits = shared_bits(str(tile.dtype), str(other.dtype), scaled=bool(dot.scale_dtype))
        asked = tile in copies and (copies[tile].box.swizzle_bytes >= 0 or has_taps(copies[tile]))
        span = panel_bytes(copies[tile]) if asked else shape(tile)[1] * bits // 8
        try:
            atom = hardware.choose_atom(str(tile.dtype), span, mn_major)
        except DescriptorError as error:
            raise mistake(tile, f"a dot cannot read {tile.name} as it lies: {error}") from None
        layouts[tile] = {"atom": atom.name, "bits": bits}
    return layouts
