"""Spells dense programs briefly, and compares their kernels with their own loops."""

import ml_dtypes
import numpy as np
import pytest
from graph_kernels import GRAPH_KERNELS, compiled
from machines import CPU, ON_GPU, assert_guards_intact, guarded, poison
from tvm import relax, te, tirx

from tvm_tirx.ir import simplify, substitute
from tvm_tirx.planner.streams.variants import StreamKernel

F32, F16, BF16 = "float32", "float16", "bfloat16"
INF, NAN = float("inf"), float("nan")
M, N = (tirx.Var(name, "int32") for name in "MN")

for_graphs = pytest.mark.parametrize("machine", [pytest.param(GRAPH_KERNELS, id="graph"), ON_GPU])


def f32(value):
    return value.astype(F32)


def program(define, *tensors, dtype=F32):
    """`define` gives the outputs. Each input is a shape, or else a shape and a dtype."""
    typed = (x if x and isinstance(x[-1], str) else (x, dtype) for x in tensors)
    inputs = [te.placeholder(*x, name) for x, name in zip(typed, "ABCDEF", strict=False)]
    outputs = define(*inputs)
    outputs = [outputs] if isinstance(outputs, te.Tensor) else outputs
    return te.create_prim_func([*inputs, *outputs])


def legalised(define, *shapes, dtype=F32):
    """The function that Relax makes of one operator."""
    inputs = [relax.Var(f"x{n}", relax.TensorType(x, dtype)) for n, x in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit(define(*inputs)))
    functions = relax.transform.LegalizeOps()(builder.get()).functions.values()
    return next(x for x in functions if isinstance(x, tirx.PrimFunc))


def reduced(reducer, shape, length, term, name="total"):
    """The reduction of `term(*index, step)`."""
    step = te.reduce_axis((0, length), "r")
    return te.compute(shape, lambda *i: reducer(term(*i, step.var), step), name)


def mapped(x, function, name="mapped"):
    return te.compute(x.shape, lambda *i: function(x[i]), name)


def linear(x, w):
    shape = x.shape[0], w.shape[0]
    return reduced(te.sum, shape, x.shape[1], lambda i, j, r: f32(x[i, r]) * f32(w[j, r]), "dots")


def kernels_of(func, arch="sm_90a"):
    """Each is a "product", or "rows" with the number of its dots if it has any."""
    whole, kinds = compiled(func, arch), []
    for part in whole.parts or [whole]:
        assert part.variants, part.fallback_reason
        if isinstance(part.planned, StreamKernel):
            dots = len(part.planned.stream.dots)
            kinds.append(f"rows with {dots} dots" if dots else "rows")
        else:
            kinds.append("product")
    return kinds


def drawn(func, count, **sizes):
    """The first `count` arguments. Floats lie between -1 and 1, and integers between 0 and 9."""
    rng = np.random.default_rng(0)
    return [
        (rng.uniform(-1, 1, x.shape) if is_float(x) else rng.integers(0, 10, x.shape)).astype(
            x.dtype
        )
        for x in _empty(func, sizes)[:count]
    ]


def is_float(array):
    return "float" in str(array.dtype)


def _empty(func, sizes):
    given = {x: tirx.const(sizes[x.name], "int32") for x in (M, N) if x.name in sizes}
    return [
        np.empty([int(simplify(substitute(n, given))) for n in x.shape], str(x.dtype))
        for x in func.params
    ]


def results(machine, func, inputs, **sizes):
    """All the arguments after a call. Outputs start as poison, and each has more around it."""
    outputs = _empty(func, sizes)[len(inputs) :]
    for output in outputs:
        poison(output)
    args = [guarded(x) for x in (*inputs, *outputs)]
    machine.run(func, args, check=True)
    for array in (x for x in args if x.size):
        assert_guards_intact(array)
    return args


def check(machine, func, inputs, tolerance=0.0, **sizes):
    """Assert that nothing falls back, and that the results are those of the source's loops.

    `inputs` are arrays, or else the number to draw. Floats may differ by `tolerance`, both absolute
    and relative, and with that by one rounding. NaN and infinities must be just where they were.
    Returns the kinds of the kernels for Hopper.
    """
    kinds = kernels_of(func)
    inputs = drawn(func, inputs, **sizes) if isinstance(inputs, int) else inputs
    both = (results(x, func, inputs, **sizes) for x in (machine, CPU))
    for actual, expected in zip(*both, strict=True):
        if not is_float(actual):
            np.testing.assert_array_equal(actual, expected)
            continue
        rounding = float(ml_dtypes.finfo(actual.dtype).eps) if tolerance else 0
        actual, expected = actual.astype("float64"), expected.astype("float64")
        np.testing.assert_allclose(actual, expected, tolerance + rounding, tolerance)
    return kinds
