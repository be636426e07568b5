"""Finds keys and values whose heads were repeated for a group of queries, as models often do.

attention(q, repeat(k), repeat(v), broadcast_to(bias))    ->    attention(q, k, v, bias)
"""

from tvm import ir, relax

from ...ir import proves
from ..graphs import producer, transposed
from ..ops.definition import is_one


def without_repeats(builder: relax.BlockBuilder, call: relax.Call) -> ir.Expr:
    q, k, v, *bias = call.args
    keys, values = _unrepeated(builder, k), _unrepeated(builder, v)
    if not proves(keys.ty.shape[2] == values.ty.shape[2]):
        keys, values = k, v
    if bias and (spread := producer(builder, bias[0], "broadcast_to")) is not None:
        bias = [spread.args[0]] if spread.args[0].ty.ndim == bias[0].ty.ndim else bias
    return relax.Call(call.op, [q, keys, values, *bias], call.attrs)


def _unrepeated(builder: relax.BlockBuilder, x: ir.Expr) -> ir.Expr:
    """The tensor of which `x` has each head several times in a row, or else `x`.

    A repeat is a broadcast along a new axis after the heads, and a reshape that merges the two.
    """
    source, axes = transposed(builder, x)
    merge = producer(builder, source, "reshape")
    spread = None if merge is None else producer(builder, merge.args[0], "broadcast_to")
    if spread is None or not spread.ty.ndim == spread.args[0].ty.ndim == source.ty.ndim + 1:
        return x
    new, narrow, wide = axes[2] + 1, list(spread.args[0].ty.shape), list(spread.ty.shape)
    is_new, copies = is_one(narrow.pop(new)), wide.pop(new)
    merged = [size * copies if axis == axes[2] else size for axis, size in enumerate(wide)]
    pairs = zip([*narrow, *merged], [*wide, *source.ty.shape], strict=True)
    if not (is_new and all(proves(a == b) for a, b in pairs)):
        return x
    return builder.emit(relax.op.permute_dims(relax.op.reshape(spread.args[0], narrow), axes))
