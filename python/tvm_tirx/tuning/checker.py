"""Random arguments for a function, and a check of its outputs against a reference kernel's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx
from tvm.ir import Expr, TensorLoad, Var, is_prim_expr
from tvm.runtime import Device, Tensor

from ..driver.compiler import check_examples
from ..errors import ScheduleError, Unsupported
from ..ir.rewrite import collect, variables
from ..planner.work import Sizes, estimate
from ..problem import Problem, recognise_any
from ..tile_ir.hazards import accesses
from ..tile_ir.mma import E4M3
from ..tile_ir.ops import Store, tile_ops
from ..transform.normalise import is_tile_program
from . import tensor_kernels
from .pool import Kernel

type Inputs = Mapping[str, Any]  # arrays, by the names of parameters

# Covers the order of an fp32 sum, tf32 operands and the tensor cores' truncation.
_LEAST_EPSILON = 2**-10
_NONE: Mapping[str, Any] = {}


class Checker:
    """Holds the `arguments` that every candidate is run on, first checked and then timed.

    `rivals` are other functions of the same signature. A tensor that any of them stores is
    compared. Before each run it is filled again if any reads it, and otherwise poisoned.
    """

    def __init__(
        self,
        func: tirx.PrimFunc,
        device: Device,
        sizes: Sizes = _NONE,
        inputs: Inputs = _NONE,
        rivals: Sequence[tirx.PrimFunc] = (),
    ) -> None:
        self.device, self._sizes, self._inputs = device, sizes, inputs
        self._epsilons: dict[Var, float] = {}
        self._read = {param for param in func.params if param.name in inputs}
        fills: dict[Var, str] = {}
        for other in (func, *rivals):
            effects = _effects_of(other)
            for param, theirs in zip(func.params, other.params, strict=True):
                if theirs in effects.epsilons:
                    epsilon = max(effects.epsilons[theirs], self._epsilons.get(param, 0.0))
                    self._epsilons[param] = epsilon
                if theirs in effects.read:
                    self._read.add(param)
                if theirs in effects.fills:
                    fills[param] = effects.fills[theirs]
        self._values = {param: self._argument(param) for param in func.params}
        for seed, (param, value) in enumerate(self._values.items()):
            if isinstance(value, Tensor):
                self._fill(param, value, seed, fills.get(param, "any"))
        self._expected: dict[Var, tuple[Tensor, float]] = {}
        self.arguments = list(self._values.values())

    def _argument(self, param: Var) -> Any:
        if not tirx.is_buffer_var(param):
            return self._sizes.get(param.name, 0.75 if "float" in str(param.ty) else 1)
        return tvm.runtime.empty(_shape_at(param, self._sizes), param.dtype, self.device)

    def _fill(self, param: Var, tensor: Tensor, seed: int, kind: str = "any") -> None:
        if param.name in self._inputs:
            tensor.copyfrom(np.asarray(self._inputs[param.name]).astype(str(param.dtype)))
        else:
            tensor_kernels.fill_random(tensor, seed, kind)

    def expect(self, reference: Kernel) -> None:
        """Runs the reference, into outputs of its own."""
        results = {output: self._argument(output) for output in self._epsilons}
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
                self._fill(param, value, seed)
            elif param in self._epsilons:
                tensor_kernels.fill_poison(value)
        kernel(*values.values())


class _Effects(NamedTuple):
    """What a function does with its tensors."""

    epsilons: dict[Var, float]  # the precision of each output
    read: set[Var]
    fills: dict[Var, str]


def _effects_of(func: tirx.PrimFunc) -> _Effects:
    if is_tile_program(func):
        outputs, read = _outputs_and_inputs(func)
    else:
        try:
            problem = recognise_any(func)
        except Unsupported:  # Then any tensor may be read, and any stored.
            outputs = read = set(filter(tirx.is_buffer_var, func.params))
        else:
            epsilons = {x.target.buffer: _epsilon(x.value) for x in problem.outputs}
            read = variables([output.value for output in problem.outputs])
            return _Effects(epsilons, read, dict(_special_fills(problem)))
    return _Effects({x: _epsilon([func.body, tirx.const(0, x.dtype)]) for x in outputs}, read, {})


def _special_fills(problem: Problem) -> Iterator[tuple[Var, str]]:
    """The tensors in which Blackwell refuses arbitrary values, each with its kind of fill."""
    for contraction in problem.contractions:
        if contraction.sparsity:
            yield contraction.sparsity.positions.buffer, "positions"
        scales = [scale.value for scale in (contraction.a_scale, contraction.b_scale) if scale]
        for load in collect(scales, TensorLoad):
            if str(load.ty) == E4M3:
                yield load.source, "scales"


def _outputs_and_inputs(program: tirx.PrimFunc) -> tuple[set[Var], set[Var]]:
    """The parameters that a tile program may store to, and those whose old values may count."""
    tensors = set(filter(tirx.is_buffer_var, program.params))
    pointers = {view.buffer: view.data for view in collect(program.body, tirx.DeclBuffer)}

    def behind(tensor: Var) -> set[Var]:
        return variables(pointers.get(tensor, tensor)) & tensors

    stores = [op for op in tile_ops(program.body) if isinstance(op, Store)]
    read = [x.tensor for x in accesses(program.body) if not x.written]
    read += [store.tensor for store in stores if store.reduce]
    return set().union(*(behind(x.tensor) for x in stores)), set().union(*map(behind, read))


def signature_of(func: tirx.PrimFunc, sizes: Sizes) -> list[str]:
    """The type of each parameter at the example sizes, as `float16[8, 64]`."""
    return [
        f"{x.dtype}{list(_shape_at(x, sizes))}" if tirx.is_buffer_var(x) else str(x.ty)
        for x in func.params
    ]


def _shape_at(tensor: Var, sizes: Sizes) -> tuple[int, ...]:
    return tuple(estimate(size, sizes, 0) for size in tensor.shape)


def require_plain_tensors(func: tirx.PrimFunc, sizes: Sizes, inputs: Inputs) -> None:
    """Refuses a function whose arguments a `Checker` cannot make."""
    tensors = {param.name: param for param in func.params if tirx.is_buffer_var(param)}
    for name, param in tensors.items():
        if param.strides or not isinstance(param.elem_offset, tirx.IntImm):
            raise ScheduleError(
                f"Cannot tune with {name}, which has strides or a symbolic offset. Tune the "
                "function for contiguous tensors, and give this one the winning plan."
            )
    check_examples(func, sizes)
    if not isinstance(inputs, Mapping) or inputs.keys() - tensors.keys():
        raise ValueError(f"inputs is a dict of arrays for some of {', '.join(tensors)}.")
    for name, given in inputs.items():
        if not isinstance(given, np.ndarray | list):
            raise TypeError(f"inputs[{name!r}] must be a NumPy array or a list, not {type(given)}.")
        array, dtype = np.asarray(given), str(tensors[name].dtype)
        if array.shape != (shape := _shape_at(tensors[name], sizes)):
            raise ValueError(f"inputs[{name!r}] has the shape {array.shape}, not {shape}.")
        if "int" in dtype and (array.astype(dtype) != array).any():
            raise ValueError(f"inputs[{name!r}] has values that {dtype} cannot hold.")


def _epsilon(value: object) -> float:
    """The precision of the coarsest float that an output passes through. Integers are exact."""
    steps = [expr for expr in collect(value, Expr) if not isinstance(expr, TensorLoad)]
    floats = {str(expr.ty) for expr in steps if is_prim_expr(expr) and "float" in str(expr.ty)}
    return max((max(float(ml_dtypes.finfo(t).eps), _LEAST_EPSILON) for t in floats), default=0.0)
