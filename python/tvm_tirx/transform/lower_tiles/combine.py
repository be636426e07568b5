"""Sum the partial results of the CTAs that divide a tile's K, in an order that never varies.

Each part of the tile is finished by one of them, to which the others send their sums of it. The
splits of a cluster use its shared memory, and the pieces of stream-K use scratch memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

from tvm import ir, tirx
from tvm.script import tirx as T

from ...backend.cuda.warps import STRIP_ROWS, SUBTILE_ROW_BYTES, WARP_THREADS
from ...ir.build import (
    Code,
    assign,
    constant,
    divide,
    identity,
    local,
    pinned,
    ptx,
    rolled,
    seq,
    unrolled,
    when,
)
from ...ir.host_queries import Address
from ...tile_ir.ops import Recompute, SumSplits, shape
from ...tile_ir.stream_k import RECEIVED_VALUES, WIDEST_BITS, counters_a_tile
from ..channels import INBOX, Barrier, Receive, address_in, ring_named, slot_offset
from ..layouts import FragmentLayout
from ..work_sources import COUNTERS, PARTIALS
from .memory import as_bits
from .mma import TensorCores
from .subtile import Subtile, every_subtile, subtiles_of

type Body = Callable[[Subtile], Code]
type Add = Callable[[ir.Expr, ir.Expr], Code]  # of a value's number in its subtile, and a term

_VECTOR = 4  # partial sums travel 16 bytes a thread
_SEND = "st_async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
# As bits, the sums would be copied while a wgmma runs, and ptxas would then serialise those.
_TYPES = {"float32": "f32", "int32": "s32"}
_PATIENCE = 64  # reads of a counter, each of which takes most of a microsecond


class Combine(ABC):
    """`bits` an element sets the width of the subtiles."""

    def __init__(self, sums: list[SumSplits], cores: TensorCores, bits: int) -> None:
        self.sums, self.cores, self.kernel, self.bits = sums, cores, cores.kernel, bits
        self.tiles = [op.tile for op in sums]
        self.layout = FragmentLayout(self.kernel, *shape(self.tiles[0]))

    @abstractmethod
    def around(self, finish: Body) -> Code:
        """Exchange the sums, and `finish` the subtiles that fall to this CTA."""

    @abstractmethod
    def add_others(self, tile: tirx.Buffer, subtile: Subtile) -> Code:
        """Within `finish`, turn the subtile's registers into the whole sum."""

    def _strip_number(self, strip: ir.Expr) -> ir.Expr:
        return self.layout.first_row(strip) // STRIP_ROWS

    def _offset(self, message: ir.Expr | int, subtile: Subtile) -> ir.Expr:
        """A lane's first byte of the subtile, among messages of a strip each."""
        first = message * self.layout.strip_values + subtile.column // 2
        return (first * WARP_THREADS + self.kernel.lane * _VECTOR) * 4

    def _read(self, subtile: Subtile) -> Code:
        return [self.cores.read(tile, subtile) for tile in self.tiles]

    def _summed(self, tile: tirx.Buffer, subtile: Subtile, terms: Callable[[Add], Code]) -> Code:
        """The code of `terms`, which is given a way to add to one of the subtile's values.

        Sums of float32 operands also keep what each addition rounds off, by Knuth's two-sum. Their
        pieces are so exact that those roundings would be most of the error.
        """
        sums, errors = self.cores.registers[tile], local("errors", tile.dtype, subtile.values)

        def add(value: ir.Expr, term: ir.Expr) -> Code:
            at = subtile.register(value)
            return tirx.BufferStore(sums, sums[at] + term, [at])

        def add_exactly(value: ir.Expr, term: ir.Expr) -> Iterator[Code]:
            old, new = tirx.Var("old", tile.dtype), sums[subtile.register(value)]
            lost = (old - (new - (new - old))) + (term - (new - old))
            yield tirx.Bind(old, new), add(value, term)
            yield tirx.BufferStore(errors, errors[value] + lost, [value])

        def correct(value: ir.Expr) -> Code:
            """The error of a sum that is not finite is NaN."""
            return when(
                tirx.abs(errors[value]) > tirx.const(0, tile.dtype), add(value, errors[value])
            )

        if not any(isinstance(op, Recompute) for op in self.kernel.ops):
            return terms(add)
        start = tirx.AllocBuffer(errors), _cleared(errors, 0, subtile.values)
        return start, terms(add_exactly), unrolled(subtile.values, correct)


