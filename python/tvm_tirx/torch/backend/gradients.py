"""Splits a convolution's backward pass into products that regions can take.

The images' gradient is a transposed convolution. That of the weights gets an operator of its own.
"""

from typing import Any

from torch.fx import Graph, Node
from tvm import te

from ...workloads.convolution import Convolution, Form
from ..importing.registry import Result, computes
from . import claims
from .nodes import WEIGHT_GRADIENT, arguments_of, aten, call, value_of
from .report import Report

_WINDOW = "stride", "padding", "dilation"


@computes(WEIGHT_GRADIENT)
def _weight_gradient(out: Result, dy: te.Tensor, x: te.Tensor, _: Any, *geometry: Any) -> Any:
    images, weights, results = (Form(list(y.shape), has_channels_last=False) for y in (x, out, dy))
    total = Convolution(images, weights, results, *geometry).weights(x, dy)
    return lambda *index: total(*index)


def split_convolution_gradients(graph: Graph, report: Report) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        given = arguments_of(node)
        if reason := claims.product_objection(node) or _objection(given):
            report.add("product", [node], reason)
            continue
        for old in list(node.users):
            with graph.inserting_before(node):
                new = (_of_images, _of_weights, _of_bias)[old.args[1]](graph, given)
            if new.target is not WEIGHT_GRADIENT:
                new.meta["val"] = value_of(old)
            old.replace_all_uses_with(new)
            graph.erase_node(old)
        graph.erase_node(node)


def _objection(given: dict[str, Any]) -> str | None:
    sizes = (n for x in ("input", "weight") for n in value_of(given[x]).shape[2:])
    options = (n for x in (*_WINDOW, "output_padding") for n in given[x])
    if not all(isinstance(n, int) for n in (*sizes, *options, given["groups"])):
        return "its images have a dynamic size"
    pairs = zip(_per_axis(given, "output_padding"), _per_axis(given, "stride"), strict=True)
    return "its output padding is a whole stride" if any(a >= b for a, b in pairs) else None


def _per_axis(given: dict[str, Any], name: str) -> list[int]:
    return list(given[name]) * ((value_of(given["weight"]).ndim - 2) // len(given[name]))


def _of_images(graph: Graph, given: dict[str, Any]) -> Node:
    window, is_transposed = [_per_axis(given, x) for x in _WINDOW], not given["transposed"]
    axes = zip(*(value_of(given[x]).shape[2:] for x in ("input", "weight")), *window, strict=True)
    # The last pixels may be in no window.
    extra = [
        (n + 2 * pad - gap * (taps - 1) - 1) % step * is_transposed
        for n, taps, step, pad, gap in axes
    ]
    tensors = given["grad_output"], given["weight"], None
    return call(
        graph, aten.convolution.default, *tensors, *window, is_transposed, extra, given["groups"]
    )


def _of_weights(graph: Graph, given: dict[str, Any]) -> Node:
    tensors = [given["grad_output"], given["input"]][:: -1 if given["transposed"] else 1]
    window = (_per_axis(given, x) for x in _WINDOW)
    return call(graph, WEIGHT_GRADIENT, *tensors, given["weight"], *window, given["groups"])


def _of_bias(graph: Graph, given: dict[str, Any]) -> Node:
    dy = given["grad_output"]
    return call(graph, aten.sum.dim_IntList, dy, [0, *range(2, value_of(dy).ndim)])
