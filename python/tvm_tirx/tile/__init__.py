"""The tile language: what users call inside a `T.prim_func` to write a tile program.

Each function returns a lazy `Tile` (`values.py`). When TVMScript's parser assigns or stores one
(`parser.py`, `variables.py`), it becomes the operations of `tile_ir/ops.py` (`storage.py`).

To add an elementwise function, define it in `maths.py` and export it here. Most others can be made
of those, as in `sorting.py`. For a new operation of the IR, see `docs/architecture.md`.
"""

from ..ir.powers import next_power_of_2
from . import launches, methods, parser, spellings
from .arrays import (
    arange,
    broadcast,
    broadcast_to,
    expand_dims,
    flip,
    full,
    permute,
    ravel,
    reshape,
    take_along_axis,
    transpose,
    zeros,
    zeros_like,
)
from .arrays import permute as trans
from .arrays import reshape as view
from .descriptors import Descriptor, gather, load, load_im2col, scatter, store
from .joins import cat, interleave, join, split
from .maths import absolute as abs
from .maths import (
    cast,
    ceil,
    clamp,
    cos,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    umulhi,
    where,
)
from .maths import divide as div_rn
from .maths import sqrt as sqrt_rn
from .products import dot, dot_scaled
from .random import philox, rand, rand4x, randint, randint4x, randn, randn4x
from .reductions import argmax, argmin, max, min, softmax, sum
from .scalars import item
from .scans import associative_scan, cumprod, cumsum, reduce, reduce_or, xor_sum
from .sorting import histogram, sort, topk
from .spellings import (
    assume,
    atomic_add,
    atomic_and,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    cdiv,
    static_assert,
)
from .spellings import loop_range as range
from .spellings import loop_range as static_range
from .spellings import unchanged as max_constancy
from .spellings import unchanged as max_contiguous
from .spellings import unchanged as multiple_of
from .tensor_maps import (
    descriptor,
    im2col_descriptor,
    make_tensor_descriptor,
    reinterpret_tensor_descriptor,
)
from .values import Tile

launches.install()
methods.install()
parser.install()

__all__ = [name for name, value in vars().items() if callable(value)]


def __getattr__(name: str) -> str:
    """A dtype, such as `tile.float16`."""
    if name not in spellings.DTYPES:
        raise spellings.missing(name)
    return spellings.DTYPES[name]
