"""Make each float32 dot of six dots of bfloat16 parts, at no loss of precision.

    total = 0                           total = 0
    for k in range(n):                  for k in range(n):
        a = load(A); b = load(B)            a0, a1, a2 = parts(load(A)); b0, b1, b2 = parts(load(B))
        total += dot(a, b)                  partial = dot(a2, b0) + ... + dot(a0, b0)
                                            total += partial * 2^-32
                                        recompute(total, A, B)

Threads split A in registers. They split B into shared memory, unless its load asks for a repack,
which does so ahead of the kernel. Whatever the parts cannot hold, such as an infinity or a value
near the largest, leaves a sum that is not finite, and `Recompute` sums that one again in float32.
A loop like this one needs that once. Any other dot has its own, which reads its tiles.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import cast

from tvm import ir, tirx

from ...ir import (
    Code,
    constant,
    divide,
    map_blocks,
    proves,
    seq,
    simplify,
    statements,
    substitute,
    variables,
)
from ...tile_ir.copies import is_matrix, loaded_value, steps_of
from ...tile_ir.float32 import PART_DTYPE, PARTIAL_DEPTH, PARTS, PRODUCTS, SCALE, rest_of
from ...tile_ir.mma import ALLOW_TF32
from ...tile_ir.ops import (
    Column,
    Dot,
    Elementwise,
    Load,
    Recompute,
    Row,
    as_tile_op,
    elementwise,
    is_zeros,
    shape,
    tile_like,
    tiles_in,
    zeros,
)
from ...tile_ir.program import Program, Uses, mapped_tensors
from ...tile_ir.repack import REPACK, Repack, repacked
from ...tile_ir.scalars import reads_mutable_scalar
from .inline_tiles import without_dead_tiles

# A sum of fewer terms is always recomputed, since float32 rounds it less than the tensor cores do.
_FEWEST_TERMS = 16
_NEVER = tirx.const(False, "bool")

type Parts = list[tirx.Buffer]
type Element = Callable[[ir.Var, ir.Var], ir.Expr]


def split_float32(func: tirx.PrimFunc) -> tirx.PrimFunc:
    program = Program.of(func)
    splitter = _Splitter(program)
    if func.attrs.get(ALLOW_TF32) or not any(map(_is_float32_dot, splitter.uses.ops)):
        return func
    body = without_dead_tiles(seq(splitter.block(program.body, set())))
    repacks = [Repack(tensor, tuple(parts)) for tensor, parts in splitter.repacked.items()]
    return replace(program, views=statements([program.views, repacks]), body=body).to_func()


def _is_float32_dot(op: object) -> bool:
    return isinstance(op, Dot) and str(op.a.dtype) == "float32"


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.uses = Uses(program.body)
        self.unreadable = mapped_tensors(program.body) | program.stored_by(program.body)
        self.repacked: dict[tirx.Buffer, Parts] = {}  # by the tensor that they come from

    def block(self, block: tirx.Stmt, checked: set[tirx.Buffer]) -> Iterator[Code]:
        """`checked` has the totals that a `Recompute` follows, after this block's loop."""
        zeroed: set[tirx.Buffer] = set()
        for are_dots, run in groupby(statements(block), lambda s: _is_float32_dot(as_tile_op(s))):
            if are_dots:
                dots = [op for op in map(as_tile_op, run) if isinstance(op, Dot)]
                yield self._dots(dots, checked)
                zeroed -= {dot.result for dot in dots}
                continue
            for stmt in run:
                op = as_tile_op(stmt)
                checks = [] if op else list(self._after_loop(stmt, zeroed))
                inner = partial(self.block, checked={check.tile for check in checks})
                yield stmt if op else map_blocks(stmt, inner), checks
                zeroed -= variables(stmt)
                zeroed |= {op.tile} if isinstance(op, Elementwise) and is_zeros(op) else set()

    def _after_loop(self, loop: tirx.Stmt, zeroed: set[tirx.Buffer]) -> Iterator[Recompute]:
        """For each total that the loop only adds dots of its own loads to, from zero."""
        if not isinstance(loop, tirx.For):
            return
        uses, body, scalars = Uses(loop), statements(loop.body), dict[ir.Var, ir.Expr]()
        for bind in (stmt for stmt in body if isinstance(stmt, tirx.Bind)):
            scalars[bind.var] = substitute(bind.value, scalars)
        own = list(map(as_tile_op, body))
        for total in (tile for tile in list(uses.writers) if tile in zeroed):
            dots = [op for op in own if isinstance(op, Dot) and op.result.same_as(total)]
            is_sum = all(_is_float32_dot(dot) and proves(dot.accumulate) for dot in dots)
            if not is_sum or len(dots) != len(uses.writers[total]) or uses.readers[total]:
                continue
            tiles = {tile for dot in dots for tile in (dot.a, dot.b)}
            loads = {op.tile: op for op in own if isinstance(op, Load) and op.tile in tiles}
            if loads.keys() == tiles and all(len(self.uses.writers[x]) == 1 for x in tiles):
                loads = {
                    x: cast(Load, as_tile_op(substitute(seq(loads[x]), scalars))) for x in loads
                }
                if all(map(self._can_read_again, loads.values())):
                    yield _from_tensors(loop, dots, loads)

    def _can_read_again(self, load: Load) -> bool:
        call = load.call()
        changes = reads_mutable_scalar(call) or tiles_in(call)
        return not changes and self.unreadable.isdisjoint(variables(call))

    def _dots(self, dots: list[Dot], checked: set[tirx.Buffer]) -> Iterator[Code]:
        """Neighbouring dots share their operands' parts, and start before threads add any sum."""
        known: dict[object, tuple[Parts, bool]] = {}
        additions: list[Code] = []
        for dot in dots:
            if dot.result in checked and dot.depth <= PARTIAL_DEPTH:
                issue, addition = self._partial_sum(dot, 0, known)
                additions.append(addition)
                yield issue
            elif dot.result in checked:
                yield [self._partial_sum(dot, first, {}) for first in _slices(dot)]
            else:
                yield self._with_own_check(dot)
        yield additions

    def _with_own_check(self, dot: Dot) -> Iterator[Code]:
        total, fresh = dot.result, tile_like(dot.result)
        yield tirx.AllocBuffer(fresh), zeros(fresh)
        yield [self._partial_sum(replace(dot, result=fresh), first, {}) for first in _slices(dot)]
        place = Row().call(), Column().call()
        a = dot.a[place[:: -1 if dot.transpose_a else 1]]
        b = dot.b[place[:: 1 if dot.transpose_b else -1]]
        yield Recompute(fresh, constant(dot.depth), a, b, tirx.const(dot.depth < _FEWEST_TERMS))

        def updated(*at: ir.Var) -> ir.Expr:
            return tirx.if_then_else(dot.accumulate, total[at] + fresh[at], fresh[at])

        yield elementwise(total, updated)

    def _partial_sum(
        self, dot: Dot, first: int, known: dict[object, tuple[Parts, bool]]
    ) -> tuple[Code, Code]:
        """The dots for one slice of K, and the step that adds their sum to the total."""
        code: list[Code] = []
        keys = ("a", dot.a, dot.transpose_a), ("b", dot.b, dot.transpose_b)
        for key, make in zip(keys, (_parts_of_a, self._parts_of_b), strict=True):
            known[key] = known.get(key) or make(dot, first, code)
        (a, transpose_a), (b, transpose_b) = (known[key] for key in keys)
        total, fresh = dot.result, tile_like(dot.result)
        dots = [
            Dot(fresh, a[i], b[j], number > 0, transpose_a, transpose_b)
            for number, (i, j) in enumerate(PRODUCTS)
        ]
        addition = elementwise(total, lambda *at: total[at] + fresh[at] * SCALE**-2)
        return (code, tirx.AllocBuffer(fresh), dots), addition

    def _parts_of_b(self, dot: Dot, first: int, code: list[Code]) -> tuple[Parts, bool]:
        """The tiles, and whether the dots transpose them."""
        load, columns = self.uses.writers[dot.b][0], shape(dot.result)[1]
        if isinstance(load, Load) and load.copy == REPACK:
            fresh = [repacked(load.tensor, PART_DTYPE) for _ in range(PARTS)]
            tensors = self.repacked.setdefault(load.tensor, fresh)
            parts = [tile_like(dot.b, dtype=PART_DTYPE) for _ in range(PARTS)]
            for tile, tensor in zip(parts, tensors, strict=True):
                code += tirx.AllocBuffer(tile), replace(load, tile=tile, tensor=tensor, copy="tma")
            return parts, dot.transpose_b
        depth = min(PARTIAL_DEPTH, dot.depth - first)
        if columns < depth:  # A warp holds whole rows, so more threads share the work this way up.
            return _split(dot.b, dot.transpose_b, (depth, columns), (first, 0), code), False
        return _split(dot.b, not dot.transpose_b, (columns, depth), (0, first), code), True


