"""What a function computes, free of its loop order, its names and its spelling."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm.ir import Expr, Var
from tvm.tirx import Buffer, PrimFunc


@dataclass(frozen=True, eq=False)
class Axis:
    """An int64 index that runs from zero to an int64 extent, static or symbolic."""

    var: Var
    extent: Expr


@dataclass(frozen=True, eq=False)
class Access:
    """A parameter seen as a strided array: `offset + sum(axis * stride)`, in elements, as int64.

    An axis that is absent from `strides` does not move the access: the tensor is broadcast on it.
    """

    buffer: Buffer
    offset: Expr
    strides: Mapping[Axis, Expr]


@dataclass(frozen=True, eq=False)
class Contraction:
    """`result = sum over k of a[batch, m, k] * b[batch, n, k]`, in the dtype of `result`."""

    a: Access
    b: Access
    k: Axis
    result: Var


@dataclass(frozen=True, eq=False)
class Output:
    """`target[batch, m, n] = value`.

    `value` is a scalar expression of the contractions' results, the batch, M and N variables, the
    function's scalars and sizes, and loads from its parameters.
    """

    target: Access
    value: Expr


@dataclass(frozen=True, eq=False)
class Problem:
    """Contractions over one batch x M x N space, and the outputs made from them element by element."""

    func: PrimFunc
    batch: tuple[Axis, ...]
    m: Axis
    n: Axis
    contractions: tuple[Contraction, ...]
    outputs: tuple[Output, ...]
