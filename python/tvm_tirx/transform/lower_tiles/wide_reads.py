"""Reads an elementwise step's inputs ahead of it: vectors once, and 16-bit values in pairs.

For one subtile, `y[i, j] = x[i, j] * S[top + i] + shared[j, i] + R[top + i, left + j]` becomes:

    a = ldmatrix.trans(shared)
    if R's pairs are aligned and whole: b = words of R
    else: b = elements of R, packed
    s = S at the thread's two rows
    y[value] = x[value] * s[value's row] + half(a, value) + half(b, value)
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import tvm_ffi
from tvm import ir, tirx

from ...backend.cuda.warps import STRIP_ROWS
from ...ir import (
    Code,
    collect,
    constant,
    local,
    pinned,
    proves,
    ptx,
    substitute,
    unrolled,
    variables,
    when,
)
from ...ir.rewrite import is_choice
from ...tile_ir import tensors
from ...tile_ir.copies import is_inside
from ...tile_ir.ops import Elementwise, is_tile, shape
from .elements import ElementReader
from .memory import PAIR_TYPES, GlobalMemory, halves_of, pack
from .subtile import Subtile


def with_wide_reads(
    op: Elementwise, value: ir.Var, elements: ElementReader, subtile: Subtile
) -> tuple[Code, ir.Expr]:
    """Code that reads a subtile's inputs, and the step's formula for a thread's `value`.

    A plain copy is left as it is, since its plan says how it is made.
    """
    if isinstance(op.value, ir.TensorLoad):
        return None, op.value
    loaded: dict[tvm_ffi.StructuralKey, tuple[tirx.Buffer, ir.TensorLoad]] = {}
    vectors: dict[tvm_ffi.StructuralKey, _Vector] = {}

    def read(load: ir.TensorLoad) -> ir.Expr:
        if not (_has_matrices(op, load) or _has_pairs(op, load, subtile)):
            if not _is_vector(op, load, subtile):
                return load
            vector = vectors.setdefault(tvm_ffi.StructuralKey(load), _Vector(op, load, subtile))
            return vector.at(value)
        words, _ = loaded.setdefault(tvm_ffi.StructuralKey(load), (words_for(subtile), load))
        word = value // 2 if op.row in variables(load) else value // 4 * 2
        return tirx.Select(value % 2 == 0, *halves_of(words[word], load.source.dtype))

    formula = tvm_ffi.structural_map(op.value, (ir.TensorLoad, read))
    if not (loaded or vectors):
        return None, formula
    pin, lane = subtile.pinned_lane()
    tiles = {words: load for words, load in loaded.values() if is_tile(load.source)}
    rows = {words: load for words, load in loaded.values() if words not in tiles}
    code = (
        [tirx.AllocBuffer(words) for words in (*tiles, *rows)],
        [vector.read(elements.memory, lane) for vector in vectors.values()],
        _load_pairs(rows, op, elements.memory, subtile, lane) if rows else None,
        [load_matrices(words, op, load, elements, subtile, lane) for words, load in tiles.items()],
    )
    return (pin, code), formula


def _is_vector(op: Elementwise, load: ir.TensorLoad, subtile: Subtile) -> bool:
    """Whether it reads a tensor at places known ahead, which several of a thread's values share."""
    shared = not {op.row, op.column} <= variables(load) and subtile.layout.columns > 1
    return shared and load.source.scope() == "global" and _is_known_ahead(op, load)


def _is_known_ahead(op: Elementwise, load: ir.TensorLoad) -> bool:
    later, indices = {let.var for let in collect(op.value, tirx.Let)}, list(load.indices)
    return not (later & variables(indices) or collect(indices, ir.TensorLoad))


