"""Parts of programs in plain loops, as a user would write them, with no schedule."""

from collections.abc import Callable

from tvm import te, tirx
from tvm.ir import Expr

DTYPE, FP8 = "bfloat16", "float8_e4m3fn"


def f32(value: Expr) -> Expr:
    return value.astype("float32")


def placeholders(dtype: str = DTYPE, **shapes: tuple) -> list[te.Tensor]:
    return [te.placeholder(shape, dtype, name) for name, shape in shapes.items()]


def reduced(reducer: Callable, shape: tuple, over: tuple, term: Callable[..., Expr]) -> te.Tensor:
    """The reduction of `term(*index, *steps)` over axes of the sizes in `over`."""
    steps = [te.reduce_axis((0, size), "r") for size in over]
    return te.compute(shape, lambda *i: reducer(term(*i, *(r.var for r in steps)), steps), "total")


def rounded(shape: tuple, element: Callable[..., Expr], name: str = "Y") -> te.Tensor:
    return te.compute(shape, lambda *index: element(*index).astype(DTYPE), name)


def contraction(
    m: int, n: int, k: int, term: Callable[..., Expr], name: str = "total"
) -> te.Tensor:
    """The sum of `term(i, j, r)` over `r`."""
    r = te.reduce_axis((0, k), "r")
    return te.compute((m, n), lambda i, j: te.sum(term(i, j, r.var), r), name)


def linear(x: te.Tensor, w: te.Tensor, name: str = "total") -> te.Tensor:
    (m, k), n = x.shape, w.shape[0]
    return contraction(m, n, k, lambda i, j, r: f32(x[i, r]) * f32(w[j, r]), name)


def function(
    inputs: list[te.Tensor],
    total: te.Tensor,
    epilogue: Callable[..., Expr] = lambda value, *index: value,
    dtype: str = DTYPE,
) -> tirx.PrimFunc:
    """The function whose output is `epilogue(total[index], *index)`, rounded once."""
    y = te.compute(total.shape, lambda *index: epilogue(total[index], *index).astype(dtype), "Y")
    return te.create_prim_func([*inputs, y])


def product(m: int | Expr | None, n: int, k: int, dtype: str = DTYPE) -> tirx.PrimFunc:
    """`X @ W.T`. With no `m`, that is symbolic."""
    x, w = placeholders(dtype, X=(tirx.Var("m", "int32") if m is None else m, k), W=(n, k))
    return function([x, w], linear(x, w), dtype=dtype)


def block_scaled(m: int | Expr, n: int, k: int) -> tirx.PrimFunc:
    """`A @ B.T` in fp8, with 1 x 128 scales on A and 128 x 128 on B."""
    a, b = placeholders(FP8, A=(m, k), B=(n, k))
    sa, sb = placeholders("float32", SA=(m, k // 128), SB=(n // 128, k // 128))

    def term(i, j, r):
        return f32(a[i, r]) * sa[i, r // 128] * (f32(b[j, r]) * sb[j // 128, r // 128])

    return function([a, b, sa, sb], contraction(m, n, k, term))
