"""Fills an operand tile in shared memory with the copier warpgroup, where TMA cannot."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched

from tvm import ir, tirx

from ...backend.cuda.warps import WARP_THREADS, WARPGROUP_WARPS
from ...ir.build import Code, constant, divide, local, pinned, ptx, rolled, unrolled, when
from ...ir.rewrite import collect, proves, substitute, variables
from ...tile_ir.copies import is_inside
from ...tile_ir.ops import VECTORS, Elementwise, shape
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
    if not is_copy or op.tile.dtype.bits != 16:
        return _fill_by_vectors(kernel, memory, op)
    at_edge = _copy_by_pairs(kernel, memory, op, checked=True)
    if not _is_rectangle(op):
        return at_edge
    rows, columns = shape(op.tile)
    corners = (op.at(constant(i), constant(j)) for i, j in ((0, 0), (rows - 1, columns - 1)))
    whole = _are_inside(substitute(op.value, corner) for corner in corners)
    inside = _copy_by_pairs(kernel, memory, op, checked=False)
    return _prefetch(kernel, memory, op), when(whole, inside, at_edge)


def _is_rectangle(op: Elementwise) -> bool:
    """Whether the copy's rows and columns are runs along its tensor's axes, from no table."""
    moved = [substitute(x, op.at(op.row + 1, op.column + 1)) - x for x in op.value.indices]
    places = [variables(x) & {op.row, op.column} for x in op.value.indices]
    steps = zip(moved, places, strict=True)
    is_plain = not collect(op.value.indices, ir.TensorLoad)
    return is_plain and all(not x or (len(x) == 1 and proves(step == 1)) for step, x in steps)


def _are_inside(elements: Iterable[ir.TensorLoad]) -> ir.Expr:
    return tirx.all(*(is_inside(element.source, element.indices) for element in elements))


def _prefetch(kernel: Kernel, memory: GlobalMemory, op: Elementwise) -> Code:
    """Ask L2 for a later step's tile, since registers hold too few loads for DRAM's latency."""
    moving = variables(op.value) - {op.row, op.column}
    loops = [x for x in collect(kernel.device, tirx.For) if x.loop_var in moving]
    if not loops:
        return None
    step, start, end = loops[-1].loop_var, loops[-1].min, loops[-1].min + loops[-1].extent
    layout = SharedLayout.of(kernel.allocations[op.tile])
    distance, gap = -(-_BYTES_AHEAD // layout.size_bytes), _PREFETCH_BYTES * 8 // layout.bits
    first = tirx.Select(step > start, step + distance, step + 1)

    def ask(ahead: ir.Expr, turn: ir.Expr) -> Code:
        """Each thread asks for a row, which may start anywhere in a line."""
        pin, row = pinned("row", turn * _THREADS + _thread(kernel))
        columns = map(constant, [*range(0, layout.columns, gap), layout.columns - 1])
        run = [substitute(op.value, op.at(row, j) | {step: first + ahead}) for j in columns]
        wanted = tirx.all(row < layout.rows, _are_inside([run[0], run[-1]]))
        return pin, when(wanted, [ptx("prefetch.global.L2", memory.pointer(x)) for x in run])

    turns, count = -(-layout.rows // _THREADS), tirx.min(step + distance + 1, end) - first
    return rolled(count, lambda ahead: unrolled(turns, partial(ask, ahead), "turn"), "ahead")


def _copy_by_pairs(kernel: Kernel, memory: GlobalMemory, op: Elementwise, checked: bool) -> Code:
    """Copy 16-bit values two to a thread, coalesced, with many loads in flight.

    Unless `checked`, the whole tile must lie within its tensor.
    """
    layout = SharedLayout.of(kernel.allocations[op.tile])
    per_row = layout.columns // 2
    pairs = layout.rows * per_row
    turns, is_even = -(-pairs // _THREADS), pairs % _THREADS == 0
    together = -(-turns // -(-turns // _PAIRS_IN_FLIGHT))

    def round_of(count: int, number: ir.Expr | int) -> Code:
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
                if checked or not is_even:
                    yield memory.read_bits(halves[2 * i + j], element)
                else:
                    yield ptx("ld.global.b16", halves[2 * i + j], memory.pointer(element))

        def write(i: ir.Expr) -> Code:
            row, column = place(i)
            word = pack([halves[2 * i], halves[2 * i + 1]])
            store = store_shared(shared_element(kernel, op.tile, row, column, True), [word])
            return when(is_even or row < layout.rows, store)

        return pin, tirx.AllocBuffer(halves), unrolled(count, read), unrolled(count, write)

    rounds, rest = divmod(turns, together)
    last = round_of(rest, rounds) if rest else None
    return rolled(rounds, partial(round_of, together), "round"), last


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
        held = local("words", "uint32", 4)
        words = [held[i] for i in range(4)]
        load = ptx("ld.global.v4.b32", *words, memory.pointer(first))
        whole = tirx.AllocBuffer(held), load, store_shared(address(row, column), words)
        return when(_are_inside([first, last]), whole, fill(vector))

    def round_of(number: ir.Expr) -> Code:
        vector = number * _THREADS + _thread(kernel)
        copy = fill_at_once if VECTORS in kernel.notes(op.tile) else fill
        return when(vectors % _THREADS == 0 or vector < vectors, copy(vector))

    return rolled(-(-vectors // _THREADS), round_of, "round")


def _thread(kernel: Kernel) -> ir.Expr:
    return kernel.warp % WARPGROUP_WARPS * WARP_THREADS + kernel.lane
