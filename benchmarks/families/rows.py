"""Row kernels and elementwise kernels from plain maths, in bf16."""

import torch
from torch.nn import functional
from tvm import te, tirx
from tvm.script import tirx as T

from ..cases import Case, kind, normal
from ..contenders import kernel, pytorch, relax
from ..programs import DTYPE, f32, reduced, rounded


def _rows_and_columns(draw, multiple=8):
    columns = draw.size(64, 32768, multiple)
    return max(draw.size(1 << 16, 1 << 26) // columns, 1), columns


def _images(draw):
    channels, side = draw.size(32, 512, 32), draw.size(8, 112, 2)
    return max(draw.size(1 << 18, 1 << 26) // (channels * side * side), 1), channels, side


def _heads(draw):
    return draw.size(1, 8), draw.size(16, 4096), draw.size(4, 32, 4), draw.choice([64, 128])


_matrix = kind((8192, 4096), draw=_rows_and_columns)
_image = kind((32, 256, 56), draw=_images)
_head = kind((4, 2048, 32, 128), draw=_heads)


def _case(define, peer, *shapes, roundings=0, inputs=None):
    """`define(*inputs)` gives the output's stage, or a list of them, which Relax is not given."""

    def program():
        tensors = [
            te.placeholder(x.shape, str(x.dtype)[6:], name)
            for x, name in zip(inputs, "XWBCDE", strict=False)
        ]
        outputs = define(*tensors)
        return te.create_prim_func(
            [*tensors, *(outputs if isinstance(outputs, list) else [outputs])]
        )

    inputs = inputs or [normal(*shape) for shape in shapes]
    ours = {"tvm.compile": kernel(program)}
    ours |= {} if roundings is None else {"Relax": relax(peer, roundings)}
    return Case(inputs, peer, ours, pytorch(peer))


def _of_rows(reducer, x, term):
    return reduced(reducer, x.shape[:1], x.shape[1:], term)


def _max_and_sum(x):
    top = _of_rows(te.max, x, lambda i, j: f32(x[i, j]))
    return top, _of_rows(te.sum, x, lambda i, j: te.exp(f32(x[i, j]) - top[i]))


def _standardised(x, mean=True):
    """Each element's distance from its row's mean, or from zero, over the row's deviation."""
    n = x.shape[1]
    total = _of_rows(te.sum, x, lambda i, j: f32(x[i, j]))

    def centred(i, j):
        return f32(x[i, j]) - total[i] / n if mean else f32(x[i, j])

    squares = _of_rows(te.sum, x, lambda i, j: centred(i, j) * centred(i, j))
    factor = te.compute(x.shape[:1], lambda i: te.rsqrt(squares[i] / n + 1e-5), "factor")
    return lambda i, j: centred(i, j) * factor[i], factor


def _wide(function):
    """The function in at least float32, with its results rounded once."""

    def run(*inputs):
        results = function(*(x.float() if x.dtype == torch.bfloat16 else x for x in inputs))
        narrow = [
            x.to(inputs[0].dtype) for x in ([results] if torch.is_tensor(results) else results)
        ]
        return narrow[0] if torch.is_tensor(results) else narrow

    return run


@_matrix
def softmax(m, n):
    def define(x):
        top, total = _max_and_sum(x)
        return rounded((m, n), lambda i, j: te.exp(f32(x[i, j]) - top[i]) / total[i])

    return _case(define, lambda x: x.softmax(-1), (m, n))


@_matrix
def log_softmax(m, n):
    def define(x):
        top, total = _max_and_sum(x)
        return rounded((m, n), lambda i, j: f32(x[i, j]) - top[i] - te.log(total[i]))

    return _case(define, lambda x: x.log_softmax(-1), (m, n))


@_matrix
def column_softmax(m, n):
    def define(x):
        top = reduced(te.max, (n,), (m,), lambda j, i: f32(x[i, j]))
        total = reduced(te.sum, (n,), (m,), lambda j, i: te.exp(f32(x[i, j]) - top[j]))
        return rounded((m, n), lambda i, j: te.exp(f32(x[i, j]) - top[j]) / total[j])

    return _case(define, lambda x: x.softmax(0), (m, n))


@_matrix
def softmax_backward(m, n):
    def define(y, dy):
        inner = _of_rows(te.sum, y, lambda i, j: f32(y[i, j]) * f32(dy[i, j]))
        return rounded((m, n), lambda i, j: f32(y[i, j]) * (f32(dy[i, j]) - inner[i]))

    peer = _wide(lambda y, dy: y * (dy - (y * dy).sum(1, keepdim=True)))
    return _case(define, peer, (m, n), (m, n))


@_matrix
def log_sum_exp(m, n):
    def define(x):
        top, total = _max_and_sum(x)
        return rounded((m,), lambda i: top[i] + te.log(total[i]))

    return _case(define, lambda x: x.logsumexp(1), (m, n), roundings=4)


@_matrix
def cross_entropy(m, n):
    def define(x, target):
        top, total = _max_and_sum(x)
        return rounded((m,), lambda i: top[i] + te.log(total[i]) - f32(x[i, target[i]]))

    def peer(x, target):
        return functional.cross_entropy(x, target, reduction="none")

    return _case(define, peer, inputs=[normal(m, n), torch.randint(n, (m,))], roundings=1)


@_matrix
def rms_norm(m, n):
    def define(x, w):
        value, _ = _standardised(x, mean=False)
        return rounded((m, n), lambda i, j: value(i, j) * f32(w[j]))

    return _case(define, lambda x, w: functional.rms_norm(x, (n,), w, 1e-5), (m, n), (n,))


@_matrix
def add_rms_norm(m, n):
    def define(x, residual, w):
        total = rounded((m, n), lambda i, j: f32(x[i, j]) + f32(residual[i, j]), "sum")
        value, _ = _standardised(total, mean=False)
        return [rounded((m, n), lambda i, j: value(i, j) * f32(w[j])), total]

    def peer(x, residual, w):
        total = (x + residual).bfloat16().to(x.dtype)
        return [functional.rms_norm(total, (n,), w, 1e-5), total]

    return _case(define, peer, (m, n), (m, n), (n,), roundings=None)


@_matrix
def layer_norm(m, n):
    def define(x, w, b):
        value, _ = _standardised(x)
        return rounded((m, n), lambda i, j: value(i, j) * f32(w[j]) + f32(b[j]))

    return _case(define, lambda x, w, b: functional.layer_norm(x, (n,), w, b), (m, n), (n,), (n,))


def _norm_backward(m, n, mean):
    """The gradients of the input and of the weight."""

    def define(x, w, dy):
        value, factor = _standardised(x, mean)
        slope = _of_rows(te.sum, x, lambda i, j: f32(dy[i, j]) * f32(w[j]) * value(i, j))
        level = _of_rows(te.sum, x, lambda i, j: f32(dy[i, j]) * f32(w[j]))
        dw = reduced(te.sum, (n,), (m,), lambda j, i: f32(dy[i, j]) * value(i, j))

        def dx(i, j):
            fitted = value(i, j) * slope[i] + level[i] if mean else value(i, j) * slope[i]
            return (f32(dy[i, j]) * f32(w[j]) - fitted / n) * factor[i]

        return [rounded((m, n), dx), rounded((n,), lambda j: dw[j], "dW")]

    def peer(x, w, dy):
        x = x - x.mean(1, keepdim=True) if mean else x
        factor = (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()
        value, scaled = x * factor, dy * w
        fitted = value * (scaled * value).mean(1, keepdim=True)
        fitted = fitted + scaled.mean(1, keepdim=True) if mean else fitted
        return [(scaled - fitted) * factor, (dy * value).sum(0)]

    return _case(define, _wide(peer), (m, n), (n,), (m, n), roundings=None)


@_matrix
def rms_norm_backward(m, n):
    return _norm_backward(m, n, mean=False)


@_matrix
def layer_norm_backward(m, n):
    return _norm_backward(m, n, mean=True)


@_image
def group_norm(images, channels, side, groups=8):
    def define(x, w):
        members = channels // groups
        over, count = (members, side, side), members * side * side

        def of_groups(term):
            return reduced(
                te.sum, (images, groups), over, lambda b, g, c, *i: term(b, g * members + c, *i)
            )

        total = of_groups(lambda *i: f32(x[i]))

        def centred(b, c, *i):
            return f32(x[b, c, *i]) - total[b, c // members] / count

        squares = of_groups(lambda *i: centred(*i) * centred(*i))

        def element(b, c, *i):
            return centred(b, c, *i) * te.rsqrt(squares[b, c // members] / count + 1e-5) * f32(w[c])

        return rounded(x.shape, element)

    shapes = (images, channels, side, side), (channels,)
    return _case(define, lambda x, w: functional.group_norm(x, groups, w), *shapes)


@_image
def batch_norm(images, channels, side):
    """With the batch's own statistics."""

    def define(x):
        over, count = (images, side, side), images * side * side
        total = reduced(te.sum, (channels,), over, lambda c, b, *i: f32(x[b, c, *i]))

        def centred(b, c, *i):
            return f32(x[b, c, *i]) - total[c] / count

        squares = reduced(
            te.sum, (channels,), over, lambda c, b, *i: centred(b, c, *i) * centred(b, c, *i)
        )
        return rounded(
            x.shape, lambda b, c, *i: centred(b, c, *i) * te.rsqrt(squares[c] / count + 1e-5)
        )

    def peer(x):
        return functional.batch_norm(x, None, None, training=True)

    return _case(define, peer, (images, channels, side, side), roundings=None)


@_matrix
def gate(m, n):
    def define(x, y):
        return rounded((m, n), lambda i, j: f32(x[i, j]) * te.sigmoid(f32(x[i, j])) * f32(y[i, j]))

    return _case(define, lambda x, y: functional.silu(x) * y, (m, n), (m, n), roundings=1)


@_matrix
def halves_gate(m, n):
    def define(x):
        return rounded((m, n), lambda i, j: f32(x[i, j]) * te.sigmoid(f32(x[i, n + j])))

    return _case(define, functional.glu, (m, 2 * n), roundings=2)


@_matrix
def bias_gelu(m, n):
    def define(x, bias):
        def element(i, j):
            value = f32(x[i, j]) + f32(bias[j])
            return 0.5 * value * (1 + te.erf(value * 0.5**0.5))

        return rounded((m, n), element)

    return _case(define, lambda x, bias: functional.gelu(x + bias), (m, n), (n,), roundings=2)


@_head
def rope(batch, length, heads, size):
    def define(x, cos, sin):
        def element(b, i, h, d):
            half = size // 2
            other = tirx.if_then_else(
                d < half, -f32(x[b, i, h, d + half]), f32(x[b, i, h, d - half])
            )
            return f32(x[b, i, h, d]) * f32(cos[i, d]) + other * f32(sin[i, d])

        return rounded(x.shape, element)

    def peer(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    return _case(define, _wide(peer), (batch, length, heads, size), *[(length, size)] * 2)


@_matrix
def transpose(m, n):
    return _case(
        lambda x: rounded((n, m), lambda i, j: x[j, i]), lambda x: x.T.contiguous(), (m, n)
    )


@_head
def heads_first(batch, length, heads, size):
    def define(x):
        return rounded((batch, heads, length, size), lambda b, h, i, d: x[b, i, h, d])

    return _case(define, lambda x: x.transpose(1, 2).contiguous(), (batch, length, heads, size))


@_image
def channels_last(images, channels, side):
    def define(x):
        return rounded((images, side, side, channels), lambda b, i, j, c: x[b, c, i, j])

    return _case(
        define, lambda x: x.permute(0, 2, 3, 1).contiguous(), (images, channels, side, side)
    )


@_matrix
def concatenate(m, n):
    def define(x, y):
        return rounded((m, n + 64), lambda i, j: tirx.if_then_else(j < n, x[i, j], y[i, j - n]))

    return _case(define, lambda x, y: torch.cat([x, y], 1), (m, n), (m, 64))


@_image
def pad(images, channels, side):
    def define(x):
        def element(b, c, i, j):
            is_inside = tirx.all(i >= 1, i <= side, j >= 1, j <= side)
            return tirx.if_then_else(is_inside, x[b, c, i - 1, j - 1], tirx.const(0, DTYPE))

        return rounded((images, channels, side + 2, side + 2), element)

    return _case(define, lambda x: functional.pad(x, [1] * 4), (images, channels, side, side))


@_matrix
def embedding(m, n):
    def define(table, ids):
        return rounded((m, n), lambda i, j: table[ids[i], j])

    inputs = [normal(2 * m, n), torch.randint(2 * m, (m,))]
    return _case(define, lambda table, ids: functional.embedding(ids, table), inputs=inputs)


@_matrix
def column_sum(m, n):
    def define(x):
        total = reduced(te.sum, (n,), (m,), lambda j, i: f32(x[i, j]))
        return rounded((n,), lambda j: total[j])

    return _case(define, lambda x: x.sum(0), (m, n))


@_matrix
def mean_square(m, n):
    def define(x, y):
        def square(_, i, j):
            return (f32(x[i, j]) - f32(y[i, j])) * (f32(x[i, j]) - f32(y[i, j]))

        total = reduced(te.sum, (1,), (m, n), square)
        return rounded((1,), lambda i: total[i] / float(m * n))

    return _case(define, _wide(lambda x, y: (x - y).square().mean().reshape(1)), (m, n), (m, n))


@_matrix
def argmax(m, n):
    def program():
        @T.prim_func
        def main(X: T.Buffer((m, n), DTYPE), Y: T.Buffer((m,), "int64")):
            for i in range(m):
                best = T.float32("-inf")
                Y[i] = 0
                for j in range(n):
                    if f32(X[i, j]) > best:
                        best = f32(X[i, j])
                        Y[i] = j

        return main

    def peer(x):
        return x.argmax(1)

    ours = {"tvm.compile": kernel(program), "Relax": relax(peer)}
    return Case([normal(m, n)], lambda x: peer(x).double(), ours, pytorch(peer), tolerance=0)


@_matrix
def matrix_vector(m, n):
    """In float32."""

    def define(w, x):
        return reduced(te.sum, (m,), (n,), lambda i, j: w[i, j] * x[j])

    return _case(define, torch.mv, inputs=[normal(*x, dtype="float32") for x in ((m, n), (n,))])


@_image
def max_pool(images, channels, side):
    """Of 3 x 3 windows, two apart, with the channels last."""

    def define(x):
        def tap(b, i, j, c, r, s):
            row, column = 2 * i + r - 1, 2 * j + s - 1
            return tirx.if_then_else(
                tirx.all(row >= 0, column >= 0), x[b, row, column, c], tirx.min_value(DTYPE)
            )

        return reduced(te.max, (images, side // 2, side // 2, channels), (3, 3), tap)

    def peer(x):
        return functional.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)

    return _case(define, peer, (images, side, side, channels))


@_image
def average_pool(images, channels, side):
    """Of 2 x 2 windows, with the channels first."""

    def define(x):
        shape = images, channels, side // 2, side // 2
        total = reduced(
            te.sum, shape, (2, 2), lambda b, c, i, j, r, s: f32(x[b, c, 2 * i + r, 2 * j + s])
        )
        return rounded(shape, lambda *i: total[i] * 0.25)

    return _case(define, lambda x: functional.avg_pool2d(x, 2), (images, channels, side, side))


@_matrix
def cumsum(m, n):
    def program():
        @T.prim_func
        def main(X: T.Buffer((m, n), DTYPE), Y: T.Buffer((m, n), DTYPE)):
            for i in range(m):
                total = T.float32(0)
                for j in range(n):
                    total += f32(X[i, j])
                    Y[i, j] = T.cast(total, DTYPE)

        return main

    peer = _wide(lambda x: x.cumsum(1))
    ours = {"tvm.compile": kernel(program), "Relax": relax(peer)}
    return Case([normal(m, n)], peer, ours, pytorch(peer))
