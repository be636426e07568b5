"""Transposed convolutions, with their channels second, or last as `layouts.py` puts them."""

from tvm import te

from ...workloads.convolution import Convolution, Form
from .definition import Legaliser, OpCall, Shape, defined_by


def _transposed(op: OpCall, x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    attrs, axes = op.attrs, "DHW"[2 - x.ndim :]

    def form(shape: Shape, layout: str, outer: str, channels: str) -> Form:
        order = outer + channels + axes
        if layout not in (order, outer + axes + channels):
            raise ValueError(f"a transposed convolution cannot take the layout {layout}")
        return Form([shape[layout.index(axis)] for axis in order], layout != order)

    forms = (
        form(op.shape, attrs.out_layout, "N", "C"),
        form(weight.shape, attrs.kernel_layout, "I", "O"),
        form(x.shape, attrs.data_layout, "N", "C"),
    )
    stride, padding, dilation = (
        [*map(int, x)] for x in (attrs.strides, attrs.padding, attrs.dilation)
    )
    maths = Convolution(*forms, stride, padding[: len(stride)], dilation, int(attrs.groups))
    total = maths.images(weight, x)
    return total if str(total.dtype) == op.dtype else op.result(lambda at: total(*at))


LEGALISERS: dict[str, Legaliser] = {
    f"nn.conv{rank}d_transpose": defined_by(_transposed) for rank in (1, 2, 3)
}
