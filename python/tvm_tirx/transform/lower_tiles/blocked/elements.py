"""A thread's own elements of a blocked tile, and what it reads of other tiles for them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import gcd

import tvm_ffi
from tvm import ir, tirx

from ....backend.cuda.warps import WARP_THREADS
from ....ir import (
    Code,
    collect,
    constant,
    dtype_of,
    local,
    ptx,
    seq,
    substitute,
    unrolled,
    variables,
    when,
)
from ....ir.build import divide
from ....tile_ir.ops import Elementwise, is_tile, shape
from ....tile_ir.tensors import LINE_BYTES, all_of
from ...blocked_layout import BlockedLayout, Place, Route, own_axes, route_of
from ...channels import INBOX, Barrier, address_in
from ...kernel import Kernel
from ...tensor_runs import VECTOR_BYTES, Alignment
from ..elements import WideProduct, with_instructions
from ..memory import PAIR_TYPES, GlobalMemory, as_bits, from_lane, halves_of, pack_pair, read_shared
from ..quotients import Take, divisions, quotients
from .words import Words

_SEND = "st_async.shared::cluster.mbarrier::complete_tx::bytes"
_LEAST_SHARED = 4  # values for a reciprocal


@dataclass(frozen=True, eq=False)
class Team:
    """The threads that hold one work item's tiles."""

    kernel: Kernel
    memory: GlobalMemory

    @cached_property
    def layouts(self) -> dict[tirx.Buffer, BlockedLayout]:
        allocations = self.kernel.allocations
        return {tile: BlockedLayout.of(x) for tile, x in allocations.items() if is_tile(tile)}

    @cached_property
    def registers(self) -> dict[tirx.Buffer, tirx.Buffer]:
        held = ((tile, x) for tile, x in self.layouts.items() if tile.scope() != "shared")
        return {tile: local(tile.name, tile.dtype, layout.values) for tile, layout in held}

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(seq(self.kernel.host, self.kernel.device))

    @property
    def thread(self) -> ir.Expr:
        return self.kernel.names["thread"]

    def owns(self, layout: BlockedLayout) -> ir.Expr:
        """Whether the thread is the first of those that hold the same elements."""
        copies = self.kernel.plan.team_threads - 1 & ~layout.mask
        return self.thread & copies == 0 if copies else tirx.convert(True)

    def each(
        self,
        layout: BlockedLayout,
        body: Callable[["Element"], Code],
        axis: int = 1,
        width: int = 1,
    ) -> Code:
        """Run `body` on the thread's elements, or on the first of each `width` along the axis."""
        counts = [
            (x.repeats, x.vector // (width if a == axis else 1)) for a, x in enumerate(layout.axes)
        ]

        def nest(*counters: ir.Expr) -> Code:
            if len(counters) < 4:
                return unrolled(sum(counts, ())[len(counters)], partial(nest, *counters))
            within = [x * (width if a == axis else 1) for a, x in enumerate(counters[1::2])]
            return body(Element(layout, self.thread, counters[::2], within))

        return nest()

    def shared_address(self, tile: tirx.Buffer, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        """Row-major, with a swizzle that spreads rows, and vectors of them, over the banks.

        It permutes the vectors of each line, by the row or else by the line's own number.
        """
        (rows, columns), size, notes = shape(tile), tile.dtype.bits // 8, self.kernel.notes(tile)
        start, within = row * (columns * size), column * size
        if columns * size % LINE_BYTES == 0 and rows > 1:
            within ^= _turn(row, VECTOR_BYTES // size)
        elif rows * columns * size % LINE_BYTES == 0 and rows >= WARP_THREADS and columns > 1:
            line = start + within >> LINE_BYTES.bit_length() - 1
            start, within = 0, start + within ^ _turn(line, LINE_BYTES // VECTOR_BYTES)
        slot = self.kernel.names["item"] * int(notes["step"]) + int(notes["offset"])
        return self.kernel.shared_address(slot + start + within)


@dataclass(frozen=True, eq=False)
class Element:
    """One of a thread's elements, by its repeat and its place in the vector along each axis."""

    layout: BlockedLayout
    thread: ir.Expr
    repeats: Sequence[ir.Expr]
    within: Sequence[ir.Expr]

    def value(self, axis: int | None) -> ir.Expr:
        if axis is None:
            return constant(0)
        return self.repeats[axis] * self.layout.axes[axis].vector + self.within[axis]

    @property
    def register(self) -> ir.Expr:
        return self.layout.register(self.value(0), self.value(1))

    @property
    def indices(self) -> list[ir.Expr]:
        axes = zip(self.layout.axes, self.repeats, self.within, strict=True)
        return [spread.index(self.thread, repeat, within) for spread, repeat, within in axes]

    @property
    def is_held(self) -> ir.Expr:
        """Whether it is part of the tile, and not of its padding."""
        axes = zip(self.indices, self.layout.axes, strict=True)
        return all_of([index < spread.extent for index, spread in axes if spread.is_padded])

    def divided(self, axis: int, divisor: int) -> tuple[ir.Expr, ir.Expr] | None:
        """Its index's quotient and remainder, spelt so that NVRTC sees which neighbours share."""
        spread = self.layout.axes[axis]
        if divisor < 1 or (run := gcd(spread.vector, divisor)) == 1:
            return None
        number, within = divide(self.within[axis], run)
        first = spread.index(self.thread, self.repeats[axis], number * run)
        quotient, rest = divide(first, divisor)
        return quotient, rest + within

    def at(self, axis: int, repeat: ir.Expr | int, within: ir.Expr | int) -> "Element":
        repeats, places = list(self.repeats), list(self.within)
        repeats[axis], places[axis] = constant(repeat), constant(within)
        return replace(self, repeats=repeats, within=places)

    def along(self, axis: int, body: Callable[["Element"], Code]) -> Code:
        """Run `body` on each of the thread's elements that differ from it only along the axis."""
        spread = self.layout.axes[axis]
        return unrolled(
            spread.repeats, lambda x: unrolled(spread.vector, lambda y: body(self.at(axis, x, y)))
        )

    def moved(self, axis: int, steps: ir.Expr | int) -> "Element":
        """A later one in the same vector."""
        return self.at(axis, self.repeats[axis], self.within[axis] + steps)


@dataclass(frozen=True, eq=False)
class Reader:
    """Evaluates the `formulas` of an operation for a thread's elements.

    `staged` has what was made ahead for all of them: reads of tensors and lanes, and quotients.
    """

    team: Team
    layout: BlockedLayout
    place: Place
    formulas: list[ir.Expr]
    staged: dict[tvm_ffi.StructuralKey, Callable[[Element], ir.Expr]] = field(default_factory=dict)

    def stage(self, value: ir.Expr, registers: tirx.Buffer) -> None:
        """From here on, `value` is read from registers in the operation's own layout."""
        key = tvm_ffi.StructuralKey(value)
        self.staged[key] = lambda element: registers[replace(element, layout=self.layout).register]

    def move_tiles(self) -> Iterator[Code]:
        """Stage each read of registers that are not plainly the element's own."""
        for read in collect(self.formulas, ir.TensorLoad):
            if (
                read.source in self.team.registers
                and tvm_ffi.StructuralKey(read) not in self.staged
            ):
                way = read, self.team.layouts[read.source], self.place, self.layout
                if own_axes(*way) is None:
                    route = route_of(*way, self.formulas)
                    assert route, "assign_layouts has passed the others through shared memory"
                    yield self._move(read, route)

    def read_vectors(self) -> Iterator[Code]:
        """Stage each read of shared memory in which a thread's neighbours lie side by side."""
        for read in collect(self.formulas, ir.TensorLoad):
            tile = read.source
            if tile.scope() != "shared" or tvm_ffi.StructuralKey(read) in self.staged:
                continue
            row, column = read.indices
            for axis, (own, spread) in enumerate(zip(self.place, self.layout.axes, strict=True)):
                if column.same_as(own) and own not in variables([row]) and tile.dtype != "bool":
                    words = Words.widest(tile.dtype, spread.vector, shape(tile)[1])
                    yield self._read_words(read, axis, words) if words.width > 1 else None

    def divide_ahead(self) -> Iterator[Code]:
        """Stage each division in which several of a thread's values have one divisor."""
        for division in divisions(self.formulas):
            varying = [axis for axis in (0, 1) if self.place[axis] in variables([division.b])]
            is_shared = self.layout.values >= _LEAST_SHARED * self.layout.along(varying).values
            if is_shared and tvm_ffi.StructuralKey(division) not in self.staged:
                code, values = quotients(self.layout.values, partial(self._operands, division))
                self.stage(division, values)
                yield code

    def _operands(self, division: tirx.Div, take: Take) -> Code:
        def of(element: Element) -> Code:
            code, operands = self.evaluate([division.a, division.b], element)
            return code, take(element.register, operands, element.is_held)

        return self.team.each(self.layout, of)

    def evaluate(self, values: Sequence[ir.Expr], element: Element) -> tuple[Code, list[ir.Expr]]:
        """Code to run first, and the results."""
        at = dict(zip(self.place, element.indices, strict=True))

        def read(load: ir.Expr, mutator: tvm_ffi.StructuralMutator) -> ir.Expr:
            if staged := self.staged.get(tvm_ffi.StructuralKey(load)):
                return staged(element)
            if isinstance(load, tirx.Div | tirx.Mod) and isinstance(load.b, tirx.IntImm):
                for axis in (a for a in (0, 1) if load.a.same_as(self.place[a])):
                    if parts := element.divided(axis, int(load.b)):
                        return parts[isinstance(load, tirx.Mod)]
            if isinstance(load, ir.TensorLoad) and (tile := load.source) in self.team.registers:
                source = self.team.layouts[tile]
                axes = own_axes(load, source, self.place, self.layout) or ()
                return self.team.registers[tile][source.register(*map(element.value, axes))]
            return mutator.default_mutate(load)

        edits = [
            ((ir.TensorLoad, tirx.Div, tirx.Mod), read),
            (ir.Var, lambda var, _: at.get(var, var)),
        ]
        results = tvm_ffi.structural_mutate(ir.Tuple(values), edits)
        results = tvm_ffi.structural_map(results, [(tirx.Cast, _by_shift), (tirx.Mul, _widening)])
        results = self.team.memory.read_all(results)
        code, results = with_instructions(results, self._read_shared)
        return code, list(results.fields)

    def _read_shared(self, load: ir.TensorLoad) -> tuple[Code, ir.Expr]:
        place = map(_clamped, load.indices, shape(load.source))
        return read_shared(self.team.shared_address(load.source, *place), load.source.dtype)

    def _read_words(self, read: ir.TensorLoad, axis: int, words: Words) -> Code:
        (rows, columns), values = shape(read.source), local("read", words.dtype, self.layout.values)

        def take(first: Element) -> Iterator[Code]:
            code, (row, column) = self.evaluate(read.indices, first)
            place = _clamped(row, rows), _clamped(column, columns - words.width + 1)
            address = self.team.shared_address(read.source, *place)
            held = local("words", words.register_dtype, words.count)
            yield code, tirx.AllocBuffer(held)
            yield ptx(f"ld.shared{words.suffix}", *(held[n] for n in range(words.count)), address)
            for n in range(words.width):
                value = words.element(held[n // words.each], constant(n))
                yield tirx.BufferStore(values, value, [first.moved(axis, n).register])

        code = tirx.AllocBuffer(values), self.team.each(self.layout, take, axis, words.width)
        self.stage(read, values)
        return code

    def _move(self, read: ir.TensorLoad, route: Route) -> Code:
        source, threads = self.team.layouts[read.source], self.team.kernel.plan.threads
        moved = local("moved", read.ty.dtype, self.layout.values)

        def locate(element: Element) -> tuple[ir.Expr, ir.Expr]:
            """The register that holds what the element reads, and the lane."""
            at = dict(zip(self.place, element.indices, strict=True))
            row, column = map(_clamped, substitute(read, at).indices, source.shape)
            holder = source.rows.holder(row) + source.columns.holder(column)
            register = source.register(source.rows.value(row), source.columns.value(column))
            return register, holder + (element.thread & WARP_THREADS - 1 & ~source.mask)

        def move(element: Element) -> Iterator[Code]:
            register, lane = locate(replace(element, thread=constant(route.sample)))
            value = self.team.registers[read.source][register]
            if route.shuffle:
                own = self.team.kernel.lane // threads * threads
                lane = lane ^ route.sample if route.shuffle == "bfly" else own + locate(element)[1]
                code, value = from_lane(value, route.shuffle, lane & WARP_THREADS - 1)
                yield code
            yield tirx.BufferStore(moved, value, [element.register])

        self.stage(read, moved)
        return tirx.AllocBuffer(moved), self.team.each(self.layout, move)


def assign_elements(op: Elementwise, reader: Reader) -> Code:
    team, layout = reader.team, reader.layout
    if op.tile.scope() == "shared":
        return _write_shared(op, reader)
    registers = team.registers[op.tile]

    def assign(element: Element) -> Code:
        first, (value,) = reader.evaluate([op.value], element)
        return first, tirx.BufferStore(registers, value, [element.register])

    def round_pair(element: Element) -> Iterator[Code]:
        """One instruction rounds a pair, in a quarter of the time that a single value takes."""
        pair, word = (element, element.moved(1, 1)), local("pair", "uint32")
        (first, (low,)), (second, (high,)) = (reader.evaluate([op.value.value], x) for x in pair)
        yield first, second, tirx.AllocBuffer(word), pack_pair(word[0], low, high, op.tile.dtype)
        halves = zip(halves_of(word[0], op.tile.dtype), pair, strict=True)
        yield [tirx.BufferStore(registers, half, [x.register]) for half, x in halves]

    rounds = isinstance(op.value, tirx.Cast) and str(op.value.value.ty) == "float32"
    if rounds and str(op.tile.dtype) in PAIR_TYPES and layout.columns.vector % 2 == 0:
        return team.each(layout, round_pair, width=2)
    return team.each(layout, assign)


def _write_shared(op: Elementwise, reader: Reader) -> Code:
    """Copy a tile's registers to shared memory, in every CTA of the team."""
    team, layout, dtype = reader.team, reader.layout, op.tile.dtype
    registers, ctas = team.registers[op.value.source], team.kernel.plan.split_k
    words = Words.widest(dtype, layout.columns.vector, layout.columns.extent)
    slot = team.kernel.notes(op.tile).get(INBOX)

    def send(address: ir.Expr, packed: list[ir.Expr], rank: ir.Expr) -> Code:
        mapping, remote = address_in(rank, address)
        if slot is None:
            return mapping, ptx(f"st.shared::cluster{words.suffix}", remote, *packed)
        other, barrier = address_in(rank, Barrier(INBOX, constant(int(slot))).call())
        return mapping, other, ptx(f"{_SEND}{words.suffix}", remote, *packed, barrier)

    def write(element: Element) -> Iterator[Code]:
        values = [registers[element.moved(1, n).register] for n in range(words.width)]
        code, packed = words.pack(values)
        address = team.shared_address(op.tile, *element.indices)
        own = ptx(f"st.shared{words.suffix}", address, *packed)
        writes = unrolled(ctas, partial(send, address, packed)) if ctas > 1 else own
        yield code, when(element.is_held, writes)

    return when(team.owns(layout), team.each(layout, write, width=words.width))


def _turn(number: ir.Expr, apart: int) -> ir.Expr:
    """The bits to flip in an address. They differ for numbers that are up to so far `apart`."""
    mixed = number ^ number >> apart.bit_length() - 1
    return (mixed & LINE_BYTES // VECTOR_BYTES - 1) * VECTOR_BYTES


def _by_shift(cast: tirx.Cast) -> ir.Expr:
    """Widen a bfloat16 in a way that NVRTC can merge with its unpacking, into one instruction."""
    if (dtype_of(cast.value), dtype_of(cast)) != ("bfloat16", "float32"):
        return cast
    return tirx.reinterpret("float32", as_bits(cast.value) << constant(16, "uint32"))


def _widening(product: tirx.Mul) -> ir.Expr:
    a, b = product.a, product.b
    is_word = isinstance(a, tirx.Cast) and (dtype_of(a.value), dtype_of(a)) == ("uint32", "uint64")
    if is_word and isinstance(b, tirx.IntImm) and b.value < 2**32:
        return WideProduct(a.value, constant(int(b.value), "uint32")).call()
    return product


def _clamped(index: ir.Expr, extent: int) -> ir.Expr:
    """Padding, and the unused side of a choice, may read outside a tile."""
    return tirx.min(tirx.max(constant(index), 0), extent - 1)
