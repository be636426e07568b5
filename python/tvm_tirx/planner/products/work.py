"""The work of the tile program that `tiling` would write for a product, without writing it."""

from dataclasses import replace
from math import gcd

from ...backend.cuda.warps import (
    STRIP_ROWS,
    WARP_THREADS,
    WARPGROUP_WARPS,
    divide_registers,
    has_tensor_memory,
    inbox_strips,
    mma_rows,
)
from ...plan import Plan
from ...tile_ir.float32 import COMPENSATED_COLUMNS, PARTIAL_DEPTH, PARTS
from ...tile_ir.ops import PACKED_SLOTS
from ...tile_ir.registers import SPARE_REGISTERS, SUBTILE_REGISTERS
from ...tile_ir.repack import REPACK
from ...tile_ir.scale_words import SCALE_ROWS
from ...tile_ir.stream_k import RECEIVED_VALUES
from ..resources import slot_bytes
from ..work import Transfer, Work
from .product import Matrix, ProductShape

# Instructions for one value: quantised (most for an exact division), read, or scaled by column.
_QUANTISING_STEPS, _READING_STEPS, _COLUMN_SCALING_STEPS = 16, 4, 12
_SCATTERING_STEPS = 150  # to store an element whose neighbours are of other phases
_STEP_REGISTERS = 16  # for each load of the epilogue; a call or a direct store takes twice that
_SCALING_STEPS = 16_000  # of a step with block scales, which no other consumer hides
_SCALE_REGISTERS, _SCALES_IN_FLIGHT = 8, 5
_COPYING_FETCHES = 1.5  # The least that threads take to copy a tile, however small.
# Values that threads copy from the short rows of images: in all SMs at once, and after that.
_FEW_PIXELS, _PIXELS_A_FETCH = 1 << 19, 900
_PIECE_REGISTERS = 4  # that stream-K keeps through the loop
_SPLITTING_STEPS = 11  # for a float32, and twice that if its parts go to shared memory
_COMPENSATING_STEPS = 5
_IN_STEP = 2.5  # times the splitting, which consumers that fall into step add on average
_HANDOVER_STEPS = 30_000  # for the consumers to pass the parts of a B to one another
_LOOP_STEPS, _HIDING_COLUMNS = 5_000, 256  # for a decoder's waits, which so wide a dot hides
_HALVING_COLUMNS = 192  # A dot so wide runs beside half of the decoding.
_LEAST_MMA_COLUMNS = 24  # Fewer take as long, while the MMA reads its A from registers.


