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

from tvm import ir, tirx

from ...backend.cuda.warps import mma_rows
from ...ir import (
    Code,
    constant,
    map_blocks,
    seq,
    statements,
    variables,
)
from ...tile_ir.float32 import (
    COMPENSATED_COLUMNS,
    FEWEST_TERMS,
    PART_DTYPE,
    PARTIAL_DEPTH,
    PARTS,
    PRODUCTS,
    SCALE,
    rest_of,
)
from ...tile_ir.mma import ALLOW_TF32, MmaScheme, mma_verdict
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
    zeros,
)
from ...tile_ir.program import Program, Uses, mapped_tensors
from ...tile_ir.repack import REPACK, Repack, repacked
from ...tile_ir.tensors import all_of
from .check_sums import checks_after, is_float32_dot
from .fit_operations import WIDTH_OF_EVERY_MMA, round_up
from .inline_tiles import without_dead_tiles

type Parts = list[tirx.Buffer]
type Size = tuple[int, int, int]  # an MMA's rows, columns and depth
type Element = Callable[[ir.Var, ir.Var], ir.Expr]


def split_float32(func: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    program = Program.of(func)
    splitter = _Splitter(program, arch)
    if func.attrs.get(ALLOW_TF32) or not any(map(is_float32_dot, splitter.uses.ops)):
        return func
    body = without_dead_tiles(seq(splitter.block(program.body, set())))
    repacks = [Repack(tensor, tuple(parts)) for tensor, parts in splitter.repacked.items()]
    return replace(program, views=statements([program.views, repacks]), body=body).to_func()


class _Splitter:
    def __init__(self, program: Program, arch: str) -> None:
        self.uses, self.arch = Uses(program.body), arch
        self.unreadable = mapped_tensors(program.body) | program.stored_by(program.body)
        self.repacked: dict[tirx.Buffer, Parts] = {}  # by the tensor that they come from
        self.errors: dict[tirx.Buffer, tirx.Buffer] = {}  # of the totals that are compensated

    def block(self, block: tirx.Stmt, checked: set[tirx.Buffer]) -> Iterator[Code]:
        """`checked` has the totals that a `Recompute` follows, after this block's loop."""
        zeroed: set[tirx.Buffer] = set()
        for are_dots, run in groupby(statements(block), lambda s: is_float32_dot(as_tile_op(s))):
            if are_dots:
                dots = [op for op in map(as_tile_op, run) if isinstance(op, Dot)]
                yield self._dots(dots, checked)
                zeroed -= {dot.result for dot in dots}
                continue
            for stmt in run:
                op = as_tile_op(stmt)
                checks = [] if op else list(checks_after(stmt, zeroed, self.uses, self.unreadable))
                inner = partial(self.block, checked={check.tile for check in checks})
                yield [self._start_errors(check.tile) for check in checks]
                yield stmt if op else map_blocks(stmt, inner), checks
                zeroed -= variables(stmt)
                zeroed |= {op.tile} if isinstance(op, Elementwise) and is_zeros(op) else set()

    def _start_errors(self, total: tirx.Buffer) -> Code:
        if shape(total)[1] > COMPENSATED_COLUMNS:
            return None
        self.errors[total] = errors = tile_like(total)
        return tirx.AllocBuffer(errors), zeros(errors)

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
        yield Recompute(fresh, constant(dot.depth), a, b, tirx.const(dot.depth < FEWEST_TERMS))

        def updated(*at: ir.Var) -> ir.Expr:
            return tirx.if_then_else(dot.accumulate, total[at] + fresh[at], fresh[at])

        yield elementwise(total, updated)

    def _partial_sum(
        self, dot: Dot, first: int, known: dict[object, tuple[Parts, bool]]
    ) -> tuple[Code, Code]:
        """The dots for one slice of K, and the step that adds their sum to the total."""
        code: list[Code] = []
        size = self._mma_size(dot, first)
        keys = ("a", dot.a, dot.transpose_a), ("b", dot.b, dot.transpose_b)
        for key, make in zip(keys, (_parts_of_a, self._parts_of_b), strict=True):
            known[key] = known.get(key) or make(dot, size, first, code)
        (a, transpose_a), (b, transpose_b) = (known[key] for key in keys)
        errors, sums = self.errors.get(dot.result), []
        for products in [PRODUCTS] if errors is None else [PRODUCTS[:-1], PRODUCTS[-1:]]:
            sums.append(fresh := tile_like(dot.result, size[:2]))
            code.append(tirx.AllocBuffer(fresh))
            for number, (i, j) in enumerate(products):
                code.append(Dot(fresh, a[i], b[j], number > 0, transpose_a, transpose_b))
        return code, _added(dot.result, sums, errors)

    def _mma_size(self, dot: Dot, first: int) -> Size:
        """Parts are padded as they are made. `fit_operations` would copy them for each dot."""
        (rows, columns), depth = shape(dot.result), min(PARTIAL_DEPTH, dot.depth - first)
        form = self.arch, MmaScheme(), (PART_DTYPE, PART_DTYPE), (False, False)
        if mma_verdict(*form, columns)[1]:
            columns = round_up(columns, WIDTH_OF_EVERY_MMA)
        unit, _ = mma_verdict(*form, WIDTH_OF_EVERY_MMA)
        return round_up(rows, mma_rows(self.arch)), columns, round_up(depth, unit)

    def _parts_of_b(self, dot: Dot, size: Size, first: int, code: list[Code]) -> tuple[Parts, bool]:
        """The tiles, and whether the dots transpose them."""
        load, (_, columns, depth) = self.uses.writers[dot.b][0], size
        if isinstance(load, Load) and load.copy == REPACK:
            fresh = [repacked(load.tensor, PART_DTYPE) for _ in range(PARTS)]
            tensors = self.repacked.setdefault(load.tensor, fresh)
            parts = [tile_like(dot.b, dtype=PART_DTYPE) for _ in range(PARTS)]
            for tile, tensor in zip(parts, tensors, strict=True):
                code += tirx.AllocBuffer(tile), replace(load, tile=tile, tensor=tensor, copy="tma")
            return parts, dot.transpose_b
        if columns < depth:  # A warp holds whole rows, so more threads share the work this way up.
            return _split(dot.b, dot.transpose_b, (depth, columns), (first, 0), code), False
        return _split(dot.b, not dot.transpose_b, (columns, depth), (0, first), code), True


def _added(total: tirx.Buffer, sums: list[tirx.Buffer], errors: tirx.Buffer | None) -> Code:
    """Add scaled sums to the total, and keep in any `errors` what its rounding has dropped."""

    def onto(start: tirx.Buffer) -> Element:
        return lambda *at: sum((tile[at] * SCALE**-2 for tile in sums), start[at])

    if errors is None:
        return elementwise(total, onto(total))
    term, rounded = tile_like(total), tile_like(total)
    return (
        map(tirx.AllocBuffer, (term, rounded)),
        elementwise(term, onto(errors)),
        elementwise(rounded, lambda *at: total[at] + term[at]),
        elementwise(errors, lambda *at: term[at] - (rounded[at] - total[at])),
        elementwise(total, lambda *at: rounded[at]),
    )


def _slices(dot: Dot) -> range:
    return range(0, dot.depth, PARTIAL_DEPTH)


def _parts_of_a(dot: Dot, size: Size, first: int, code: list[Code]) -> tuple[Parts, bool]:
    return _split(dot.a, dot.transpose_a, size[::2], (0, first), code), False


def _split(
    tile: tirx.Buffer, turned: bool, size: tuple[int, int], start: tuple[int, int], code: list[Code]
) -> Parts:
    """The parts of a rectangle of the tile, or of its transpose, with zeros beyond its edges."""

    def computed(dtype: str, value: Element) -> tirx.Buffer:
        result = tile_like(tile, size, dtype)
        code.append((tirx.AllocBuffer(result), elementwise(result, value)))
        return result

    def scaled(i: ir.Var, j: ir.Var) -> ir.Expr:
        order, place = -1 if turned else 1, (start[0] + i, start[1] + j)
        axes = zip(place, start, size, shape(tile)[::order], strict=True)
        inside = all_of([at < end for at, first, count, end in axes if first + count > end])
        return tirx.if_then_else(inside, tile[place[::order]] * SCALE, tirx.const(0, "float32"))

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
