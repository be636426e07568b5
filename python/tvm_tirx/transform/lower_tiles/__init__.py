"""Lower each whole-tile operation to the PTX instructions of the warps that run it.

Before, for Hopper (abridged):

    producer:  load(a, A, (m * 64, k * 64))
    consumer:  wait("operands"); dot(acc, a, b); release("operands")
               store(acc, C, (m * 64, 0))

After:

    producer:  if elect_sync(): ptx.cp.async.bulk.tensor(a's slot, tensor_map(A), ...)
    consumer:  wait("operands"); ptx.wgmma.fence; 4 x ptx.wgmma(acc[0], ..., acc[31]); ...
               acquire("staging"); ptx.stmatrix(...); publish("staging")
               if elect_sync(): ptx.cp.async.bulk.tensor(tensor_map(C), ...)

Channel operations stay, for `lower_channels`. Elementwise steps and stores of register tiles are
lowered together in `fragments.py`. `_lower_statement` below sends each other operation to its file.
A kernel with no roles has its operations in `blocked`.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tvm import tirx

from ...ir.build import Code, constant, kept_rolled, local, pinned, seq
from ...ir.operation import as_operation
from ...ir.rewrite import map_blocks, renew_definitions, statements
from ...tile_ir import ops
from ..channels import Acquire, Release, Wait, channels_of
from ..kernel import Kernel
from ..layouts import FragmentLayout
from ..read_ahead import marked_ahead, read_ahead
from ..specialise_warps.prefetch import Prefetch
from ..specialise_warps.roles import WarpRole, role_of
from ..work_sources import Pinned
from .blackwell import Blackwell
from .blocked import Team, lower_blocked
from .blocked.prefetch import next_iteration, with_launch_wait
from .elements import ElementReader, reduce_rows
from .fragments import FragmentOp, FusedRun
from .gather import alignment_checks, gather_by_threads
from .hopper import Hopper
from .memory import GlobalMemory, read_shared, shared_element
from .mma import TensorCores
from .operands import fill_by_threads
from .recompute import recompute
from .rescale import rescale, row_factor
from .tma import load_by_tma, prefetch_by_tma, store_tile_by_tma


def lower_tiles(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    memory = GlobalMemory(kernel)
    if kernel.plan.threads:
        return _as_blocked(kernel, Team(kernel, memory))
    registers = {
        tile: _registers_of(kernel, tile)
        for tile in kernel.allocations
        if tile.scope() in ("fragment", "tmem", "packed")
    }
    cores = (Blackwell if kernel.has_tensor_memory else Hopper)(kernel, registers)
    body = seq(_lower(seq(cores.prepare(kernel.device)), cores, memory))
    lowered = kernel.with_device(read_ahead(body))
    checks = [alignment_checks(tensor) for tensor in _read_by_vectors(kernel)]
    lowered = replace(lowered, host=statements([kernel.host, checks]))
    return renew_definitions(lowered.with_preamble(memory.declarations).to_func())


def _read_by_vectors(kernel: Kernel) -> Iterator[tirx.Buffer]:
    for op in kernel.ops:
        if isinstance(op, ops.Load) and role_of(op, kernel) == WarpRole.GATHERER:
            yield op.tensor
        elif isinstance(op, ops.Elementwise) and ops.VECTORS in kernel.notes(op.tile):
            yield op.value.source


def _registers_of(kernel: Kernel, tile: tirx.Buffer) -> tirx.Buffer:
    layout = FragmentLayout(kernel, *ops.shape(tile))
    values = layout.strips * layout.strip_values
    if tile.scope() == "packed":
        return local(tile.name, "uint32", values // 2)
    return local(tile.name, tile.dtype, values)


def _as_blocked(kernel: Kernel, team: Team) -> tirx.PrimFunc:
    *definitions, item = kernel.device
    item = map_blocks(item, lambda body: _lower_blocked(seq(with_launch_wait(body, team)), team))
    lowered = kernel.with_device(definitions, item).with_preamble(team.memory.declarations)
    return renew_definitions(lowered.to_func())


def _lower_blocked(block: tirx.Stmt, team: Team) -> Iterator[Code]:
    for stmt in statements(block):
        if op := ops.as_tile_op(stmt):
            yield lower_blocked(op, team)
        elif isinstance(stmt, tirx.AllocBuffer) and ops.is_tile(stmt.buffer):
            registers = team.registers.get(stmt.buffer)
            yield None if registers is None else tirx.AllocBuffer(registers)
        elif isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.SERIAL:
            yield _lower_blocked_loop(stmt, team)
        else:
            yield _lower_scalars(stmt, team.memory, lambda body: _lower_blocked(body, team))


def _lower_blocked_loop(loop: tirx.For, team: Team) -> Code:
    body = next_iteration(loop, team), _lower_blocked(loop.body, team)
    return kept_rolled(map_blocks(loop, lambda _: body))


def _lower(block: tirx.Stmt, cores: TensorCores, memory: GlobalMemory) -> Iterator[Code]:
    """Lower a block. Consecutive operations on register tiles of one shape form a `FusedRun`."""
    run: list[FragmentOp] = []
    after_run: list[tirx.Stmt] = []

    def end_run(reduction: ops.Reduce | None = None) -> Code:
        walk = FusedRun(run[:], cores, memory).lower
        lowered = reduce_rows(reduction, cores, walk) if reduction else walk() if run else None
        code = lowered, after_run[:]
        run.clear()
        after_run.clear()
        return code

    for stmt in statements(block):
        op = ops.as_tile_op(stmt)
        if isinstance(op, ops.Load | ops.Store):
            # A cluster that overhangs the grid may look up an origin beyond the end of a table.
            op = replace(op, origin=tuple(map(memory.read_all, op.origin)))
            if isinstance(op, ops.Load) and op.run:
                op = replace(op, rows=marked_ahead(op.rows), present=memory.read_all(op.present))
            op = op if op.rows is None else replace(op, rows=memory.read_all(op.rows))
        if isinstance(stmt, tirx.AllocBuffer) and stmt.buffer in cores.registers:
            # A ring in tensor memory stays, since its slots are still to be resolved.
            yield stmt if cores.kernel.in_tensor_memory(stmt.buffer) else None
            yield tirx.AllocBuffer(cores.registers[stmt.buffer])
        elif isinstance(op, ops.Elementwise) and (factor := row_factor(op)) is not None:
            yield end_run(), rescale(op, factor, ElementReader(cores, memory))
        elif (isinstance(op, ops.Reduce) and op.block) or (
            isinstance(op, ops.Elementwise | ops.Store | ops.SumSplits)
            and role_of(op, cores.kernel) == WarpRole.CONSUMER
        ):
            if run and ops.shape(op.tile) != ops.shape(run[0].tile):
                yield end_run()
            run.append(op)
        elif isinstance(op, ops.Reduce) and _ends_by_storing(run, op.source):
            yield end_run(op)  # so that the whole tile need not stay in registers
        elif run and isinstance(as_operation(stmt), Release):
            after_run.append(stmt)  # the run's last subtile still reads the slot
        elif run and isinstance(run[-1], ops.SumSplits) and isinstance(as_operation(stmt), Wait):
            yield stmt  # It goes before the run, which must exchange all the splits' sums.
        elif run and not after_run and _is_for_storer(as_operation(stmt), cores.kernel):
            yield stmt  # It goes before the run, which then need not hold the whole tile.
        else:
            yield end_run(), _lower_statement(stmt, op, cores, memory)
    yield end_run()


def _is_for_storer(op: object, kernel: Kernel) -> bool:
    return isinstance(op, Acquire) and channels_of(kernel)[op.channel].drainer == "storer"


def _ends_by_storing(run: list[FragmentOp], tile: tirx.Buffer) -> bool:
    return bool(run) and isinstance(run[-1], ops.Store) and run[-1].tile.same_as(tile)


def _lower_statement(
    stmt: tirx.Stmt, op: ops.TileOp | None, cores: TensorCores, memory: GlobalMemory
) -> Code:
    match op:
        case ops.Load() if role_of(op, cores.kernel) == WarpRole.GATHERER:
            return gather_by_threads(cores.kernel, memory, op)
        case ops.Load():
            return load_by_tma(cores.kernel, op)
        case ops.Store():
            return store_tile_by_tma(cores.kernel, op)
        case ops.Elementwise():
            return fill_by_threads(cores.kernel, memory, op)
        case ops.Dot():
            return cores.dot(replace(op, accumulate=memory.read_all(op.accumulate)))
        case ops.Reduce():
            return reduce_rows(op, cores)
        case ops.Extract():
            address = shared_element(cores.kernel, op.tile, constant(0), constant(0), filling=False)
            read, value = read_shared(address, op.tile.dtype)
            return read, tirx.BufferStore(op.scalar, value, [0])
        case ops.Recompute():
            return recompute(op, cores, memory)
    if isinstance(hint := as_operation(stmt), Prefetch):
        return prefetch_by_tma(cores.kernel, hint.load)
    return _lower_scalars(stmt, memory, lambda body: _lower(body, cores, memory))


def _lower_scalars(
    stmt: tirx.Stmt, memory: GlobalMemory, lower: Callable[[tirx.Stmt], Code]
) -> Code:
    """A statement that is no tile operation. `lower` is for its blocks."""
    match stmt:
        case tirx.Bind():
            return _bind(memory.read_all(stmt))
        case tirx.BufferStore():
            return memory.read_all(stmt)
        case tirx.IfThenElse():
            stmt = tirx.IfThenElse(memory.read_all(stmt.condition), stmt.then_case, stmt.else_case)
        case tirx.While():
            stmt = tirx.While(memory.read_all(stmt.condition), stmt.body)
    return kept_rolled(map_blocks(stmt, lower))


def _bind(stmt: tirx.Bind) -> Code:
    """Keep a value that `distribute` marked as `Pinned` from being recomputed at each use."""
    marked = as_operation(stmt.value)
    if not isinstance(marked, Pinned):
        return stmt
    pin, value = pinned(stmt.var.name, marked.value)
    return pin, tirx.Bind(stmt.var, value)
