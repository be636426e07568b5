"""Refuses what has no conversion, with its name and its place in the model."""

import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...compat.pytorch import OperatorBase, tree_leaves
from .conversions import CONVERSIONS
from .scalars import DTYPES

STRUCTURAL = operator.getitem, torch.ops.higher_order.cond


def check_updates(names: Iterable[str]) -> None:
    if listed := ", ".join(names):
        raise NotImplementedError(
            f"to_relax cannot update the parameter {listed} in place. Make it a buffer or an input."
        )


def check_graph(module: GraphModule, custom: Container[str]) -> None:
    """Raises for all the nodes that cannot be converted, in one error."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    found: dict[str, list[Node]] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        if reason := objection(node, custom):
            found.setdefault(reason, []).append(node)
    if found:
        raise NotImplementedError("\n".join(refusal(why, *nodes) for why, nodes in found.items()))


def refusal(reason: str, node: Node, *others: Node) -> str:
    """A message that names the operator as it was written, its module and its line of source."""
    if node.op == "placeholder":
        return f"to_relax cannot import {node.target}: {reason}"
    name = str(called(node))
    if written := node.meta.get("torch_fn"):
        name += f" (from {written[1].rpartition('.')[2]})"
    path, kind = [("", "the model"), *node.meta.get("nn_module_stack", {}).values()][-1]
    place = f"{path} ({kind})" if path else kind
    more = f" and {len(others)} more" if others else ""
    frames = (node.meta.get("stack_trace") or "").rpartition('File "')
    source = "".join(frames[1:]).strip()
    return f"to_relax cannot import {name} at {node.name}{more} in {place}: {reason}\n  {source}"


def called(node: Node) -> Any:
    """The node's operator, without the wrapper that orders side effects."""
    return node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target


def is_size(node: Node) -> bool:
    """Whether it computes a number from sizes, in which case PyTorch has its formula."""
    is_number = isinstance(node.meta.get("val"), (int, float, *torch.types.py_sym_types))
    is_symbolic = getattr(node.target, "__name__", "").startswith("sym_")
    return is_number and (is_symbolic or not isinstance(node.target, OperatorBase))


def objection(node: Node, custom: Container[str]) -> str | None:
    """Why the node cannot be converted, if it cannot."""
    target = called(node)
    if node.op == "call_function" and target.__name__ in custom:
        return None
    for value in tree_leaves(node.meta.get("val")):
        if isinstance(value, torch.Tensor) and value.dtype not in DTYPES:
            return f"{value.dtype} is not supported. Use a real type of 8 to 64 bits."
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            return f"{value.layout} is not supported. Use a dense tensor."
    if node.op != "call_function" or target in CONVERSIONS or target in STRUCTURAL or is_size(node):
        return None
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
        return f"{target} draws random numbers. Call eval() on the model, or pass them as an input."
    custom_map = f'custom_convert_map={{"{target.__name__}": ...}}'
    return f"it has no conversion. Write it with other operators, or pass {custom_map}."