def _slices(dot: Dot) -> range:
    return range(0, dot.depth, PARTIAL_DEPTH)


def _parts_of_a(dot: Dot, first: int, code: list[Code]) -> tuple[Parts, bool]:
    size = shape(dot.result)[0], min(PARTIAL_DEPTH, dot.depth - first)
    return _split(dot.a, dot.transpose_a, size, (0, first), code), False


def _split(
    tile: tirx.Buffer, turned: bool, size: tuple[int, int], start: tuple[int, int], code: list[Code]
) -> Parts:
    """The parts of a rectangle of the tile, or of its transpose."""

    def computed(dtype: str, value: Element) -> tirx.Buffer:
        result = tile_like(tile, size, dtype)
        code.append((tirx.AllocBuffer(result), elementwise(result, value)))
        return result

    def scaled(i: ir.Var, j: ir.Var) -> ir.Expr:
        return tile[(start[0] + i, start[1] + j)[:: -1 if turned else 1]] * SCALE

    def take_part(rest: tirx.Buffer) -> tuple[tirx.Buffer, tirx.Buffer]:
        """Threads keep a part for the next rest, and the dots get a copy of it."""
        part = computed(PART_DTYPE, lambda *at: rest[at].astype(PART_DTYPE))
        operand = computed(PART_DTYPE, lambda *at: part[at])
        return operand, computed("float32", lambda *at: rest_of(rest[at], part[at]))

    rest, parts = computed("float32", scaled), []
    for _ in range(PARTS):
        part, rest = take_part(rest)
        parts.append(part)
    return parts


