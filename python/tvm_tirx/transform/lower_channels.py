"""Turn channel operations into mbarriers, phases, transaction counts and fences.

    acquire("operands")               advance(fill); mbarrier_wait(empty[fill.slot], fill.phase ^ 1)
    publish("operands", 16384)   ->   elected: mbarrier.arrive.expect_tx(full[fill.slot], 16384)
    wait("operands")                  advance(drain); mbarrier_wait(full[drain.slot], drain.phase)
    release("operands")               elected: mbarrier.arrive(empty[drain.slot])

A channel has a full and an empty barrier for each slot, and each side keeps its slot and phase in
registers. Whole warps run every operation, and one lane signals for its warp. The rules are in the
PTX ISA's "Phase of the mbarrier object", "Async Proxy" and "Specialized Inter-thread
Synchronization for tcgen05 instructions".
"""

from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from operator import or_

import tvm_ffi
from tvm import ir, tirx
from tvm.script import tirx as T

from ..backend.cuda.hardware import SM
from ..backend.cuda.warps import WARP_THREADS, WARPGROUP_WARPS
from ..ir.build import (
    Code,
    constant,
    divide,
    elected,
    is_elected,
    local,
    ptx,
    rolled,
    seq,
    unrolled,
    when,
)
from ..ir.operation import as_operation
from ..ir.rewrite import map_blocks, statements
from ..tile_ir.ops import SLOTS, SyncConsumers, is_tile
from . import channels as ops
from .channels import Channel
from .kernel import Kernel
from .multicast import MulticastGroup, multicast_group

_PAIR_LEADER_MASK = 0xFFFFFFFF ^ 1 << SM.rank_shift  # clears the low bit of an address's CTA rank
_SHARED = ".shared::cta"
_TRY_CANCEL = (
    "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    ".multicast::cluster::all.b128"
)


