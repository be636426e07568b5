"""Loads and computes 16-bit values two to a register, as when decoding an MMA's A operand."""

from collections.abc import Iterator, Sequence

from tvm import ir, sym, tirx

from ...ir.build import Code, constant, local, ptx_result, unrolled
from ...ir.rewrite import op_name, substitute
from ...tile_ir.ops import Elementwise
from .bits import ZERO, Bits, assembled, bits_of_number, traced
from .elements import ElementReader
from .memory import PAIR_TYPES, halves_of, pack, pack_pair
from .shared_reads import SharedReads
from .subtile import Subtile
from .wide_reads import load_matrices, words_for

type Computed = tuple[Code, ir.Expr]  # code to run first, and a value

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
    reads, registers = SharedReads(op, elements, subtile), elements.cores.registers[op.tile]
    runs = [ir.Tuple([reads.formula(run, i) for i in (0, 1)]) for run in range(subtile.width // 8)]

    def compute(lower: ir.Expr) -> Iterator[Code]:
        for run, both in enumerate(runs):
            pair, place = 2 * run + lower, {op.row: reads.row(lower), reads.lower: lower}
            first, values = elements.evaluate(substitute(both, place), subtile, pair * 2)
            code, word = _as_word(*values.fields)
            yield first, code, tirx.BufferStore(registers, word, [subtile.register(0) // 2 + pair])

    yield reads.code(), unrolled(2, compute, "lower")
    yield elements.cores.write(op.tile, subtile)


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
    is_bits = op_name(low) == "tirx.reinterpret" and isinstance(low.args[0], tirx.Cast)
    moved = is_bits and assembled(traced(low.args[0]) + traced(high.args[0]))
    return moved or (None, pack([low, high]))


def _converted(low: ir.Expr, high: ir.Expr, dtype: str) -> Computed:
    """Convert two values to a pair of 16-bit floats.

    A small integer is put in the fraction of a magic float, which is then subtracted. That is far
    quicker than `cvt`. A zero point goes into the one that is subtracted.
    """
    if "int" in str(low.ty):
        forms: list[tuple[Sequence[ir.Expr], ...]] = [((low, high), (constant(0),) * 2)]
        if isinstance(low, tirx.Sub):
            forms.insert(0, ((low.a, high.a), (low.b, high.b)))
        if -_MAGIC_FLOATS[dtype][1] < (least := _range(low, high)[0]) < 0:
            forms.append(([constant(x) - least for x in (low, high)], (constant(-least),) * 2))
        for terms, zeros in forms:
            if counted := _counted(terms, zeros, dtype):
                return _combined("sub", dtype, *counted)
        parts = (low.a, low.b, high.a, high.b) if isinstance(low, tirx.Sub) else ()
        if parts and max(map(abs, _range(*parts))) <= _MAGIC_FLOATS[dtype][1] * 2:
            both = _converted(low.a, high.a, dtype), _converted(low.b, high.b, dtype)
            return _combined("sub", dtype, *both)  # a zero point, which is converted but once
    word = local("pair", "uint32")
    return (tirx.AllocBuffer(word), pack_pair(word[0], low, high, dtype)), word[0]


def _counted(
    terms: Sequence[ir.Expr], zeros: Sequence[ir.Expr], dtype: str
) -> tuple[Computed, Computed] | None:
    """Two pairs of magic floats that differ by `terms - zeros`, if those are small enough.

    A field that can keep its place in its byte does, in a smaller float, and so shares a shift.
    """
    magic, base = _MAGIC_FLOATS[dtype]
    width, fields = base.bit_length() - 1, list[Bits]()
    for term, zero in zip(map(traced, terms), map(traced, zeros), strict=True):
        if term[-1] != ZERO and set(zero) == {ZERO}:  # A signed field counts from its least value.
            sign = max((at + 1 for at, bit in enumerate(term) if bit != term[-1]), default=0)
            term, zero = [*term[:sign], term[-1].inverse()], bits_of_number(2**sign, sign + 1)
        fields += term, zero
    used = max((at + 1 for bits in fields for at, bit in enumerate(bits) if bit != ZERO), default=0)
    if used > width:
        return None
    place = own if used + (own := fields[0][0].place % 8) <= width else 0
    exponent = bits_of_number(magic - (place << width), 16)[width:]
    halves = [([ZERO] * place + bits + [ZERO] * width)[:width] + exponent for bits in fields]
    a, b = assembled(halves[0] + halves[2]), assembled(halves[1] + halves[3])
    return (a, b) if a and b else None


def _range(*integers: ir.Expr) -> tuple[int, int]:
    """The least and the greatest value that the integers can take, widened to include zero."""
    bounds = list(map(sym.Analyzer().const_int_bound, integers))
    return min(0, *(x.min_value for x in bounds)), max(0, *(x.max_value for x in bounds))


def _combined(name: str, dtype: str, a: Computed, b: Computed) -> Computed:
    code, word = ptx_result("pair", "uint32", f"{name}.rn.{PAIR_TYPES[dtype]}", a[1], b[1])
    return (a[0], b[0], code), word
