"""The launcher's checks for a graph's kernels: of their lengths, and that no output overlaps."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tvm import tirx

from ..ir import Code
from ..ir.host_queries import require
from ..problem import Problem
from ..problem.emit import size_of
from ..problem.graph.stages import Graph, extent_of, loads_in
from ..problem.graph.streams import MOST_POSITIONS, Stream, is_own_element
from ..problem.tensor import SymbolicTensor
from ..tile_ir.tensors import all_of
from ..tiling.streams.places import long_column
from .overlap import inputs_apart, outputs_apart

type MayBeSame = Callable[[tirx.Buffer, tirx.Buffer], bool]  # of an output and an input


def length_checks(stream: Stream) -> Code:
    loops = (x for x in (*stream.outer, *stream.columns) if x is not long_column(stream))
    extents = [*(loop.extent for loop in loops), extent_of(stream.outer)]
    fits = all_of([size_of(extent) <= MOST_POSITIONS for extent in extents])
    return require(fits, f"An axis, or the number of rows, is more than {MOST_POSITIONS}.")


def overlap_checks(
    graph: Graph, kernels: Sequence[Problem | Stream], in_source: MayBeSame
) -> Iterator[Code]:
    """An input may be an output itself, if the source and the kernels both read it in time."""
    outputs = dict.fromkeys(target.tensor for target, _ in graph.outputs)
    values = [*(stage.value for stage in graph.stages), *(value for _, value in graph.outputs)]
    read = dict.fromkeys(load.tensor for value in values for load in loads_in(value))
    inputs = [x for x in read if x not in outputs and x.buffer in set(graph.func.params)]
    yield outputs_apart([output.buffer for output in outputs])
    for output, source in product(outputs, inputs):
        is_alike = (len(output.shape), output.buffer.dtype.bits) == (
            len(source.shape),
            source.buffer.dtype.bits,
        )
        may_be_same = (
            is_alike
            and _is_read_in_time(output, source, kernels)
            and in_source(output.buffer, source.buffer)
        )
        yield inputs_apart(output.buffer, source.buffer, may_be_same)


def _is_read_in_time(
    output: SymbolicTensor, source: SymbolicTensor, kernels: Sequence[Problem | Stream]
) -> bool:
    """A product checks its own tensors as it launches."""
    is_written = False
    for kernel in kernels:
        if isinstance(kernel, Problem):
            is_safe, loads = True, source.buffer in kernel.tensors
            writes = any(x.target.buffer.same_as(output.buffer) for x in kernel.outputs)
        else:
            targets = [x for x in kernel.targets if x.tensor is output]
            found = [
                x for _, value in kernel.outputs for x in loads_in(value) if x.tensor is source
            ]
            is_plain = not kernel.dots and all(
                kernel.column_of(x) or not kernel.columns for x in found
            )
            is_safe = is_plain and all(is_own_element(kernel, x, targets) for x in found)
            loads, writes = bool(found), bool(targets)
        if loads and (is_written or (writes and not is_safe)):
            return False
        is_written |= writes
    return True