class _Vector:
    """A thread's elements of a read that varies along one axis of a subtile, or along none."""

    def __init__(self, op: Elementwise, load: ir.TensorLoad, subtile: Subtile) -> None:
        self.op, self.load, self.subtile = op, load, subtile
        self.by_column = op.column in variables(load)
        self.count = subtile.values // 2 if self.by_column else 1 + (op.row in variables(load))
        self.held = local("held", load.source.dtype, self.count)

    def at(self, value: ir.Expr) -> ir.Expr:
        return self.held[value // 4 * 2 + value % 2 if self.by_column else value // 2 % self.count]

    def read(self, memory: GlobalMemory, lane: ir.Expr) -> Code:
        def element(number: ir.Expr) -> Code:
            value = number // 2 * 4 + number % 2 if self.by_column else number * 2
            load = substitute(self.load, self.op.at(*self.subtile.place(lane, value)))
            return tirx.BufferStore(self.held, memory.read_all(load), [number])

        return tirx.AllocBuffer(self.held), unrolled(self.count, element)


def _has_matrices(op: Elementwise, load: ir.TensorLoad) -> bool:
    """Whether `ldmatrix` serves the read."""
    tile, size = load.source, shape(op.tile)
    if not is_tile(tile) or tile.scope() != "shared":
        return False
    order = 1 if load.indices[0].same_as(op.row) else -1
    row, column = list(load.indices)[::order]
    is_whole = row.same_as(op.row) and column.same_as(op.column) and shape(tile)[::order] == size
    return is_whole and str(tile.dtype) in PAIR_TYPES and not any(x % STRIP_ROWS for x in size)


def words_for(subtile: Subtile) -> tirx.Buffer:
    """Registers for a thread's 16-bit values of the subtile, two to each."""
    return local("words", "uint32", subtile.values // 2)


def load_matrices(
    words: tirx.Buffer,
    op: Elementwise,
    load: ir.TensorLoad,
    elements: ElementReader,
    subtile: Subtile,
    lane: ir.Expr,
) -> Code:
    """Make a step's read of shared memory, four 8 x 8 matrices at a time (PTX ISA, "ldmatrix")."""
    matrix, line = lane // 8, lane % 8
    turned = op.column in variables(load.indices[0])

    def read(number: ir.Expr) -> Code:
        # A strip of padding wraps round to a real one, so that its addresses stay aligned.
        top = subtile.layout.first_row(subtile.strip) % subtile.layout.rows
        row = top + matrix % 2 * 8 + (0 if turned else line)
        column = subtile.column + number * 16 + matrix // 2 * 8 + (line if turned else 0)
        address = elements.address_of(substitute(load, op.at(row, column)))
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * turned}.shared.b16"
        return ptx(name, *(words[number * 4 + i] for i in range(4)), address)

    return unrolled(subtile.width // 16, read)


def _has_pairs(op: Elementwise, load: ir.TensorLoad, subtile: Subtile) -> bool:
    """Whether the step always reads a tensor, along its rows and at places known ahead."""
    tensor, layout = load.source, subtile.layout
    if is_tile(tensor) or tensor.scope() != "global" or str(tensor.dtype) not in PAIR_TYPES:
        return False
    if layout.columns == 1 or not isinstance(layout.holds(op.row, op.column), tirx.IntImm):
        return False
    branches = [call.args[1:] for call in collect(op.value, ir.Call) if is_choice(call)]
    if tensor in variables(branches) or not (load.indices and _is_known_ahead(op, load)):
        return False
    *outer, last = load.indices
    is_along = op.column not in variables(outer) and _counts_with(last, op.column)
    return is_along and proves(tensors.strides(tensor)[-1] == 1)


def _counts_with(index: ir.Expr, column: ir.Var) -> bool:
    """Whether `index` is the column plus something else. TVM's analyser stops at a cast."""
    if isinstance(index, tirx.Cast) and str(index.ty.dtype) in ("int32", "int64"):
        return _counts_with(index.value, column)
    if isinstance(index, tirx.Add):
        moving = [term for term in (index.a, index.b) if column in variables(term)]
        return len(moving) == 1 and _counts_with(moving[0], column)
    return bool(index.same_as(column))


@dataclass(frozen=True, eq=False)
class _Row:
    """A thread's part of one row of a tensor: two elements in each eight, for a word each."""

    memory: GlobalMemory
    first: ir.TensorLoad
    words: list[ir.TensorLoad]

    @property
    def misfit(self) -> ir.Expr:
        """Not zero if a pair may be unaligned, or cut by an edge. It takes no branch."""
        address = constant(tirx.reinterpret("uint64", self.memory.pointer(self.first)))
        return address & 3 | self._room & 1 | constant(self.first.indices[-1] < 0)

    def by_words(self) -> Iterator[Code]:
        tensor, start = self.first.source, self.memory.offset(self.first)
        is_there = is_inside(tensor, list(self.first.indices))
        pin, room = pinned("room", tirx.Select(is_there, self._room, 0))
        yield pin
        for i, word in enumerate(self.words):
            address = self.memory.address(tensor, start + 8 * i)
            yield tirx.BufferStore(word.source, constant(0, "uint32"), word.indices)
            yield ptx("ld.global.b32", word, address, pred=8 * i < room, preserve_dst=True)

    def by_elements(self) -> Iterator[Code]:
        (*outer, column), halves = self.first.indices, local("halves", "uint16", 2)

        def read(i: int, half: int) -> Code:
            element = self.first.source[(*outer, column + (8 * i + half))]
            return self.memory.read_bits(halves[half], element)

        yield tirx.AllocBuffer(halves)
        for i, word in enumerate(self.words):
            yield read(i, 0), read(i, 1)
            yield tirx.BufferStore(word.source, pack([halves[0], halves[1]]), word.indices)

    @property
    def _room(self) -> ir.Expr:
        """The elements up to the end of the tensor's row, or of the subtile's."""
        left = self.first.source.shape[-1] - self.first.indices[-1]
        return constant(tirx.min(left, 8 * len(self.words)))


def _load_pairs(
    loads: dict[tirx.Buffer, ir.TensorLoad],
    op: Elementwise,
    memory: GlobalMemory,
    subtile: Subtile,
    lane: ir.Expr,
) -> Code:
    """One branch serves all the tensors, so that their loads overlap on either side of it."""
    rows = [
        _Row(
            memory,
            substitute(load, op.at(*subtile.place(lane, constant(2 * row)))),
            [words[i] for i in range(row, subtile.values // 2, 2)],
        )
        for words, load in loads.items()
        for row in range(2 if op.row in variables(load) else 1)
    ]
    fits = reduce(operator.or_, (row.misfit for row in rows)) == 0
    return when(fits, map(_Row.by_words, rows), map(_Row.by_elements, rows))
