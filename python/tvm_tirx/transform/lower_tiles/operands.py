"""Fills an operand tile in shared memory with the copier warpgroup, where TMA cannot."""

from collections.abc import Iterator
from functools import partial
from itertools import batched

from tvm import ir, tirx

from ...backend.cuda.warps import WARP_THREADS, WARPGROUP_WARPS
from ...ir.build import Code, divide, local, pinned, ptx, rolled, unrolled, when
from ...ir.rewrite import collect, substitute, variables
from ...tile_ir.copies import is_inside
from ...tile_ir.ops import VECTORS, Elementwise
from ..kernel import Kernel
from ..layouts import SharedLayout
from .elements import with_instructions
from .memory import GlobalMemory, pack, shared_element, store_shared

_VECTOR_BITS = 128
_THREADS = WARPGROUP_WARPS * WARP_THREADS
_PAIRS_IN_FLIGHT = 24  # two registers each, of the 96 that a copier has
_BYTES_AHEAD, _PREFETCH_BYTES = 32 << 10, 64


def fill_by_threads(kernel: Kernel, memory: GlobalMemory, op: Elementwise) -> Code:
    is_copy = isinstance(op.value, ir.TensorLoad) and VECTORS not in kernel.notes(op.tile)
    if is_copy and op.tile.dtype.bits == 16:
        return _prefetch(kernel, memory, op), _copy_by_pairs(kernel, memory, op)
    return _fill_by_vectors(kernel, memory, op)


def _prefetch(kernel: Kernel, memory: GlobalMemory, op: Elementwise) -> Code:
    """Ask L2 for a later step's tile, since registers hold too few loads for DRAM's latency."""
    moving = variables(op.value) - {op.row, op.column}
    loops = [x for x in collect(kernel.device, tirx.For) if x.loop_var in moving]
    if not loops:
        return None
    step, end = loops[-1].loop_var, loops[-1].min + loops[-1].extent
    layout = SharedLayout.of(kernel.allocations[op.tile])
    distance, gap = -(-_BYTES_AHEAD // layout.size_bytes), _PREFETCH_BYTES * 8 // layout.bits
    per_row = -(-layout.columns // gap) + 1  # A row may start anywhere in a line.
    first = tirx.Select(step > loops[-1].min, step + distance, step + 1)

    def ask(ahead: ir.Expr, turn: ir.Expr) -> Code:
        row, place = divide(turn * _THREADS + _thread(kernel), per_row)
        at = op.at(row, tirx.min(place * gap, layout.columns - 1)) | {step: first + ahead}
        element = substitute(op.value, at)
        element = element.source[tuple(map(memory.read_all, element.indices))]
        wanted = tirx.all(row < layout.rows, is_inside(element.source, element.indices))
        return when(wanted, ptx("prefetch.global.L2", memory.pointer(element)))

    turns, count = -(-layout.rows * per_row // _THREADS), tirx.min(step + distance + 1, end) - first
    return rolled(count, lambda ahead: rolled(turns, partial(ask, ahead), "turn"), "ahead")


def _copy_by_pairs(kernel: Kernel, memory: GlobalMemory, op: Elementwise) -> Code:
    """Copy 16-bit values two to a thread, coalesced, with many loads in flight."""
    layout = SharedLayout.of(kernel.allocations[op.tile])
    per_row = layout.columns // 2
    pairs = layout.rows * per_row
    rounds = -(-pairs // (_THREADS * _PAIRS_IN_FLIGHT))
    together = -(-pairs // (_THREADS * rounds))

    def round_of(number: ir.Expr) -> Code:
        # Without the pin, the compiler keeps every address across rounds, and spills them.
        pin, thread = pinned("thread", _thread(kernel))
        halves = local("halves", "uint16", 2 * together)

        def place(i: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
            turn = number * together + i
            if _THREADS % per_row:
                row, pair = divide(turn * _THREADS + thread, per_row)
                return row, pair * 2
            row, pair = thread >> per_row.bit_length() - 1, thread & per_row - 1
            return row + turn * (_THREADS // per_row), pair * 2

        def read(i: ir.Expr) -> Iterator[Code]:
            row, column = place(i)
            for j in (0, 1):
                element = substitute(op.value, op.at(row, column + j))
                yield memory.read_bits(halves[2 * i + j], element)

        def write(i: ir.Expr) -> Code:
            row, column = place(i)
            word = pack([halves[2 * i], halves[2 * i + 1]])
            store = store_shared(shared_element(kernel, op.tile, row, column, True), [word])
            return when(pairs == rounds * together * _THREADS or row < layout.rows, store)

        return pin, tirx.AllocBuffer(halves), unrolled(together, read), unrolled(together, write)

    return rolled(rounds, round_of, "round")


def _fill_by_vectors(kernel: Kernel, memory: GlobalMemory, op: Elementwise) -> Code:
    """Fill the tile with each thread computing, or copying, 16 bytes of a row at a time."""
    layout = SharedLayout.of(kernel.allocations[op.tile])
    width = _VECTOR_BITS // layout.bits
    per_row = layout.columns // width
    vectors = layout.rows * per_row
    address = partial(shared_element, kernel, op.tile, filling=True)

    def fill(vector: ir.Expr) -> Iterator[Code]:
        row, column = vector // per_row, vector % per_row * width
        values = local("values", op.tile.dtype, width)

        def compute(i: ir.Expr) -> Code:
            value = memory.read_all(substitute(op.value, op.at(row, column + i)))
            instructions, value = with_instructions(value)
            return instructions, tirx.BufferStore(values, value, [i])

        yield tirx.AllocBuffer(values), unrolled(width, compute)
        words = [pack(word) for word in batched((values[i] for i in range(width)), width // 4)]
        yield store_shared(address(row, column), words)

    def fill_at_once(vector: ir.Expr) -> Code:
        row, column = vector // per_row, vector % per_row * width
        first, last = (substitute(op.value, op.at(row, column + i)) for i in (0, width - 1))
        inside = tirx.all(*(is_inside(end.source, end.indices) for end in (first, last)))
        held = local("words", "uint32", 4)
        words = [held[i] for i in range(4)]
        load = ptx("ld.global.v4.b32", *words, memory.pointer(first))
        whole = tirx.AllocBuffer(held), load, store_shared(address(row, column), words)
        return when(inside, whole, fill(vector))

    def round_of(number: ir.Expr) -> Code:
        vector = number * _THREADS + _thread(kernel)
        copy = fill_at_once if VECTORS in kernel.notes(op.tile) else fill
        return when(vectors % _THREADS == 0 or vector < vectors, copy(vector))

    return rolled(-(-vectors // _THREADS), round_of, "round")


def _thread(kernel: Kernel) -> ir.Expr:
    return kernel.warp % WARPGROUP_WARPS * WARP_THREADS + kernel.lane
