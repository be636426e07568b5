"""Loads from a tensor straight to a thread's registers, and stores from them, a vector at a time.

A vector of which only a part is wanted, as at a ragged edge, is taken element by element.
"""

from collections.abc import Iterator
from math import gcd

import tvm_ffi
from tvm import ir, tirx

from ....ir import Code, local, ptx, unrolled, variables, when
from ....ir.build import ptx_result
from ....tile_ir.copies import is_inside
from ....tile_ir.ops import EVICTION, Elementwise, Store
from ....tile_ir.tensors import all_of
from ...tensor_runs import TensorRun, formulas, runs_of
from ..memory import PAIR_TYPES
from ..tma import cache_hint
from .elements import Element, Reader, Team
from .words import Words


def fetch(op: Elementwise | Store, team: Team) -> tuple[Code, Reader]:
    """Make all of an operation's loads before any of its arithmetic, so that they overlap.

    A single element stays a plain read, which NVRTC shares among the operations that make it.
    """
    reader = Reader(team, team.layouts[op.tile], *formulas(op))
    code = [*reader.move_tiles(), *reader.read_vectors()]
    eviction = str(team.kernel.notes(op.tile).get(EVICTION, "normal"))
    for run in runs_of(op):
        if run.axes and not run.store and tvm_ffi.StructuralKey(run.element) not in reader.staged:
            code.append(list(_Access(run, reader).load(eviction)))
    return code, reader


def store(op: Store, reader: Reader) -> Code:
    *_, run = runs_of(op)
    wanted = all_of([tirx.convert(op.enabled), reader.team.owns(reader.layout)])
    return when(wanted, _Access(run, reader).store(op))


class _Access:
    def __init__(self, run: TensorRun, reader: Reader) -> None:
        self.run, self.reader, self.team = run, reader, reader.team
        self.layout = reader.layout.along(run.axes)
        self.axis = 1 if run.along is None else run.along
        spread, alignment = self.layout.axes[self.axis], self.team.alignment
        self.width = alignment.width_in(run, self.layout)
        self.words = Words(run.tensor.dtype, self.width)
        self.mask = reader.formulas[0] if run.store else tirx.convert(True)
        self.is_masked = reader.place[self.axis] in variables([self.mask])
        self.is_ragged = self.width > 1 and (
            self.is_masked
            or gcd(spread.extent, alignment.factor(run.tensor.shape[run.inner])) % self.width > 0
        )

    def load(self, eviction: str) -> Iterator[Code]:
        words, layout, axis = self.words, self.layout, self.axis
        held = local(
            f"{self.run.tensor.name}_words", words.register_dtype, layout.values // words.each
        )
        hint, create_policy, policy = cache_hint(eviction)

        def word(element: Element, after: int = 0) -> ir.TensorLoad:
            along, other = (
                element.value(a if a in self.run.axes else None) for a in (axis, 1 - axis)
            )
            return held[
                other * (layout.axes[axis].values // words.each) + along // words.each + after
            ]

        def read(element: Element) -> Iterator[Code]:
            code, is_whole, address = self._locate_vector(element)
            targets = [word(element, number) for number in range(words.count)]
            yield code, [tirx.BufferStore(held, tirx.const(0, x.ty), x.indices) for x in targets]
            name = f"ld.global{hint}{words.suffix}"
            yield ptx(name, *targets, address, *policy, pred=is_whole, preserve_dst=True)

        def read_one(element: Element) -> Code:
            code, is_wanted, indices = self._locate(element)
            bits, target = self.run.tensor.dtype.bits, word(element)
            load, value = ptx_result(
                "element", f"uint{bits}", f"ld.global.b{bits}", self._address(indices)
            )
            merged = target | words.shifted(value, element.within[axis])
            return code, when(is_wanted, [load, tirx.BufferStore(held, merged, target.indices)])

        def read_part(element: Element) -> Code:
            code, is_whole, _ = self._locate_vector(element)
            first, is_wanted, _ = self._locate(element)
            one_by_one = unrolled(self.width - 1, lambda n: read_one(element.moved(axis, n)))
            return code, first, when(tirx.all(is_wanted, tirx.Not(is_whole)), one_by_one)

        yield tirx.AllocBuffer(held), create_policy, self.team.each(layout, read, axis, self.width)
        yield self.team.each(layout, read_part, axis, self.width) if self.is_ragged else None
        key = tvm_ffi.StructuralKey(self.run.element)
        self.reader.staged[key] = lambda x: words.element(word(x), x.within[axis])

    def store(self, op: Store) -> Code:
        registers, axis = self.team.registers[op.tile], self.axis
        hint, create_policy, policy = cache_hint(op.eviction)

        def write_one(element: Element) -> Code:
            code, is_wanted, indices = self._locate(element)
            write = self.team.memory.write(
                op.tensor, indices, registers[element.register], op.reduce
            )
            return code, when(is_wanted, write)

        def write(element: Element) -> Iterator[Code]:
            code, is_whole, address = self._locate_vector(element)
            values = [registers[element.moved(axis, n).register] for n in range(self.width)]
            packing, words = self.words.pack(values)
            yield code, packing
            if not op.reduce:
                yield ptx(
                    f"st.global{hint}{self.words.suffix}", address, *words, *policy, pred=is_whole
                )
            elif kind := PAIR_TYPES.get(str(op.tensor.dtype)):
                yield ptx(f"{_ADD}.noftz{self.words.vector}.{kind}", address, *words, pred=is_whole)
            else:
                terms = (tirx.reinterpret("float32", word) for word in words)
                yield ptx(f"{_ADD}{self.words.vector}.f32", address, *terms, pred=is_whole)
            if self.is_ragged:
                yield when(
                    tirx.Not(is_whole),
                    unrolled(self.width, lambda n: write_one(element.moved(axis, n))),
                )

        is_atomic_scalar = op.reduce and self.width == 1
        each = self.team.each(
            self.reader.layout, write_one if is_atomic_scalar else write, axis, self.width
        )
        return create_policy, each

    def _locate(self, element: Element) -> tuple[Code, ir.Expr, list[ir.Expr]]:
        """Code to run first, whether the element is wanted, and its indices in the tensor."""
        values = [self.mask, *self.run.element.indices]
        code, (mask, *indices) = self.reader.evaluate(values, element)
        return code, all_of([element.is_held, mask, is_inside(self.run.tensor, indices)]), indices

    def _locate_vector(self, first: Element) -> tuple[Code, ir.Expr, ir.Expr]:
        """As `_locate`, for all of a vector, and with its address."""
        later = range(1, self.width) if self.is_masked else [self.width - 1] * self.is_ragged
        found = [self._locate(first.moved(self.axis, steps)) for steps in (0, *later)]
        return [x[0] for x in found], all_of([x[1] for x in found]), self._address(found[0][2])

    def _address(self, indices: list[ir.Expr]) -> ir.Expr:
        return self.team.memory.pointer(self.run.tensor[tuple(indices)])


_ADD = "red.relaxed.gpu.global.add"
