"""Elementwise steps and row reductions, on the elements that each consumer thread holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import tvm_ffi
from tvm import ir, sym, tirx

from ...backend.cuda.warps import STRIP_ROWS
from ...ir.assertion import fail_assertion
from ...ir.build import Code, constant, identity, local, ptx_result, unrolled, when
from ...ir.operation import Operation, as_operation
from ...ir.rewrite import collect, operations, simplify, substitute, variables
from ...tile_ir.ops import (
    COMBINERS,
    Elementwise,
    Exp2,
    Reciprocal,
    Reduce,
    Require,
    is_tile,
    shape,
    tiles_in,
)
from ..layouts import FragmentLayout
from .memory import (
    PAIR_TYPES,
    GlobalMemory,
    from_lane,
    halves_of,
    pack_pair,
    read_shared,
    shared_element,
    write_shared,
)
from .mma import TensorCores
from .quotients import Take, divisions, quotients
from .subtile import Subtile, every_subtile

type Walk = Callable[[Callable[[Subtile], Code]], Code]  # runs its argument for each subtile


class WideProduct(Operation):
    """Of two uint32s. Unless it is one instruction, NVRTC widens all of a hash to 64 bits."""

    result_dtype = "uint64"
    a: ir.Expr
    b: ir.Expr


_INSTRUCTIONS: dict[type, str] = {
    Exp2: "ex2.approx.ftz.f32",
    Reciprocal: "rcp.approx.ftz.f32",
    WideProduct: "mul.wide.u32",
}
_EXACT = 1 << 23  # Integers up to this, and their differences, are exact in float32.
_ROW_LANES = 4  # the neighbouring lanes that hold one row


@dataclass(frozen=True, eq=False)
class ElementReader:
    """Evaluates an expression's reads of tiles and tensors, for one thread's element."""

    cores: TensorCores
    memory: GlobalMemory

    def evaluate(self, expr: ir.Expr, subtile: Subtile, value: ir.Expr) -> tuple[Code, ir.Expr]:
        """Lower `expr` for the thread's value number `value`: code to run, and the result."""
        first: list[Code] = []
        loaded: dict[tvm_ffi.StructuralKey, ir.Expr] = {}

        def read(load: ir.TensorLoad) -> ir.Expr:
            tile = load.source
            if not is_tile(tile):
                return load
            if tile.scope() != "shared":
                held = subtile.row_register if shape(tile)[1] == 1 else subtile.register
                return self.cores.registers[tile][held(value)]
            if (key := tvm_ffi.StructuralKey(load)) not in loaded:
                code, loaded[key] = read_shared(self.address_of(load), tile.dtype)
                first.append(code)
            return loaded[key]

        expr = self.memory.read_all(tvm_ffi.structural_map(expr, (ir.TensorLoad, read)))
        instructions, expr = with_instructions(expr)
        return (first, instructions), expr

    def address_of(self, load: ir.TensorLoad) -> ir.Expr:
        """The shared address of the element that `load` reads.

        Its indices are clamped, since padding or the unused side of a choice may lie outside.
        """
        place = zip(map(self.memory.read_all, load.indices), shape(load.source), strict=True)
        row, column = (tirx.min(tirx.max(constant(at), 0), size - 1) for at, size in place)
        # The swizzle moves 16 bytes at a time. Adding the rest last lets loads share an address.
        chunk, within = column // (count := 128 // max(load.source.dtype.bits, 8)), column % count
        start = shared_element(self.cores.kernel, load.source, row, chunk * count, filling=False)
        return start + constant(within * (16 // count), "uint32")


def with_instructions(
    expr: ir.Expr, read: Callable[[ir.TensorLoad], tuple[Code, ir.Expr]] | None = None
) -> tuple[Code, ir.Expr]:
    """Move calls that need a statement out of `expr`: their code, and what is left.

    `read` does the same for an element of a tile in shared memory.
    """
    code: list[Code] = []

    def issue(call: ir.Call, mutator: tvm_ffi.StructuralMutator) -> ir.Expr:
        op = as_operation(call := mutator.default_mutate(call))
        if isinstance(op, Require):
            code.append(when(tirx.Not(op.holds), fail_assertion(op.reason)))
            return constant(0, op.result_dtype)
        if (name := _INSTRUCTIONS.get(type(op))) is None:
            return call
        instruction, result = ptx_result("result", str(call.ty), name, *call.args)
        code.append(instruction)
        return result

    def bind(let: tirx.Let, mutator: tvm_ffi.StructuralMutator) -> ir.Expr:
        """Turn a `Let` into a statement, since a moved call may use its variable.

        That is a new one, as a block may hold the `Let` of several elements.
        """
        own = ir.Var(let.var.name, let.var.ty)
        code.append(tirx.Bind(own, mutator.mutate(let.value)))
        return mutator.mutate(substitute(let.body, {let.var: own}))

    def load(element: ir.TensorLoad, mutator: tvm_ffi.StructuralMutator) -> ir.Expr:
        element = mutator.default_mutate(element)
        if not (read and is_tile(element.source)):
            return element
        instruction, result = read(element)
        code.append(instruction)
        return result

    if operations(expr, (*_INSTRUCTIONS, Require)) or (read and tiles_in(expr)):
        edits = [(tirx.Let, bind), (ir.Call, issue), (ir.TensorLoad, load)]
        expr = tvm_ffi.structural_mutate(expr, edits)
    return code, expr


def compute_subtile(
    op: Elementwise, number: ir.Var, elements: ElementReader, subtile: Subtile
) -> Iterator[Code]:
    """Run an elementwise step on one subtile, into registers or shared memory.

    In the step's formula, `number` stands for that of the thread's value.
    """
    cores, packed = elements.cores, op.tile.scope() == "packed"
    # One instruction rounds a pair, in a quarter of the time that a single value takes.
    rounded = isinstance(op.value, tirx.Cast) and (packed or _rounds_to_halves(op))
    formula = op.value.value if rounded else op.value
    while by_rows := [x for x in divisions([formula]) if _is_by_rows(x, op)]:
        operands = partial(_operands, by_rows[0], op, number, elements, subtile)
        code, values = quotients(subtile.values, operands)
        formula = _replaced(formula, by_rows[0], values[number])
        yield code
    unpacked = local("unpacked", formula.ty.dtype, subtile.values)

    def compute(value: ir.Expr, row: ir.Expr, column: ir.Expr) -> Code:
        element = _with_float_columns(formula, op, column, value)
        element = substitute(element, op.at(row, column) | {number: value})
        first, result = elements.evaluate(element, subtile, value)
        inside = subtile.layout.holds(row, column)
        if op.tile.scope() == "shared":
            address = shared_element(cores.kernel, op.tile, row, column, filling=True)
            return first, when(inside, write_shared(address, result))
        if not isinstance(inside, tirx.IntImm):
            result = tirx.if_then_else(inside, result, tirx.const(0, result.ty.dtype))
        if packed or rounded:
            return first, tirx.BufferStore(unpacked, result, [value])
        return first, tirx.BufferStore(cores.registers[op.tile], result, [subtile.register(value)])

    def pack(pair: ir.Expr) -> Iterator[Code]:
        registers, word = cores.registers[op.tile], local("pair", "uint32")
        target = registers[subtile.register(0) // 2 + pair] if packed else word[0]
        yield None if packed else tirx.AllocBuffer(word)
        yield pack_pair(target, unpacked[2 * pair], unpacked[2 * pair + 1], op.tile.dtype)
        for i, half in enumerate(() if packed else halves_of(word[0], op.tile.dtype)):
            yield tirx.BufferStore(registers, half, [subtile.register(2 * pair + i)])

    yield tirx.AllocBuffer(unpacked) if packed or rounded else None, subtile.for_each_value(compute)
    yield unrolled(subtile.values // 2, pack, "pair") if packed or rounded else None
    yield cores.write(op.tile, subtile) if packed else None


def _with_float_columns(
    formula: ir.Expr, op: Elementwise, column: ir.Expr, value: ir.Expr
) -> ir.Expr:
    """Convert a small function of the column once, and add a constant for each of the values."""

    def converted(cast: tirx.Cast) -> ir.Expr:
        is_index = str(cast.value.ty) == "int32" and not collect(cast.value, ir.TensorLoad)
        if not (is_index and str(cast.ty) == "float32" and isinstance(value, ir.Var)):
            return cast
        analyzer = sym.Analyzer()
        analyzer.bind(op.column, ir.Range(0, shape(op.tile)[1]))
        index = analyzer.simplify(cast.value)
        bound = analyzer.const_int_bound(index)
        if variables(index) != {op.column} or max(-bound.min_value, bound.max_value) > _EXACT:
            return cast
        own = substitute(index, {op.column: column.astype(op.column.ty)})
        first = substitute(own, {value: constant(0)})
        return tirx.Cast(cast.ty, first) + tirx.Cast(cast.ty, simplify(own - first))

    return tvm_ffi.structural_map(formula, (tirx.Cast, converted))


def _is_by_rows(division: tirx.Div, op: Elementwise) -> bool:
    used = variables([division.b])
    return shape(op.tile)[1] > 1 and op.row in used and op.column not in used


def _operands(
    division: tirx.Div,
    op: Elementwise,
    number: ir.Var,
    elements: ElementReader,
    subtile: Subtile,
    take: Take,
) -> Code:
    def of(value: ir.Expr, row: ir.Expr, column: ir.Expr) -> Code:
        both = substitute(ir.Tuple([division.a, division.b]), op.at(row, column) | {number: value})
        code, operands = elements.evaluate(both, subtile, value)
        return code, take(value, operands.fields, subtile.layout.holds(row, column))

    return subtile.for_each_value(of)


def _replaced(formula: ir.Expr, old: tirx.Div, new: ir.Expr) -> ir.Expr:
    return tvm_ffi.structural_map(
        formula, (tirx.Div, lambda x: new if tvm_ffi.structural_equal(x, old) else x)
    )


def _rounds_to_halves(cast: Elementwise) -> bool:
    is_held = cast.tile.scope() == "fragment" and str(cast.tile.dtype) in PAIR_TYPES
    return is_held and str(cast.value.value.ty) == "float32"


def reduce_rows(op: Reduce, cores: TensorCores, walk: Walk | None = None) -> Code:
    """Reduce each row: a thread combines its own values, then its lanes do (`shfl.sync`).

    `walk` is the loop over subtiles, if it has other work to do as well.
    """
    layout = FragmentLayout(cores.kernel, *shape(op.source))
    source, result = cores.registers[op.source], cores.registers[op.tile]
    combine, dtype = COMBINERS[op.combine], str(op.tile.dtype)

    def gather(subtile: Subtile) -> Code:
        def take(value: ir.Expr) -> Code:
            at, column = subtile.row_register(value), subtile.place(cores.kernel.lane, value)[1]
            taken = combine(result[at], source[subtile.register(value)])
            return when(layout.holds(constant(0), column), tirx.BufferStore(result, taken, [at]))

        return cores.read(op.source, subtile), unrolled(subtile.values, take)

    def share(at: ir.Expr) -> Iterator[Code]:
        across = [1, 2] if layout.columns > 1 else []
        for distance in across + [_ROW_LANES * rows for rows in (1, 2, 4) if rows < op.fold]:
            code, other = from_lane(result[at], "bfly", distance)
            yield code, tirx.BufferStore(result, combine(result[at], other), [at])

    def gather_and_share(subtile: Subtile) -> Code:
        """End each strip at once, or ptxas keeps all the terms in registers to the walk's end."""
        is_last = subtile.column + subtile.width == layout.padded_columns
        return gather(subtile), when(is_last, unrolled(2, lambda i: share(subtile.strip * 2 + i)))

    def join_halves(strip: ir.Expr) -> Code:
        upper, lower = strip * 2, strip * 2 + 1
        joined = tirx.BufferStore(result, combine(result[upper], result[lower]), [upper])
        return joined, tirx.BufferStore(result, result[upper], [lower])

    rows = layout.strips * 2
    return (
        unrolled(rows, lambda at: tirx.BufferStore(result, identity(combine, dtype), [at])),
        walk(gather_and_share)
        if walk
        else (every_subtile(layout, 16, gather), unrolled(rows, share)),
        unrolled(layout.strips, join_halves) if op.fold == STRIP_ROWS else None,
    )


def reduce_blocks(op: Reduce, cores: TensorCores, block: Subtile) -> Iterator[Code]:
    """Reduce each row of one block of columns, and give every element its row's result."""
    source = cores.registers[op.source]
    combine, rows = COMBINERS[op.combine], local("rows", op.tile.dtype, 2)

    def take(row: ir.Expr | int, value: ir.Expr) -> Code:
        return tirx.BufferStore(rows, combine(rows[row], value), [row])

    yield tirx.AllocBuffer(rows)
    yield [tirx.BufferStore(rows, identity(combine, str(rows.dtype)), [row]) for row in (0, 1)]
    yield unrolled(block.values, lambda value: take(value // 2 % 2, source[block.register(value)]))
    for distance, row in product(range(1, _ROW_LANES // 2 + 1), (0, 1)):
        code, other = from_lane(rows[row], "bfly", distance)
        yield code, take(row, other)
    yield _spread(rows, cores.registers[op.tile], block)


def compute_block(op: Elementwise, elements: ElementReader, block: Subtile) -> Iterator[Code]:
    """Run a step that is constant along each row of the block, once for each row."""
    rows = local("rows", op.tile.dtype, 2)
    yield tirx.AllocBuffer(rows)
    for row in (0, 1):
        value = constant(2 * row)
        place = op.at(*block.place(elements.cores.kernel.lane, value))
        first, result = elements.evaluate(substitute(op.value, place), block, value)
        yield first, tirx.BufferStore(rows, result, [row])
    yield _spread(rows, elements.cores.registers[op.tile], block)


def _spread(rows: tirx.Buffer, registers: tirx.Buffer, block: Subtile) -> Code:
    """Copy each row's value to all its registers in the block, which costs no instruction."""
    return unrolled(
        block.values,
        lambda value: tirx.BufferStore(registers, rows[value // 2 % 2], [block.register(value)]),
    )
