"""Turns FlexAttention's `score_mod` and `mask_mod` into functions of tiles.

Each call records them, which finds the tensors that they capture now. A recording that is new goes
through `to_relax` on tensors with no axes, and each kernel of that gives one elementwise step.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import torch
import tvm_ffi
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.proxy import GraphAppendingTracer, TraceError
from tvm import IRModule, ir, relax, s_tir, tirx

from ...compat.pytorch import unbatched
from ...ir import collect, dtype_of, op_name, substitute
from ...ir.scalars import MOST_COPIED_NODES
from ...tile import Tile
from ...tile.storage import stored
from ...tile.values import converted, mapped
from ...workloads.attention.masks import Captured, captured_buffer
from ...workloads.attention.variant import Mods
from ..derivatives import has_tangent, needs_gradient
from ..importing import to_relax
from ..kernels import check
from .integers import Ranges, is_integer

type Element = Callable[[Sequence[ir.Expr]], ir.Expr]

_ARGUMENTS = {"score": torch.float32} | dict.fromkeys(("b", "h", "query", "key"), torch.int32)
_EXAMPLE_SIZE = 1001  # Each axis has a size of its own, so that none is taken for another.
_LAST_INDEX = 2**31 - 1
_RECORDINGS: dict[str, fx.Graph] = {}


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
    """The text of what the functions do, by which `mods_of` knows them, and their tensors."""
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
    text = f"{recorder.graph}\n{identities}"
    _RECORDINGS.setdefault(text, recorder.graph)
    return text, captured


@cache
def mods_of(text: str, forms: tuple[Captured, ...], has_slope: bool) -> Mods:
    if not text:
        return Mods()
    if text not in _RECORDINGS:
        raise ValueError("a score_mod or mask_mod runs only in the process that recorded it")
    graph = _RECORDINGS[text]
    score, mask = graph.output_node().args[0]
    buffers = tuple(captured_buffer(f"captured_{i}", *x) for i, x in enumerate(forms))
    examples = [torch.zeros((), dtype=dtype, device="cpu") for dtype in _ARGUMENTS.values()]
    sizes = count(_EXAMPLE_SIZE)
    for dtype, is_long in forms:
        shape = [next(sizes) if x else 1 for x in is_long]
        examples.append(torch.zeros((), dtype=getattr(torch, dtype), device="cpu").expand(shape))

    def result(which: int, dtype: torch.dtype, *arguments: Tensor) -> Tensor:
        found = _Player(torch.nn.Module(), graph=graph).run(*arguments)[which]
        return torch.as_tensor(found).to(dtype).reshape(())

    def slope(score: Tensor, *rest: Tensor) -> Tensor:
        return torch.func.jvp(lambda x: scored(x, *rest), (score,), (torch.ones_like(score),))[1]

    def of_tiles(function: Callable[..., Tensor]) -> Callable[..., Tile]:
        module = _imported(function, examples)
        return lambda *tiles: _Steps(module).run([*tiles, *buffers])

    scored, seen = partial(result, 0, torch.float32), partial(result, 1, torch.bool)
    batch, head = list(graph.nodes)[1:3]
    return Mods(
        None if score is None else of_tiles(scored),
        None if score is None or not has_slope else of_tiles(slope),
        None if mask is None else partial(of_tiles(seen), 0.0),
        (_feeds(batch, mask), _feeds(head, mask)),
        buffers,
    )


def _feeds(source: fx.Node, result: Any) -> bool:
    reached = {source}
    for node in source.graph.nodes:
        reached |= {node} if reached.intersection(node.all_input_nodes) else set()
    return isinstance(result, fx.Node) and result in reached


class _Player(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        """A score is divided by a number as PyTorch does that on a GPU, by the reciprocal."""
        if node.target is operator.truediv and _feeds(next(iter(node.graph.nodes)), node.args[0]):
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
            return _indexed(args[0], args[1] if isinstance(args[1], tuple) else args[1:])
        return super().call_function(target, args, kwargs)


def _indexed(x: Tensor, indices: Sequence[Any]) -> Tensor:
    """`x[indices]`, in a form that holds at any size of `x`."""
    picks: list[Tensor | None] = []
    for index in indices:
        if index is Ellipsis:
            picks += [None] * (x.ndim - len(indices) + 1)
        elif isinstance(index, Tensor | int):
            picks.append(torch.as_tensor(index))
        elif index == slice(None):
            picks.append(None)
        else:
            raise NotImplementedError(f"a mod cannot index by {index}; do that outside it")
    return torch.ops.aten.index(x, picks) if any(i is not None for i in picks) else x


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
def _imported(function: Callable[..., Tensor], examples: list[Tensor]) -> IRModule:
    kinds = torch.export.Dim.STATIC, torch.export.Dim.DYNAMIC
    axes = [[[kinds[size > 1] for size in x.shape] for x in examples]]
    traced = make_fx(lambda inputs: function(*inputs), tracing_mode="symbolic")(examples)
    module = to_relax(torch.export.export(traced, (examples,), dynamic_shapes=axes))
    module = relax.transform.LegalizeOps()(module)
    for name, func in module.functions.items():
        if isinstance(func, tirx.PrimFunc) and not all(map(_is_elementwise, _blocks(func))):
            raise NotImplementedError(f"a mod must be elementwise, but it has {name.name_hint}")
    return module


def _blocks(func: tirx.PrimFunc) -> list[s_tir.SBlock]:
    return [x for x in collect(func.body, s_tir.SBlock) if x.name_hint != "root"]


def _is_elementwise(block: s_tir.SBlock) -> bool:
    if block.init or not isinstance(block.body, tirx.BufferStore):
        return False
    return all(isinstance(x, ir.Var | tirx.IntImm) for x in block.body.indices)


def _clamped(tensor: tirx.Buffer, at: Sequence[ir.Expr]) -> ir.Expr:
    """The nearest element. A partial tile asks for places beyond the last query and key."""
    pairs = zip(at, tensor.shape, strict=True)
    return tensor[tuple(tirx.max(tirx.min(x, n - 1), 0).astype("int32") for x, n in pairs)]


class _Steps:
    """Runs a Relax function on tiles, each of which stands for a tensor with no axes."""

    def __init__(self, module: IRModule) -> None:
        self.module, self.tiles = module, dict[ir.Var, Tile]()
        self.ranges = Ranges()
        self.tensors: dict[ir.Var, tuple[Sequence[ir.Expr], Element]] = {}

    def run(self, arguments: list[Any]) -> Tile:
        main = self.module["main"]
        for param, x in zip(main.params, arguments, strict=True):
            if tirx.is_buffer_var(x):
                self.tensors[param] = x.shape, partial(_clamped, x)
                self.ranges |= {n: (1, _LAST_INDEX) for n in x.shape if isinstance(n, ir.Var)}
            else:
                name = self._named(converted(x, str(param.ty.dtype)))
                self.tensors[param] = (), _scalar(name)
                self.ranges |= {name: (0, _LAST_INDEX)} if is_integer(name) else {}
        for binding in (x for block in main.body.blocks for x in block.bindings):
            if isinstance(binding.var.ty, relax.TensorType):
                self.tensors[binding.var] = self._tensor(binding.value)
        return self._tile(self._tensor(main.body.body)[1](()))

    def _tensor(self, value: ir.Expr) -> tuple[Sequence[ir.Expr], Element]:
        if isinstance(value, ir.Var):
            return self.tensors[value]
        if op_name(value) != "relax.call_tir":
            if not isinstance(value, ir.GenericConst) or value.ty.ndim:
                raise NotImplementedError(f"a mod must be elementwise, but it has {value}")
            return (), _scalar(tirx.const(value.value.numpy().item(), str(value.ty.dtype)))
        func, operands = self.module[value.args[0]], map(self._tensor, value.args[1].fields)
        known = dict(zip(func.params[:-1], operands, strict=True))
        sizes = {
            own: tirx.Cast(own.ty, size) if isinstance(size, ir.Expr) else size
            for param, (shape, _) in known.items()
            for own, size in zip(param.shape, shape, strict=True)
            if isinstance(own, ir.Var)
        }
        for store in (block.body for block in _blocks(func)):
            element = partial(_element, store, sizes, known)
            shape = substitute(list(store.buffer.shape), sizes)
            known[store.buffer] = shape, element if shape else _scalar(self._step(element(())))
        return known[func.params[-1]]

    def _step(self, value: ir.Expr) -> ir.Expr:
        """What stands for the value from here on. Its tile has 32 bits, if they are enough."""
        small = self.ranges.smallest(self.ranges.narrowed(value))
        name = self._named(self._tile(small))
        self.ranges |= {name: self.ranges.of(small)} if is_integer(name) else {}
        return name.astype(dtype_of(value))

    def _named(self, x: Tile) -> ir.Var:
        self.tiles[name := ir.Var("step", x.dtype)] = x
        return name

    def _tile(self, value: ir.Expr) -> Tile:
        names = [x for x in dict.fromkeys(collect(value, ir.Var)) if x in self.tiles]
        for name in (x for x in names if self.tiles[x].weight > MOST_COPIED_NODES):
            self.tiles[name] = stored(self.tiles[name])

        def function(*elements: ir.Expr) -> ir.Expr:
            return substitute(value, dict(zip(names, elements, strict=True)))

        return mapped(function, dtype_of(value), *(self.tiles[x] for x in names))


def _scalar(value: ir.Expr) -> Element:
    return lambda _: value


def _element(store: tirx.BufferStore, sizes: Any, tensors: Any, at: Sequence[ir.Expr]) -> ir.Expr:
    """What a kernel stores at an index, with the `tensors`' elements in place of its loads."""
    pairs = zip(store.indices, at, strict=True)
    indices = {axis: tirx.Cast(axis.ty, x) for axis, x in pairs if isinstance(axis, ir.Var)}
    edits = [
        (
            ir.TensorLoad,
            lambda load, walk: tensors[load.source][1]([*map(walk.mutate, load.indices)]),
        ),
        (ir.Var, lambda var, _: indices.get(var, sizes.get(var, var))),
    ]
    return tvm_ffi.structural_mutate(store.value, edits)
