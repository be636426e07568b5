"""Stores a warp's subtile to a tensor: through shared memory, or directly."""

from collections.abc import Callable, Iterator

from tvm import ir, tirx
from tvm.script import tirx as T

from ...backend.cuda import hardware
from ...backend.cuda.hardware import TMA
from ...backend.cuda.warps import STRIP_ROWS, SUBTILE_BYTES, WARP_THREADS
from ...ir import Code, constant, divide, elected, local, pinned, ptx, seq, unrolled, when
from ...ir.build import ptx_result
from ...ir.rewrite import operations
from ...tile_ir.addressing import TensorMap
from ...tile_ir.copies import at_element, indices_of, is_inside
from ...tile_ir.ops import Column, Row, Store, shape, tiles_in
from ...tile_ir.scalars import knowing_scalars
from ..channels import STAGING, Acquire, Publish, Release, held_offset, ring_named
from ..kernel import Kernel
from ..layouts import SharedLayout
from .elements import ElementReader
from .memory import PAIR_TYPES, GlobalMemory, as_bits, pack_pair, store_shared
from .subtile import Subtile
from .tma import cache_hint, coordinates, store_opcode
from .unaligned_stores import store_along_rows

type Address = Callable[[ir.Expr, ir.Expr], ir.Expr]

_VECTOR_WORDS = 4
_BYTE_PAIR_TYPES = {"float8_e4m3fn": "e4m3x2", "float8_e5m2": "e5m2x2"}


def store_directly(op: Store, elements: ElementReader, subtile: Subtile) -> Code:
    """Store each of a thread's values with its own bounds-checked instruction."""
    registers, layout = elements.cores.registers[op.tile], subtile.layout
    # All four lanes of a row hold a one-column tile's element, and only one may store it.
    owns = layout.columns > 1 or layout.kernel.lane % 4 == 0

    def store(value: ir.Expr, row: ir.Expr, column: ir.Expr) -> Code:
        mask = tirx.convert(True) if op.mask is None else at_element(op.mask, row, column)
        if op.every > 1:
            mask = tirx.all(mask, value % 2 == 0, layout.kernel.lane % 4 == 0)
        along = subtile.column // op.every if op.every > 1 else column
        place = ir.Tuple([mask, *indices_of(op, row, along)])
        first, place = elements.evaluate(place, subtile, value)
        wanted, *indices = place.fields
        element = registers[subtile.register(value)]
        write = elements.memory.write(op.tensor, indices, element, op.reduce)
        return first, when(layout.holds(row, column), when(wanted, write))

    return when(op.enabled, when(owns, subtile.for_each_value(store)))


def is_staged(op: Store, kernel: Kernel) -> bool:
    """Whether a store goes through shared memory.

    One with a mask does if that takes or leaves whole rows, and TMA stores such tiles to the tensor
    elsewhere in the kernel, as at the edge of ragged data. Then the launcher aligns the tensor.
    """
    if not kernel.plan.store_stages or op.mask is None or op.staged:
        return bool(kernel.plan.store_stages)

    def form(store: Store) -> list[object]:
        is_own = store.tile.scope() != "shared" and store.rows is None and not store.reduce
        return [is_own, store.every, shape(store.tile), store.transpose, vars(store.box)]

    by_tma = (x for x in kernel.ops if isinstance(x, Store) and x.mask is None and not x.reduce)
    if not any(x.tensor.same_as(op.tensor) and form(x) == form(op) and form(x)[0] for x in by_tma):
        return False
    unit = TMA.alignment_bytes * 8 // op.tensor.dtype.bits
    is_aligned = knowing_scalars(seq(kernel.device), set()).can_prove(op.origin[-1] % unit == 0)
    by_rows = not (tiles_in(op.mask) or operations(op.mask, Row if op.transpose else Column))
    return is_aligned and by_rows


