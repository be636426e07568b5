"""Turns FlexAttention's `score_mod` and `mask_mod` into functions of tiles.

Each call records them, which finds the tensors that they capture now. A recording that is new goes
through `to_relax` on tensors with no axes, and `interpret` runs the result on tiles.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import GraphAppendingTracer, TraceError
from tvm import IRModule, ir, relax

from ...cache.store import key_of
from ...compat.pytorch import portable_kernel, unbatched
from ...tile import Tile
from ...workloads.attention.masks import Captured, captured_buffer
from ...workloads.attention.variant import Mods
from ..derivatives import has_tangent, needs_gradient
from ..importing import to_relax
from ..kernels import check
from .interpreter import check_kernels, interpret

type Axis = tuple[int, int]  # which captured tensor, and which of its axes

_ARGUMENTS = {"score": torch.float32} | dict.fromkeys(("b", "h", "query", "key"), torch.int32)
_INDEXING = operator.getitem, "__getitem__"
_EXAMPLE_SIZE = 1001  # Each axis has a size of its own, so that none is taken for another.
_RECORDINGS: dict[str, tuple[fx.Graph, dict[Axis, int]]] = {}


class _Recorder(GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.captured: dict[Tensor, fx.Node] = {}

    def argument(self, name: str, dtype: torch.dtype) -> fx.Proxy:
        proxy = fx.Proxy(self.graph.placeholder(name), self)
        proxy.dtype = dtype
        return proxy

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a.item() if isinstance(a, np.generic) else a)
        if a not in self.captured:
            self.captured[a] = self.graph.placeholder(f"captured_{len(self.captured)}")
        return self.captured[a]


@torch.compiler.disable
def record(score_mod: Any, mask_mod: Any) -> tuple[str, list[Tensor]]:
    """A digest of what the functions do, by which `mods_of` knows them, and their tensors."""
    recorder = _Recorder()
    score, *place = (recorder.argument(*x) for x in _ARGUMENTS.items())
    try:
        results = score_mod and score_mod(score, *place), mask_mod and mask_mod(*place)
    except TraceError as error:
        raise ValueError("a mod cannot branch or loop on its arguments; use torch.where") from error
    recorder.graph.output(recorder.create_arg(results))
    captured = list(recorder.captured)
    check(all(x.numel() for x in captured), lambda: "a mod captures a tensor with no elements")
    if needs_gradient(*map(unbatched, captured)) or has_tangent(*captured):
        raise NotImplementedError("A tensor that a mod captures gets no derivative. Detach it.")
    # Two functions may have one name.
    identities = [id(x.target) for x in recorder.graph.nodes if x.op == "call_function"]
    fixed = _whole_axes(recorder.graph, recorder.captured)
    text = key_of(str(recorder.graph), identities, str(fixed))  # Inductor writes it in comments.
    _RECORDINGS.setdefault(text, (recorder.graph, fixed))
    return text, captured


def _whole_axes(graph: fx.Graph, captured: dict[Tensor, fx.Node]) -> dict[Axis, int]:
    """The sizes of the axes that a mod computes on before it has indexed them, as in a sum."""
    left = {
        node: {(which, axis): size for axis, size in enumerate(x.shape)}
        for which, (x, node) in enumerate(captured.items())
    }
    whole: dict[Axis, int] = {}
    for node in graph.nodes if left else ():
        operands = node.all_input_nodes
        if node.target in _INDEXING and operands[0] in left:
            axes = left[operands.pop(0)].items()
            picks = zip_longest(axes, _picks(len(axes), node.args[1]))
            left[node] = dict(axis for axis, pick in picks if axis and pick is None)
        for x in operands:
            whole |= left.get(x, {})
    return whole


@cache
def mods_of(text: str, forms: tuple[Captured, ...], has_slope: bool) -> Mods:
    if not text:
        return Mods()
    if text not in _RECORDINGS:
        raise ValueError("a score_mod or mask_mod runs only in the process that recorded it")
    graph, fixed = _RECORDINGS[text]
    score, mask = graph.output_node().args[0]
    examples = [torch.zeros((), dtype=dtype, device="cpu") for dtype in _ARGUMENTS.values()]
    buffers, sizes = [], count(_EXAMPLE_SIZE)
    for which, (dtype, is_long) in enumerate(forms):
        known = [fixed.get((which, i), None if x else 1) for i, x in enumerate(is_long)]
        buffers.append(captured_buffer(f"captured_{which}", dtype, known))
        shape = [x or next(sizes) for x in known]
        examples.append(torch.zeros((), dtype=getattr(torch, dtype), device="cpu").expand(shape))
    shapes = [()] * len(_ARGUMENTS) + [x.shape for x in buffers]
    is_free = [[isinstance(n, ir.Var) for n in x] for x in shapes]

    def result(which: int, dtype: torch.dtype, *arguments: Tensor) -> Tensor:
        found = _Player(torch.nn.Module(), graph=graph).run(*arguments)[which]
        return torch.as_tensor(found).to(dtype).reshape(())

    def slope(score: Tensor, *rest: Tensor) -> Tensor:
        return torch.func.jvp(lambda x: scored(x, *rest), (score,), (torch.ones_like(score),))[1]

    def of_tiles(function: Callable[..., Tensor]) -> Callable[..., Tile]:
        module = _imported(function, examples, is_free)
        return lambda *tiles: interpret(module, *tiles, *buffers)

    scored, seen = partial(result, 0, torch.float32), partial(result, 1, torch.bool)
    batch, head = list(graph.nodes)[1:3]
    return Mods(
        None if score is None else of_tiles(scored),
        None if score is None or not has_slope else of_tiles(slope),
        None if mask is None else partial(of_tiles(seen), 0.0),
        (_feeds(batch, mask), _feeds(head, mask)),
        captured=tuple(buffers),
        clamped=tuple(buffers),
    )


def gathers(text: str) -> tuple[bool, bool]:
    """Whether a recorded mod reads a tensor afresh for each score, and whether the mask does."""
    if text not in _RECORDINGS:
        return False, False
    graph, fixed = _RECORDINGS[text]
    score, _, _, query, key = list(graph.nodes)[: len(_ARGUMENTS)]
    reads = (x for x in graph.nodes if x.target in _INDEXING)
    own = [x for x in reads if _feeds(score, x) or (_feeds(query, x) and _feeds(key, x))]
    _, mask = graph.output_node().args[0]
    return bool(fixed or own), any(_feeds(x, mask) for x in own)


def _feeds(source: fx.Node, result: Any) -> bool:
    reached = {source}
    for node in source.graph.nodes:
        reached |= {node} if reached.intersection(node.all_input_nodes) else set()
    return isinstance(result, fx.Node) and result in reached


def _is_of_score(x: Any) -> bool:
    return isinstance(x, fx.Node) and _feeds(next(iter(x.graph.nodes)), x)


class _Player(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        """A copy gives a tangent its value's dtype. Beside a number, it would become a float64."""
        x = self._value(node)
        return x.to(x.dtype, copy=True) if _is_of_score(node) and isinstance(x, Tensor) else x

    def _value(self, node: fx.Node) -> Any:
        """A score is divided by a number as PyTorch does that on a GPU, by the reciprocal."""
        if node.target is operator.truediv and _is_of_score(node.args[0]):
            x, divisor = self.fetch_args_kwargs_from_env(node)[0]
            if isinstance(divisor, int | float) and divisor:
                return x * (1 / divisor)
        return super().run_node(node)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "__getitem__":
            return self.call_function(operator.getitem, args, kwargs)
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch would read an index that has no axes on the host."""
        if target is operator.getitem and isinstance(args[0], Tensor):
            return _indexed(*args)
        return super().call_function(portable_kernel(target) or target, args, kwargs)


def _indexed(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, in a form that holds at any size of `x`."""
    picks = [torch.full((), i) if isinstance(i, int) else i for i in _picks(x.ndim, key)]
    return torch.ops.aten.index(x, picks) if any(i is not None for i in picks) else x


