"""Transposed convolutions, which `layouts.py` has given their channels last."""

from tvm import te

from ...workloads.convolution import Convolution, Form
from .definition import Legaliser, OpCall, Shape, defined_by


def _transposed(op: OpCall, x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    def form(shape: Shape) -> Form:
        first, *spatial, channels = shape
        return Form([first, channels, *spatial], has_channels_last=True)

    attrs, forms = op.attrs, (form(op.shape), form(weight.shape), form(x.shape))
    stride, padding, dilation = (
        [*map(int, x)] for x in (attrs.strides, attrs.padding, attrs.dilation)
    )
    maths = Convolution(*forms, stride, padding[: len(stride)], dilation, int(attrs.groups))
    total = maths.images(weight, x)
    return total if str(total.dtype) == op.dtype else op.result(lambda at: total(*at))


LEGALISERS: dict[str, Legaliser] = {
    f"nn.conv{rank}d_transpose": defined_by(_transposed) for rank in (1, 2, 3)
}
