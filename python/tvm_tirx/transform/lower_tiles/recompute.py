"""Lowers `Recompute`: a thread that holds a sum that is not finite goes through K again, alone."""

import math
from collections.abc import Iterator
from functools import partial

from tvm import ir, tirx
from tvm.script import tirx as T

from ...ir.build import Code, constant, local, pinned, ptx, seq, unrolled, when
from ...tile_ir.copies import at_element
from ...tile_ir.ops import Recompute, shape
from ..layouts import FragmentLayout
from .elements import ElementReader
from .memory import GlobalMemory
from .mma import TensorCores
from .subtile import Subtile, subtiles_of

_EXPONENT = 0x7F800000


def recompute(op: Recompute, cores: TensorCores, memory: GlobalMemory) -> Code:
    """It takes a subtile at a time, to need few registers."""
    layout, elements = FragmentLayout(cores.kernel, *shape(op.tile)), ElementReader(cores, memory)
    repair = partial(_repair, op, elements)
    bits = 32 if cores.kernel.is_crowded else 16  # which set a subtile's width
    strips = unrolled(
        layout.strips, lambda strip: subtiles_of(layout, strip, bits, repair), "strip"
    )
    return strips, T.cuda.warp_sync()


def _repair(op: Recompute, elements: ElementReader, subtile: Subtile) -> Iterator[Code]:
    """Sums that need no repair start as NaN, so the loop can end as soon as all are NaN."""
    registers, count = elements.cores.registers[op.tile], subtile.values
    every, terms = map(elements.memory.read_all, (op.every, op.terms))
    zero, nan = (tirx.const(value, "float32") for value in (0, math.nan))
    probe, sums = local("probe", "float32"), local("sums", "float32", count)
    term, is_open = local("term", "int32"), local("is_open", "bool")

    def held(i: ir.Expr) -> ir.Expr:
        return registers[subtile.register(i)]

    def if_wanted(i: ir.Expr, value: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
        return tirx.Select(tirx.any(every, _is_not_finite(held(i))), value, otherwise)

    def note_open(i: ir.Expr) -> Code:
        return _assign(is_open[0], tirx.any(is_open[0], tirx.Not(tirx.isnan(sums[i]))))

    step = (
        _add_term(op, elements, subtile, sums, term[0]),
        _assign(term[0], term[0] + 1),
        _assign(is_open[0], tirx.const(False)),
        unrolled(count, note_open),
    )
    again = (
        map(tirx.AllocBuffer, (sums, term, is_open)),
        unrolled(count, lambda i: _assign(sums[i], if_wanted(i, zero, nan))),
        _assign(term[0], constant(0)),
        _assign(is_open[0], tirx.const(True)),
        tirx.While(tirx.all(is_open[0], term[0] < terms), seq(step)),
        unrolled(count, lambda i: _assign(held(i), if_wanted(i, sums[i], held(i)))),
    )
    yield tirx.AllocBuffer(probe), _assign(probe[0], zero)
    yield unrolled(count, lambda i: _assign(probe[0], probe[0] + held(i)))
    yield when(tirx.any(every, _is_not_finite(probe[0])), again)


def _add_term(
    op: Recompute, elements: ElementReader, subtile: Subtile, sums: tirx.Buffer, term: ir.Expr
) -> Iterator[Code]:
    """Read the term's factor for each of the thread's rows and columns once, and multiply out."""
    lower_row = 2 if subtile.width > 1 else 1  # the first value that lies there
    factors = local("factors", "float32", 3)  # of two rows, and of a column
    # Without the pin, the compiler keeps every address across terms, and spills them.
    pin, lane = pinned("lane", subtile.layout.kernel.lane)

    def read(factor: ir.Expr, line: ir.Expr, into: int) -> Code:
        code, value = elements.evaluate(at_element(factor, line, term), subtile, constant(0))
        return code, _assign(factors[into], value)

    def column(number: ir.Expr) -> Iterator[Code]:
        value = number // 2 * 4 + number % 2
        yield read(op.b, subtile.place(lane, value)[1], 2)
        for row in (0, 1):
            total = sums[value + row * lower_row]
            yield ptx("fma.rn.f32", total, factors[row], factors[2], total)

    yield pin, tirx.AllocBuffer(factors)
    yield [read(op.a, subtile.place(lane, constant(i * lower_row))[0], i) for i in (0, 1)]
    yield unrolled(subtile.values // 2, column, "column")


def _is_not_finite(value: ir.Expr) -> ir.Expr:
    return tirx.EQ(tirx.reinterpret("int32", value) & _EXPONENT, _EXPONENT)


def _assign(register: ir.TensorLoad, value: ir.Expr) -> Code:
    return tirx.BufferStore(register.source, value, register.indices)
