"""Programs for the fallback, each with its inputs and the result that NumPy gives."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tvm
from format_programs import mixed_matmul, scaled_matmul, sparse_matmul
from tvm import te, tirx, topi
from tvm.script import ir as I
from tvm.script import tirx as T

from tvm_tirx import formats

RNG = np.random.default_rng(0)


def random(shape, dtype="float32"):
    """Small integers: their sums are exact in fp32, and soon inexact in 16 bits."""
    return RNG.integers(0 if "u" in dtype else -3, 5, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


@dataclass
class Case:
    """A program, its inputs, and from them the expected value of its last argument."""

    program: object
    inputs: list
    expect: Callable
    tolerance: float = 0.0
    in_place: bool = False

    def check(self, lib, device):
        expected = self.expect(*self.inputs)
        poison = [] if self.in_place else [np.full(expected.shape, 77).astype(expected.dtype)]
        args = [to_device(value, device) for value in [*self.inputs, *poison]]
        lib["main"](*args)
        result = from_device(args[-1], expected.dtype)
        np.testing.assert_allclose(wide(result), wide(expected), self.tolerance, self.tolerance)


def bits_of(dtype):
    return tvm.DataType(str(dtype)).bits


def to_device(value, device):
    """Packs narrow types from the low bits up, as DLPack says."""
    if not isinstance(value, np.ndarray):
        return value
    if bits_of(value.dtype) >= 8:
        return tvm.runtime.tensor(value, device)
    bits = np.unpackbits(value.reshape(-1, 1).view(np.uint8), 1, bits_of(value.dtype), "little")
    packed = np.packbits(bits, bitorder="little")
    tensor = tvm.runtime.empty(value.shape, str(value.dtype), device)
    copy = tvm.get_global_func("runtime.TVMTensorCopyFromBytes")
    copy(tensor, ctypes.c_void_p(packed.ctypes.data), packed.size)
    return tensor


def from_device(tensor, dtype):
    if bits_of(dtype) >= 8:
        return tensor.numpy().view(dtype)
    count, width = int(np.prod(tensor.shape)), bits_of(dtype)
    packed = np.empty(-(-count * width // 8), np.uint8)
    copy = tvm.get_global_func("runtime.TVMTensorCopyToBytes")
    copy(tensor, ctypes.c_void_p(packed.ctypes.data), packed.size)
    bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
    return np.packbits(bits, 1, "little").view(dtype).reshape(tensor.shape)


def computed(inputs, compute, expect, tolerance=0.0, shapes=None):
    shapes = shapes or [array.shape for array in inputs]
    tensors = [te.placeholder(shape, str(a.dtype)) for shape, a in zip(shapes, inputs, strict=True)]
    return Case(te.create_prim_func([*tensors, compute(*tensors)]), inputs, expect, tolerance)


def product(a, b, dtype, term=lambda x, y: x * y):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(
        (a.shape[0], b.shape[0]),
        lambda i, j: te.sum(term(a[i, k].astype(dtype), b[j, k].astype(dtype)), k),
    )


def matmul(m, n, k, dtype, sum_dtype="float32", symbolic=""):
    inputs = [random((m, k), dtype), random((n, k), dtype)]
    m, n, k = (
        tirx.Var(name, "int64") if name in symbolic else size
        for name, size in zip("mnk", (m, n, k), strict=True)
    )
    return computed(
        inputs,
        lambda a, b: product(a, b, sum_dtype),
        lambda a, b: (wide(a) @ wide(b).T).astype(sum_dtype),
        shapes=[(m, k), (n, k)],
    )


def linear_erf(m):
    def compute(a, b, bias):
        total = product(a, b, "float32")
        return te.compute(
            total.shape, lambda i, j: te.erf((total[i, j] / 512).astype("bfloat16") + bias[j])
        )

    def expect(a, b, bias):

        scaled = (wide(a) @ wide(b).T / 512).astype("bfloat16") + bias
        return np.vectorize(math.erf)(wide(scaled)).astype("bfloat16")

    inputs = [random(shape, "bfloat16") for shape in [(37, 511), (21, 511), (21,)]]
    return computed(inputs, compute, expect, 0.01, [(m, 511), (21, 511), (21,)])


def sum_of_sums():
    return computed(
        [random((20, 9)), random((11, 9))],
        lambda a, b: product(a, b, "float32", lambda x, y: (x + 1) * (y + 1)),
        lambda a, b: (a + 1) @ (b + 1).T,
    )


def transposed_epilogue():
    return computed(
        [random((40, 19)), random((70, 19))],
        lambda a, b: topi.transpose(product(a, b, "float32")) + 1.0,
        lambda a, b: b @ a.T + 1,
    )


def two_products():
    return computed(
        [random((20, 9)), random((11, 9)), random((13, 11))],
        lambda a, b, c: product(product(a, b, "float32"), c, "float32"),
        lambda a, b, c: a @ b.T @ c.T,
    )


def softmax():
    def expect(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    return computed([random((5, 301))], topi.nn.softmax, expect, 1e-5)


def reduction(shape, axis, dtype):
    return computed(
        [random(shape, dtype)],
        lambda x: topi.sum(x, axis),
        lambda x: np.asarray(wide(x).sum(axis)).astype(dtype),
    )


def half_maths():
    def compute(x):
        return te.compute(x.shape, lambda i: tirx.sinh(x[i]) * tirx.log1p(tirx.abs(x[i])))

    return computed([random(70, "float16")], compute, lambda x: np.sinh(x) * np.log1p(abs(x)), 2e-3)


def infinities(dtype):
    def compute(x):
        low, nan = (tirx.const(value, dtype) for value in (-math.inf, math.nan))
        return te.compute(x.shape, lambda i: tirx.Select(i < 3, low, tirx.Select(i > 6, nan, x[i])))

    def expect(x):
        return np.array([-np.inf] * 3 + [*wide(x[3:7])] + [np.nan] * 3).astype(dtype)

    return computed([random(10, dtype)], compute, expect)


def every_code(dtype):
    codes = np.arange(2 ** bits_of(dtype), dtype=np.uint8).view(dtype)
    return computed([codes], lambda x: topi.cast(x, "float32"), lambda x: x.astype("float32"))


def rounding_to(dtype):
    """Every value, every tie and its two neighbours, and overflow, which saturates."""
    values = np.arange(2 ** bits_of(dtype), dtype=np.uint8).view(dtype).astype("float32")
    finite, top = np.unique(values[np.isfinite(values)]), float(ml_dtypes.finfo(dtype).max)
    ties = (finite[1:] + finite[:-1]) / 2
    near = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
    inputs = np.concatenate([values, ties, *near, [1e30, -np.inf]]).astype("float32")
    return computed(
        [np.stack([inputs] * 4, 1)],
        lambda x: topi.cast(x, dtype),
        lambda x: np.clip(x, -top, top).astype(dtype),
    )


def fp8_arithmetic():
    inputs = [random(40, "float8_e4m3fn") for _ in range(2)]
    return computed(inputs, lambda a, b: (a * b) * a + b, lambda a, b: (a * b) * a + b)


def sum_outermost():
    @T.prim_func
    def main(
        A: T.Buffer((19, 511), "bfloat16"),
        B: T.Buffer((511, 23), "bfloat16"),
        C: T.Buffer((19, 23), "bfloat16"),
    ):
        for i in range(19):
            for j in range(23):
                C[i, j] = T.bfloat16(0)
            for k, j in T.grid(511, 23):
                C[i, j] = A[i, k] * B[k, j] + C[i, j]

    inputs = [random((19, 511), "bfloat16"), random((511, 23), "bfloat16")]
    return Case(main, inputs, lambda a, b: (wide(a) @ wide(b)).astype("bfloat16"))


def shared_scalar():
    @T.prim_func
    def main(A: T.Buffer((30, 7000), "float16"), scale: T.float32, C: T.Buffer((30,), "float32")):
        total: T.float16 = T.float16(0)
        for i in range(30):
            row: T.let = 29 - i
            C[row] = T.float32(1)
            total = T.float16(0)
            for k in range(7000):
                total = total + A[row, k]
            C[row] = C[row] + T.Cast("float32", total) * scale

    def expect(a, scale):
        return 1 + wide(a).sum(1).astype("float16").astype("float32") * scale

    return Case(main, [random((30, 7000), "float16"), 0.5], expect)


def guarded_tiles():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((50, 900), "bfloat16"), C: T.Buffer((50,), "bfloat16")):
        for outer, k, inner in T.grid(4, 900, 16):
            if outer * 16 + inner < 50:
                C[outer * 16 + inner] = C[outer * 16 + inner] + A[outer * 16 + inner, k]

    inputs = [random((50, 900), "bfloat16"), random(50, "bfloat16")]
    return Case(main, inputs, lambda a, c: (wide(a).sum(1) + wide(c)).astype("bfloat16"), 0, True)


def scan(as_blocks):
    @T.prim_func
    def loops(A: T.Buffer((9, 300), "int32")):
        for i in range(9):
            for j in range(1, 300):
                A[i, j] = A[i, j] + A[i, j - 1]

    @T.prim_func(s_tir=True)
    def blocks(A: T.Buffer((9, 300), "int32")):
        for i, j in T.grid(9, 299):
            with T.sblock("wrongly_called_spatial"):
                vi, vj = T.axis.remap("SS", [i, j])
                A[vi, vj + 1] = A[vi, vj + 1] + A[vi, vj]

    program = blocks if as_blocks else loops
    return Case(program, [random((9, 300), "int32")], lambda a: a.cumsum(1, "int32"), 0, True)


def running_scalar():
    @T.prim_func
    def main(A: T.Buffer((40,), "float32"), C: T.Buffer((40,), "float32")):
        total: T.float32 = T.float32(0)
        for i in range(40):
            total = total + A[i]
            C[i] = total

    return Case(main, [random(40)], np.cumsum)


def overlapping_writes():
    @T.prim_func
    def main(C: T.Buffer((26,), "int32")):
        for i, j in T.grid(12, 4):
            C[i * 2 + j] = i

    return Case(main, [], lambda: np.minimum(np.arange(26, dtype="int32") // 2, 11))


def histogram():
    @T.prim_func
    def main(A: T.Buffer((500,), "uint8"), C: T.Buffer((5,), "int32")):
        for i in range(5):
            C[i] = 0
        for i in range(500):
            C[T.Cast("int32", A[i])] = C[T.Cast("int32", A[i])] + 1

    return Case(main, [random(500, "uint8")], lambda a: np.bincount(a).astype("int32"))


def time_steps():
    @T.prim_func
    def main(steps: T.int32, A: T.Buffer((300,), "int32")):
        previous = T.alloc_local((300,), "int32")
        for _ in range(steps):
            for i in range(300):
                previous[i] = A[i]
            for i in range(300):
                A[i] = previous[i] + previous[(i + 1) % 300]

    def expect(steps, a):
        return a if steps == 0 else expect(steps - 1, a + np.roll(a, -1))

    return Case(main, [3, random(300, "int32")], expect, 0, True)


def shift_through_a_view():
    @T.prim_func
    def main(A: T.Buffer((300,), "int32")):
        shifted = T.decl_buffer((299,), "int32", data=A.data, elem_offset=1)
        for i in range(299):
            shifted[i] = A[i]

    return Case(main, [np.arange(1, 301, dtype="int32")], np.ones_like, 0, True)


def two_views_of_a_temporary():
    @T.prim_func
    def main(A: T.Buffer((300,), "int32")):
        T.func_attr({"tirx.noalias": True})
        scratch = T.alloc_buffer((300,), "int32")
        behind = T.decl_buffer((299,), "int32", data=scratch.data)
        ahead = T.decl_buffer((299,), "int32", data=scratch.data, elem_offset=1)
        for i in range(300):
            scratch[i] = A[i]
        for i in range(299):
            ahead[i] = ahead[i] + behind[i]
        for i in range(300):
            A[i] = scratch[i]

    return Case(main, [random(300, "int32")], lambda a: a.cumsum(dtype="int32"), 0, True)


def narrow_view(stored, viewed):
    """The odd columns of a flat tensor, from its second row on."""
    count = 48 * bits_of(viewed) // bits_of(stored)

    @T.prim_func
    def main(A: T.Buffer((count,), stored), C: T.Buffer((5, 4), "float32")):
        odd = T.decl_buffer((5, 4), viewed, data=A.data, strides=(8, 2), elem_offset=9)
        for i, j in T.grid(5, 4):
            C[i, j] = T.Cast("float32", odd[i, j])

    values = random((6, 8), viewed)
    memory = values if stored == viewed else formats.pack(values)
    return Case(main, [memory.ravel()], lambda _: values[1:, 1::2].astype("float32"))


def narrow_ramp():
    """No load keeps TVM's simplifier away from the conversion."""

    @T.prim_func
    def main(C: T.Buffer((24,), FP4)):
        for i in range(24):
            C[i] = T.Cast(FP4, T.Cast("float32", i - 12) * 0.5)

    return Case(main, [], lambda: ((np.arange(24) - 12) * 0.5).astype(FP4))


