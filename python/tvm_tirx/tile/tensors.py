"""Tensors in global memory, as tile copies see them: batch dimensions, then rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import lcm

import tvm_ffi
from tvm import ir, tirx

from ..errors import Unsupported
from ..ir import constant, simplify
from ..problem import Access, Axis, Contraction, Problem

TMA_MAX_RANK = 5
_ALIGNED_STRIDE = 128  # in elements of any format
MAX_EXTENT = 2**31 - 2**16  # TMA takes 32-bit coordinates, and a tile may overhang


@dataclass(frozen=True, eq=False)
class View:
    """A parameter redeclared with one dimension for each of `axes`, the contiguous one last."""

    declaration: tirx.DeclBuffer
    axes: tuple[Axis, ...]

    @property
    def tensor(self) -> tirx.Buffer:
        return self.declaration.buffer

    @property
    def name(self) -> str:
        return str(self.tensor.name)


class Views:
    """A problem's operands and outputs as views. Equal accesses get one and the same view."""

    def __init__(self, problem: Problem) -> None:
        batch, m, n = problem.batch, problem.m, problem.n
        distinct: dict[tuple[object, ...], View] = {}

        def operand(access: Access, rows: Axis, k: Axis) -> View:
            view = view_of(access, batch, rows, k)
            roles = tuple(None if axis is k else axis for axis in view.axes)
            key = access.buffer, roles, tvm_ffi.StructuralKey(view.tensor.ty)
            return distinct.setdefault(key, view)

        def along(c: Contraction, side: str) -> Axis:
            return c.sparsity.kept if c.sparsity and c.sparsity.side == side else c.k

        self.operands = {
            c: (operand(c.a, m, along(c, "a")), operand(c.b, n, along(c, "b")))
            for c in problem.contractions
        }
        self.inputs = list(distinct.values())
        self.outputs = [view_of(output.target, batch, m, n) for output in problem.outputs]
        self.all = self.inputs + self.outputs


def view_of(access: Access, batch: Sequence[Axis], rows: Axis, columns: Axis) -> View:
    """View `access` as matrices over `rows` and `columns`, transposed if that is how they lie."""
    buffer = access.buffer
    if _contiguity(access, rows) > _contiguity(access, columns):
        rows, columns = columns, rows
    axes = (*(axis for axis in batch if axis in access.strides), rows, columns)
    if len(axes) > TMA_MAX_RANK:
        raise Unsupported(
            f"{buffer.name} has {len(axes) - 2} batch axes that do not merge, "
            f"and TMA takes {TMA_MAX_RANK - 2}"
        )
    # An axis without a stride does not move the access. One of extent 1 may as well suit TMA.
    steps = [
        constant(1 if axis is columns else _ALIGNED_STRIDE, "int64")
        if axis.extent == 1
        else access.strides.get(axis, constant(0, "int64"))
        for axis in axes
    ]
    tensor = tirx.decl_buffer(
        [axis.extent for axis in axes],
        buffer.dtype,
        buffer.name,
        strides=steps,
        elem_offset=access.offset,
        layout=None,
    )
    return View(tirx.DeclBuffer(tensor, data=buffer.data), axes)


def _contiguity(access: Access, axis: Axis) -> int:
    """How likely `axis` is to have a stride of 1 at run time."""
    stride = access.strides.get(axis)
    if stride is None:
        return 1
    if stride == 1:
        return 3
    return 2 if not isinstance(stride, tirx.IntImm) and stride == strides(access.buffer)[-1] else 0


def strides(tensor: tirx.Buffer) -> list[ir.Expr]:
    """Strides in elements, as int64, whether declared or implied by the shape."""
    if tensor.strides:
        return [constant(stride, "int64") for stride in tensor.strides]
    steps = [constant(1, "int64")]
    for extent in reversed(tensor.shape[1:]):
        steps.insert(0, steps[0] * constant(extent, "int64"))
    return steps[: len(tensor.shape)]


def element_offset(tensor: tirx.Buffer, indices: Sequence[ir.Expr | int]) -> ir.Expr:
    """Where an element lies from the start of the tensor's data, as int64."""
    terms = (constant(i, "int64") * step for i, step in zip(indices, strides(tensor), strict=True))
    return sum(terms, constant(tensor.elem_offset, "int64"))


def span(tensor: tirx.Buffer) -> ir.Expr:
    """Elements from the start of the data to just past the last one of a non-empty tensor."""
    return simplify(element_offset(tensor, [extent - 1 for extent in tensor.shape]) + 1)


def tma_conditions(tensor: tirx.Buffer, written: bool, padded: bool = False) -> dict[str, ir.Expr]:
    """What TMA needs of a tensor, by the words for a breach. `padded` widens values to a byte."""
    size = 32 if padded else 16
    unit = lcm(size * 8, tensor.dtype.bits) // tensor.dtype.bits
    *outer, inner = strides(tensor)
    conditions = {
        "neither of its matrix axes has a stride of 1": inner == 1,
        f"it does not start on a multiple of {size} bytes": tensor.elem_offset % unit == 0,
        f"its strides are not non-negative multiples of {size} bytes": all_of(
            [tirx.all(step % unit == 0, step >= 0) for step in outer]
        ),
    }
    if written:
        # A TMA store runs on to the next 16 bytes, over whatever lies beside the tensor.
        conditions["its rows do not end on a multiple of 16 bytes"] = tensor.shape[-1] % unit == 0
    elif tensor.dtype.bits < 8:
        values = 128 if padded else 2
        conditions[f"its rows are not a multiple of {values} values"] = (
            tensor.shape[-1] % values == 0
        )
    return {breach: simplify(tirx.convert(holds)) for breach, holds in conditions.items()}


def tile_count(extent: ir.Expr, size: int) -> ir.Expr:
    return simplify(constant(tirx.ceildiv(extent, size)))


def all_of(conditions: Sequence[ir.Expr]) -> ir.Expr:
    distinct = {tvm_ffi.StructuralKey(condition): condition for condition in conditions}
    return reduce(tirx.all, distinct.values(), tirx.const(True, "bool"))
