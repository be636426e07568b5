"""Write the host code around a kernel: its tensor maps, its launch and the choice of a variant.

device_entry:                                if clusters > 0:
    TMA copy through tensor_map(A, ...)  ->      A_map = encode_tensor_map(A.data, ...)
                                                 device_entry: TMA copy through &A_map

The kernel also gains the maps' prefetch, and the wait of a dependent launch.
"""

from collections.abc import Iterator, Sequence

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..backend.cuda.op import encode_tensor_map
from ..ir.build import Code, after_previous_kernel, elected, ptx, seq, when
from ..ir.host_queries import Counters, Once, Scratch, release_scratch, require
from ..ir.operation import as_operation
from ..ir.rewrite import map_operations, operations, renew_definitions, simplify, statements
from ..tile_ir.addressing import TensorMap
from ..tile_ir.program import BESIDE_PREVIOUS
from ..transform.kernel import Kernel
from ..transform.lower_maps import PlacedMap
from .repack import repack_kernel

_LAUNCH_PARAMETERS = "tirx.kernel_launch_params"
_DEPENDENT_LAUNCH = "tirx.use_programtic_dependent_launch"
_NEW_MAP = T.tvm_stack_alloca("tensormap", 1)


def build_launcher(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    maps: dict[tvm_ffi.StructuralKey, tuple[TensorMap, ir.Var]] = {}

    def by_value(wanted: TensorMap | PlacedMap) -> ir.Expr:
        if isinstance(wanted, PlacedMap):
            return wanted.address
        key = tvm_ffi.StructuralKey(wanted.call())
        handle = tirx.Var(f"{wanted.tensor.name}_map", _NEW_MAP.ty)
        return T.address_of(maps.setdefault(key, (wanted, handle))[1])

    kernel = kernel.with_device(map_operations(seq(kernel.device), TensorMap | PlacedMap, by_value))
    data = {s.buffer: s.data for s in kernel.host if isinstance(s, tirx.DeclBuffer)}
    encode = [_encode(m, handle, data.get(m.tensor, m.tensor.data)) for m, handle in maps.values()]
    device = seq(_with_launch_steps(kernel, [handle for _, handle in maps.values()]))
    bounded = tirx.AttrStmt(
        0, "tirx.launch_bounds_min_blocks_per_sm", kernel.plan.occupancy, device
    )
    launch = kernel.with_device(device if kernel.plan.threads else bounded).region()
    binds = [stmt for stmt in kernel.host if isinstance(stmt, tirx.Bind)]
    body = seq(
        (stmt for stmt in kernel.host if isinstance(stmt, tirx.Bind | tirx.AssertStmt)),
        when(kernel.names["clusters"] > 0, [repack_kernel(kernel), encode, launch]),
        [release_scratch() for x in binds if isinstance(as_operation(x.value), Scratch | Counters)],
    )
    launched = func.with_body(body)
    if kernel.plan.dependent_launch:
        return launched.with_attr(_LAUNCH_PARAMETERS, [_DEPENDENT_LAUNCH])
    return launched


def join_variants(checks: Code, variants: Sequence[tuple[ir.Expr, tirx.PrimFunc]]) -> tirx.PrimFunc:
    """One function that checks its arguments, then launches the first variant whose guard holds."""
    first = variants[0][1]
    sizes = [size for x in first.params if tirx.is_buffer_var(x) for size in x.shape]
    is_plain = all(isinstance(size, tirx.IntImm | ir.Var) for size in sizes)
    choice: Code = None
    for guard, func in reversed(variants):
        choice = (when if is_plain else _when_hidden)(guard, func.body, choice)
    return renew_definitions(first.with_body(seq(checks, choice)))


def _when_hidden(guard: ir.Expr, then: Code, otherwise: Code) -> tirx.Stmt:
    """An `if` that TVM's analyser learns nothing from.

    For a size such as `s // 4 * 8 + 1`, a guard fails where `s` is negative. In that branch, which
    never runs, the analyser would find a divisor of zero and raise.
    """
    if isinstance(guard, tirx.IntImm):
        return when(guard, then, otherwise)
    holds = tirx.Var("holds", "int32")
    bind = tirx.Bind(holds, Once(guard.astype("int32")).call())
    return seq(bind, when(holds != 0, then, otherwise))


def _with_launch_steps(kernel: Kernel, handles: list[ir.Var]) -> Iterator[Code]:
    """Add the prefetch of the maps, and the wait for the previous kernel ("griddepcontrol")."""
    if kernel.plan.threads:  # It has no maps, and `lower_tiles` has placed its wait.
        yield kernel.device
        return
    if kernel.plan.prefetch_descriptors:
        prefetch = [ptx("prefetch.tensormap", T.address_of(handle)) for handle in handles]
        kernel = kernel.with_preamble(when(kernel.warp == 1, elected(prefetch)))
    device = kernel.device
    roles = max(i for i, s in enumerate(device) if isinstance(s, tirx.IfThenElse) and s.else_case)
    yield device[:roles]
    if not kernel.plan.dependent_launch:
        yield device[roles:]
    elif kernel.func.attrs.get(BESIDE_PREVIOUS) and not operations(kernel.host, Scratch | Counters):
        # The previous kernel has waited for all before it. The next may take it to have ended too.
        wait, launch_next = statements(after_previous_kernel())
        yield launch_next, device[roles:], when(kernel.names["cta"] == 0, wait)
    else:
        # So far no tensor was read or written, so the previous kernel may still have been running.
        yield after_previous_kernel(), device[roles:]


def _encode(wanted: TensorMap, handle: ir.Var, data: ir.Expr) -> Iterator[Code]:
    name = str(wanted.tensor.name)
    for breach, holds in wanted.conditions.items():
        yield require(holds, f"TMA cannot address {name}: {breach}. Pass a contiguous copy.")
    start = simplify(wanted.tensor.elem_offset * wanted.tensor.dtype.bits // 8)
    address = data if start == 0 else tirx.handle_add_byte_offset(data, start)
    yield tirx.Bind(handle, _NEW_MAP)
    yield encode_tensor_map(wanted.attrs, handle, address, **wanted.sizes, name=name)