def _from_tensors(loop: tirx.For, dots: list[Dot], loads: dict[tirx.Buffer, Load]) -> Recompute:
    """The loop's sum as one run of terms, each read from the loads' tensors."""
    depth = sum(dot.depth for dot in dots)
    step, within = divide(Column().call(), depth)

    def factor(side: str) -> ir.Expr:
        value, end = None, depth
        for dot in reversed(dots):
            order = -1 if (dot.transpose_a if side == "a" else not dot.transpose_b) else 1
            place = Row().call(), within - (end - dot.depth)
            own = loaded_value(loads[getattr(dot, side)], *place[::order])
            value = own if value is None else tirx.if_then_else(within < end, own, value)
            end -= dot.depth
        return substitute(value, {loop.loop_var: loop.min + step})

    terms, short = constant(loop.extent) * depth, _NEVER
    if (filled := _filled_terms(dots, loads)) is not None:
        filled = substitute(filled, {loop.loop_var: loop.min})
        short = simplify(tirx.all(loop.extent == 1, filled < _FEWEST_TERMS))
        terms = simplify(tirx.Select(short, tirx.min(constant(filled), terms), terms))
    return Recompute(dots[0].result, terms, factor("a"), factor("b"), short)


def _filled_terms(dots: list[Dot], loads: dict[tirx.Buffer, Load]) -> ir.Expr | None:
    """A number of a step's terms beyond which both factors lie outside their tensors."""
    filled, first = constant(0, "int64"), 0
    for dot in dots:
        for load, k_first in (loads[dot.a], dot.transpose_a), (loads[dot.b], not dot.transpose_b):
            if load.box.padding != "zero" or steps_of(load)[-1] != 1 or not is_matrix(load):
                return None
            axis = -2 if k_first else -1
            extent, start = (constant(x[axis], "int64") for x in (load.tensor.shape, load.origin))
            # A later start would shorten it, but the end of a long K is no short sum.
            filled = tirx.max(filled, extent - tirx.min(start - first, 0))
        first += dot.depth
    return filled
