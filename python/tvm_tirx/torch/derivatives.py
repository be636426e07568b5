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

type Gradients = Sequence[Callable[[], Tensor] | None]  # a function for each argument's


class Derivatives(NamedTuple):
    """The functions that differentiate an operator, and which of its arguments they need `saved`.

    Each takes the operator's arguments last, with None for a tensor that is not saved.

    Attributes:
        gradients: Takes first each output's gradient, and then what was kept. That has no
            derivatives, so it is empty where the gradients are differentiated in their turn.
        tangent: Takes first the arguments' tangents, None where there is none.
        keeping: Gives the outputs and then tensors to keep, or nothing if none are worth it.
    """

    gradients: Callable[..., Gradients]
    tangent: Callable[..., Tensor]
    saved: slice
    keeping: Callable[..., Sequence[Tensor]] = lambda *_: ()


def refusing(name: str) -> Derivatives:
    return Derivatives(partial(refuse_backward, name), partial(refuse_tangents, name), slice(0))


def bilinear_tangent(
    product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, *tangents: Tensor | None
) -> Tensor:
    da, db = tangents[:2]
    terms = [product(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    return reduce(torch.add, terms or [product(torch.zeros_like(a), torch.zeros_like(b))])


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
    tensors = (private.unbatched(x) for x in arguments if isinstance(x, Tensor))
    return any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def autograd_kernel(operator: Any, derivatives: Derivatives) -> Callable[..., Tensor]:
    """The kernel to register for the dispatch key `Autograd`. It takes the key set first."""
    results = len(private.schema_of(operator).returns)

    def below_autograd(keys: Any, *arguments: Any) -> Tensor:
        with private.BelowAutograd():
            return operator.redispatch(keys & private.AFTER_AUTOGRAD_KEYS, *arguments)

    def restored(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Any]:
        arguments = list(ctx.options)
        arguments[derivatives.saved] = tensors
        return arguments

    class Differentiated(private.SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, keys: Any, *arguments: Any) -> Any:
            # `torch.func` always makes gradients that can be differentiated.
            keeps = any(ctx.needs_input_grad) and not private.are_transforms_active()
            with private.BelowAutograd():
                outputs = derivatives.keeping(*arguments) if keeps else ()
            ctx.options = [None if isinstance(x, Tensor) else x for x in arguments]
            ctx.save_for_backward(*arguments[derivatives.saved], *outputs[results:])
            ctx.save_for_forward(*arguments[derivatives.saved])
            ctx.set_materialize_grads(False)
            if outputs:
                return outputs[0] if results == 1 else tuple(outputs[:results])
            # A function runs with both modes off, but the levels outside this one need them.
            with torch.enable_grad(), private.set_forward_grad_enabled(True):
                return below_autograd(keys, *arguments)

        @staticmethod
        def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
            if all(x is None for x in given):
                return (None,) * len(ctx.needs_input_grad)
            tensors, count = ctx.saved_tensors, derivatives.saved.stop
            is_differentiated = torch.is_grad_enabled() or has_tangent(*given, *tensors)
            kept = () if is_differentiated else tensors[count:]
            makers = None, *derivatives.gradients(*given, kept, *restored(ctx, tensors[:count]))
            pairs = zip(makers, ctx.needs_input_grad, strict=True)
            return tuple(make() if make and needed else None for make, needed in pairs)

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
            with private.set_forward_grad_enabled(True):
                saved = ctx.saved_tensors
                primals = [x if x is None else forward_ad.unpack_dual(x, level=0)[0] for x in saved]
                return derivatives.tangent(tangents, *restored(ctx, primals))

    def kernel(keys: Any, *arguments: Any) -> Tensor:
        if not (needs_gradient(*arguments) or has_tangent(*arguments)):
            return below_autograd(keys, *arguments)
        complete, _ = private.fill_defaults(private.schema_of(operator), arguments, {})
        with private.enable_single_level_autograd_function():
            return Differentiated.apply(keys, *complete)

    return kernel