def view_of_a_narrow_temporary():
    @T.prim_func
    def main(A: T.Buffer((48,), "float32"), C: T.Buffer((5, 4), "float32")):
        rounded = T.alloc_buffer((48,), "float8_e4m3fn")
        odd = T.decl_buffer((5, 4), rounded.dtype, data=rounded.data, strides=(8, 2), elem_offset=9)
        for i in range(48):
            rounded[i] = T.Cast("float8_e4m3fn", A[i])
        for i, j in T.grid(5, 4):
            C[i, j] = T.Cast("float32", odd[i, j])

    return Case(main, [random(48)], lambda a: a.reshape(6, 8)[1:, 1::2])


def value_read_before_a_loop():
    @T.prim_func
    def main(A: T.Buffer((300,), "int32")):
        first: T.let = A[0]
        for i in range(300):
            A[i] = A[i] - first

    return Case(main, [np.arange(5, 305, dtype="int32")], lambda a: a - 5, 0, True)


def dynamic_scratch_row():
    @T.prim_func
    def main(a: T.handle, c: T.handle):
        n = T.int32()
        A, C = T.match_buffer(a, (6, n), "int32"), T.match_buffer(c, (6, n), "int32")
        for i in range(6):
            row = T.alloc_buffer((n,), "int32")
            for j in range(n):
                row[j] = A[i, j]
            for j in range(n):
                C[i, j] = row[n - 1 - j]

    return Case(main, [random((6, 33), "int32")], lambda a: a[:, ::-1])


