"""A linear layer and its cross-entropy loss, with the logits of one chunk of tokens at a time.

For each chunk, a product stores the logits, a row kernel overwrites them with their gradient, and
two more products make the gradients of `x` and the weight. A summed loss does that in its forward
pass, so no product is computed twice, and its backward pass only scales the results.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import pytorch as private
from ..tile_ir.tensors import LINE_BYTES
from . import loss_programs as programs
from .derivatives import Derivatives, Gradients, has_tangent
from .kernels import addressable, as_rows, check, compact, define, dtype_of, launch
from .linear import LINEAR, autocast, check_linear, first_gradients, in_turn, linear_tangent
from .loss_programs import Chunk, Criterion

_REDUCTIONS = "mean", "sum", "none"
# Chunks are multiples of the step, which fill whole tiles and have kernels built for their size.
_STEP_TOKENS, _MOST_TOKENS = 512, 8192
# For each weight, a chunk moves 8 bytes of float32 sums, and a token takes 3 multiply-adds. Hopper
# does about 100 of those in the time of a byte, so here the sums take an eighth of the products'.
_LEAST_TOKENS = 2048
_MEMORY_SHARE = 4  # Chunks grow while the peak is this many times below that with all the logits.


class _Arguments(NamedTuple):
    """Those that both operators start with."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    label_smoothing: float

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.ignore_index, self.label_smoothing)

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias).float(), target, ...)`, with the classes last.

    `target` has a class for each row of `x`. One that is out of range gives NaN.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    options = ignore_index, label_smoothing, reduction != "none"
    loss = LINEAR_CROSS_ENTROPY(*autocast(x, weight, bias), target, *options)
    if reduction != "mean":
        return loss
    count = (target.long() != ignore_index).sum()
    return loss.where(count > 0, 0) / count  # A mean of nothing is NaN, but its gradients are zero.


def chunk_tokens(tokens: int, classes: int, features: int) -> int:
    """How many tokens have their logits stored at once. Larger chunks are faster.

    Sizes are counted in rows of 16-bit logits. The weight's gradient takes `features` of them, and
    its float32 sums twice as many.
    """
    of_x = tokens * features // classes
    spare = (tokens + features + of_x) // _MEMORY_SHARE - 2 * features - of_x
    most = max(_least_tokens(features), min(spare, _MOST_TOKENS) // _STEP_TOKENS * _STEP_TOKENS)
    chunks = max((tokens + most // 2 - 1) // most, 1)  # A short one would cost as much in sums.
    return max(-(-tokens // (chunks * _STEP_TOKENS)), 1) * _STEP_TOKENS


def _least_tokens(features: int) -> int:
    """Logits up to the size of the weight's gradient are free, since it later takes their place."""
    return max(_LEAST_TOKENS, features // _STEP_TOKENS * _STEP_TOKENS)


def _new_losses(given: _Arguments) -> Tensor:
    """Check the arguments, and allocate each token's loss."""
    x, weight, bias, target, _, smoothing = given
    check_linear(x, weight, bias)
    check(weight.shape[0] > 0, lambda: "weight must have a row for each class, but has none")
    is_index = target.dtype in (torch.int64, torch.int32, torch.uint8)
    check(
        is_index, lambda: f"target must hold classes as int64, int32 or uint8, not {target.dtype}"
    )
    fits = target.shape == x.shape[:-1]
    check(fits, lambda: f"a target of {tuple(target.shape)} does not fit x of {tuple(x.shape)}")
    check(target.device == x.device, lambda: f"target is on {target.device}, but x on {x.device}")
    check(0 <= smoothing <= 1, lambda: f"label_smoothing must be from 0 to 1, not {smoothing}")
    return x.new_empty(target.shape, dtype=given.wide_dtype)


def _chunks(given: _Arguments) -> Iterator[tuple[slice, Chunk, list[Tensor], Tensor]]:
    """For each chunk: its rows, its description, the linear layer's operands, and its targets."""
    x, x_layout = addressable(as_rows(given.x), by_columns=False)
    weight, weight_layout = addressable(given.weight)
    bias = [] if given.bias is None else [compact(given.bias)]
    target = compact(given.target.long()).view(-1)
    (classes, features), line = weight.shape, LINE_BYTES // x.element_size()
    step, stride = chunk_tokens(len(x), classes, features), -(-classes // line) * line
    for start in range(0, len(x), step):
        count = min(step, len(x) - start)
        rows, tokens = slice(start, start + count), "m" if count % _STEP_TOKENS else count
        chunk = Chunk(tokens, classes, features, x_layout, weight_layout, stride)
        yield rows, chunk, [x[rows], weight, *bias], target[rows]


def _loss(*arguments: Any) -> Tensor:
    """The loss alone. It too goes by chunks, since the compiler may choose to store the logits."""
    given, is_summed = _Arguments(*arguments[:-1]), arguments[-1]
    losses = _new_losses(given)
    for rows, chunk, operands, target in _chunks(given):
        options = chunk, given.bias is not None, given.criterion
        launch(programs.losses, options, *operands, target, losses.view(-1)[rows])
    return losses.sum() if is_summed else losses


def _fake_loss(*arguments: Any) -> Tensor:
    losses = _new_losses(_Arguments(*arguments[:-1]))
    return losses.new_empty(()) if arguments[-1] else losses


def _new_outputs(*arguments: Any) -> tuple[Tensor, ...]:
    """The losses, and the unscaled gradients of `x`, the weight and the bias, empty unless needed.

    They are in float32, unless one product makes them and bfloat16 has the range for them.
    """
    given, needs = _Arguments(*arguments[:-2]), arguments[-1]
    losses, (x, weight, *_), wide = _new_losses(given), given, given.wide_dtype
    narrow = x.dtype if x.dtype == torch.bfloat16 else wide
    is_one_chunk = losses.numel() <= _least_tokens(x.shape[-1]) * 3 // 2
    shapes = x.shape, weight.shape, weight.shape[:1]
    forms = zip(shapes, (narrow, narrow if is_one_chunk else wide, wide), needs, strict=True)
    return losses, *(x.new_empty(shape if need else 0, dtype=t) for shape, t, need in forms)


def _losses_and_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """The losses, and `GAIN` times the gradients of their sum, with any `weights` of at most 1."""
    given, weights = _Arguments(*arguments[:-2]), arguments[-2]
    losses, dx, d_weight, d_bias = _new_outputs(*arguments)
    if not losses.numel():
        return losses, dx, d_weight.zero_(), d_bias.zero_()
    factors = [] if weights is None else [compact(weights).view(-1)]
    for rows, chunk, operands, target in _chunks(given):
        (x, weight, *bias), adds = operands, rows.start > 0
        if not adds:  # The first chunk is the largest.
            storage = x.new_empty(len(x), chunk.logits_stride)
        z = storage[: len(x), : chunk.classes]
        launch(programs.logits, (chunk, bool(bias)), *operands, z)
        of_tokens = target, *(y[rows] for y in (*factors, losses.view(-1)))
        launch(programs.logit_gradients, (chunk, bool(factors), given.criterion), *of_tokens, z)
        if dx.numel():
            launch(programs.input_gradient, (chunk, dtype_of(dx)), z, weight, as_rows(dx)[rows])
        if d_weight.numel():
            launch(programs.weight_gradient, (chunk, dtype_of(d_weight), adds), z, x, d_weight)
        if d_bias.numel():
            launch(programs.bias_gradient, (chunk, dtype_of(d_bias), adds), z, d_bias)
    return losses, dx, d_weight, d_bias


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    out = gradient.new_empty(gradient.shape, dtype=dtype)
    if out.numel():
        tensors = [compact(x).view(-1) for x in (gradient, factor, out)]
        launch(programs.scaled, tuple(map(dtype_of, tensors)), *tensors)
    return out


def _unscaled(given: _Arguments, weights: Tensor | None) -> Sequence[Tensor]:
    needs = [x is not None and x.requires_grad for x in given[:3]]
    return LOSSES_AND_GRADIENTS(*given, weights, needs)


def _keeping(*arguments: Any) -> Sequence[Tensor]:
    if not arguments[-1]:
        return ()
    losses, *gradients = _unscaled(_Arguments(*arguments[:-1]), None)
    return losses.sum(), *gradients


def _gradients(dy: Tensor, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    given, others = _Arguments(*arguments[:-1]), (None,) * 4
    if not kept:
        dy = dy.where(given.target.long() != given.ignore_index, 0)
        is_differentiated = torch.is_grad_enabled() or has_tangent(dy, *given[:3])
        if is_differentiated or private.are_transforms_active():
            x, weight, bias = _with_range(*given[:3])
            dz = _logit_gradients(LINEAR(x, weight, bias), given) * dy[..., None]
            return *first_gradients(dz.to(x.dtype), x, weight), *others
        largest = dy.abs().amax() if dy.numel() else dy.new_ones(())
        dy, (_, *kept) = largest, _unscaled(given, dy / largest.where(largest > 0, 1))
    return *(partial(SCALED, gradient, dy, given.x.dtype) for gradient in kept), *others


def _tangent(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor:
    given = _Arguments(*arguments[:-1])
    layer = _with_range(*given[:3])
    dz = linear_tangent([*_with_range(*tangents[:3]), None, None], *layer, None, None)
    terms = _logit_gradients(LINEAR(*layer), given) * dz
    return terms.sum() if arguments[-1] else terms.sum(-1)


def _with_range(*tensors: Any) -> list[Any]:
    """The tensors, with float16 widened, in which the logits' gradients would underflow."""
    return [x.float() if x is not None and x.dtype == torch.float16 else x for x in tensors]


def _logit_gradients(logits: Tensor, given: _Arguments) -> Tensor:
    """`programs.logit_gradients` of all the logits at once, in a form that has derivatives."""
    classes, target = logits.shape[-1], given.target.long()[..., None]
    is_target = (target == torch.arange(classes, device=target.device)).to(given.wide_dtype)
    wanted = is_target * (1 - given.label_smoothing) + given.label_smoothing / classes
    gradients = logits.softmax(-1, dtype=given.wide_dtype) - wanted
    gradients = gradients.where((target >= 0) & (target < classes), torch.nan)
    return gradients.where(target != given.ignore_index, 0)


_GIVEN = "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float smoothing"
LINEAR_CROSS_ENTROPY = define(
    f"linear_cross_entropy({_GIVEN}, bool is_summed) -> Tensor",
    _loss,
    _fake_loss,
    Derivatives(_gradients, _tangent, slice(4), _keeping),
)
LOSSES_AND_GRADIENTS = define(
    f"losses_and_gradients({_GIVEN}, Tensor? weights, bool[] needs)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _losses_and_gradients,
    _new_outputs,
)
SCALED = define(
    "scaled_gradient(Tensor gradient, Tensor factor, ScalarType dtype) -> Tensor",
    _scaled,
    lambda gradient, _, dtype: gradient.new_empty(gradient.shape, dtype=dtype),
)
for _operator in LINEAR_CROSS_ENTROPY, SCALED:
    torch.library.register_vmap(_operator, partial(in_turn, _operator))
