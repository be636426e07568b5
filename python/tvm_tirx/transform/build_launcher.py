"""Write the host code around a kernel: its tensor maps, its launch and the choice of a variant."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..backend.cuda.op import TensorMapEncodeTiledAttr, encode_tensor_map
from ..ir import Code, as_operation, elected, ptx, renew_definitions, seq, simplify, when
from ..tile import tensors
from .argument_checks import require
from .kernel import Kernel
from .lower_tiles.operands import TensorMap

_LAUNCH_PARAMETERS = "tirx.kernel_launch_params"
_DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"
_L2_PROMOTION_128_BYTES = 2  # 256 gains nothing, and loses a tenth where rows straddle lines
# The driver's element types for loads. The MMA would cut float32 short, where TMA can round it.
_LOADED_AS = {
    ("float32", False): 11,
    ("float4_e2m1fn", False): 13,
    ("float4_e2m1fn", True): 14,
    ("float6_e2m3fn", True): 15,
    ("float6_e3m2fn", True): 15,
}


def build_launcher(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    maps: dict[tuple[object, ...], tuple[TensorMap, ir.Var]] = {}

    def by_value(call: ir.Call) -> ir.Expr:
        wanted = as_operation(call)
        if not isinstance(wanted, TensorMap):
            return call
        handle = tirx.Var(f"{wanted.tensor.name}_map", _new_map().ty)
        return T.address_of(maps.setdefault(tuple(vars(wanted).values()), (wanted, handle))[1])

    kernel = kernel.with_device(tvm_ffi.structural_map(seq(kernel.device), (ir.Call, by_value)))
    data = {s.buffer: s.data for s in kernel.host if isinstance(s, tirx.DeclBuffer)}
    encode = [_encode(m, handle, data.get(m.tensor, m.tensor.data)) for m, handle in maps.values()]
    device = _with_launch_steps(kernel, [handle for _, handle in maps.values()])
    one_cta_an_sm = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", 1, seq(device))
    body = seq(
        (stmt for stmt in kernel.host if isinstance(stmt, tirx.Bind)),
        when(
            kernel.names["clusters"] > 0, [encode, replace(kernel, device=[one_cta_an_sm]).region()]
        ),
    )
    launched = func.with_body(body)
    if kernel.plan.dependent_launch:
        return launched.with_attr(_LAUNCH_PARAMETERS, [_DEPENDENT_LAUNCH])
    return launched


def join_variants(checks: Code, variants: Sequence[tuple[ir.Expr, tirx.PrimFunc]]) -> tirx.PrimFunc:
    """One function that checks its arguments, then launches the first variant whose guard holds."""
    choice: Code = None
    for guard, func in reversed(variants):
        choice = when(guard, func.body, choice)
    return renew_definitions(variants[0][1].with_body(seq(checks, choice)))


def _with_launch_steps(kernel: Kernel, handles: list[ir.Var]) -> Iterator[Code]:
    if kernel.plan.prefetch_descriptors:
        prefetch = [ptx("prefetch.tensormap", T.address_of(handle)) for handle in handles]
        kernel = kernel.with_preamble(when(kernel.warp == 1, elected(prefetch)))
    device = kernel.device
    roles = max(i for i, s in enumerate(device) if isinstance(s, tirx.IfThenElse) and s.else_case)
    yield device[:roles]
    if kernel.plan.dependent_launch:
        # Nothing so far has touched a tensor, so it may have overlapped the previous kernel.
        yield ptx("griddepcontrol.wait"), ptx("griddepcontrol.launch_dependents")
    yield device[roles:]


def _new_map() -> ir.Expr:
    return T.tvm_stack_alloca("tensormap", 1)


def _encode(wanted: TensorMap, handle: ir.Var, data: ir.Expr) -> Iterator[Code]:
    tensor, bits = wanted.tensor, wanted.tensor.dtype.bits
    name = str(tensor.name)
    for breach, holds in tensors.tma_conditions(tensor, wanted.written, wanted.padded).items():
        yield require(holds, f"TMA cannot address {name}: {breach}. Pass a contiguous copy.")
    rank = len(tensor.shape)
    attrs = TensorMapEncodeTiledAttr(
        descriptor_dtype="uint8" if bits == 8 else tensor.dtype,
        rank=rank,
        swizzle=wanted.swizzle,
        l2_promotion=0 if wanted.written else _L2_PROMOTION_128_BYTES,
        force_cu_dtype=-1
        if wanted.written
        else _LOADED_AS.get((str(tensor.dtype), wanted.padded), -1),
    )
    start = simplify(tensor.elem_offset * bits // 8)
    yield tirx.Bind(handle, _new_map())
    yield encode_tensor_map(
        attrs,
        handle,
        data if start == 0 else tirx.handle_add_byte_offset(data, start),
        dims=list(reversed(tensor.shape)),
        strides=[simplify(step * bits // 8) for step in reversed(tensors.strides(tensor)[:-1])],
        box=[wanted.columns, wanted.rows] + [1] * (rank - 2),
        element_strides=[1] * rank,
        name=name,
    )
