"""Replaces `nn.attention` with calls of the tile programs, which read its tensors as they lie."""

import math
from collections import Counter
from typing import Any

from tvm import DataType, IRModule, ir, relax, te, tirx
from tvm_ffi import structural_equal

from ...arithmetic.number_formats import HALVES
from ...ir import collect
from ...workloads.attention.forward import forward, join
from ...workloads.attention.limits import HEAD_UNIT, widest_head
from ...workloads.attention.sequences import Batched
from ...workloads.attention.shape import Shape
from ...workloads.attention.sizes import Sizes
from ...workloads.attention.tiles import WIDEST_SUM, Heads, most_splits
from ...workloads.attention.variant import Variant
from ..graphs import graphs, is_call, transposed
from ..linking import Functions
from ..ops.attention import OPERATORS, scale_of
from ..ops.definition import Index, dtype_of, is_one, like, tensor
from .forms import divided, variant_of
from .views import Layout, as_columns, with_layouts

_DTYPES = *HALVES, "float32"
_SWAP = [0, 2, 1, 3]  # between heads inside the positions and outside them


class Launches:
    """Those of one module. Its `kernels` gain each program once."""

    def __init__(self, kernels: Functions, arch: str, mod: IRModule) -> None:
        self.kernels, self.arch, functions = kernels, arch, graphs(mod).values()
        self.mentions = Counter(x for f in functions for x in collect(f.body, ir.Var))
        limits = (f.attrs.get("tir_var_upper_bound", {}) for f in functions if f.attrs)
        self.bounds = {str(name): int(most) for x in limits for name, most in x.items()}

    def transposed(self, builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
        """An attention that only this transpose reads stores its result transposed."""
        x = call.args[0]
        source = builder.lookup_binding(x) if isinstance(x, relax.DataflowVar) else None
        is_own = self.mentions[x] == 2 and any(is_call(source, name) for name in OPERATORS)
        if is_own and list(map(int, call.attrs.axes or ())) == _SWAP and _is_taken(source):
            return self.attention(builder, source, has_heads_inside=False)
        return call

    def attention(self, builder: Any, call: relax.Call, has_heads_inside: bool) -> ir.Expr:
        """Heads are padded to what TMA can address, and wide values are taken in pieces."""
        if not _is_taken(call):
            return call
        variant, (q, k, v, *bias) = variant_of(call), call.args
        size, value_size = int(q.ty.shape[3]), int(v.ty.shape[3])
        q, k = (_columns(builder, x, 0, _padded(size)) for x in (q, k))
        pieces = []
        for first in range(0, value_size, WIDEST_SUM):
            width = min(value_size - first, WIDEST_SUM)
            inputs = q, k, _columns(builder, v, first, _padded(width))
            piece = self._attend(builder, variant, inputs, bias, has_heads_inside)
            pieces.append(_columns(builder, piece, 0, width))
        return relax.op.concat(pieces, 3) if pieces[1:] else pieces[0]

    def _attend(
        self, builder: Any, variant: Variant, inputs: Any, bias: Any, has_heads_inside: bool
    ) -> ir.Expr:
        (batch, queries, count, size), (_, keys, key_heads, value_size) = (
            x.ty.shape for x in inputs[::2]
        )
        matrices = (x for x in bias if not any(map(is_one, list(x.ty.shape)[2:])))
        mask_bytes = sum(DataType(dtype_of(x)).bits // 8 for x in matrices)
        heads = Heads(int(size), int(value_size), dtype_of(inputs[0]), bool(bias), mask_bytes)
        sizes = Sizes(batch, count, key_heads, queries, keys)
        chosen, most, splits = divided(sizes, heads, variant, self.arch, self.bounds)
        tensors, layouts, columns = list(bias), {}, {}
        for which, x in enumerate(inputs):
            source, axes = transposed(builder, x)
            layouts[len(tensors)] = _layout(axes != _SWAP, which == 0 and chosen.group > 1)
            if wider := as_columns(builder, x):
                x, columns[len(tensors)] = wider
            tensors.append(source if axes == _SWAP else x)
        rows = [queries, count] if has_heads_inside else [count, queries]
        out = relax.TensorType([batch, *rows, value_size], heads.dtype)
        shape = Shape(*heads[:3], variant, Batched(), *chosen)
        if most == 1:
            layouts[-1] = _layout(has_heads_inside, chosen.group > 1)
            return self._launch(
                builder, with_layouts(forward(shape), layouts, columns), tensors, out
            )
        layouts[-1] = _layout(False, chosen.group > 1)
        shapes = [splits, 3, batch, count, queries], [splits * batch, count, queries, value_size]
        types = [relax.TensorType(x, "float32") for x in shapes]
        parts = with_layouts(forward(shape, True, True), layouts, columns)
        found = self._launch(builder, parts, tensors, types)
        shape = Shape(*heads[:3], Variant(variant.scale), Batched(), *chosen[:2])
        layouts = {-2: [[0, 1], [2], [3], [4]], -1: _layout(has_heads_inside, False)}
        joined = with_layouts(join(shape, False, most_splits(most)), layouts, {})
        return self._launch(builder, joined, [found[0], found[1]], out)

    def _launch(self, builder: Any, func: Any, tensors: Any, out: Any) -> ir.Expr:
        same = (name for name, known in self.kernels.items() if structural_equal(known, func))
        symbol = next(same, f"tvm_tirx_attention_{len(self.kernels)}")
        self.kernels.setdefault(symbol, func)
        return builder.emit(relax.call_dps_packed(symbol, relax.Tuple(tensors), out))


def _is_taken(call: relax.Call) -> bool:
    """Whether the programs compute this call."""
    (q, k, v), window = call.args[:3], call.attrs.window_size
    if not dtype_of(q) == dtype_of(k) == dtype_of(v):
        return False
    if any(dtype_of(x) not in _DTYPES or x.ty.ndim != 4 for x in call.args):
        return False
    sizes = [getattr(x, "value", None) for y in call.args for x in y.ty.shape]
    heads = (getattr(x.ty.shape[3], "value", math.inf) for x in (q, k, v))
    fits = 0 not in sizes and max(heads) <= widest_head(dtype_of(q))
    return fits and math.isfinite(scale_of(call.attrs) or 0) and (window is None or int(window) > 0)


def _layout(has_heads_inside: bool, is_grouped: bool) -> Layout:
    """That of (batch, heads, length, head size), whose heads are two axes if they are grouped."""
    heads, last = ([1, 2], 4) if is_grouped else ([1], 3)
    middle = [[last - 1], heads] if has_heads_inside else [heads, [last - 1]]
    return [[0], *middle, [last]]


def _padded(size: int) -> int:
    return -(-size // HEAD_UNIT) * HEAD_UNIT


def _columns(builder: relax.BlockBuilder, x: ir.Expr, first: int, width: int) -> ir.Expr:
    """So many values of each head from the `first` on, with zeros beyond its end."""
    size = int(x.ty.shape[3])

    def head_columns(x: te.Tensor) -> te.Tensor:
        def element(at: Index) -> ir.Expr:
            value = x(*at[:3], first + at[3])
            return tirx.if_then_else(first + at[3] < size, value, like(value, 0))

        return tensor([*x.shape[:3], width], element, "columns")

    return x if (first, width) == (0, size) else builder.emit_te(head_columns, x)