class ClusterCombine(Combine):
    """Each strip belongs to one split, which adds what it receives in the order of the ranks.

    See the PTX ISA's "st.async".
    """

    def around(self, finish: Body) -> Code:
        strips = partial(unrolled, self.layout.strips, name="strip")
        # Every strip is sent before any is awaited, or two CTAs could wait for each other.
        return strips(self._send_strip), strips(partial(self._finish_strip, finish))

    def add_others(self, tile: tirx.Buffer, subtile: Subtile) -> Code:
        received, start = local("received", tile.dtype, _VECTOR), self._inbox(subtile.strip)

        def receive(add: Add, message: ir.Expr, first: ir.Expr, offset: ir.Expr) -> Iterator[Code]:
            address = self.kernel.shared_address(start + self._offset(message, subtile) + offset)
            yield tirx.AllocBuffer(received)
            yield ptx("ld.shared.v4.b32", *_vector(received, 0), address)
            yield [add(first + i, received[i]) for i in range(_VECTOR)]

        def terms(add: Add) -> Code:
            def of_sender(sender: ir.Expr) -> Code:
                return _by_vectors(subtile, partial(receive, add, self._message(tile, sender)))

            return unrolled(self.kernel.plan.split_k - 1, of_sender, "sender")

        return self._summed(tile, subtile, terms)

    def _place(self, strip: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
        """This CTA's split, the split that finishes `strip`, and the strip's slot in that one."""
        number, splits = self._strip_number(strip), self.kernel.plan.split_k
        return self.kernel.rank // self.kernel.peers, number % splits, number // splits

    def _inbox(self, strip: ir.Expr) -> ir.Expr:
        return slot_offset(self.kernel, ring_named(self.kernel, INBOX), self._place(strip)[2])

    def _message(self, tile: tirx.Buffer, sender: ir.Expr) -> ir.Expr:
        return self.tiles.index(tile) * (self.kernel.plan.split_k - 1) + sender

    def _send_strip(self, strip: ir.Expr) -> Code:
        kernel, (split, owner, slot) = self.kernel, self._place(strip)
        rank = kernel.rank % kernel.peers + owner * kernel.peers
        find_inbox, inbox = address_in(rank, kernel.shared_address(self._inbox(strip)))
        find_barrier, barrier = address_in(rank, Barrier(INBOX, slot).call())
        sender = tirx.Select(split > owner, tirx.max(split, 1) - 1, split)

        def store(tile: tirx.Buffer, subtile: Subtile, first: ir.Expr, offset: ir.Expr) -> Code:
            offset += self._offset(self._message(tile, sender), subtile)
            words = map(as_bits, _vector(self.cores.registers[tile], subtile.register(first)))
            return ptx(_SEND, inbox + constant(offset, "uint32"), *words, barrier)

        def send(subtile: Subtile) -> Code:
            stores = [_by_vectors(subtile, partial(store, x, subtile)) for x in self.tiles]
            return self._read(subtile), stores

        sends = subtiles_of(self.layout, strip, self.bits, send)
        return when(owner != split, [find_inbox, find_barrier, sends])

    def _finish_strip(self, finish: Body, strip: ir.Expr) -> Code:
        split, owner, slot = self._place(strip)
        messages = len(self.tiles) * (self.kernel.plan.split_k - 1)
        receive = Receive(INBOX, slot, messages * STRIP_ROWS * self.layout.columns * 4)
        return when(owner == split, [receive, subtiles_of(self.layout, strip, self.bits, finish)])


class ScratchCombine(Combine):
    """Each subtile has an owner among the pieces, and a counter of the pieces that have sent it.

    A warp sends the subtiles that it does not own, and waits for the others' sums of those that it
    does. Their CTAs may not be running yet, so in time it gives up and sends those too. Whoever
    then sends a subtile last finishes it. The sum starts at the owner's piece either way, and
    the finisher clears the counter.

    Lane `i` tends the counter of the warp's subtile `i`, which is also its bit in the masks.
    """

    def __init__(self, sums: list[SumSplits], cores: TensorCores, bits: int) -> None:
        super().__init__(sums, cores, min(bits, WIDEST_BITS))
        self.width = SUBTILE_ROW_BYTES * 8 // self.bits
        self.across = -(-self.layout.columns // self.width)
        self.piece = sums[0].piece
        self.number, self.count = (
            self.piece.number,
            tirx.Select(self.piece.tile < 0, 1, self.piece.count),
        )
        self.sent, self.finished = local("sent", "uint32"), local("finished", "uint32")

    def around(self, finish: Body) -> Iterator[Code]:
        every = constant(2 ** (self.layout.strips * self.across) - 1, "uint32")
        yield map(tirx.AllocBuffer, [self.sent, self.finished])
        yield assign(self.sent, 0), assign(self.finished, every)
        yield when(self.count > 1, self._exchange(every))
        yield self._where(self.finished[0], finish)

    def add_others(self, tile: tirx.Buffer, subtile: Subtile) -> Code:
        """Narrow subtiles are loaded from several pieces at once, since a load takes so long."""
        values, pieces, registers = subtile.values, self.count, self.cores.registers[tile]
        batch = max(RECEIVED_VALUES // values, 1)
        received = local("received", tile.dtype, batch * values)
        was_sent = self._has(self.sent[0], subtile)
        find_owner, owner = pinned(
            "owner", self._owner(subtile.strip, subtile.column // self.width)
        )
        skipped = tirx.Select(was_sent, 0, 1)

        def load(turn: ir.Expr, i: ir.Expr) -> Code:
            piece = owner + turn - tirx.Select(owner + turn < pieces, 0, pieces)
            loads = self._move("ld", piece, tile, subtile, received, i * values)
            return when(batch == 1 or turn < pieces, loads)

        def add_batch(add: Add, number: ir.Expr) -> Iterator[Code]:
            yield tirx.AllocBuffer(received), _cleared(received, 0, batch * values * (batch > 1))
            yield unrolled(batch, lambda i: load(skipped + number * batch + i, i), "sender")
            yield unrolled(batch * values, lambda i: add(i % values, received[i]))

        def terms(add: Add) -> Code:
            batches, _ = divide(pieces - skipped + batch - 1, batch)
            return rolled(batches, partial(add_batch, add), "batch")

        start = find_owner, when(was_sent, _cleared(registers, subtile.register(0), values))
        return when(pieces > 1, [start, self._summed(tile, subtile, terms)])

    def _exchange(self, every: ir.Expr) -> Iterator[Code]:
        """Two rounds of sending, the second of them empty unless the wait between them fails."""
        lane, others = self.kernel.lane, constant(self.count - 1, "uint32")
        strip, across = lane // self.across, lane % self.across
        due, seen, tries = local("due", "uint32"), local("seen", "uint32"), local("tries", "int32")
        ctas = self.piece.tile * self.kernel.plan.cluster_size + self.kernel.rank
        number = ctas * counters_a_tile(*shape(self.tiles[0])) + self._unit(strip, across)
        counter = _at(self.kernel.names[COUNTERS], number * 4)
        has, (zero, one) = partial(_has_bit, number=lane), (constant(x, "uint32") for x in (0, 1))

        def store(subtile: Subtile) -> Iterator[Code]:
            yield self._read(subtile)
            for tile in self.tiles:
                held = self.cores.registers[tile], subtile.register(0)
                yield self._move("st", self.number, tile, subtile, *held)

        def send(_: ir.Expr) -> Iterator[Code]:
            yield self._where(due[0], store), T.cuda.warp_sync()
            yield when(has(due[0]), ptx("atom.acq_rel.gpu.global.add.u32", seen[0], counter, one))
            yield assign(self.sent, self.sent[0] | due[0])
            waits = tirx.all(tirx.Not(has(self.sent[0])), has(every), seen[0] != others)
            read = ptx("atom.acquire.gpu.global.add.u32", seen[0], counter, zero)
            look = when(waits, read), ballot(due, waits), assign(tries, tries[0] + 1)
            # The lanes loop together, or ptxas would stop using uniform registers for the dots.
            yield ballot(due, waits)
            yield tirx.While(tirx.all(due[0] > zero, tries[0] < _PATIENCE), seq(look))

        yield map(tirx.AllocBuffer, (due, seen, tries)), assign(seen, 0), assign(tries, 0)
        yield ballot(due, tirx.all(has(every), self._owner(strip, across) != self.number))
        yield rolled(2, send, "round")
        yield ballot(self.finished, seen[0] == others), T.cuda.warp_sync()
        yield when(seen[0] == others, ptx("st.relaxed.gpu.global.b32", counter, zero))

    def _unit(self, strip: ir.Expr, across: ir.Expr) -> ir.Expr:
        """A subtile's number within the tile."""
        return self._strip_number(strip) * self.across + across

    def _owner(self, strip: ir.Expr, across: ir.Expr) -> ir.Expr:
        """A tail owns nothing, since its cluster has others to go on to."""
        return tirx.truncmod(self._unit(strip, across), self.piece.runs)

    def _has(self, mask: ir.Expr, subtile: Subtile) -> ir.Expr:
        return _has_bit(mask, subtile.strip * self.across + subtile.column // self.width)

    def _where(self, mask: ir.Expr, body: Body) -> Code:
        return every_subtile(self.layout, self.bits, lambda x: when(self._has(mask, x), body(x)))

    def _move(
        self,
        opcode: str,
        piece: ir.Expr,
        tile: tirx.Buffer,
        subtile: Subtile,
        registers: tirx.Buffer,
        start: ir.Expr,
    ) -> Code:
        """Load or store a piece's subtile. Scratch memory is ordered by slot, rank, tile, strip."""
        kernel, strips = self.kernel, self.layout.rows // STRIP_ROWS
        cta = (self.piece.tile * self.piece.count + piece) * kernel.plan.cluster_size + kernel.rank
        strip = (cta * len(self.tiles) + self.tiles.index(tile)) * strips
        pin, place = pinned(
            "place", self._offset(strip + self._strip_number(subtile.strip), subtile)
        )
        instruction = f"{opcode}.global.cg.v4.{_TYPES[str(tile.dtype)]}"

        def move(first: ir.Expr, offset: ir.Expr) -> Code:
            words = _vector(registers, start + first)
            address = _at(kernel.names[PARTIALS], constant(place, "int64") + offset)
            return ptx(instruction, *([*words, address] if opcode == "ld" else [address, *words]))

        return pin, _by_vectors(subtile, move)


def _cleared(registers: tirx.Buffer, first: ir.Expr | int, count: int) -> Code:
    nothing = identity(tirx.Add, str(registers.dtype))
    return unrolled(count, lambda i: tirx.BufferStore(registers, nothing, [first + i]))


def _by_vectors(subtile: Subtile, body: Callable[[ir.Expr, ir.Expr], Code]) -> Code:
    """Run `body` with each vector's first value, and its offset in bytes from the lane's first."""
    pitch_bytes = WARP_THREADS * _VECTOR * 4
    return unrolled(subtile.values // _VECTOR, lambda i: body(i * _VECTOR, i * pitch_bytes))


def _vector(registers: tirx.Buffer, first: ir.Expr | int) -> list[ir.Expr]:
    return [registers[first + i] for i in range(_VECTOR)]


def _at(start: ir.Expr, offset_bytes: ir.Expr) -> ir.Expr:
    return constant(Address(start).call() + offset_bytes, "uint64")


def _has_bit(mask: ir.Expr, number: ir.Expr) -> ir.Expr:
    return (mask >> constant(number, "uint32")) & constant(1, "uint32") > 0


def ballot(mask: tirx.Buffer, holds: ir.Expr) -> Code:
    return ptx("vote_sync.ballot.b32", mask[0], tirx.convert(holds), constant(2**32 - 1, "uint32"))
