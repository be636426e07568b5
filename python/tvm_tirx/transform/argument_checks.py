"""What the launcher checks beyond TVM's own shapes, dtypes, devices and strides."""

from collections.abc import Iterator
from itertools import product

from tvm import ir, tirx

from ..ir import Code, collect, constant, simplify, variables
from ..tile import tensors
from ..tile.ops import Dot, Elementwise, Load, Store, read_tiles, tile_ops, written_tile
from ..tile.tensors import MAX_EXTENT
from .host_queries import Address


def require(condition: ir.Expr, message: str) -> Code:
    condition = simplify(condition)
    if isinstance(condition, tirx.IntImm) and condition.value:
        return None
    return tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(message)])


def argument_checks(program: tirx.PrimFunc) -> Iterator[Code]:
    ops = list(tile_ops(program.body))
    views = {stmt.buffer: stmt.data for stmt in collect(program.body, tirx.DeclBuffer)}

    def parameter(tensor: tirx.Buffer) -> tirx.Buffer:
        return next(p for p in program.params if p in variables(views.get(tensor, tensor)))

    operands = {tile for op in ops if isinstance(op, Dot) for tile in read_tiles(op)}
    fills = [op for op in ops if written_tile(op) in operands]
    read = [op.tensor for op in fills if isinstance(op, Load)]
    values = [op.value for op in fills if isinstance(op, Elementwise)]
    read += [load.source for load in collect(values, ir.TensorLoad)]
    written = [op.tensor for op in ops if isinstance(op, Store)]
    for tensor in dict.fromkeys(op.tensor for op in ops if isinstance(op, Load | Store)):
        fits = tensors.all_of([constant(extent, "int64") <= MAX_EXTENT for extent in tensor.shape])
        yield require(fits, f"{parameter(tensor).name} has an axis longer than {MAX_EXTENT}.")
    for tensor in dict.fromkeys(op.tensor for op in ops if isinstance(op, Load)):
        whole = parameter(tensor)
        if tensor.dtype != whole.dtype:  # tiles of scales, which are copied with their padding
            yield require(
                _address_range(tensor)[1] <= _address_range(whole)[1],
                f"{whole.name} is too short: it must be padded to whole tiles of 128 x 4.",
            )
    outputs, inputs = (dict.fromkeys(map(parameter, group)) for group in (written, read))
    for output, operand in product(outputs, inputs):
        yield require(
            _apart(output, operand),
            f"The output {output.name} overlaps the operand {operand.name}, which would be "
            f"overwritten while it is still being read. Pass a separate output.",
        )


def _apart(first: tirx.Buffer, second: tirx.Buffer) -> ir.Expr:
    (a, a_size), (b, b_size) = _address_range(first), _address_range(second)
    empty = [extent == 0 for extent in (*first.shape, *second.shape)]
    if first.strides or second.strides:
        # Strided views may interleave without sharing an element, so only their starts can tell.
        return tirx.any(a != b, *empty)
    return tirx.any(a + a_size <= b, b + b_size <= a, *empty)


def _address_range(tensor: tirx.Buffer) -> tuple[ir.Expr, ir.Expr]:
    size_bytes = tensors.span(tensor) * tensor.dtype.bits // 8
    return Address(tensor.data).call(), size_bytes
