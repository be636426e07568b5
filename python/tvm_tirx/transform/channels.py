"""Channels: rings of slots through which one role hands tiles to another.

The filler acquires a slot, fills it and publishes it. The drainer waits for it, reads it and
releases it. Each side goes round the ring in order. `lower_channels` turns these into barriers.

A channel is the "asynchronous reference" of Tawa (arXiv 2510.14719).
"""

from math import lcm

from tvm import ir, tirx

from ..ir.build import Code, constant, ptx_result
from ..ir.operation import Operation, as_operation
from .kernel import Kernel

STAGING = "staging"  # each warp's subtiles on their way to a TMA store
INBOX = "inbox"  # what the cluster's other CTAs send, such as the sums of their splits of K
TURN = "turn"  # which ping-pong consumer may start on its tile
WORK = "work"  # the answers of cluster launch control, each of which grants a work item
CURSOR_OF = "cursor_of"  # a note on the registers that hold one side's slot and phase


class Channel(Operation):
    """Declares a channel. `filler` and `drainer` name the agents that touch its slots.

    An agent is `threads`, `tma`, `cp.async`, `wgmma`, `tcgen05`, `tcgen05.st`, `storer`, `peers`
    or `launch_control`. The warp counts are those that act on each side in one CTA. `multicast` has
    the axes, `m` and `n`, along which the cluster shares its tiles. `barriers` is their offset in
    shared memory. With `in_place`, both sides read and change the one slot, which the filler holds
    whenever it has not published it. With `turns`, a slot holds one consumer's rows, and the MMA
    warp hands the slots to, or takes them from, so many consumers in turn.
    """

    name: str
    slots: int
    filler: str
    drainer: str
    fill_warps: int = 1
    drain_warps: int = 1
    multicast: str = ""
    barriers: int = -1
    in_place: bool = False
    turns: int = 1

    @property
    def barrier_pairs(self) -> int:
        """Consumers that share a slot have their own, since each must see all phases of one."""
        return lcm(self.slots, self.turns)


class Acquire(Operation):
    """The filler moves to its next slot, and waits until that is empty."""

    channel: str


class Reclaim(Operation):
    """The filler waits until the slot that it last published is back, if it is not yet."""

    channel: str


class Publish(Operation):
    """Hand over the slot; its asynchronous copies will bring `size_bytes` to this CTA.

    If it `overwrites`, TMA will store it over elements of a tensor that threads have read.
    """

    channel: str
    size_bytes: int = 0
    overwrites: bool = False


class Wait(Operation):
    """The drainer moves to its next slot, and waits until that is full."""

    channel: str


class Release(Operation):
    """Give back the slot last waited for, or with `previous` the one before it."""

    channel: str
    previous: bool = False


OPENING, CLOSING = (Acquire, Wait), (Publish, Release)  # around the uses of a slot


class Skip(Operation):
    """Pass over slots that the other ping-pong consumer drains."""

    channel: str
    count: ir.Expr


class Receive(Operation):
    """Wait until peers have written `size_bytes` to a slot that is used once."""

    channel: str
    slot: ir.Expr
    size_bytes: int


class Drain(Operation):
    """The filler waits until every slot is back, after which the CTA may leave."""

    channel: str


class ReadWork(Operation):
    """Set `work[0]` to the item that the held slot of `WORK` grants, or else to `otherwise`."""

    work: tirx.Buffer
    otherwise: ir.Expr


class TakeTurn(Operation):
    """A ping-pong consumer waits until the other lets it use the tensor cores."""


class PassTurn(Operation):
    """A ping-pong consumer lets the other use the tensor cores."""


class Rendezvous(Operation):
    """Every thread of the CTA, or of the cluster, waits for the rest.

    A cluster's threads may arrive in one of these, and wait in a later one.
    """

    cluster: bool
    arrives: bool = True
    waits: bool = True


class Slot(Operation):
    """The number of the slot that the filler holds, or without `filling` the drainer."""

    result_dtype = "int32"
    channel: str
    filling: bool


class Barrier(Operation):
    """The shared address at which an asynchronous write to `slot` reports its bytes."""

    result_dtype = "uint32"
    channel: str
    slot: ir.Expr


def channels_of(kernel: Kernel) -> dict[str, Channel]:
    return {op.name: op for op in map(as_operation, kernel.device) if isinstance(op, Channel)}


def slot_offset(kernel: Kernel, tile: tirx.Buffer, slot: ir.Expr) -> ir.Expr:
    """Where a slot of a ring of tiles starts, in bytes or in tensor-memory columns."""
    notes = kernel.allocations[tile].annotations
    return slot * int(notes["step"]) + int(notes["offset"])


def held_offset(kernel: Kernel, tile: tirx.Buffer, filling: bool) -> ir.Expr:
    """The `slot_offset` of the slot that the filler holds, or without `filling` the drainer."""
    return slot_offset(kernel, tile, Slot(channel_of(kernel, tile), filling).call())


def channel_of(kernel: Kernel, tile: tirx.Buffer) -> str:
    return str(kernel.allocations[tile].annotations["channel"])


def address_in(rank: ir.Expr, address: ir.Expr) -> tuple[Code, ir.Expr]:
    """Code that maps a shared address to the cluster's CTA of this `rank`, and the result."""
    operands = address, constant(rank, "uint32")
    return ptx_result("remote", "uint32", "mapa.shared::cluster.u32", *operands)


def ring_named(kernel: Kernel, channel: str) -> tirx.Buffer:
    """The buffer of a channel that carries only one tile."""
    (tile,) = (x for x in kernel.allocations if kernel.notes(x).get("channel") == channel)
    return tile
