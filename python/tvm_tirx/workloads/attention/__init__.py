"""Attention of any variant, on sequences that lie in any way, forward and backward."""

from tvm import tirx

from ...target import TargetLike, architecture, device_target
from .forward import forward
from .sequences import Batched
from .shape import Shape
from .tiles import Heads, Tiles, widest
from .variant import Variant, alignment_of


def attention(
    head_size: int,
    causal: bool | str = False,
    dtype: str = "bfloat16",
    scale: float | None = None,
    block: tuple[int, int] | None = None,
    target: TargetLike | None = None,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
    value_size: int | None = None,
) -> tirx.PrimFunc:
    """`out = softmax(q @ k.T * scale) @ v`, on tensors of (batch, heads, length, `head_size`).

    `k` and `v` may have fewer heads, each serving a run of the queries' heads. If `causal`, query
    `i` sees keys 0 to `i`, or with a `window` only so many of the last. With "bottom_right" for
    `causal`, it is the last query that sees up to the last key. With a `soft_cap`, a scaled score
    `x` counts as `soft_cap * tanh(x / soft_cap)`. `block` is the queries and the keys of one step.
    By default it suits `target`, or else this machine's GPU, or else any.
    """
    scale = head_size**-0.5 if scale is None else scale
    variant = Variant(scale, alignment_of(causal), window, soft_cap)
    heads, target = Heads(head_size, value_size or head_size, dtype), target or device_target()
    most = widest(heads, "sm_100a" if target is None else architecture(target))
    most = Tiles(min(most.rows, 128), most.columns) if target is None else most
    return forward(Shape(*heads[:3], variant, Batched(), *(block or most[:2]), lag=most.lag))