def _picks(rank: int, key: Any) -> list[Any]:
    """A subscript's index for each leading axis, or None where it takes the whole axis."""
    indices = key if isinstance(key, tuple) else (key,)
    picks: list[Any] = []
    for index in indices:
        if index is Ellipsis:
            picks += [None] * (rank - len(indices) + 1)
        elif isinstance(index, Tensor | int | fx.Node):
            picks.append(index)
        elif index == slice(None):
            picks.append(None)
        else:
            raise NotImplementedError(f"a mod cannot index by {index}; do that outside it")
    return picks


@contextmanager
def _usual_defaults() -> Iterator[None]:
    """So that a mod's kernels serve whatever PyTorch's default dtype and device are."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


@_usual_defaults()
def _imported(function: Callable[..., Tensor], examples: list[Tensor], is_free: Any) -> IRModule:
    """`is_free` says for each axis of each example whether it may have any size."""
    kinds = torch.export.Dim.STATIC, torch.export.Dim.DYNAMIC
    axes = [[[kinds[x] for x in of_one] for of_one in is_free]]
    traced = make_fx(lambda inputs: function(*inputs), tracing_mode="symbolic")(examples)
    module = to_relax(torch.export.export(traced, (examples,), dynamic_shapes=axes))
    module = relax.transform.LegalizeOps()(module)
    check_kernels(module)
    return module
