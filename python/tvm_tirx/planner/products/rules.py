"""Which plans a product can have, decided before any code exists. It is turned as the plan says."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product as every

from ...backend.cuda.hardware import TMA
from ...backend.cuda.warps import has_tensor_memory, mma_rows
from ...plan import TMA_COPY, Plan
from ...tile_ir.repack import REPACK
from ...tile_ir.scale_words import SCALE_ROWS
from ...transform.multicast import multicast_group
from ..resources import copy_kind_violations
from .product import ProductShape

_PACKED = "float4", "float6"


def violations(plan: Plan, product: ProductShape) -> Iterator[str]:
    for rules in (_copies, _format, _shape):
        yield from rules(plan, product)


def _copies(plan: Plan, product: ProductShape) -> Iterator[str]:
    kinds = [plan.copy_kind(side) for side in "ab"]
    if plan.store_stages and not product.stages_stores:
        yield "store_stages must be 0, since the output's dtype cannot be staged"
    if plan.occupancy > 1:
        yield f"occupancy={plan.occupancy} needs a tile program"
    if plan.threads:
        yield f"threads={plan.threads} needs a kernel with no dot"
    takes_turns = plan.ping_pong and has_tensor_memory(product.arch)
    if product.packs_a(plan.read_a) and (plan.cta_group > 1 or takes_turns):
        yield "an A that threads write to tensor memory needs cta_group=1 and no ping_pong"
    for side, kind in zip("ab", kinds, strict=True):
        if not product.suits_tma(side) and kind.copy not in (copies := product.copies(side)):
            allowed = " or ".join(map(repr, copies))
            yield f"copy_{side} must be {allowed}, since TMA cannot address that operand"
        if kind.copy == REPACK and any(x.dtype.startswith(_PACKED) for x in getattr(product, side)):
            yield f"copy_{side}='repack' needs values of whole bytes"
    if product.scheme.in_parts and plan.ping_pong and plan.copy_b != REPACK:
        yield "ping_pong needs copy_b='repack', or else the consumers split B together"
    # After a repack, TMA loads as usual.
    kinds = [replace(kind, copy="tma") if kind.copy == REPACK else kind for kind in kinds]
    if kinds == [TMA_COPY, TMA_COPY]:
        return
    if not product.takes_copy_kinds:
        yield "only dense, unscaled 16-bit operands can be copied by other means than TMA"
    if plan.read_b != "none":
        yield f"only the MMA's A can come from registers, which needs swap={not plan.swap}"
    if plan.cta_group > 1 and any(kind.copy != "tma" for kind in kinds):
        yield "cta_group=2 needs TMA to copy both operands"
    sides = (product.a, plan.tile_m), (product.b, plan.tile_n // plan.cta_group)
    for kind, (matrices, width) in zip(kinds, sides, strict=True):
        if kind.copy == "none":
            yield "the MMA cannot read global memory, so an operand needs a copy"
        for matrix in matrices:
            yield from copy_kind_violations(kind, (width if matrix.transposed else plan.tile_k) * 2)


def _format(plan: Plan, product: ProductShape) -> Iterator[str]:
    if product.sparse_side == "b":
        yield f"the sparse operand must be the MMA's A, which needs swap={not plan.swap}"
    if product.decoded_side == "b":
        yield f"the computed operand must be the MMA's A, which needs swap={not plan.swap}"
    if product.scattered_side == "b":
        yield f"scattered pixels must be the MMA's rows, which needs swap={not plan.swap}"
    if (depth := product.scheme.promotion_depth) % plan.tile_k and plan.tile_k % depth:
        yield f"tile_k={plan.tile_k} must divide, or be a multiple of, a partial sum's {depth}"
    if product.scheme.scale_dtype and plan.tile_n % SCALE_ROWS:
        yield f"tile_n={plan.tile_n} must be a multiple of {SCALE_ROWS}, as tiles of scales are"
    if product.block and plan.swap:
        yield "a maximum must run along the MMA's columns, which needs swap=False"
    if product.block and plan.tile_n % product.block:
        yield f"tile_n={plan.tile_n} must hold whole blocks of a maximum's {product.block} columns"
    if plan.clip and not product.may_clip:
        yield "clip must be off, since a maximum or a check of float32 reads sums beyond the edges"
    if plan.clip and plan.cluster_m > 1 < plan.cluster_n:
        # A CTA beyond both edges would wait for no data, and free its slots a lap early.
        yield "clip must be off in a cluster that spans both m and n"
    if plan.stream_k and (product.loops > 1 or product.has_phases):
        yield "stream_k needs products of one depth"
    if plan.tile_k % product.depth_unit:
        yield f"tile_k={plan.tile_k} must be a multiple of {product.depth_unit} in this format"


def _shape(plan: Plan, product: ProductShape) -> Iterator[str]:
    unit = mma_rows(product.arch) * plan.cooperating_consumers
    if plan.tile_m % unit:
        yield (
            f"tile_m={plan.tile_m} must be a multiple of {unit}: each of "
            f"{plan.cooperating_consumers} consumers needs blocks of {mma_rows(product.arch)} rows"
        )
    for a, b in every(product.a, product.b):
        depth, refusal = product.mma_verdict(a, b, plan.tile_n, plan.cta_group)
        if refusal:
            yield f"tile_n={plan.tile_n} is not an MMA's width: {refusal}"
        if plan.tile_k % depth:
            yield f"tile_k={plan.tile_k} must be a multiple of the MMA's depth, {depth}"
    loaded_depth = plan.tile_k // product.scheme.parts(plan.tile_k)
    for matrices, axis, width, swizzle in (
        (product.loaded("a", plan.copy_a), "n", plan.tile_m, plan.swizzle_a),
        (product.loaded("b", plan.copy_b), "m", plan.tile_n // plan.cta_group, plan.swizzle_b),
    ):
        group = multicast_group(plan, axis)
        for matrix in matrices:
            rows, columns = (loaded_depth, width)[:: 1 if matrix.transposed else -1]
            span = columns * matrix.bits // 8 if swizzle < 0 else swizzle or TMA.alignment_bytes
            if not group.can_share(rows, span):
                yield f"cluster_{axis} needs {rows} rows to divide into {group.size} aligned runs"
    for output in product.outputs:
        is_ragged = plan.tile_n * output.bits % (8 * TMA.alignment_bytes)
        if plan.store_stages and product.stores_by_tma and not output.transposed and is_ragged:
            yield f"a TMA store needs rows of 16 bytes; tile_n={plan.tile_n} needs store_stages=0"