def work_of(plan: Plan, product: ProductShape) -> Work:
    m, n, k, scheme = plan.tile_m, plan.tile_n, plan.tile_k, product.scheme
    blocks, parts, results = m // mma_rows(product.arch), scheme.parts(k), product.results
    a, b = product.loaded("a", plan.copy_a), product.loaded("b", plan.copy_b)
    a_bytes, b_bytes = m * product.a_bits * k // 8, n // plan.cta_group * _bits(b) * k // 8
    scales = (m + n) * k // scheme.scale_block if scheme.scale_block else 0
    packed = blocks * k // 2 * len(product.a) * product.packs_a(plan.read_a)
    inbox = (plan.split_k - 1) * results * inbox_strips(m, plan.split_k) * STRIP_ROWS * n * 4
    scaling = _COLUMN_SCALING_STEPS * parts if product.scales_by_column(n) else 1
    # A thread loads a scale for each of its columns, a few at a time.
    column_scales = blocks * n / 4 / plan.cooperating_consumers * product.scales_by_column(n)
    on_blackwell, promoted = has_tensor_memory(product.arch), bool(scheme.promotion_depth)
    blocks_of_k = k / scheme.promotion_depth if promoted and product.has_scales else 0
    fetches = blocks_of_k * column_scales / _SCALES_IN_FLIGHT
    in_step = bool(blocks_of_k) * _SCALING_STEPS * plan.cooperating_consumers**2

    def load(matrix: Matrix, axis: str, width: int, copy: str) -> Transfer:
        rows, columns = (k, width) if matrix.transposed else (width, k)
        # A sparse A has half its values, and a bit of position for each step.
        times = product.a_bits / matrix.bits if scheme.sparse and axis == "m" else 1
        traits = matrix.alignment_bytes, times, matrix.reuse, copy == "plain"
        clipped = plan.clip and not (matrix.transposed or matrix.windowed)
        return Transfer(rows, columns, matrix.bits, axis, *traits, clipped=clipped)

    loads = [load(matrix, "m", m, plan.copy_a) for matrix in a]
    loads += [load(matrix, "n", n, plan.copy_b) for matrix in b]
    decodings = [matrix.decoding for matrix in a if matrix.decoding]
    groups = [x for decoding in decodings for x in decoding.groups]
    staged = [Transfer(count, m, x.bits, "m") for x in groups if (count := x.staged(m, k // parts))]
    staged += [Transfer(1, k // parts, int(x.step_bits), "") for x in decodings if x.step_bits]
    loads += staged * parts
    by_tma = [copy in ("tma", REPACK) for copy in (plan.copy_a, plan.copy_b)]
    scattering = _SCATTERING_STEPS * (product.scatters_elements and product.has_phases)
    for x in loads if product.has_images else ():
        values = product.batch * (product.m if x.axes == "m" else product.n) * product.k
        fetches += (x.by_threads and values > _FEW_PIXELS) * x.rows * x.columns / _PIXELS_A_FETCH
    copier = product.copies_side_inputs or not all(by_tma)
    helpers = copier + (any(by_tma) or on_blackwell)
    work = Work(
        product.batch,
        product.m,
        product.n,
        tuple(loads),
        tuple(
            Transfer(m, n, c.bits, "mn", c.alignment_bytes, turned=c.transposed)
            for c in product.outputs
        ),
        divide_registers(product.arch, plan.consumers, helpers, copier),
        steps=(steps := product.steps(k)),
        used=product.k / (steps * k),
        macs=m * n * k * product.macs_a_value,
        mma_bytes=a_bytes + blocks * b_bytes,  # Each block of rows reads all of B again.
        waits=promoted or (scheme.sparse and not on_blackwell),
        fetches=fetches + _COPYING_FETCHES * sum(load.by_threads for load in loads),
        before_dot=m * k * sum(map(_decoding_steps, product.a)) if packed else 0,
        after_dot=m * n * results * scaling + in_step if promoted else 0,
        epilogue=m * n * (_QUANTISING_STEPS if product.block else scattering),
        stage_bytes=a_bytes + b_bytes + scales + parts * sum(int(x.size_bytes) for x in staged),
        other_bytes=inbox + sum(slot_bytes(m, int(x.row_bits)) for x in decodings),
        ring_columns=blocks * n * results * parts,
        other_columns=scales // SCALE_ROWS
        + blocks * k // 32 * scheme.sparse
        + PACKED_SLOTS * packed,
        registers=(registers := _registers(plan, product)),
        wanted_registers=registers + _early_loads(plan, product),
        mma_width=n,
        sum_bytes=m * n * results * 4,
        repacked_bytes=sum(map(product.repacked_bytes, "ab", (plan.copy_a, plan.copy_b))),
        prefetched_axis=product.prefetched_axis,
    )
    if decodings and not on_blackwell:
        macs = work.macs * max(1, (1 + _LEAST_MMA_COLUMNS / n) / 2)
        exposed = max(0, 1 - n / _HIDING_COLUMNS) * plan.cooperating_consumers
        decoding = work.before_dot / (1 + n / _HALVING_COLUMNS) + _LOOP_STEPS * exposed
        return replace(work, macs=macs, decoding=decoding, before_dot=0)
    return _in_parts(work, plan, product) if scheme.in_parts else work


def _decoding_steps(matrix: Matrix) -> float:
    return matrix.decoding.steps if matrix.decoding else _READING_STEPS


def _bits(matrices: tuple[Matrix, ...]) -> int:
    return sum(matrix.bits for matrix in matrices)


def _in_parts(work: Work, plan: Plan, product: ProductShape) -> Work:
    """The work with that of splitting float32: A always, and B unless it is repacked."""
    m, n, k, parts = plan.tile_m, plan.tile_n, plan.tile_k, product.scheme.parts(plan.tile_k)
    blocks, consumers = m // mma_rows(product.arch), plan.cooperating_consumers
    sums, splitting = _sums_a_result(plan, product), m * k * len(product.a) * _SPLITTING_STEPS
    work = replace(
        work,
        macs=m * max(n, _LEAST_MMA_COLUMNS) * k * product.macs_a_value,
        mma_bytes=m * k * product.a_bits / 8 + blocks * n * k * 2 * product.macs_a_value,
        before_dot=splitting * 2 / (1 + parts),  # All but the first partly run under dots.
        after_dot=m * n * product.results * parts * (_COMPENSATING_STEPS if sums > 1 else 1),
        ring_columns=work.ring_columns * sums,
        other_columns=PARTS * blocks * k // 2 * len(product.a),
    )
    if plan.copy_b == REPACK:
        in_step = _IN_STEP * splitting / parts * (consumers > 1)
        return replace(work, after_dot=work.after_dot + in_step)
    # Every warp splits as many of B's values as the fullest, and the consumers wait for them all.
    held = -(-max(n, PARTIAL_DEPTH) // m) * m * min(n, PARTIAL_DEPTH) * parts * len(product.b)
    in_step = splitting + work.after_dot + held * 2 * _SPLITTING_STEPS + parts * _HANDOVER_STEPS
    in_step *= consumers**2
    tiles = len(product.b) * PARTS * parts * slot_bytes(n * k // parts, 16)
    return replace(work, before_dot=0, after_dot=in_step, other_bytes=work.other_bytes + tiles)


def _sums_a_result(plan: Plan, product: ProductShape) -> int:
    """A compensated one has two totals, and two sums for each dot."""
    return 2 if product.scheme.in_parts and plan.tile_n <= COMPENSATED_COLUMNS else 1


def _registers(plan: Plan, product: ProductShape) -> int:
    threads = plan.cooperating_consumers * WARPGROUP_WARPS * WARP_THREADS
    sums = product.results * _sums_a_result(plan, product)
    results = plan.tile_m * plan.tile_n * sums // threads
    dots, on_blackwell = (
        results * product.scheme.parts(plan.tile_k),
        has_tensor_memory(product.arch),
    )
    if on_blackwell:
        dots = min(SUBTILE_REGISTERS, plan.tile_n // 2) * sums
    storing = 2 if not plan.store_stages else 0 if product.stores_by_tma else 3
    steps = product.epilogue_loads + 2 * product.epilogue_calls + storing
    epilogue = _STEP_REGISTERS * min(steps, 3)
    epilogue = max(epilogue, (RECEIVED_VALUES + _STEP_REGISTERS) * bool(plan.stream_k))
    if product.block:  # Subtiles are twice as wide, and wait for their maxima.
        epilogue = SUBTILE_REGISTERS * (3 if on_blackwell else 2)
    prologue = _prologue_registers(plan, product) if product.packs_a(plan.read_a) else 0
    if not product.scheme.promotion_depth:
        return SPARE_REGISTERS + dots + max(epilogue, prologue)
    # A thread holds a quarter of the columns.
    by_column = plan.tile_n // 4 * product.scales_by_column(plan.tile_n)
    scales = _SCALE_REGISTERS * product.has_scales + by_column
    return SPARE_REGISTERS + results + max(dots + scales + prologue, epilogue)


def _early_loads(plan: Plan, product: ProductShape) -> int:
    """The registers of loads that ptxas starts early: a quantiser's, and scales for each column."""
    if product.scheme.promotion_depth and product.scales_by_column(plan.tile_n):
        return _SCALE_REGISTERS
    return _STEP_REGISTERS if product.block and product.epilogue_loads else 0


def _prologue_registers(plan: Plan, product: ProductShape) -> int:
    """A packed in pairs, and for two rows of each strip, this step's groups and the next one's."""
    strips = plan.tile_m // (plan.cooperating_consumers * WARPGROUP_WARPS * STRIP_ROWS)
    if product.scheme.in_parts:
        parts = strips * len(product.a) * PARTS * plan.tile_k // 4
        return parts + _PIECE_REGISTERS * bool(plan.stream_k)
    every = (x for a in product.a if a.decoding for x in a.decoding.groups)
    fetched = (x for x in every if not x.staged(plan.tile_m, plan.tile_k))
    groups = sum(plan.tile_k // gcd(plan.tile_k, x.block) for x in fetched)
    return _STEP_REGISTERS + strips * (len(product.a) * plan.tile_k // 4 + 4 * groups)