def lower_channels(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    rings = {name: _Ring(kernel, channel) for name, channel in ops.channels_of(kernel).items()}

    def expression(call: ir.Call) -> ir.Expr:
        match op := as_operation(call):
            case ops.Slot():
                ring = rings[op.channel]
                return (ring.filling if op.filling else ring.draining).storage
            case ops.Barrier():
                return rings[op.channel].reported_barrier(op.slot)
        return call

    tiles = {x for x in kernel.device if isinstance(x, tirx.AllocBuffer) and is_tile(x.buffer)}
    edits = [(ir.Call, expression), (tirx.Evaluate, lambda stmt: seq(_lower(stmt, kernel, rings)))]
    body = tvm_ffi.structural_map(seq(x for x in kernel.device if x not in tiles), edits)
    return kernel.with_device(_elect_once(body)).to_func()


def _elect_once(block: tirx.Stmt) -> Iterator[Code]:
    """Join neighbouring statements that each elect a lane."""
    for elects, group in groupby(statements(block), is_elected):
        if elects:
            yield elected(stmt.then_case for stmt in group)
        else:
            yield [map_blocks(stmt, _elect_once) for stmt in group]


def _lower(stmt: tirx.Evaluate, kernel: Kernel, rings: dict[str, "_Ring"]) -> Code:
    match op := as_operation(stmt):
        case Channel():
            return rings[op.name].open()
        case ops.Acquire():
            return rings[op.channel].acquire()
        case ops.Reclaim():
            return rings[op.channel].reclaim()
        case ops.Publish():
            return rings[op.channel].publish(op.size_bytes, op.overwrites)
        case ops.Wait():
            return rings[op.channel].wait()
        case ops.Release():
            return rings[op.channel].release(op.previous)
        case ops.Skip():
            return rings[op.channel].draining.skip(op.count)
        case ops.Receive():
            full = rings[op.channel].full(op.slot)
            expects = kernel.warp == 0 if kernel.plan.threads else True  # There, all warps wait.
            wait = T.cuda.mbarrier_wait(full, 0)
            return when(expects, elected(_expect(full, op.size_bytes))), wait
        case ops.Drain():
            return rings[op.channel].drain()
        case ops.ReadWork():
            return _read_work(kernel, rings[ops.WORK], op)
        case ops.TakeTurn():
            # Each consumer has a barrier of its own, and the first finds its turn already given.
            ring = rings[ops.TURN]
            phase = ring.draining.phase
            wait = T.cuda.mbarrier_wait(ring.full(kernel.consumer), phase ^ kernel.consumer)
            return wait, tirx.BufferStore(ring.draining.state, phase ^ 1, [1])
        case ops.PassTurn():
            return elected(_arrive(rings[ops.TURN].full(1 - kernel.consumer)))
        case SyncConsumers() if kernel.plan.split_k > 1 and kernel.plan.threads:
            return [ptx(f"barrier.cluster.{x}.aligned") for x in ("arrive.release", "wait.acquire")]
        case SyncConsumers() if kernel.plan.threads:
            return T.cuda.cta_sync() if kernel.plan.threads > WARP_THREADS else T.cuda.warp_sync()
        case SyncConsumers():
            plan = kernel.plan
            threads = plan.cooperating_consumers * WARPGROUP_WARPS * WARP_THREADS
            barrier = 1 + kernel.consumer if plan.ping_pong else 1  # 0 is the whole CTA's
            return ptx("bar.sync", constant(barrier, "uint32"), constant(threads, "uint32"))
        case ops.Rendezvous():
            return _rendezvous(kernel, op)
    return stmt


class _Cursor:
    """Registers with one side's place and phase. The cursor starts just before place 0.

    `slot` numbers its pair of barriers. A consumer that takes turns has only its own among them.
    """

    def __init__(self, kernel: Kernel, channel: Channel, side: str, agent: str) -> None:
        stride = 1 if agent == "tcgen05" else channel.turns
        self.channel, self.places = channel, channel.barrier_pairs // stride
        self.state = local(f"{channel.name}_{side}", "int32", 2)
        self.place, self.phase = self.state[0], self.state[1]
        self.slot = self.place if stride == 1 else self.place * stride + kernel.consumer

    @property
    def storage(self) -> ir.Expr:
        """The slot of the tiles, which several pairs of barriers may share."""
        slots = self.channel.slots
        # `%` would fold away for one slot, and the verifier finds a channel's users by its cursor.
        shared = tirx.Mod(self.slot, constant(slots))
        return self.slot if slots == self.channel.barrier_pairs else shared

    @property
    def previous_slot(self) -> ir.Expr:
        return tirx.Select(self.place == 0, self.places - 1, self.place - 1)

    def declare(self) -> Code:
        notes = {ops.CURSOR_OF: self.channel.name, SLOTS: self.places}
        start = self._set(constant(self.places - 1), constant(1))
        return tirx.AllocBuffer(self.state, notes), start

    def advance(self) -> Code:
        wraps = self.place == self.places - 1
        return self._set(tirx.Select(wraps, 0, self.place + 1), self.phase ^ wraps.astype("int32"))

    def skip(self, count: ir.Expr) -> Code:
        laps, slot = divide(self.place + count, self.places)
        return self._set(slot, self.phase ^ (laps & 1))

    def _set(self, slot: ir.Expr, phase: ir.Expr) -> Code:
        # The phase goes first: it is computed from the old slot.
        return tirx.BufferStore(self.state, phase, [1]), tirx.BufferStore(self.state, slot, [0])


class _Ring:
    """The barriers and cursors of one channel."""

    def __init__(self, kernel: Kernel, channel: Channel) -> None:
        self.kernel, self.plan, self.channel = kernel, kernel.plan, channel
        self.multicasts = [multicast_group(kernel.plan, axis) for axis in channel.multicast]
        self.filling = _Cursor(kernel, channel, "fill", channel.filler)
        self.draining = _Cursor(kernel, channel, "drain", channel.drainer)

    def full(self, slot: ir.Expr) -> ir.Expr:
        return self.kernel.shared_address(slot * SM.barrier_bytes + self.channel.barriers)

    def empty(self, slot: ir.Expr) -> ir.Expr:
        return self.full(slot + self.channel.barrier_pairs)

    def reported_barrier(self, slot: ir.Expr) -> ir.Expr:
        """The barrier that a copy to `slot` signals. In a pair it is the leader's, who waits."""
        if self.channel.filler == "tma" and self.plan.cta_group > 1:
            return self.full(slot) & constant(_PAIR_LEADER_MASK, "uint32")
        return self.full(slot)

    def answer_address(self, cursor: _Cursor) -> ir.Expr:
        tile = ops.ring_named(self.kernel, ops.WORK)
        return self.kernel.shared_address(ops.slot_offset(self.kernel, tile, cursor.slot))

    def open(self) -> Iterator[Code]:
        """Declare the cursors, and initialise the barriers, which TMA's stores do not use."""
        yield self.filling.declare(), self.draining.declare()
        if self.channel.drainer == "tma":
            return

        def init(slot: ir.Expr) -> Code:
            counts = (self.full(slot), self._publishers()), (self.empty(slot), self._releasers())
            return [ptx("mbarrier.init.shared.b64", at, constant(n, "uint32")) for at, n in counts]

        pairs = self.channel.barrier_pairs
        yield when(self.kernel.warp == 0, elected(unrolled(pairs, init, "slot")))

    def _publishers(self) -> int:
        if self.channel.filler == "cp.async":
            return self.channel.fill_warps * WARP_THREADS
        from_both = self.channel.filler == "threads" and self.channel.drainer == "tcgen05"
        return self.channel.fill_warps * (self.plan.cta_group if from_both else 1)

    def _releasers(self) -> int:
        channel, plan = self.channel, self.plan
        if channel.filler == "launch_control":
            return channel.drain_warps * plan.cluster_size
        if channel.filler == "tcgen05":
            return channel.drain_warps * plan.cta_group
        return channel.drain_warps * (1 + sum(multicast.size - 1 for multicast in self.multicasts))

    def acquire(self) -> Iterator[Code]:
        yield self.filling.advance()
        if self.channel.drainer == "tma":
            yield elected(ptx("cp.async.bulk.wait_group.read", self.channel.slots - 1))
            yield T.cuda.warp_sync()
            return
        wait = T.cuda.mbarrier_wait(*self._last_release())
        yield when(self.kernel.rank == 0, wait) if self.channel.filler == "launch_control" else wait
        if self.channel.filler.startswith("tcgen05"):
            yield ptx("tcgen05.fence::after_thread_sync")
        if self.channel.filler == "threads":
            yield self._between_proxies()  # the other side's reads come before their writes

    def _last_release(self) -> tuple[ir.Expr, ir.Expr]:
        """The barrier and the parity by which the filler's slot came back from its last use.

        On the first lap, that is the parity of the phase before the first, which passes.
        """
        slot, phase = self.filling.slot, self.filling.phase
        slots, pairs = self.channel.slots, self.channel.barrier_pairs
        if slots == pairs:
            return self.empty(slot), phase ^ 1
        earlier = divide(slot + (pairs - slots), pairs)[1]
        return self.empty(earlier), phase ^ (slot < slots).astype("int32")

    def reclaim(self) -> Iterator[Code]:
        yield T.cuda.mbarrier_wait(self.empty(self.filling.slot), self.filling.phase)
        yield ptx("tcgen05.fence::after_thread_sync")

    def _between_proxies(self, space: str = _SHARED) -> Code:
        """The fence by which threads and the asynchronous units see each other's accesses."""
        only_threads = self.channel.filler == self.channel.drainer
        return None if only_threads else ptx(f"fence.proxy.async{space}")

    def drain(self) -> Code:
        if self.channel.drainer == "tma":
            return elected(ptx("cp.async.bulk.wait_group.read", 0))
        return rolled(self.channel.slots, lambda _: self.acquire(), "slot")

    def publish(self, size_bytes: int, overwrites: bool) -> Iterator[Code]:
        kernel, full = self.kernel, self.full(self.filling.slot)
        match self.channel.filler:
            case "tma":
                leads = self.plan.cta_group == 1 or kernel.rank == kernel.pair_leader
                yield elected(when(leads, _expect(full, size_bytes * self.plan.cta_group)))
            case "tcgen05":
                yield self._commit(full, [])
            case "threads":
                yield self._between_proxies("" if overwrites else _SHARED), T.cuda.warp_sync()
                if self.channel.drainer == "tcgen05":
                    yield elected(self._arrive_at_leader(full))
                elif self.channel.drainer != "tma":
                    yield elected(_arrive(full))
            case "cp.async":
                yield ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64", full)
            case "tcgen05.st":
                # A store in place has had its wait, since a load may follow it.
                yield None if self.channel.in_place else ptx("tcgen05.wait::st.sync.aligned")
                yield ptx("tcgen05.fence::before_thread_sync"), T.cuda.warp_sync()
                yield elected(_arrive(full))
            case "launch_control":
                ask = ptx(_TRY_CANCEL, self.answer_address(self.filling), full)
                yield elected(_expect(full, size_bytes), when(kernel.rank == 0, ask))

    def wait(self) -> Iterator[Code]:
        yield self.draining.advance()
        yield T.cuda.mbarrier_wait(self.full(self.draining.slot), self.draining.phase)
        if self.channel.filler == "cp.async" and self.channel.drainer == "wgmma":
            yield self._between_proxies()
        if "tcgen05" in (self.channel.filler, self.channel.drainer):
            yield ptx("tcgen05.fence::after_thread_sync")

    def release(self, previous: bool) -> Iterator[Code]:
        channel = self.channel
        if channel.drainer == "tma":
            yield elected(ptx("cp.async.bulk.commit_group"))
            return
        empty = self.empty(self.draining.previous_slot if previous else self.draining.slot)
        if channel.drainer == "storer":
            # Until it has landed, since the next store may be to the same place.
            yield elected(ptx("cp.async.bulk.commit_group"), ptx("cp.async.bulk.wait_group", 0))
        elif channel.drainer == "threads" and channel.filler != "tcgen05":
            yield self._between_proxies(), T.cuda.warp_sync()
        # Whoever multicasts into this CTA must hear that the slot is free.
        if channel.drainer == "tcgen05":
            yield self._commit(empty, self.multicasts)
        elif channel.multicast:
            yield self._arrive_at_peers(empty)
        elif channel.filler == "tcgen05":
            yield ptx("tcgen05.fence::before_thread_sync"), T.cuda.warp_sync()
            yield elected(self._arrive_at_leader(empty))
        elif channel.filler == "launch_control":
            yield elected(_arrive(empty, constant(0) if self.plan.cluster_size > 1 else None))
        else:
            yield elected(_arrive(empty))

    def _arrive_at_leader(self, barrier: ir.Expr) -> Code:
        return _arrive(barrier, self.kernel.pair_leader if self.plan.cta_group > 1 else None)

    def _arrive_at_peers(self, barrier: ir.Expr) -> Code:
        """Arrive at `barrier` in each CTA of this one's multicast groups, with a lane for each.

        This CTA is in both groups, and counts in the first.
        """
        rank, lane = self.kernel.rank, self.kernel.lane
        first, *others = self.multicasts
        target, count = first.member(rank, lane), first.size
        for multicast in others:
            place = (multicast.place(rank) + 1 + lane % (multicast.size - 1)) % multicast.size
            target = tirx.Select(lane < count, target, multicast.member(rank, place))
            count += multicast.size - 1
        return when(lane < count, _arrive(barrier, target))

    def _commit(self, barrier: ir.Expr, multicasts: list[MulticastGroup]) -> Code:
        """Arrive, once the MMAs issued so far have finished, in the pair and both groups."""
        ctas, rank = self.plan.cta_group, self.kernel.rank
        commit = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
        if ctas == 1 and not multicasts:
            return elected(ptx(f"{commit}.b64", barrier))
        leaders = reduce(or_, (group.mask(rank) for group in multicasts), constant(1) << rank)
        ranks = constant(leaders * (2**ctas - 1), "uint16")
        return elected(ptx(f"{commit}.multicast::cluster.b64", barrier, ranks))


def _expect(barrier: ir.Expr, size_bytes: int) -> Code:
    return ptx("mbarrier.arrive.expect_tx.shared.b64", barrier, constant(size_bytes, "uint32"))


def _arrive(barrier: ir.Expr, rank: ir.Expr | None = None) -> Code:
    if rank is None:
        return ptx("mbarrier.arrive.shared.b64", barrier)
    mapping, remote = ops.address_in(rank, barrier)
    return mapping, ptx("mbarrier.arrive.shared::cluster.b64", remote)


def _read_work(kernel: Kernel, ring: _Ring, op: ops.ReadWork) -> Iterator[Code]:
    query, address = "clusterlaunchcontrol.query_cancel", ring.answer_address(ring.draining)
    answer, granted = local("answer", "uint128"), local("granted", "uint32")
    cta = local("cta", "uint32")
    take = (
        tirx.BufferStore(cta, constant(0, "uint32"), [0]),
        ptx(f"{query}.get_first_ctaid::x.b32.b128", cta[0], answer[0]),
        tirx.BufferStore(op.work, divide(cta[0], kernel.plan.cluster_size)[0], [0]),
    )
    yield map(tirx.AllocBuffer, (answer, granted, cta))
    yield ptx("ld.shared.b128", answer[0], address)
    yield ptx(f"{query}.is_canceled.pred.b128", granted[0], answer[0])
    yield tirx.BufferStore(op.work, op.otherwise, [0]), when(granted[0] != 0, take)


def _rendezvous(kernel: Kernel, op: ops.Rendezvous) -> Iterator[Code]:
    """Synchronise the CTA or the cluster, and show new barriers to TMA and to the cluster."""
    if kernel.has_tensor_memory:
        yield ptx("tcgen05.fence::before_thread_sync")
    yield ptx("fence.mbarrier_init.release.cluster") if op.arrives else None
    if op.cluster:
        yield ptx("barrier.cluster.arrive.relaxed.aligned") if op.arrives else None
        yield ptx("barrier.cluster.wait.aligned") if op.waits else None
    else:
        yield T.cuda.cta_sync()
    if kernel.has_tensor_memory:
        yield ptx("tcgen05.fence::after_thread_sync")
