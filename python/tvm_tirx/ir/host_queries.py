"""Operations by which a launcher asks about its device, and the pass that lowers them.

    T.tvm_tirx.sm_count()      becomes      T.call_packed("tvm_tirx.sm_count", dev_id)

The pass runs after TVM has unpacked the arguments, since only then is the device's number known.
"""

import tvm_ffi
from tvm import ir, tirx

from .build import Code
from .operation import Operation, as_operation
from .rewrite import collect, simplify


class Device(Operation):
    """The number of the device that holds the arguments."""

    result_dtype = "int32"


class SmCount(Operation):
    """The SMs of the device that holds the arguments."""

    result_dtype = "int32"


class MaxCluster(Operation):
    """The most CTAs that the caller's stream is sure to place together in a cluster."""

    result_dtype = "int32"


class StreamingClusters(Operation):
    """How many of the `resident` clusters share the last wave's `tiles`, or 0. Rust decides."""

    result_dtype = "int32"
    tiles: ir.Expr
    steps: ir.Expr
    resident: ir.Expr
    least_gain: ir.Expr


class TailSteps(StreamingClusters):
    """The steps at the end of each of those tiles that go to the clusters left over, or 0."""


class ComputeCapability(Operation):
    """The compute capability of the device that holds the arguments, such as 90."""

    result_dtype = "int32"


class Once(Operation):
    """`value`, for the host to compute and pass on. TVM would copy it into each of its uses."""

    result_dtype = "int32"
    value: ir.Expr


class Address(Operation):
    """A pointer as a number. TVM's storage legalisation would fail on the cast itself."""

    result_dtype = "int64"
    pointer: ir.Expr


class Scratch(Operation):
    """Device memory for one call. Regions nest, and `release_scratch` frees the newest."""

    result_dtype = "handle"
    size_bytes: ir.Expr


class Counters(Operation):
    """`count` words of device memory that are zero, and that the kernel must leave so.

    They are released as a `Scratch` is.
    """

    result_dtype = "handle"
    count: ir.Expr


def region(name: str) -> ir.Var:
    """A variable for the address of a `Scratch` or of `Counters`."""
    return tirx.Var(name, Scratch(0).call().ty)


def release_scratch() -> Code:
    return tirx.call_packed("tvm_tirx.release_scratch")


def lower_host_queries(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def device() -> ir.Expr:
        attributes = collect(func.body, tirx.AttrStmt)
        return next(stmt.value for stmt in attributes if stmt.attr_key == "device_id")

    def answer(call: ir.Call) -> ir.Expr:
        match query := as_operation(call):
            case Device():
                return device()
            case SmCount() | MaxCluster() | ComputeCapability():
                return tirx.call_packed(query.op_name, device())
            case StreamingClusters():
                return tirx.call_packed(query.op_name, *call.args)
            case Scratch() | Counters():
                name = f"tvm_tirx.acquire_{type(query).__name__.lower()}"
                packed = tirx.call_packed(name, device(), *call.args)
                return ir.Call(packed.op, packed.args, ret_ty=call.ty)
            case Once():
                return query.value
            case Address():
                return tirx.reinterpret("uint64", query.pointer).astype("int64")
        return call

    return func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, answer)))


def require(condition: ir.Expr, message: str) -> Code:
    """A check that raises `ValueError` at the call, unless the condition is sure to hold."""
    condition = simplify(condition)
    if isinstance(condition, tirx.IntImm) and condition.value:
        return None
    return check(condition, message)


def check(condition: ir.Expr, message: str, error: str = "ValueError") -> tirx.Stmt:
    """A host statement that raises `error` with `message` if the condition is false."""
    return tirx.AssertStmt(condition, ir.StringImm(error), [ir.StringImm(message)])