def already_scheduled():
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((4, 64), "float32"), C: T.Buffer((4, 64), "float32")):
        for i in T.thread_binding(4, "blockIdx.x"):
            for j in T.thread_binding(64, "threadIdx.x"):
                C[i, j] = A[i, j] * T.float32(2)

    return Case(main, [random((4, 64))], lambda a: a * 2)


def private_functions():
    @I.ir_module
    class Module:
        @T.prim_func(private=True, s_tir=True)
        def square(x: T.float32) -> T.float32:
            return x * x

        @T.prim_func(private=True, s_tir=True)
        def fourth_power(x: T.float32) -> T.float32:
            return Module.square(Module.square(x))

        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((300,), "float32"), C: T.Buffer((300,), "float32")):
            for i in range(300):
                C[i] = Module.fourth_power(A[i])

    return Case(Module, [random(300)], lambda a: a**4)


def private_procedure():
    @I.ir_module
    class Module:
        @T.prim_func(private=True, s_tir=True)
        def double(data: T.handle("int32"), n: T.int32):
            X = T.decl_buffer((n,), "int32", data=data)
            for i in range(n):
                X[i] = X[i] * 2

        @T.prim_func(s_tir=True)
        def main(A: T.Buffer((40,), "int32")):
            for i in range(40):
                A[i] = A[i] + 1
            Module.double(A.data, 40)

    return Case(Module, [random(40, "int32")], lambda a: (a + 1) * 2, 0, True)


