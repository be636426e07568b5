"""Puts convolutions' channels last, and removes transposes that undo each other."""

from tvm import IRModule, ir, relax

from ..ir import collect
from .graphs import graphs, rewritten

_CHANNELS_LAST = {
    "relax.nn.conv1d": ["NWC", "OWI"],
    "relax.nn.conv2d": ["NHWC", "OHWI"],
    "relax.nn.conv3d": ["NDHWC", "ODHWI"],
}


def with_plain_axes(mod: IRModule) -> IRModule:
    """TVM's layout conversion fails on an axis that counts from the end."""

    def plain(call: relax.Call, _: object) -> ir.Expr:
        axes = call.attrs.axis if call.op.name == "relax.squeeze" else call.attrs.axes
        if axes is None or min(map(int, axes), default=0) >= 0:
            return call
        make = getattr(relax.op, call.op.name.removeprefix("relax."))
        return make(call.args[0], [int(axis) % call.args[0].ty.ndim for axis in axes])

    either = relax.dpl.is_op("relax.squeeze") | relax.dpl.is_op("relax.permute_dims")
    return rewritten(mod, either(relax.dpl.wildcard()), plain)


def with_channels_last(mod: IRModule) -> IRModule:
    calls = (call for func in graphs(mod).values() for call in collect(func.body, ir.Call))
    used = {str(call.op.name) for call in calls if isinstance(call.op, ir.Op)}
    return relax.transform.ConvertLayout(_CHANNELS_LAST)(mod) if used & {*_CHANNELS_LAST} else mod


def without_round_trips(mod: IRModule) -> IRModule:
    """Importers transpose heads and positions for attention, often just after the model has."""
    inner = relax.dpl.is_op("relax.permute_dims")(source := relax.dpl.wildcard())
    outer = relax.dpl.is_op("relax.permute_dims")(inner)

    def cancel(call: relax.Call, matched: dict[relax.dpl.DFPattern, ir.Expr]) -> ir.Expr:
        first, second = (list(map(int, matched[x].attrs.axes or ())) for x in (inner, outer))
        undoes = first and second and [first[axis] for axis in second] == sorted(first)
        return matched[source] if undoes else call

    return rewritten(mod, outer, cancel)
