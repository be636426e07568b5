"""Plain programs to compile, random arguments for them, and what NumPy says they compute."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow floats)
import numpy as np
import tvm
from tvm import relax, te, tirx, topi
from tvm.script import tirx as T

# Distinct, so that a confusion of axes shows, and no multiples of a tile.
M, N, K = 72, 136, 88
SIZES = {"m": M, "n": N, "k": K, "batch": 3, "lda": K + 16}


def matmul(
    M,
    N,
    K,
    dtype="bfloat16",
    out_dtype=None,
    trans_a=False,
    trans_b=True,
    batch=(),
    broadcast_b=False,
    epilogue=None,
    index_dtype="int32",
):
    """`C[*batch, M, N] = epilogue(A @ B)`, summed in float32, or in int32 for integers.

    A is `[*batch, M, K]`, or `[*batch, K, M]` with `trans_a`. B is `[*batch, N, K]` with `trans_b`,
    else `[*batch, K, N]`, and has no batch axes with `broadcast_b`. A size that is a string is
    symbolic. `epilogue` maps the sum's expression to another.
    """
    names = [size for size in (M, N, K, *batch) if isinstance(size, str)]
    symbols = {name: tirx.Var(name, index_dtype) for name in names}
    M, N, K, *batch = (
        symbols[size] if size in symbols else tirx.const(size, index_dtype)
        for size in (M, N, K, *batch)
    )
    wide = "int32" if "int" in dtype else "float32"
    out_dtype = out_dtype or ("int32" if "int" in dtype else dtype)

    def of_a(outer, m, k):
        return (*outer, k, m) if trans_a else (*outer, m, k)

    def of_b(outer, n, k):
        return (*(() if broadcast_b else outer), *((n, k) if trans_b else (k, n)))

    A = te.placeholder(of_a(batch, M, K), dtype, "A")
    B = te.placeholder(of_b(batch, N, K), dtype, "B")
    k = te.reduce_axis((0, K), "k")

    def element(*index):
        *outer, i, j = index
        return te.sum(A[of_a(outer, i, k)].astype(wide) * B[of_b(outer, j, k)].astype(wide), k)

    if epilogue is None and out_dtype == wide:
        return te.create_prim_func([A, B, te.compute((*batch, M, N), element, "C")])
    total, finish = te.compute((*batch, M, N), element, "total"), epilogue or (lambda x: x)
    C = te.compute(total.shape, lambda *i: finish(total[i]).astype(out_dtype), "C")
    return te.create_prim_func([A, B, C])


def arguments(func, sizes=SIZES, seed=0):
    """A random array or scalar for each parameter, outputs too. `sizes` binds symbols by name."""
    rng = np.random.default_rng(seed)

    def concrete(expr):
        used = tirx.analysis.undefined_vars(expr)
        closed = expr
        for var in used:
            closed = tirx.Let(var, tirx.const(sizes[var.name], var.ty), closed)
        return int(tvm.sym.Analyzer().simplify(closed))

    def random(shape, dtype):
        if "int" in dtype:
            return rng.integers(0 if dtype.startswith("u") else -100, 100, shape).astype(dtype)
        return np.asarray(rng.uniform(-1, 1, shape)).astype(dtype)

    def argument(param):
        if not tirx.is_buffer_var(param):
            return sizes[param.name] if param.name in sizes else random((), str(param.ty)).item()
        shape, strides = (list(map(concrete, exprs)) for exprs in (param.shape, param.strides))
        if not strides:
            return random(shape, str(param.dtype))
        memory = random(max(np.multiply(shape, strides)), str(param.dtype))
        return np.lib.stride_tricks.as_strided(memory, shape, np.multiply(strides, memory.itemsize))

    return [argument(param) for param in func.params]


@dataclass(frozen=True)
class Spelling:
    """`build(dtype)` gives a function whose last parameters are its outputs."""

    build: Callable
    reference: Callable

    def expected(self, args):
        """The outputs in float64, from the arguments as they are before the call."""
        results = self.reference(*(np.array(arg).astype(np.float64) for arg in args))
        return results if isinstance(results, tuple) else (results,)


SPELLINGS = {}


def spelling(reference):
    def register(build):
        SPELLINGS[build.__name__] = Spelling(build, reference)
        return build

    return register


def linear(a, b, *_):
    return a @ b.T


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def f32(expr):
    return expr.astype("float32")


def placeholders(dtype, **shapes):
    return [te.placeholder(shape, dtype, name) for name, shape in shapes.items()]


def from_relax(build, dtype, *shapes):
    """`build(*inputs)`, legalised and fused into one function as a FuseOps group is."""
    inputs = [relax.Var(f"x{i}", relax.TensorType(s, dtype)) for i, s in enumerate(shapes)]
    arguments = [relax.Var(x.name, x.ty) for x in inputs]
    builder = relax.BlockBuilder()
    with builder.function("group", inputs, attrs={"Primitive": True}, private=True):
        with builder.dataflow():
            output = builder.emit_output(build(*inputs))
        group = builder.emit_func_output(output)
    with builder.function("main", arguments):
        builder.emit_func_output(group(*arguments))
    module = relax.transform.FuseTIR()(relax.transform.LegalizeOps()(builder.get()))
    return module["group"].with_attr("global_symbol", "main")


@spelling(linear)
def block_with_init(dtype="float16"):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((N, K), dtype), C: T.Buffer((M, N), dtype)):
        for i, j, k in T.grid(M, N, K):
            with T.sblock("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.cast(0, dtype)
                C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vj, vk]

    return main


@spelling(linear)
def zeroed_in_the_nest(dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((N, K), dtype), C: T.Buffer((M, N))):
        for j, i in T.grid(N, M):
            C[i, j] = 0.0
            for k in range(K):
                C[i, j] = f32(B[j, k]) * f32(A[i, k]) + C[i, j]

    return main


@spelling(lambda a, b, c: a.T @ b)
def zeroed_by_an_earlier_nest(dtype="float16"):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((K, M), dtype), B: T.Buffer((K, N), dtype), C: T.Buffer((M, N))):
        for j, i in T.grid(N, M):
            C[i, j] = 0.0
        for k, i, j in T.grid(K, M, N):
            C[i, j] += f32(A[k, i] * B[k, j])

    return main


@spelling(lambda a, b, c: a @ b)
def zeroed_when_k_is_zero(dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((K, N), dtype), C: T.Buffer((M, N), dtype)):
        for i, k, j in T.grid(M, K, N):
            if k == 0:
                C[i, j] = T.cast(0, dtype)
            C[i, j] += A[i, k] * B[k, j]

    return main


@spelling(linear)
def first_product_assigned(dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((N, K), dtype), C: T.Buffer((M, N), dtype)):
        for i, j, k in T.grid(M, N, K):
            if k == 0:
                C[i, j] = A[i, k] * B[j, k]
            else:
                C[i, j] += A[i, k] * B[j, k]

    return main


@spelling(lambda a, b, bias, c: gelu(a @ b.T + bias))
def scalar_accumulator_and_gelu(dtype="float16"):
    @T.prim_func
    def main(
        A: T.Buffer((M, K), dtype),
        B: T.Buffer((N, K), dtype),
        bias: T.Buffer((N,), dtype),
        C: T.Buffer((M, N), dtype),
    ):
        for i, j in T.grid(M, N):
            total = T.float32(0)
            for k in range(K):
                a: T.let = f32(A[i, k])
                b = f32(B[j, k])
                total = total + a * b
            x = total + f32(bias[j])
            C[i, j] = T.cast(0.5 * x * (1.0 + T.erf(x * 0.7071067811865476)), dtype)

    return main


@spelling(linear)
def tiled_by_hand(dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((N, K), dtype), C: T.Buffer((M, N), dtype)):
        tile = T.alloc_buffer((8, 4), "float32")
        for io, jo in T.grid(M // 8, N // 4):
            for ii, ji in T.grid(8, 4):
                tile[ii, ji] = 0.0
            for ko in range(0, K, 8):
                for ii, ki, ji in T.grid(8, 8, 4):
                    row = io * 8 + ii
                    tile[ii, ji] += f32(A[row, ko + ki]) * f32(B[jo * 4 + ji, ko + ki])
            for ji, ii in T.grid(4, 8):
                C[io * 8 + ii, jo * 4 + ji] = T.cast(tile[ii, ji], dtype)

    return main


@spelling(lambda a, b, c: np.maximum(a.reshape(M, K) @ b.reshape(N, K).T, 0).ravel())
def flat_buffers(dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((M * K,), dtype), B: T.Buffer((N * K,), dtype), C: T.Buffer((M * N,))):
        for x in range(M * N):
            C[x] = 0.0
        for i, j, k in T.grid(M, N, K):
            C[i * N + j] += f32(A[i * K + k]) * f32(B[j * K + k])
        for x in range(M * N):
            C[x] = T.max(C[x], 0.0)

    return main


@spelling(linear)
def symbolic_sizes_and_stride(dtype="float16"):
    @T.prim_func
    def main(a: T.handle, b: T.handle, c: T.handle):
        m, n, k, lda = T.int64(), T.int64(), T.int64(), T.int64()
        A = T.match_buffer(a, (m, k), dtype, strides=(lda, 1))
        B = T.match_buffer(b, (n, k), dtype)
        C = T.match_buffer(c, (m, n), "float32")
        for i, j in T.grid(m, n):
            C[i, j] = 0.0
            for r in range(k):
                C[i, j] += f32(A[i, r]) * f32(B[j, r])

    return main


@spelling(lambda a, b, c: np.hstack([c[:, :16], a[8:, 16:] @ b.T]))
def slices_at_an_offset(dtype="float16"):
    @T.prim_func
    def main(
        A: T.Buffer((M + 8, K + 16), dtype),
        B: T.Buffer((N, K), dtype, strides=(K + 8, 1)),
        C: T.Buffer((M, N + 16)),
    ):
        for i in range(M):
            for j in range(16, N + 16):
                C[i, j] = 0.0
                for k in range(K):
                    C[i, j] += f32(A[i + 8, k + 16]) * f32(B[j - 16, k])

    return main


@spelling(lambda a, b, c: c + a @ b.T)
def added_to_the_output(dtype="float16"):
    @T.prim_func
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((N, K), dtype), C: T.Buffer((M, N))):
        for i, j, k in T.grid(M, N, K):
            C[i, j] += f32(A[i, k]) * f32(B[j, k])

    return main


@spelling(lambda a, b, alpha, beta, c: alpha * a @ b.T + beta * c)
def alpha_and_beta(dtype="float16"):
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), dtype),
        B: T.Buffer((N, K), dtype),
        alpha: T.float32,
        beta: T.Buffer((1,)),
        C: T.Buffer((M, N)),
    ):
        for i, j, k in T.grid(M, N, K):
            with T.sblock("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = beta[0] * C[vi, vj]
                C[vi, vj] += alpha * f32(A[vi, vk]) * f32(B[vj, vk])

    return main


@spelling(lambda a, b, rows, bias, c: np.tril(bias + rows[:, None] * (a @ b.T)))
def row_scale_and_causal_mask(dtype="float16"):
    @T.prim_func
    def main(
        A: T.Buffer((M, K), dtype),
        B: T.Buffer((N, K), dtype),
        rows: T.Buffer((M,)),
        bias: T.Buffer((N,)),
        C: T.Buffer((M, N)),
    ):
        for i, j in T.grid(M, N):
            C[i, j] = bias[j]
            for k in range(K):
                C[i, j] += f32(A[i, k]) * rows[i] * f32(B[j, k])
            if j > i:
                C[i, j] = 0.0

    return main


@spelling(lambda a1, b1, a2, b2, c: a1 @ b1.T - a2 @ b2.T)
def two_products_in_one_loop(dtype="float16"):
    @T.prim_func
    def main(
        A1: T.Buffer((M, K), dtype),
        B1: T.Buffer((N, K), dtype),
        A2: T.Buffer((M, K), dtype),
        B2: T.Buffer((N, K), dtype),
        C: T.Buffer((M, N), dtype),
    ):
        for i, j in T.grid(M, N):
            C[i, j] = T.cast(0, dtype)
            for k in range(K):
                C[i, j] += A1[i, k] * B1[j, k]
                C[i, j] -= B2[j, k] * A2[i, k]

    return main


@spelling(lambda x, gate, up, y: (x @ gate.T) / (1 + np.exp(-x @ gate.T)) * (x @ up.T))
def swiglu(dtype="float16"):
    x, gate, up = placeholders(dtype, x=(M, K), gate=(N, K), up=(N, K))
    g, u = (topi.nn.dense(x, weight, out_dtype="float32") for weight in (gate, up))
    return te.create_prim_func([x, gate, up, (g * topi.sigmoid(g) * u).astype(dtype)])


@spelling(lambda a, b, c, d: (a @ b.T, np.maximum(b @ a.T, 0)))
def two_outputs(dtype="float16"):
    a, b = placeholders(dtype, a=(M, K), b=(N, K))
    c = topi.nn.dense(a, b, out_dtype="float32")
    return te.create_prim_func([a, b, c, topi.transpose(topi.nn.relu(c)).astype(dtype)])


@spelling(lambda a, b, c: a.T @ b.T)
def topi_matmul(dtype="float16"):
    a, b = placeholders(dtype, a=(K, M), b=(N, K))
    return te.create_prim_func([a, b, topi.matmul(a, b, transp_a=True, transp_b=True)])


@spelling(lambda a, b, bias, residual, c: a @ b.T + bias + residual)
def topi_dense_with_bias_and_residual(dtype="float16"):
    a, b, bias, residual = placeholders(dtype, a=(M, K), b=(N, K), bias=(N,), residual=(M, N))
    return te.create_prim_func([a, b, bias, residual, topi.nn.dense(a, b, bias) + residual])


@spelling(lambda a, b, c: a @ b.swapaxes(1, 2))
def topi_batch_matmul(dtype="float16"):
    a, b = placeholders(dtype, a=(3, M, K), b=(3, N, K))
    return te.create_prim_func([a, b, topi.nn.batch_matmul(a, b, out_dtype="float32")])


@spelling(lambda a, b, scale, c: scale * a.reshape(M, K) @ b)
def reshaped_transposed_and_widened_operands(dtype="float16"):
    a, b, scale = placeholders(dtype, a=(M // 8, 8, K // 8, 8), b=(K, N), scale=())
    c = topi.nn.dense(f32(topi.reshape(a, (M, K))), topi.transpose(f32(b)))
    return te.create_prim_func([a, b, scale, c * f32(scale)])


@spelling(linear)
def one_row(dtype="float16"):
    return matmul(1, N, K, dtype)


@spelling(lambda a, b, c: a @ b)
def relax_matrix_vector(dtype="float16"):
    return from_relax(relax.op.matmul, dtype, (M, K), (K,))


@spelling(lambda a, b, c: a @ b)
def relax_broadcast_batches(dtype="float16"):
    return from_relax(relax.op.matmul, dtype, (2, 1, M, K), (3, K, N))


@spelling(lambda x, w, bias, y: gelu(x @ w.T + bias))
def relax_linear_and_gelu(dtype="float16"):
    def build(x, w, bias):
        return relax.op.nn.gelu(relax.op.linear(x, w, bias))

    return from_relax(build, dtype, (2, tirx.Var("m", "int64"), K), (N, K), (N,))