def block_scaled(dtypes, scale_dtype, block, b_rows=1, tiled=False, m=133, k=160):
    """Blocks of many sizes, quantised as a user would."""
    values, scales, exact = [], [], []
    for rows, height, dtype in zip((133, 21), (1, b_rows), dtypes, strict=True):
        sizes = 2.0 ** RNG.integers(-4, 3, (rows, -(-k // block))).repeat(block, 1)[:, :k]
        x = RNG.standard_normal((rows, k)) * sizes
        narrow, scale = formats.quantise(x, dtype, (height, block), scale_dtype)
        values.append(narrow)
        scales.append(formats.tile_scales(scale) if tiled else scale)
        exact.append(wide(formats.dequantise(narrow, scale, (height, block))))
    program = scaled_matmul(m, 21, k, *dtypes, scale_dtype, block, b_rows=b_rows, tiled=tiled)
    return Case(program, values + scales, lambda *_: np.float32(exact[0] @ exact[1].T), 1e-4)


def mixed(a_dtype, b_dtype, out_dtype, scaling=None):
    inputs = [random((70, 9), a_dtype), random((17, 70), b_dtype)]
    inputs += [random(rows if scaling == "row" else 1) + 4 for rows in (9, 17) if scaling]

    def expect(a, b, scale_a=1, scale_b=1):
        return (wide(a).T @ wide(b).T * np.outer(scale_a, scale_b)).astype(out_dtype)

    program = mixed_matmul(9, 17, 70, a_dtype, b_dtype, out_dtype, scaling, trans_a=True)
    return Case(program, inputs, expect)


def sparse(dtype, side, dense_k_major, out_dtype):
    kept = RNG.permuted(np.tile([0, 0, 1, 1], (9, 18, 1)), axis=2).reshape(9, 72)
    matrix, dense = (random((9, 72)) * kept).astype(dtype), random((17, 72), dtype)
    exact = (wide(matrix) @ wide(dense).T).astype(out_dtype)
    exact = exact if side == "a" else exact.T
    inputs = [*formats.compress_2_4(matrix), dense if dense_k_major else dense.T.copy()]
    program = sparse_matmul(*exact.shape, 72, dtype, side, dense_k_major, out_dtype)
    return Case(program, inputs, lambda *_: exact)


E4M3, E5M2, E8M0, FP4 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"
FP6 = ("float6_e2m3fn", "float6_e3m2fn")
NARROW_FLOATS = [
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
]
CASES = {
    "fp32": lambda: matmul(45, 67, 29, "float32"),
    "int8": lambda: matmul(33, 70, 100, "int8", "int32"),
    "fp64": lambda: matmul(9, 17, 20, "float64", "float64", "m"),
    "fp16": lambda: matmul(128, 128, 128, "float16"),
    "bf16_sum": lambda: matmul(33, 17, 511, "bfloat16", "bfloat16"),
    "fp16_sum_symbolic": lambda: matmul(5, 17, 9001, "float16", "float16", "mnk"),
    "one_row": lambda: matmul(1, 40, 511, "bfloat16"),
    "fp8": lambda: matmul(9, 17, 70, "float8_e4m3fn"),
    "fp4": lambda: matmul(9, 17, 33, "float4_e2m1fn", symbolic="m"),
    "int4": lambda: matmul(9, 17, 32, "int4", "int32"),
    "no_rows": lambda: matmul(0, 8, 8, "float32"),
    "no_rows_symbolic": lambda: matmul(0, 8, 8, "float32", symbolic="m"),
    "empty_sum": lambda: matmul(5, 8, 0, "float32"),
    "empty_sum_symbolic": lambda: matmul(5, 8, 0, "float16", "float16", "k"),
    "epilogue": lambda: linear_erf(37),
    "epilogue_symbolic": lambda: linear_erf(tirx.Var("m", "int32")),
    "sum_that_padding_would_change": sum_of_sums,
    "transposed_epilogue": transposed_epilogue,
    "two_products": two_products,
    "softmax": softmax,
    "row_sums": lambda: reduction((7, 1001), 1, "bfloat16"),
    "column_sums": lambda: reduction((1001, 7), 0, "float32"),
    "total": lambda: reduction((31, 33), None, "int32"),
    "half_maths": half_maths,
    "fp16_infinities": lambda: infinities("float16"),
    "bf16_infinities": lambda: infinities("bfloat16"),
    **{f"from_{dtype}": lambda dtype=dtype: every_code(dtype) for dtype in NARROW_FLOATS},
    **{f"to_{dtype}": lambda dtype=dtype: rounding_to(dtype) for dtype in NARROW_FLOATS},
    "from_float8_e8m0fnu": lambda: every_code("float8_e8m0fnu"),
    "fp4_ramp": narrow_ramp,
    "fp8_arithmetic": fp8_arithmetic,
    "mxfp8": lambda: block_scaled((E4M3, E5M2), E8M0, 32, tiled=True),
    "mxfp6": lambda: block_scaled(FP6, E8M0, 32, k=100),
    "mxfp4": lambda: block_scaled((FP4, FP4), E8M0, 32, tiled=True, m="m"),
    "mxfp8_by_mxfp4": lambda: block_scaled((E4M3, FP4), E8M0, 32),
    "nvfp4": lambda: block_scaled((FP4, FP4), E4M3, 16, tiled=True),
    "fp8_in_blocks": lambda: block_scaled((E4M3, E4M3), "float32", 128, b_rows=16),
    "int8_in_blocks": lambda: block_scaled(("int8", "int8"), "float32", 32),
    "fp8_scaled_by_row": lambda: mixed(E4M3, E5M2, "bfloat16", "row"),
    "fp6_by_fp4": lambda: mixed(FP6[0], FP4, "float32", "tensor"),
    "uint8_by_int8": lambda: mixed("uint8", "int8", "int32"),
    "sparse_bf16": lambda: sparse("bfloat16", "a", True, "bfloat16"),
    "sparse_fp8": lambda: sparse(E4M3, "b", False, "float32"),
    "sparse_int8": lambda: sparse("int8", "a", False, "int32"),
    "sum_outermost": sum_outermost,
    "shared_scalar": shared_scalar,
    "guarded_tiles": guarded_tiles,
    "scan": lambda: scan(False),
    "scan_in_blocks": lambda: scan(True),
    "running_scalar": running_scalar,
    "overlapping_writes": overlapping_writes,
    "histogram": histogram,
    "time_steps": time_steps,
    "shift_through_a_view": shift_through_a_view,
    "two_views_of_a_temporary": two_views_of_a_temporary,
    "fp8_view": lambda: narrow_view(E4M3, E4M3),
    "fp4_view_of_bytes": lambda: narrow_view("uint8", FP4),
    "view_of_a_narrow_temporary": view_of_a_narrow_temporary,
    "value_read_before_a_loop": value_read_before_a_loop,
    "dynamic_scratch_row": dynamic_scratch_row,
    "already_scheduled": already_scheduled,
    "private_functions": private_functions,
    "private_procedure": private_procedure,
}
