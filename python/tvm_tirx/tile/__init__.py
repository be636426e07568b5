"""The tile program: whole-tile operations in ordinary loops, with no thread, barrier or stage."""

from . import methods, parser
from .arrays import arange, broadcast_to, full, reshape, take_along_axis, transpose, zeros
from .descriptors import Descriptor, gather, load, load_im2col, scatter, store
from .maths import absolute as abs
from .maths import (
    ceil,
    erf,
    exp,
    exp2,
    floor,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from .products import dot, dot_scaled
from .reductions import max, min, sum
from .tensor_maps import (
    descriptor,
    im2col_descriptor,
    make_tensor_descriptor,
    reinterpret_tensor_descriptor,
)
from .values import Tile

methods.install()
parser.install()

__all__ = [
    "Descriptor",
    "Tile",
    "abs",
    "arange",
    "broadcast_to",
    "ceil",
    "descriptor",
    "dot",
    "dot_scaled",
    "erf",
    "exp",
    "exp2",
    "floor",
    "full",
    "gather",
    "im2col_descriptor",
    "load",
    "load_im2col",
    "log",
    "log2",
    "make_tensor_descriptor",
    "max",
    "maximum",
    "min",
    "minimum",
    "reinterpret_tensor_descriptor",
    "reshape",
    "rsqrt",
    "scatter",
    "sigmoid",
    "sqrt",
    "store",
    "sum",
    "take_along_axis",
    "tanh",
    "transpose",
    "where",
    "zeros",
]
