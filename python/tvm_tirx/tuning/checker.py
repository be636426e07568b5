"""Random arguments for a function, and a check of its outputs against a reference kernel's."""

from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import tvm
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var, is_prim_expr
from tvm.runtime import Device, Tensor

from ..errors import ScheduleError
from ..ir.rewrite import collect, variables
from ..problem import Problem, recognise
from ..tiling.method import E4M3
from . import tensor_kernels
from .pool import Kernel

type Fill = Callable[[Tensor, int], None]

# Covers the order of an fp32 sum, tf32 operands and the tensor cores' truncation.
_LEAST_EPSILON = 2**-10


class Checker:
    """Holds the `arguments` that every candidate is run on, first checked and then timed."""

    def __init__(self, func: tirx.PrimFunc, device: Device) -> None:
        problem = recognise(func)
        outputs, fills = problem.outputs, dict(_special_fills(problem))
        self._device = device
        self._read = variables([output.value for output in outputs])
        self._epsilons = {output.target.buffer: _epsilon(output.value) for output in outputs}
        self._values = {
            param: _argument(param, device, at, fills.get(param, tensor_kernels.fill_random))
            for at, param in enumerate(func.params)
        }
        self._expected: dict[Var, tuple[Tensor, float]] = {}
        self.arguments = list(self._values.values())

    def expect(self, reference: Kernel) -> None:
        """Runs the reference, into outputs of its own."""
        results = {output: _argument(output, self._device, 0) for output in self._epsilons}
        self._run(reference, self._values | results)
        self._expected = {
            output: (tensor, tensor_kernels.root_mean_square(tensor))
            for output, tensor in results.items()
        }

    def fault(self, kernel: Kernel) -> str | None:
        """How the kernel's result differs from the reference's, or None if it does not."""
        self._run(kernel, self._values)
        for output, (expected, scale) in self._expected.items():
            # An epilogue may cancel a sum after rounding it, so errors scale with typical values.
            epsilon = self._epsilons[output]
            absolute = 4 * epsilon * scale + (epsilon > 0 and "float" not in str(output.dtype))
            actual = self._values[output]
            if wrong := tensor_kernels.count_mismatches(actual, expected, 2 * epsilon, absolute):
                return f"{wrong} elements of {output.name} differ from the reference"
        return None

    def _run(self, kernel: Kernel, values: dict[Var, Any]) -> None:
        for seed, (param, value) in enumerate(values.items()):
            if param in self._epsilons and param in self._read:
                tensor_kernels.fill_random(value, seed)
            elif param in self._epsilons:
                tensor_kernels.fill_poison(value)
        kernel(*values.values())


def _special_fills(problem: Problem) -> Iterator[tuple[Var, Fill]]:
    """For the tensors in which Blackwell refuses arbitrary values."""
    for contraction in problem.contractions:
        if contraction.sparsity:
            yield contraction.sparsity.positions.buffer, tensor_kernels.fill_positions
        scales = [scale.value for scale in (contraction.a_scale, contraction.b_scale) if scale]
        for load in collect(scales, TensorLoad):
            if str(load.ty) == E4M3:
                yield load.source, tensor_kernels.fill_scales


def _argument(
    param: Var, device: Device, seed: int, fill: Fill = tensor_kernels.fill_random
) -> Any:
    if not tirx.is_buffer_var(param):
        return 0.75 if "float" in str(param.ty) else 1
    tensor = tvm.runtime.empty([int(size) for size in param.shape], param.dtype, device)
    fill(tensor, seed)
    return tensor


def require_plain_tensors(func: tirx.PrimFunc) -> None:
    """Refuses a function whose arguments a `Checker` cannot make."""
    for param in filter(tirx.is_buffer_var, func.params):
        sizes = [*param.shape, param.elem_offset]
        if param.strides or not all(isinstance(size, tirx.IntImm) for size in sizes):
            raise ScheduleError(
                f"Cannot tune with {param.name}, which has strides or a symbolic size. Tune the "
                "function for contiguous tensors of one size, and give this one the winning plan."
            )


def _epsilon(value: Expr) -> float:
    """The precision of the coarsest float that an output passes through. Integers are exact."""
    steps = [expr for expr in collect(value, Expr) if not isinstance(expr, TensorLoad)]
    dtypes = {str(expr.ty) for expr in steps if is_prim_expr(expr)}
    floats = [dtype for dtype in dtypes if "float" in dtype]
    return max((max(float(ml_dtypes.finfo(t).eps), _LEAST_EPSILON) for t in floats), default=0.0)
