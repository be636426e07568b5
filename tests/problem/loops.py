"""Programs given as text, which TVM parses and Python runs as the reference."""

import itertools
import textwrap
from types import SimpleNamespace

import numpy as np
import tvm
from interpreter import run
from programs import arguments
from tvm.script import tirx as T

SHAPES = {"A": (4, 6), "B": (8, 6), "C": (4, 8)}
# The parts of TVMScript that the programs use, with the meaning that they have there.
PYTHON_T = SimpleNamespace(
    grid=lambda *extents: itertools.product(*map(range, extents)),
    alloc_buffer=lambda shape: np.full(shape, np.nan, np.float32),
    cast=lambda x, dtype: np.asarray(x).astype(dtype)[()],
    int32=np.int32,
    ceildiv=lambda x, y: -(-x // y),
    exp2=np.exp2,
    min=min,
    float32=np.float32,
    max=max,
    tanh=np.tanh,
    fma=lambda x, y, z: x * y + z,
    if_then_else=lambda condition, x, y: x if condition else y,
    Select=lambda condition, x, y: x if condition else y,
)


def parse(body, **parameters):
    """A function of A, B, C and any others. Each is a float32 shape, or an annotation as text."""
    declared = ", ".join(
        f"{name}: {spec if isinstance(spec, str) else f'T.Buffer({spec})'}"
        for name, spec in (SHAPES | parameters).items()
    )
    decorator = "@T.prim_func(s_tir=True)" if "sblock" in body else "@T.prim_func"
    source = f"{decorator}\ndef main({declared}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    return tvm.script.from_source(source, {"T": T})


def buffer(shape, dtype):
    return f"T.Buffer({shape}, '{dtype}')"


def check(body, **parameters):
    """The problem, once every parameter is seen to end as it does when Python runs the loops."""
    func = parse(body, **parameters)
    actual, expected = arguments(func), arguments(func)
    problem = run(func, actual)
    names = [param.name for param in func.params]
    exec(textwrap.dedent(body), {"T": PYTHON_T, **dict(zip(names, expected, strict=True))})
    for name, got, wanted in zip(names, actual, expected, strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, err_msg=f"{name} after\n{body}")
    return problem
