"""The launcher's checks of lengths and overlaps. TVM checks shapes, dtypes, devices and strides."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

from tvm import ir, tirx

from ..ir import Code, collect, constant, proves
from ..ir.host_queries import require
from ..problem import Output, Problem
from ..target import architecture
from ..tile_ir import tensors
from ..tile_ir.hazards import TileAccess, WorkItems, accesses
from ..tile_ir.ops import Dot, Elementwise, Load, ScaledDot, Store, TileOp, tile_ops
from ..tile_ir.program import Program
from ..tile_ir.tensors import MAX_EXTENT
from ..transform.legalise import legalise_formats
from ..transform.legalise.decode_narrow_tiles import PARTIAL_BYTES, whole_bytes
from .overlap import inputs_apart, outputs_apart, same_layout

type Parameters = dict[tirx.Buffer, tirx.Buffer]  # by the parameter itself, or by a view of it


def argument_checks(program: tirx.PrimFunc, problem: Problem | None) -> Iterator[Code]:
    """The checks for a tile program. `problem` is its source, or None if it is hand-written."""
    recognised = problem is not None
    ops, parameters = list(tile_ops(program.body)), Program.of(program).owners
    found = [access for access in accesses(program.body) if access.tensor in parameters]
    copied = {op.tensor for op in ops if isinstance(op, Load | Store)}
    loaded = {op.tensor for op in ops if isinstance(op, Load)}
    for tensor in dict.fromkeys(access.tensor for access in found):
        whole = parameters[tensor]
        if tensor in copied or not recognised:
            fits = [constant(extent, "int64") <= MAX_EXTENT for extent in tensor.shape]
            too_long = f"{whole.name} has an axis longer than {MAX_EXTENT}."
            yield require(tensors.all_of(fits), too_long)
        if recognised and tensor in loaded and tensor.dtype != whole.dtype:
            yield require(  # Tiles of scales are copied with their padding.
                tensors.span(tensor) * tensor.dtype.bits <= tensors.span(whole) * whole.dtype.bits,
                f"{whole.name} is too short: it must be padded to whole tiles of 128 x 4.",
            )
    if any(whole.dtype.bits == 4 for whole in parameters.values()):
        decoded = Program.of(legalise_formats(program, architecture(program.attrs["target"])))
        for view in (op.tensor for op in tile_ops(decoded.body) if isinstance(op, Load)):
            if (whole := decoded.owners.get(view, view)).dtype.bits == 4 < view.dtype.bits:
                yield require(whole_bytes(whole), f"{whole.name} {PARTIAL_BYTES}")
    if problem:
        yield outputs_apart(list(dict.fromkeys(parameters[x.tensor] for x in found if x.written)))
        yield _operands_apart(ops, parameters), _epilogue_inputs_apart(problem)
    else:
        yield race_checks(program)


def _operands_apart(ops: list[TileOp], parameters: Parameters) -> Iterator[Code]:
    """Check that no output overlaps an operand.

    Several work items read a dot's operands, and a row kernel may transpose its inputs.
    """
    dots = [i for i, op in enumerate(ops) if isinstance(op, Dot | ScaledDot)]
    fills = ops[: max(dots)] if dots else ops
    read = [op.tensor for op in fills if isinstance(op, Load)]
    values = [op.value for op in fills if isinstance(op, Elementwise)]
    read += [x.source for x in collect(values, ir.TensorLoad) if x.source in parameters]
    written = [op.tensor for op in ops if isinstance(op, Store)]
    outputs, inputs = (dict.fromkeys(parameters[t] for t in group) for group in (written, read))
    for output, operand in product(outputs, inputs):
        if not output.same_as(operand):  # which the recogniser has proved to be safe
            yield inputs_apart(output, operand)


def _epilogue_inputs_apart(problem: Problem) -> Iterator[Code]:
    """Check that no output overlaps an input of the epilogue.

    An input that is read only at the element that is then written may be the output itself.
    """
    values = [step.value for step in problem.steps] + [out.value for out in problem.outputs]
    loads = collect(values, ir.TensorLoad)
    written = {output.target.buffer for output in problem.outputs}
    inputs = dict.fromkeys(load.source for load in loads if load.source not in written)
    for output, source in product(problem.outputs, inputs):
        is_own = all(_is_own_element(x, output) for x in loads if x.source.same_as(source))
        yield inputs_apart(output.target.buffer, source, may_be_same=is_own)


def _is_own_element(load: ir.TensorLoad, output: Output) -> bool:
    """Whether `load` reads the element that `output` writes, if the two tensors lie alike."""
    target = output.target
    if len(load.indices) != len(target.buffer.shape):
        return False
    place = sum((axis.var * step for axis, step in target.strides.items()), target.offset)
    return proves(tensors.element_offset(target.buffer, load.indices) == place)


def race_checks(program: tirx.PrimFunc) -> Iterator[Code]:
    """Check that no work item of a hand-written program reads what another one stores.

    A parameter may be updated in place, if each work item keeps to its own part. Two parameters may
    not share memory, since the passes keep no order between them.
    """
    reads: dict[tirx.Buffer, list[TileAccess]] = defaultdict(list)
    stores: dict[tirx.Buffer, list[TileAccess]] = defaultdict(list)
    items, parameters = WorkItems(program), Program.of(program).owners
    for access in accesses(program.body):
        if access.tensor in parameters:
            (stores if access.written else reads)[access.tensor].append(access)
    yield outputs_apart(list(dict.fromkeys(parameters[tensor] for tensor in stores)))
    for target, source in product(stores, reads):
        output, operand = parameters[target], parameters[source]
        if not output.same_as(operand):
            remedy = " To work in place, read and store one parameter."
            yield inputs_apart(output, operand, remedy=remedy)
        elif not proves(tirx.Not(in_step := same_layout(target, source))) and any(
            items.may_race(read, stores[target]) for read in reads[source]
        ):
            yield require(
                tirx.any(tirx.Not(in_step), *(extent == 0 for extent in output.shape)),
                f"One work item may read a part of {output.name} that another one stores. "
                "Store to a separate parameter.",
            )
