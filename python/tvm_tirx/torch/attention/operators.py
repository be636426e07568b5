"""The operator of every attention, and that of its gradients."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...workloads.attention.shape import LOG_SUM_EXP
from ...workloads.attention.tiles import WIDEST_SUM
from ..derivatives import Derivatives, Gradients, refuse_tangents
from ..kernels import define
from ..linear import in_turn
from .arguments import SCHEMA, Arguments
from .launches import attend, differentiate, forward_lists, new_forward_lists


def _new_outputs(given: Arguments) -> tuple[Tensor, Tensor]:
    """The result, with its heads inside its positions, and the statistics if they are kept."""
    q, rows = given.q, given.q.shape[:3]
    stats = q.new_empty((3, *rows) if given.keeps_stats else 0, dtype=torch.float32)
    return _empty(q, (*rows, given.v.shape[3]), has_heads_inside=True), stats


def _empty(like: Tensor, shape: Sequence[int], has_heads_inside: bool) -> Tensor:
    order = (0, 2, 1, 3) if has_heads_inside else (0, 1, 2, 3)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (given := Arguments(*arguments)).check()
    return _new_outputs(given)


def _run(*arguments: Any, lists: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
    given = Arguments(*arguments)
    if "checked" not in (memo := given.memo):
        given.check()
        memo["checked"] = True
    out, stats = _new_outputs(given)
    if given.layout == "packed" or not given.has_keys:  # No kernel stores a token of no sequence.
        out.zero_()
        if given.keeps_stats:
            sinks = None if given.has_keys else given.sinks
            stats.zero_()[LOG_SUM_EXP] = -torch.inf if sinks is None else sinks[:, None]
    if given.has_keys and out.numel():
        attend(given, memo, out, stats, lists)
    return out, stats


def _new_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """Each lies as its tensor does, with its heads inside its positions or not."""
    return tuple(
        _empty(x, x.shape, x.stride(1) < x.stride(2)) if is_needed else x.new_empty(0)
        for x, is_needed in zip(arguments, arguments[-1], strict=False)
    )


def _run_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    given, (out, stats, d_out, d_lse, needs) = Arguments(*arguments[:-5]), arguments[-5:]
    gradients = _new_gradients(*arguments)
    is_empty = not (out.numel() and given.has_keys)
    if given.layout == "packed" or is_empty:
        for x in gradients:
            x.zero_()
    if not is_empty:
        into = [x if y else None for x, y in zip(gradients, needs, strict=True)]
        differentiate(given, (out, stats), d_out, d_lse, into)
    return gradients


def _keeping(*arguments: Any) -> Sequence[Tensor]:
    """The captured tensors are kept so that autograd sees any change to them."""
    given = Arguments(*arguments)
    outputs = ATTENTION(*given) if given.keeps_stats else ()
    return outputs and (*outputs, *outputs, *given.captured)


def _gradients(d_out: Any, d_stats: Any, kept: Sequence[Tensor], *arguments: Any) -> Gradients:
    given = Arguments(*arguments)._replace(keeps_stats=True)
    if given.layout == "paged":
        _refuse("paged_attention has no backward")
    if max(given.q.shape[3], given.v.shape[3]) > WIDEST_SUM:
        _refuse(f"attention has no backward for heads of more than {WIDEST_SUM}")
    out, stats = kept[:2] or ATTENTION(*given)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    d_lse = None if d_stats is None or not d_stats.numel() else d_stats[LOG_SUM_EXP]
    needs = [x.requires_grad for x in given[:3]]
    found = cache(lambda: GRADIENTS(*given, out, stats, d_out, d_lse, needs))

    def of_sinks() -> Tensor:
        assert given.sinks is not None
        deltas = (d_out.float() * out).sum(3) - (0 if d_lse is None else d_lse)
        shares = (given.sinks[:, None] - stats[LOG_SUM_EXP]).exp()
        terms = (-shares * deltas).where(stats[LOG_SUM_EXP] != -torch.inf, 0)
        return terms.sum((0, 2)).to(given.sinks.dtype)

    of_inputs = (partial(lambda at: found()[at], at) for at in range(3))
    of_mask = partial(_refuse, "attn_mask gets no gradient")
    return *of_inputs, of_sinks, of_mask, *[None] * (len(arguments) - 5)


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(f"tvm_tirx: {reason}. Detach it, or use torch.no_grad().")


ATTENTION = define(
    f"attention({SCHEMA}) -> (Tensor, Tensor)",
    _run,
    _fake,
    Derivatives(_gradients, partial(refuse_tangents, "attention"), slice(8), _keeping),
)
GRADIENTS = define(
    f"attention_gradients({SCHEMA}, Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, "
    "bool[] needs) -> (Tensor, Tensor, Tensor)",
    _run_gradients,
    _new_gradients,
)
# The layers of a compiled model look at their mask once, by these two.
LISTS = define(
    f"attention_lists({SCHEMA}) -> Tensor",
    lambda *arguments: forward_lists(Arguments(*arguments)),
    lambda *arguments: new_forward_lists(Arguments(*arguments)),
)
LISTED = define(
    f"listed_attention({SCHEMA}, Tensor lists) -> (Tensor, Tensor)",
    lambda *arguments: _run(*arguments[:-1], lists=arguments[-1:]),
    lambda *arguments: _fake(*arguments[:-1]),
)
for _operator in ATTENTION, GRADIENTS:
    torch.library.register_vmap(_operator, partial(in_turn, _operator))
