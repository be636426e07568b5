"""Evaluate a Problem with NumPy, using nothing but what the graph promises."""

import math

import numpy as np
from format_programs import tiled_offset
from tvm import ir, tirx

from tvm_tirx.problem import recognise

OPERATORS = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: np.divide,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
INTRINSICS = {
    "prim.if_then_else": np.where,
    "tirx.erf": np.vectorize(math.erf),
    "tirx.exp": np.exp,
    "tirx.exp2": np.exp2,
    "tirx.sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tirx.tanh": np.tanh,
}


def run(func, args):
    """Recognise `func` and run the problem on the arrays in place."""
    problem = recognise(func)
    env = bind(func, args)
    space = (*problem.batch, problem.m, problem.n)
    shape = [int(evaluate(axis.extent, env)) for axis in space]
    env |= {
        axis.var: grid for axis, grid in zip(space, np.indices(shape, sparse=True), strict=True)
    }
    for contraction in problem.contractions:
        assert problem.n not in contraction.a.strides and problem.m not in contraction.b.strides
        a, b = (operand(problem, contraction, side, env) for side in "ab")
        total = np.einsum("...k,...k->...", a, b)
        env[contraction.result] = total.astype(str(contraction.result.ty))
    values = [evaluate(output.value, env) for output in problem.outputs]
    for output, value in zip(problem.outputs, values, strict=True):
        assert output.value.ty == str(output.target.buffer.dtype)
        view(output.target, space, env)[...] = value
    return problem


def operand(problem, contraction, side, env):
    """The dense, scaled values of one side in float64, along the batches, M, N and K."""
    space = (*problem.batch, problem.m, problem.n)
    rows, others = (problem.m, problem.n) if side == "a" else (problem.n, problem.m)
    access, scale = getattr(contraction, side), getattr(contraction, f"{side}_scale")
    k = np.arange(evaluate(contraction.k.extent, env))
    if (sparsity := contraction.sparsity) and sparsity.side == side:
        assert others not in sparsity.positions.strides
        values = decompress(access, sparsity, space, env)
        assert values.shape[-1] == len(k)
    elif access.windows:
        values = unfold(access, env)
    else:
        values = view(access, (*space, contraction.k), env).astype(np.float64)
    if scale is None:
        return values
    assert isinstance(scale.value, ir.TensorLoad) or scale.value.ty == "float32"
    env = env | {axis.var: env[axis.var][..., None] for axis in space}
    env[scale.index] = k // scale.block
    del env[others.var]
    factors = evaluate(scale.value, env).astype(np.float64)
    if scale.tiled:
        assert not (read_tiles(scale, rows, env) != factors).any()
    return values * factors


def unfold(access, env):
    windows, array = access.windows, env[access.buffer]
    images, *sizes, channels = (int(evaluate(size, env)) for size in windows.shape)
    steps = (env[axis.var] * evaluate(x, env) for axis, x in access.strides.items())
    pixel = np.asarray(evaluate(access.offset, env) + sum(steps))[..., None]
    ways = list(zip(windows.slides, sizes, strict=True))
    corners = [np.arange(way.lower, size + way.upper, way.step) for way, size in ways]
    image, *places = np.unravel_index(pixel, [images, *map(len, corners)])
    *taps, channel = np.indices([*(way.taps for way, _ in ways), channels]).reshape(
        len(ways) + 1, -1
    )
    spots = [
        corner[place] + way.start + tap * way.dilation
        for corner, place, tap, (way, _) in zip(corners, places, taps, ways, strict=True)
    ]
    inside = np.all([(at >= 0) & (at < size) for at, size in zip(spots, sizes, strict=True)], 0)
    indices = zip((image, *spots, channel), windows.strides, strict=True)
    address = evaluate(windows.offset, env) + sum(at * evaluate(x, env) for at, x in indices)
    return np.where(inside, array.ravel()[address * inside].astype(np.float64), 0)


def decompress(access, sparsity, space, env):
    values = view(access, (*space, sparsity.kept), env).astype(np.float64)
    codes = view(sparsity.positions, (*space, sparsity.position_bytes), env)
    dense = np.zeros((*values.shape[:-1], 2 * values.shape[-1]))
    for r in range(values.shape[-1]):
        position = (codes[..., r // 4, None] >> (r % 4 * 2)) & 3
        dense[..., r // 2 * 4 : r // 2 * 4 + 4] += values[..., r, None] * (position == np.arange(4))
    return dense


def read_tiles(scale, rows, env):
    steps = (env[axis.var] * evaluate(x, env) for axis, x in scale.tiled.strides.items())
    start, s = evaluate(scale.tiled.offset, env) + sum(steps), env[scale.index]
    offset = start + tiled_offset(env[rows.var], s, s.max(initial=0) + 1)
    return env[scale.tiled.buffer].ravel()[offset].astype(np.float64)


def bind(func, args):
    env = dict(zip(func.params, args, strict=True))
    for buffer, array in list(env.items()):
        if tirx.is_buffer_var(buffer):
            strides = [stride // array.itemsize for stride in array.strides]
            for expr, value in [
                *zip(buffer.shape, array.shape, strict=True),
                *zip(buffer.strides, strides, strict=False),
            ]:
                if isinstance(expr, ir.Var):
                    env[expr] = value
    return env


def view(access, axes, env):
    array = env[access.buffer]
    assert set(access.strides) <= set(axes)
    assert all(x.ty == "int64" for x in (access.offset, *access.strides.values()))
    shape = [int(evaluate(axis.extent, env)) for axis in axes]
    strides = [int(evaluate(access.strides[x], env)) if x in access.strides else 0 for x in axes]
    if 0 in shape:
        return np.empty(shape, array.dtype)
    span = (
        1
        + sum((n - 1) * s for n, s in zip(array.shape, array.strides, strict=True))
        // array.itemsize
    )
    offset = int(evaluate(access.offset, env))
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    assert offset + sum(min(r, 0) for r in reach) >= 0
    assert offset + sum(max(r, 0) for r in reach) < span
    # as_strided cannot describe every narrow float.
    bits = array.view(f"u{array.itemsize}")
    memory = np.lib.stride_tricks.as_strided(bits, [span], [array.itemsize])
    byte_strides = [stride * array.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(memory[offset:], shape, byte_strides).view(array.dtype)


def evaluate(expr, env):
    return np.asarray(_evaluate(expr, env)).astype(str(expr.ty))


def _evaluate(expr, env):
    def each(*exprs):
        return [evaluate(x, env) for x in exprs]

    match expr:
        case ir.Var():
            return env[expr]
        case tirx.IntImm() | tirx.FloatImm():
            return expr.value
        case tirx.Cast():
            return evaluate(expr.value, env)
        case tirx.Let():
            return evaluate(expr.body, env | {expr.var: evaluate(expr.value, env)})
        case tirx.Select():
            return np.where(*each(expr.condition, expr.true_value, expr.false_value))
        case ir.TensorLoad():
            indices = each(*expr.indices)
            assert all((index >= 0).all() for index in indices)
            return env[expr.source][tuple(indices)]
        case ir.Call():
            return INTRINSICS[expr.op.name](*each(*expr.args))
    return OPERATORS[type(expr)](*each(expr.a, expr.b))
