"""wgmma: consumers issue their own MMAs, into their own registers."""

from collections.abc import Iterator
from functools import partial

from tvm import ir, tirx
from tvm.script import tirx as T

from ...backend.cuda import hardware
from ...ir import Code, as_operation, map_blocks, ptx, seq, statements, unrolled, when
from ...tile.ops import Dot, as_tile_op, shape, tile_ops
from ..channels import PassTurn, Release, Wait
from ..layouts import FragmentLayout
from .mma import TensorCores

_PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "s8",
    "uint8": "u8",
}
# The compiler cannot see that a wait is what makes a result's registers valid, and may read early.
_SETTLE = """
__forceinline__ __device__ void settle_{dtype}({c_type}& value) {{
  asm volatile("" : "+{constraint}"(value) : : "memory");
}}
"""
_SETTLE_FORMS = {"float32": ("float", "f"), "int32": ("int", "r")}


class Hopper(TensorCores):
    def prepare(self, device: list[tirx.Stmt]) -> Code:
        return self._await_dots(seq(device))

    def issue(self, op: Dot, steps: int) -> Code:
        layout = FragmentLayout(self.kernel, *shape(op.result))
        depth, a, b, d = self.depth(op), str(op.a.dtype), str(op.b.dtype), str(op.result.dtype)
        majors = op.transpose_a, not op.transpose_b
        hardware.check_wgmma(d, a, b, layout.columns, *majors)
        name = f"wgmma.mma_async.sync.aligned.m64n{layout.columns}k{depth}"
        name += f".{'s32' if d == 'int32' else 'f32'}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
        signs = [] if d == "int32" else [1, 1]
        transposes = [int(major) for major in majors] if op.a.dtype.bits == 16 else []
        registers, count = self.registers[op.result], layout.strip_values

        def mma(step: ir.Expr, block: ir.Expr) -> Code:
            return ptx(
                name,
                *(registers[block * count + i] for i in range(count)),
                self.matrix(op.a, layout.block(block) * layout.block_rows, step * depth),
                self.matrix(op.b, 0, step * depth),
                tirx.any(op.accumulate, step > 0),
                *signs,
                *transposes,
            )

        group = unrolled(steps, lambda k: unrolled(layout.blocks, partial(mma, k), "block"), "step")
        return ptx("wgmma.fence.sync.aligned"), group, ptx("wgmma.commit_group.sync.aligned")

    def read(self, tile: tirx.Buffer, strip: ir.Expr, column: ir.Expr, width: int) -> Code:
        return None

    def _await_dots(self, block: tirx.Stmt) -> Iterator[Code]:
        """Leave each group of dots running for as long as nothing needs its result or its slots."""
        owed: list[Code] = []
        for stmt in statements(block):
            op = as_operation(stmt)
            if isinstance(op, Release) and owed:
                owed.append(stmt)
                continue
            if not isinstance(op, PassTurn):
                yield owed
                owed = []
            if isinstance(op, Dot):
                yield stmt
                owed = [self._finish([op])]
            elif isinstance(stmt, tirx.For) and _only_feeds_dots(stmt.body):
                loop, owed = self._overlap_iterations(stmt)
                yield loop
            else:
                yield stmt if as_tile_op(stmt) else map_blocks(stmt, self._await_dots)
        yield owed

    def _overlap_iterations(self, loop: tirx.For) -> tuple[Code, list[Code]]:
        """Keep one iteration's dots running under the next, which then frees their slots."""
        body = statements(loop.body)
        dots = [stmt for stmt in body if isinstance(as_operation(stmt), Dot)]
        releases = [op for op in map(as_operation, body) if isinstance(op, Release)]
        overlapped = (
            [stmt for stmt in body if not isinstance(as_operation(stmt), Dot | Release)],
            dots,
            ptx("wgmma.wait_group.sync.aligned", len(dots)),
            when(loop.loop_var > loop.min, [Release(op.channel, previous=True) for op in releases]),
        )
        finish = self._finish([op for op in tile_ops(loop) if isinstance(op, Dot)])
        return map_blocks(loop, lambda _: overlapped), [finish, when(loop.extent > 0, releases)]

    def _finish(self, dots: list[Dot]) -> Iterator[Code]:
        yield ptx("wgmma.wait_group.sync.aligned", 0)
        for result in dict.fromkeys(dot.result for dot in dots):
            yield _settle(self.registers[result])


def _only_feeds_dots(block: tirx.Stmt) -> bool:
    """Whether the block has dots, and otherwise only takes and frees their operands."""
    ops = [as_operation(stmt) for stmt in statements(block)]
    return any(isinstance(op, Dot) for op in ops) and all(
        isinstance(op, Dot | Wait | Release) for op in ops
    )


def _settle(registers: tirx.Buffer) -> Code:
    dtype = str(registers.dtype)
    c_type, constraint = _SETTLE_FORMS[dtype]
    source = _SETTLE.format(dtype=dtype, c_type=c_type, constraint=constraint)
    return unrolled(
        int(registers.shape[0]),
        lambda i: T.cuda.func_call(f"settle_{dtype}", registers[i], source_code=source),
    )
