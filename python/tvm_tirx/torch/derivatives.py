"""Gives an operator its derivatives in both modes, or a refusal, under autograd and `torch.func`.

`torch.library.register_autograd` knows only reverse mode: it drops a tangent in silence, and
`torch.func.grad` refuses it. So we register a kernel like those that PyTorch generates for its own
operators, which differentiates at one level of the transforms and hands the call to the next.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..compat import pytorch as private

type Gradients = Sequence[Callable[[], Tensor | None] | None]  # a function for each argument's


class Derivatives(NamedTuple):
    """The functions that differentiate an operator, and which of its arguments they need `saved`.

    Each takes the operator's arguments last, with None for a tensor that is not saved. Before those
    it takes the outputs after the first, which are all saved.

    Attributes:
        gradients: Takes first the gradient of each output, None where there is none.
        tangent: Takes first a list of the arguments' tangents, likewise.
        detour: Gives the result by another operator, which keeps more for its derivatives, or None.
    """

    gradients: Callable[..., Gradients]
    tangent: Callable[..., Any]
    saved: slice
    detour: Callable[..., Tensor | None] = lambda *_: None


def refusing(name: str) -> Derivatives:
    return Derivatives(partial(refuse_backward, name), partial(refuse_tangents, name), slice(0))


def by_way_of(operator: Any) -> Derivatives:
    """The derivatives of the first output of `operator`, which takes the same arguments."""
    return refusing(operator.__name__)._replace(detour=lambda *arguments: operator(*arguments)[0])


def total(*terms: Tensor | None) -> Tensor | None:
    """The sum of the terms that there are."""
    given = [term for term in terms if term is not None]
    return reduce(torch.add, given) if given else None


def bilinear_tangent(
    product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, *tangents: Tensor | None
) -> Tensor | None:
    pairs = (tangents[0], b), (a, tangents[1])
    return total(*(product(x, y) for x, y in pairs if x is not None and y is not None))


def refuse_backward(name: str, *_: object) -> NoReturn:
    raise NotImplementedError(
        f"tvm_tirx::{name} has no backward. Detach its inputs, or use torch.no_grad()."
    )


def refuse_tangents(name: str, *_: object) -> NoReturn:
    raise NotImplementedError(f"tvm_tirx::{name} has no forward derivative. Detach its inputs.")


def needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and private.any_requires_grad(*arguments)


def has_tangent(*arguments: Any) -> bool:
    # Looking costs microseconds a tensor. A graph of `torch.compile` enters a level unannounced.
    is_traced = private.dispatch_stack_depth() or private.are_transforms_active()
    if private.forward_level() < 0 and not is_traced:
        return False
    tensors = (x for x in arguments if isinstance(x, Tensor))
    return any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def is_differentiated(*tensors: Tensor | None) -> bool:
    """Whether, within a derivative, what is computed from these is differentiated in its turn."""
    return torch.is_grad_enabled() or has_tangent(*tensors)


def autograd_kernel(operator: Any, derivatives: Derivatives) -> Callable[..., Tensor]:
    """The kernel to register for the dispatch key `Autograd`. It takes the key set first."""

    def below_autograd(keys: Any, *arguments: Any) -> Any:
        with private.BelowAutograd():
            return operator.redispatch(keys & private.AFTER_AUTOGRAD_KEYS, *arguments)

    def restored(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Any]:
        arguments = list(ctx.options)
        arguments[derivatives.saved] = tensors[ctx.kept :]
        return [*tensors[: ctx.kept], *arguments]

    class Differentiated(private.SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, keys: Any, *arguments: Any) -> Any:
            # A function runs with both modes off, but the levels outside this one need them.
            with torch.enable_grad(), private.set_forward_grad_enabled(True):
                result = below_autograd(keys, *arguments)
            kept = result[1:] if isinstance(result, tuple) else ()
            ctx.options = [None if isinstance(x, Tensor) else x for x in arguments]
            ctx.kept = len(kept)
            ctx.save_for_backward(*kept, *arguments[derivatives.saved])
            ctx.save_for_forward(*kept, *arguments[derivatives.saved])
            ctx.set_materialize_grads(False)
            return result

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            if all(gradient is None for gradient in gradients):
                return (None,) * len(ctx.needs_input_grad)
            makers = None, *derivatives.gradients(*gradients, *restored(ctx, ctx.saved_tensors))
            pairs = zip(makers, ctx.needs_input_grad, strict=True)
            return tuple(make() if make and needed else None for make, needed in pairs)

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
            with private.set_forward_grad_enabled(True):
                saved = ctx.saved_tensors
                primals = [x if x is None else forward_ad.unpack_dual(x, level=0)[0] for x in saved]
                return derivatives.tangent(tangents, *restored(ctx, primals))

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        if not (needs_gradient(*arguments) or has_tangent(*arguments)):
            return below_autograd(keys, *arguments)
        complete, _ = private.fill_defaults(private.schema_of(operator), arguments, {})
        if (result := derivatives.detour(*complete)) is not None:
            return result
        with private.enable_single_level_autograd_function():
            return Differentiated.apply(keys, *complete)

    return kernel
