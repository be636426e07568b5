"""Writes the kernel that fills a launch's repacked operands, ahead of the kernel that loads them.

Each thread makes one 32-bit word in each of a few rows. It reads an element at a time, so a source
may have any address and strides, and a warp's reads and writes are each one run of a row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tvm import ir, tirx

from ..ir import Code, constant, divide, local, ptx, simplify, unrolled, when
from ..ir.build import after_previous_kernel
from ..ir.powers import next_power_of_2
from ..ir.rewrite import operations
from ..tile_ir import float32
from ..tile_ir.copies import digits
from ..tile_ir.repack import Repack
from ..transform.kernel import Kernel, defined_id, scope_id
from ..transform.lower_tiles.memory import GlobalMemory, halves_of, pack, pack_pair

_THREADS = 256
_ROWS_A_THREAD = 8  # whose loads are all in flight at once, as DRAM's latency needs
_WORD_BITS = 32


def repack_kernel(kernel: Kernel) -> Code:
    """One launch for all of the kernel's repacks, which follow each other in its grid."""
    memory = GlobalMemory(kernel)
    jobs = [_Job(op, memory) for op in operations(kernel.host, Repack)]
    if not jobs:
        return None
    total = end = simplify(sum(job.ctas for job in jobs))
    ids = scope_id("cta", total, "kernel", "cta"), scope_id("thread", _THREADS, "cta", "thread")
    cta, thread = map(defined_id, ids)
    body: Code = None
    for job in reversed(jobs):
        start = simplify(end - job.ctas)
        body, end = when(body is None or cta < end, job.code(cta - start, thread), body), start
    chain = after_previous_kernel() if kernel.plan.dependent_launch else None
    device = ids, memory.declarations, chain, body
    return when(simplify(total > 0), kernel.with_device(device).region())


@dataclass(frozen=True, eq=False)
class _Job:
    """One repack, cut into a rectangle of words for each CTA."""

    op: Repack
    memory: GlobalMemory

    @property
    def values_a_word(self) -> int:
        return int(_WORD_BITS // self.op.copies[0].dtype.bits)

    @cached_property
    def words_a_row(self) -> ir.Expr:
        return simplify(constant(tirx.ceildiv(self.op.source.shape[-1], self.values_a_word)))

    @property
    def width(self) -> int:
        words = self.words_a_row.value if isinstance(self.words_a_row, tirx.IntImm) else _THREADS
        return min(_THREADS, next_power_of_2(int(words)))

    @property
    def height(self) -> int:
        return _THREADS // self.width * _ROWS_A_THREAD

    @cached_property
    def grid(self) -> list[ir.Expr]:
        *batch, rows, _ = map(constant, self.op.source.shape)
        return [*batch, tirx.ceildiv(rows, self.height), tirx.ceildiv(self.words_a_row, self.width)]

    @property
    def ctas(self) -> ir.Expr:
        return prod(self.grid)

    def code(self, cta: ir.Expr, thread: ir.Expr) -> Iterator[Code]:
        source, count = self.op.source, self.values_a_word
        *batch, top, left = places = [tirx.Var("place", "int32") for _ in self.grid]
        yield map(tirx.Bind, places, digits(cta, self.grid))
        down, across = divide(thread, self.width)
        rows, columns = map(constant, source.shape[-2:])
        column = (left * self.width + across) * count
        bits = local("bits", f"uint{source.dtype.bits}", _ROWS_A_THREAD * count)

        def row(i: ir.Expr) -> ir.Expr:
            return top * self.height + i * (_THREADS // self.width) + down

        def read(i: ir.Expr) -> Iterator[Code]:
            """A place beyond an edge reads the edge, which needs no branch."""
            for j in range(count):
                at = *batch, tirx.min(row(i), rows - 1), tirx.min(column + j, columns - 1)
                address = self.memory.pointer(source[at])
                yield ptx(f"ld.global.b{source.dtype.bits}", bits[i * count + j], address)

        def write(i: ir.Expr) -> Code:
            code, words = self._words([bits[i * count + j] for j in range(count)])
            places = (self.memory.pointer(copy[*batch, row(i), column]) for copy in self.op.copies)
            stores = [ptx("st.global.b32", *pair) for pair in zip(places, words, strict=True)]
            return code, when(row(i) < rows, stores)

        copy = unrolled(_ROWS_A_THREAD, read), unrolled(_ROWS_A_THREAD, write)
        yield when(column < columns, [tirx.AllocBuffer(bits), copy])

    def _words(self, bits: list[ir.Expr]) -> tuple[Code, list[ir.Expr]]:
        """Code, and then a word for each copy."""
        if len(self.op.copies) == 1:
            return None, [pack(bits)]
        words, rests = local("words", "uint32", float32.PARTS), local("rests", "float32", 2)
        code: list[Code] = [tirx.AllocBuffer(words), tirx.AllocBuffer(rests)]
        values = [tirx.reinterpret("float32", x) * float32.SCALE for x in bits]
        for part in range(float32.PARTS):
            code += [tirx.BufferStore(rests, value, [i]) for i, value in enumerate(values)]
            code.append(pack_pair(words[part], rests[0], rests[1], float32.PART_DTYPE))
            halves = halves_of(words[part], float32.PART_DTYPE)
            values = [float32.rest_of(rests[i], half) for i, half in enumerate(halves)]
        return code, [words[part] for part in range(float32.PARTS)]
