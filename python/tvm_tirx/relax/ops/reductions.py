"""Reductions and softmaxes. They are carried in float32, and NaN goes through them as in NumPy."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import ir, te, tirx

from .definition import (
    Element,
    Index,
    Legaliser,
    OpCall,
    Shape,
    count,
    defined_by,
    dtype_of,
    in_float32,
    int64,
    is_float,
    like,
    tensor,
    wide,
)
from .elementwise import maximum, minimum

type Reducer = Callable[..., ir.Expr]

_LONGEST_ROW = 1 << 18  # that a cluster's registers hold
_SHORTEST_RUN = 128


def _extreme(sign: int) -> Callable[[Any], ir.Expr]:
    """A reducer's start: infinity of this sign. TVM's own is the furthest finite float."""
    integer = tirx.max_value if sign > 0 else tirx.min_value
    return lambda t: tirx.const(sign * math.inf, t) if "float" in str(t) else integer(t)


largest = te.comm_reducer(maximum, _extreme(-1), "largest")
_smallest = te.comm_reducer(minimum, _extreme(1), "smallest")
largest_number = te.comm_reducer(lambda a, b: tirx.max(a, b), _extreme(-1), "largest_number")
_product = te.comm_reducer(lambda a, b: a * b, lambda t: tirx.const(1, t), "product")


@dataclass(frozen=True)
class Rows:
    """The sets of a tensor's elements that differ only along `axes`.

    A statistic of the rows is an `Element` that takes an index of the whole tensor.
    """

    shape: Shape
    axes: list[int]

    @classmethod
    def of(cls, shape: Shape, axes: Iterable[int] | int | None) -> "Rows":
        given = range(len(shape)) if axes is None else [axes] if isinstance(axes, int) else axes
        return cls(shape, sorted(int(axis) % len(shape) for axis in given))

    def outer(self, at: Index) -> list[ir.Expr]:
        return [i for axis, i in enumerate(at) if axis not in self.axes]

    def inner(self, at: Index) -> list[ir.Expr]:
        return [at[axis] for axis in self.axes]

    def join(self, outer: Index, inner: Index) -> list[ir.Expr]:
        parts = iter(outer), iter(inner)
        return [next(parts[axis in self.axes]) for axis in range(len(self.shape))]

    def reduce(self, reducer: Reducer, term: Element, name: str) -> Element:
        if not self.axes:
            return term
        steps = [te.reduce_axis((0, size), "k") for size in self.inner(self.shape)]

        def total(outer: Index) -> ir.Expr:
            return reducer(term(self.join(outer, [step.var for step in steps])), axis=steps)

        totals = tensor(self.outer(self.shape), total, name)
        return lambda at: totals(*self.outer(at))

    def mean(self, term: Element, name: str) -> Element:
        def summand(at: Index) -> ir.Expr:
            value = term(at)
            return value if is_float(value) or dtype_of(value) == "uint64" else int64(value)

        total, size = self.reduce(te.sum, summand, name), count(self.inner(self.shape))
        if isinstance(size, tirx.IntImm) and size.value == 0:  # TVM refuses to divide by it.
            return lambda at: like(total(at), math.nan)
        return lambda at: tirx.div(total(at), size.astype(dtype_of(total(at))))

    def moments(self, value: Element) -> tuple[Element, Element, Element]:
        """The mean, each deviation from it, and the variance.

        The mean of the first deviations corrects the mean, which far from zero is too coarse
        (Chan, Golub and LeVeque, "Algorithms for computing the sample variance", 1983).
        """
        rough, error, variance = self._moments(value)
        return (
            lambda at: rough(at) + error(at),
            lambda at: value(at) - rough(at) - error(at),
            variance,
        )

    def _moments(self, value: Element) -> tuple[Element, Element, Element]:
        """The first mean, its error and the variance. A long row joins those of its runs."""
        rows, run = self, self._run()
        if run:
            value, run_error, run_variance = run._moments(value)
            sizes = (int64(1) if axis in run.axes else n for axis, n in enumerate(self.shape))
            rows = Rows(list(sizes), self.axes)
        rough = rows.mean(value, "sum")

        def offset(at: Index) -> ir.Expr:
            return value(at) - rough(at) + run_error(at) if run else value(at) - rough(at)

        error = rows.mean(offset, "residual")

        def square(at: Index) -> ir.Expr:
            deviation = offset(at) - error(at)
            return deviation * deviation + run_variance(at) if run else deviation * deviation

        return rough, error, rows.mean(square, "squares")

    def _run(self) -> "Rows | None":
        """The last axes of a contiguous row that is too long to be read only once."""
        is_last = self.axes == [*range(len(self.shape))][len(self.shape) - len(self.axes) :]
        runs = [Rows(self.shape, self.axes[first:]) for first in range(len(self.axes))]
        lengths = [getattr(count(x.inner(x.shape)), "value", 0) for x in runs]
        if not (is_last and lengths and lengths[0] > _LONGEST_ROW):
            return None
        fitting = zip(runs, lengths, strict=True)
        return next((x for x, length in fitting if _SHORTEST_RUN <= length <= _LONGEST_ROW), None)


def values_of(x: te.Tensor) -> Element:
    return lambda at: wide(x(*at))


def _statistic(define: Callable[[Rows, Element], Element]) -> Legaliser:
    def result(op: OpCall, x: te.Tensor) -> te.Tensor:
        rows = Rows.of(x.shape, op.attrs.axis)
        statistic, first = define(rows, values_of(x)), [int64(0)] * len(rows.axes)
        return op.result(lambda at: statistic(at if op.attrs.keepdims else rows.join(at, first)))

    return defined_by(result)


def _reduced(reducer: Reducer, rows: Rows, value: Element) -> Element:
    def term(at: Index) -> ir.Expr:
        return value(at).astype("int64") if dtype_of(value(at)) == "bool" else value(at)

    return rows.reduce(reducer, term, "total")


def _place_of(reducer: Reducer, rows: Rows, value: Element) -> Element:
    """The first position in its row of the extreme value, or of a NaN."""
    extreme, sizes = _reduced(reducer, rows, value), rows.inner(rows.shape)

    def position(at: Index) -> ir.Expr:
        flat = sum((i * count(sizes[n + 1 :]) for n, i in enumerate(rows.inner(at))), int64(0))
        found = (x := value(at)).astype(dtype_of(extreme(at))) == extreme(at)
        return tirx.Select(found | tirx.isnan(x) if is_float(x) else found, flat, count(sizes))

    return rows.reduce(te.min, position, "position")


def _variance(rows: Rows, value: Element) -> Element:
    return rows.moments(value)[2]


def _deviation(rows: Rows, value: Element) -> Element:
    variance = _variance(rows, value)
    return lambda at: tirx.sqrt(variance(at))


def _softmax(finish: Callable[[ir.Expr, ir.Expr], ir.Expr], op: OpCall, x: te.Tensor) -> te.Tensor:
    """A softmax that ends in `finish(x - row_max, row_sum)`."""
    rows, value = Rows.of(x.shape, op.attrs.axis), values_of(x)
    row_max = rows.reduce(largest_number, value, "row_max")
    row_sum = rows.reduce(te.sum, lambda at: tirx.exp(value(at) - row_max(at)), "row_sum")
    return op.result(lambda at: finish(value(at) - row_max(at), row_sum(at)))


LEGALISERS: dict[str, Legaliser] = {
    "sum": _statistic(partial(_reduced, te.sum)),
    "prod": _statistic(partial(_reduced, _product)),
    "max": _statistic(partial(_reduced, largest)),
    "min": _statistic(partial(_reduced, _smallest)),
    "argmax": _statistic(partial(_place_of, largest)),
    "argmin": _statistic(partial(_place_of, _smallest)),
    "mean": _statistic(lambda rows, value: rows.mean(value, "sum")),
    "variance": _statistic(_variance),
    "std": _statistic(_deviation),
    "nn.softmax": defined_by(partial(_softmax, lambda x, total: tirx.exp(x) / total)),
    "nn.log_softmax": defined_by(partial(_softmax, lambda x, total: x - tirx.log(total))),
    "collapse_sum_to": in_float32,
    "nn.cross_entropy_with_logits": in_float32,
    "nn.nll_loss": in_float32,
}