def store_staged(op: Store, elements: ElementReader, subtile: Subtile) -> Code:
    """Stage a subtile in the warp's own part of shared memory, and store it from there."""
    registers = elements.cores.registers[op.tile]
    kernel, dtype = subtile.layout.kernel, op.tensor.dtype
    rows, columns = _oriented(op, STRIP_ROWS, subtile.width)
    row_bytes = columns * dtype.bits // 8
    # Any other width is left plain, where the pitch itself spreads the rows over the banks.
    swizzled = row_bytes in hardware.SWIZZLE_BYTES
    atom = hardware.choose_atom("uint8", row_bytes, False) if swizzled else None
    staged = SharedLayout(rows, columns, dtype.bits, atom)
    slot = held_offset(kernel, ring_named(kernel, STAGING), filling=True)
    start = slot + kernel.warp * SUBTILE_BYTES

    def address(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return kernel.shared_address(start + staged.swizzled_offset(*_oriented(op, row, column)))

    stage = _stage_matrices if str(dtype) in PAIR_TYPES and op.matrices else _stage_elements
    if str(dtype) in _BYTE_PAIR_TYPES and str(op.tile.dtype) in ("float32", *PAIR_TYPES):
        stage = _stage_byte_pairs
    top = subtile.layout.first_row(subtile.strip)
    if op.staged:  # No other unit reads the slot, so the warp keeps it.
        along_rows: Code = store_along_rows(op, elements.memory, subtile, staged, start)
        if op.indices:
            vectors = _store_vectors(op, elements.memory, subtile, address)
            along_rows = T.cuda.warp_sync(), vectors, T.cuda.warp_sync()
        code = stage(op, registers, subtile, address), along_rows
        return when(op.enabled, when(subtile.layout.holds(top, 0), code))
    publish = Publish(STAGING, overwrites=op.mask is None and elements.memory.is_read(op.tensor))
    fill = Acquire(STAGING), stage(op, registers, subtile, address), publish
    if op.mask is None:
        tensor_map = TensorMap(op.tensor, rows, columns, staged.swizzle, written=True).call()
        place = coordinates(op, *_oriented(op, top, subtile.column))
        hint, create_policy, policy = cache_hint(op.eviction)
        source = kernel.shared_address(start)
        drain = elected(
            create_policy, ptx(store_opcode(op) + hint, tensor_map, *place, source, *policy)
        )
    else:
        drain = _store_vectors(op, elements.memory, subtile, address)
    return when(op.enabled, when(subtile.layout.holds(top, 0), [fill, drain, Release(STAGING)]))


def _store_vectors(op: Store, memory: GlobalMemory, subtile: Subtile, address: Address) -> Code:
    """Copy a staged subtile 16 bytes a lane, where the mask holds."""
    layout, unit = subtile.layout, TMA.alignment_bytes * 8 // op.tensor.dtype.bits
    rows, columns = _oriented(op, STRIP_ROWS, subtile.width)
    pin, lane = pinned("lane", layout.kernel.lane)  # or all addresses would be worked out first

    def copy(turn: ir.Expr) -> Iterator[Code]:
        down, along = divide(turn * WARP_THREADS + lane, columns // unit)
        row, column = _oriented(op, down, along * unit)
        place = layout.first_row(subtile.strip) + row, subtile.column + column
        indices, words = indices_of(op, *place), local("words", "uint32", _VECTOR_WORDS)
        wanted = memory.read_all(at_element(op.mask, *place))
        vector = [words[i] for i in range(_VECTOR_WORDS)]
        moves = (
            ptx("ld.shared.v4.b32", *vector, address(row, column)),
            ptx("st.global.v4.b32", memory.pointer(op.tensor[tuple(indices)]), *vector),
        )
        yield tirx.AllocBuffer(words)
        yield when(tirx.all(down < rows, wanted, is_inside(op.tensor, indices)), moves)

    return seq(pin, unrolled(-(-rows * columns // unit // WARP_THREADS), copy, "turn"))


def _stage_matrices(
    op: Store, registers: tirx.Buffer, subtile: Subtile, address: Address
) -> Iterator[Code]:
    """Stage 16-bit values, four 8 x 8 matrices at a time (PTX ISA, "stmatrix")."""
    lane = subtile.layout.kernel.lane

    def stage(column: ir.Expr, matrices: int) -> Iterator[Code]:
        pairs = local("pairs", "uint32", matrices)
        yield tirx.AllocBuffer(pairs)
        for i in range(matrices):
            low, high = (registers[subtile.register(column // 2 + 2 * i + j)] for j in (0, 1))
            yield pack_pair(pairs[i], low, high, op.tensor.dtype)
        matrix, line = lane // 8 % matrices, lane % 8
        down, along = _oriented(op, line, constant(0))
        yield ptx(
            f"stmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * op.transpose}.shared.b16",
            address(matrix % 2 * 8 + down, column + matrix // 2 * 8 + along),
            *(pairs[i] for i in range(matrices)),
        )

    yield unrolled(subtile.width // 16, lambda i: stage(i * 16, 4))
    if subtile.width % 16:
        yield stage(constant(subtile.width - 8), 2)


def _stage_byte_pairs(
    op: Store, registers: tirx.Buffer, subtile: Subtile, address: Address
) -> Code:
    """Stage fp8 values. One `cvt` rounds two of them, and saturates as a cast does."""
    convert = f"cvt.rn.satfinite.{_BYTE_PAIR_TYPES[str(op.tensor.dtype)]}.f32"

    def stage(number: ir.Expr) -> Iterator[Code]:
        low, high = (registers[subtile.register(2 * number + i)].astype("float32") for i in (0, 1))
        row, column = subtile.layout.position(subtile.layout.kernel.lane, 2 * number)
        rounding, pair = ptx_result("pair", "uint16", convert, high, low)
        yield rounding
        if not op.transpose:
            yield ptx("st.shared.b16", address(row, column), pair)
            return
        for i, byte in enumerate((pair, pair >> constant(8, "uint16"))):
            yield ptx("st.shared.b8", address(row, column + i), byte.astype("uint8"))

    return unrolled(subtile.values // 2, stage)


def _stage_elements(op: Store, registers: tirx.Buffer, subtile: Subtile, address: Address) -> Code:
    bits = op.tensor.dtype.bits
    together = 2 if bits == 32 and not op.transpose else 1

    def stage(group: ir.Expr) -> Code:
        first = group * together
        values = (registers[subtile.register(first + i)] for i in range(together))
        words = [value.astype(op.tensor.dtype) for value in values]
        if op.tensor.dtype != "float32":  # As bits, the sums would be copied while a wgmma runs.
            words = list(map(as_bits, words))
        at = address(*subtile.layout.position(subtile.layout.kernel.lane, first))
        if bits == 32:
            return store_shared(at, words)
        return ptx(f"st.shared.b{bits}", at, words[0].astype(f"uint{bits}"))

    return unrolled(subtile.values // together, stage)


def _oriented[T](op: Store, row: T, column: T) -> tuple[T, T]:
    """Swap a row and a column if the store transposes."""
    return (column, row) if op.transpose else (row, column)
