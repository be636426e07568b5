"""Loads and computes 16-bit values two to a register, as when decoding an MMA's A operand."""

from collections.abc import Iterator

import tvm_ffi
from tvm import ir, sym, tirx

from ...ir.build import Code, constant, local, ptx_result, unrolled
from ...ir.rewrite import simplify, substitute
from ...tile_ir.ops import Elementwise, is_tile
from .elements import ElementReader
from .memory import PAIR_TYPES, halves_of, pack, pack_pair
from .nibbles import nibbles_of
from .subtile import Subtile
from .wide_reads import load_matrices, words_for

type Computed = tuple[Code, ir.Expr]  # code to run first, and a value

_AND_XOR = 0x6A  # lop3's table for a & b ^ c
_ARITHMETIC = {tirx.Add: "add", tirx.Sub: "sub", tirx.Mul: "mul"}
# The bits and the value of the float whose last place is 1. It can hold integers below that value.
_MAGIC_FLOATS = {"bfloat16": (0x4300, 2**7), "float16": (0x6400, 2**10)}


def read_matrices(op: Elementwise, elements: ElementReader, subtile: Subtile) -> Iterator[Code]:
    """Copy a subtile from shared memory, by `ldmatrix`."""
    registers, words = elements.cores.registers[op.tile], words_for(subtile)

    def move(pair: ir.Expr) -> Code:
        if op.tile.scope() == "packed":
            return tirx.BufferStore(registers, words[pair], [subtile.register(0) // 2 + pair])
        halves = enumerate(halves_of(words[pair], op.tile.dtype))
        return [tirx.BufferStore(registers, x, [subtile.register(2 * pair + i)]) for i, x in halves]

    yield tirx.AllocBuffer(words)
    yield load_matrices(words, op, op.value, elements, subtile, elements.cores.kernel.lane)
    yield unrolled(subtile.values // 2, move, "pair")
    if op.tile.scope() == "packed":
        yield elements.cores.write(op.tile, subtile)


def compute_pairs(op: Elementwise, elements: ElementReader, subtile: Subtile) -> Iterator[Code]:
    """Run a step for two neighbouring columns at once, with `f16x2` or `bf16x2` arithmetic."""
    cores, half = elements.cores, tirx.Var("half", "int32")
    # Where both values come from one stored element, their loads are then the same.
    both = ir.Tuple([substitute(op.value, {op.column: half * 2 + i}) for i in (0, 1)])
    both = tvm_ffi.structural_map(both, (ir.TensorLoad, _with_simple_indices))

    def compute(pair: ir.Expr) -> Iterator[Code]:
        row, column = subtile.place(cores.kernel.lane, pair * 2)
        place = {op.row: row, half: column // 2}
        first, values = elements.evaluate(substitute(both, place), subtile, pair * 2)
        code, word = _as_word(*values.fields)
        yield first, code
        yield tirx.BufferStore(cores.registers[op.tile], word, [subtile.register(0) // 2 + pair])

    yield unrolled(subtile.values // 2, compute, "pair")
    yield cores.write(op.tile, subtile)


def _with_simple_indices(load: ir.TensorLoad) -> ir.Expr:
    return load.source[tuple(map(simplify, load.indices))] if is_tile(load.source) else load


def _as_word(low: ir.Expr, high: ir.Expr) -> Computed:
    """Compute two expressions of one form in one register, with paired instructions if any."""
    if name := _ARITHMETIC.get(type(low)):
        return _combined(name, str(low.ty), _as_word(low.a, high.a), _as_word(low.b, high.b))
    if isinstance(low, tirx.Select) and isinstance(low.true_value, (*_ARITHMETIC, tirx.Cast)):
        make, chosen = _as_word(low.true_value, high.true_value)
        mask = pack([tirx.Select(x.condition, 0xFFFF, 0).astype("uint16") for x in (low, high)])
        return make, chosen & mask | pack([low.false_value, high.false_value]) & ~mask
    if isinstance(low, tirx.Cast):
        return _converted(low.value, high.value, str(low.ty))
    return None, pack([low, high])


def _converted(low: ir.Expr, high: ir.Expr, dtype: str) -> Computed:
    """Convert two values to a pair of 16-bit floats.

    A small integer is put in the fraction of a magic float, which is then subtracted. That is far
    quicker than `cvt`.
    """
    bits, base = _MAGIC_FLOATS[dtype]

    def both(half: int) -> ir.Expr:
        return constant(half * 0x10001, "uint32")

    def less(counted: Computed, least: int) -> Computed:
        return _combined("sub", dtype, counted, (None, both(bits - least)))

    if "int" in str(low.ty):
        if nibbles := nibbles_of(low, high):
            spread, magic = constant(nibbles.byte, "uint32") * 0x1001, both(bits | nibbles.flipped)
            select = ptx_result("counted", "uint32", "lop3.b32", spread, both(15), magic, _AND_XOR)
            return less(select, nibbles.least)
        least, most = _range(low, high)
        if most - least < base:
            a, b = (constant(constant(x) - least, "uint32") for x in (low, high))
            return less((None, a | b << constant(16, "uint32") | both(bits)), least)
        terms = (low.a, low.b, high.a, high.b) if isinstance(low, tirx.Sub) else ()
        if terms and max(map(abs, _range(*terms))) <= base * 2:
            parts = _converted(low.a, high.a, dtype), _converted(low.b, high.b, dtype)
            return _combined("sub", dtype, *parts)  # a zero point, which is converted but once
    word = local("pair", "uint32")
    return (tirx.AllocBuffer(word), pack_pair(word[0], low, high, dtype)), word[0]


def _range(*integers: ir.Expr) -> tuple[int, int]:
    """The least and the greatest value that the integers can take, widened to include zero."""
    bounds = list(map(sym.Analyzer().const_int_bound, integers))
    return min(0, *(x.min_value for x in bounds)), max(0, *(x.max_value for x in bounds))


def _combined(name: str, dtype: str, a: Computed, b: Computed) -> Computed:
    code, word = ptx_result("pair", "uint32", f"{name}.rn.{PAIR_TYPES[dtype]}", a[1], b[1])
    return (a[0], b[0], code), word
