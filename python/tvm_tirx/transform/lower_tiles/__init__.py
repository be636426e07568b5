"""Turn each whole-tile operation into the instructions of its role's threads."""

from collections.abc import Iterator

from tvm import tirx

from ...ir import (
    Code,
    as_operation,
    kept_rolled,
    local,
    map_blocks,
    ptx,
    renew_definitions,
    seq,
    statements,
)
from ...tile.ops import Dot, Elementwise, Load, Store, SumSplits, as_tile_op, shape
from ..distribute import Pinned
from ..kernel import Kernel
from ..layouts import FragmentLayout
from .blackwell import Blackwell
from .fragments import FragmentOp, Run
from .hopper import Hopper
from .memory import GlobalMemory
from .mma import TensorCores
from .operands import fill_by_threads, load_by_tma


def lower_tiles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    registers = {
        tile: _registers_of(kernel, tile)
        for tile in kernel.allocations
        if tile.scope() in ("fragment", "tmem")
    }
    cores = (Blackwell if kernel.has_tensor_memory else Hopper)(kernel, registers)
    memory = GlobalMemory(kernel)
    lowered = kernel.with_device(_lower(seq(cores.prepare(kernel.device)), cores, memory))
    return renew_definitions(lowered.with_preamble(memory.declarations).to_func())


def _registers_of(kernel: Kernel, tile: tirx.Buffer) -> tirx.Buffer:
    layout = FragmentLayout(kernel, *shape(tile))
    return local(tile.name, tile.dtype, layout.strips * layout.strip_values)


def _lower(block: tirx.Stmt, cores: TensorCores, memory: GlobalMemory) -> Iterator[Code]:
    kernel = cores.kernel
    run: list[FragmentOp] = []
    for stmt in statements(block):
        if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in cores.registers:
            # A ring in tensor memory stays, since its slots are still to be resolved.
            yield stmt if stmt.buffer.scope() == "tmem" else None
            yield tirx.AllocBuffer(cores.registers[stmt.buffer])
            continue
        op = as_tile_op(stmt)
        if isinstance(op, Elementwise | Store | SumSplits) and op.tile in cores.registers:
            if run and shape(op.tile) != shape(run[0].tile):
                yield Run(run, cores, memory).lower()
                run = []
            run.append(op)
            continue
        if run:
            yield Run(run, cores, memory).lower()
            run = []
        match op:
            case Load():
                yield load_by_tma(kernel, op)
            case Elementwise():
                yield fill_by_threads(kernel, memory, op)
            case Dot():
                yield cores.dot(op)
            case _ if isinstance(stmt, tirx.Bind):
                yield _bind(stmt)
            case _:
                yield kept_rolled(map_blocks(stmt, lambda body: _lower(body, cores, memory)))
    if run:
        yield Run(run, cores, memory).lower()


def _bind(stmt: tirx.Bind) -> Code:
    pinned = as_operation(stmt.value)
    if not isinstance(pinned, Pinned):
        return stmt
    held = local(stmt.var.name, "int32")
    return (
        tirx.AllocBuffer(held),
        ptx("mov.b32", held[0], pinned.value),
        tirx.Bind(stmt.var, held[0]),
    )
