"""A kernel as its instructions: what kind each is, what it touches, and when it runs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cache

from tvm import ir, tirx

from ...ir import Code, collect, statements, variables
from ..channels import CURSOR_OF
from ..kernel import Kernel


class Kind(Enum):
    """What an instruction does. Each value is a pattern for its spelling, and the first wins."""

    BARRIER_INIT = "mbarrier_init"
    BARRIER_WAIT = "mbarrier_wait"
    EXPECT_BYTES = "mbarrier_arrive_expect_tx"
    ARRIVE = "mbarrier_arrive"
    ARRIVE_AFTER_COPIES = "cp_async_mbarrier_arrive"
    ARRIVE_AFTER_MMAS = "tcgen05_commit"
    TMA_LOAD = "cp_async_bulk_tensor_g2s"
    TMA_STORE = "cp_async_bulk_tensor_s2g|cp_reduce_async_bulk|scatter_rows"
    TMA_COMMIT = "cp_async_bulk_commit_group"
    TMA_WAIT = "cp_async_bulk_wait_group"
    THREAD_COPY = "cp_async_cg"
    STORE_TO_PEER = "st_async"
    ASK_FOR_WORK = "clusterlaunchcontrol_try_cancel"
    SHARED_READ = r"ld\w*\..*shared"
    SHARED_WRITE = r"st\w*\..*shared"
    WGMMA_FENCE = "wgmma_fence"
    WGMMA_COMMIT = "wgmma_commit_group"
    WGMMA_WAIT = "wgmma_wait_group"
    WGMMA = r"wgmma|func_call\.wgmma"
    TCGEN05_MMA = "tcgen05_(mma|cp)"
    TMEM_LOAD = "tcgen05_ld"
    TMEM_STORE = "tcgen05_st"
    TMEM_LOAD_WAIT = "tcgen05_wait.wait::ld"
    TMEM_STORE_WAIT = "tcgen05_wait.wait::st"
    FENCE_BEFORE_SYNC = "tcgen05_fence.fence::before"
    FENCE_AFTER_SYNC = "tcgen05_fence.fence::after"
    INIT_FENCE = "fence_mbarrier_init"
    MAP_WRITE = r"st\.global\.b32"
    MAP_EDIT = "tensormap_replace"
    MAP_RELEASE = "fence_proxy_tensormap_release"
    MAP_ACQUIRE = "fence_proxy_tensormap_acquire"
    PROXY_FENCE = "fence_proxy"
    WARP_SYNC = "warp_sync"
    CTA_SYNC = "cta_sync"
    CLUSTER_ARRIVE = "barrier_cluster_arrive"
    CLUSTER_WAIT = "barrier_cluster_wait"
    NEXT_SLOT = "(?!)"  # no call, but a store to a cursor
    SETTLE = r"func_call\.settle"
    OTHER = ""

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True, eq=False)
class Block:
    """The body of a loop, or one side of a branch. Its `steps` nest as the statements do."""

    around: tirx.Stmt
    is_else: bool
    parent: "Block | None"
    steps: list["Step"] = field(default_factory=list)

    def outwards(self) -> Iterator["Block"]:
        yield self
        yield from self.parent.outwards() if self.parent else ()


@dataclass(frozen=True, eq=False)
class Instruction:
    """One statement of the kernel, with its operation and modifiers joined in `spelling`.

    `mentions` has its variables and buffers, and those behind an address that it uses.
    """

    kind: Kind
    spelling: str
    operands: list[ir.Expr]
    mentions: set[ir.Var]
    cursors: set[tirx.Buffer]
    block: Block

    @property
    def target(self) -> tirx.Buffer | None:
        """The registers that it writes, if it writes any."""
        first = self.operands[0] if self.operands else None
        return first.source if isinstance(first, ir.TensorLoad) else None


type Step = Instruction | Block | tuple[Block, Block]  # A block is a loop, and a pair a branch.


class Listing:
    """A kernel's `instructions` in order, and the same in `body`, nested in loops and branches.

    A cursor is the registers that say which slot of a channel one side holds.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.cursors: dict[tirx.Buffer, tirx.AllocBuffer] = {}
        self.definitions: dict[ir.Var, Instruction] = {}  # of addresses and views
        self.instructions: list[Instruction] = []
        self.body = self._read(kernel.device, Block(kernel.func.body, False, None))
        self.kinds_using: dict[tirx.Buffer, set[Kind]] = defaultdict(set)
        for instruction in self.instructions:
            for cursor in instruction.cursors:
                self.kinds_using[cursor].add(instruction.kind)

    def channel_of(self, cursor: tirx.Buffer) -> str:
        return str(self.cursors[cursor].annotations[CURSOR_OF])

    def describe(self, instruction: Instruction) -> str:
        channels = "".join(f" on {self.channel_of(cursor)}" for cursor in instruction.cursors)
        return f"the {instruction.kind}{channels}"

    def picks_threads(self, block: Block) -> bool:
        """Whether `block` is a side of a branch on the rank, the warp or the lane."""
        if not isinstance(block.around, tirx.IfThenElse):
            return False
        ids = {self.kernel.names.get(name) for name in ("rank", "warp", "lane")}
        found = collect(block.around.condition, (ir.Var, ir.Call))
        return any(is_election(x) if isinstance(x, ir.Call) else x in ids for x in found)

    def _read(self, code: Code, block: Block) -> Block:
        for stmt in statements(code):
            if isinstance(stmt, tirx.IfThenElse):
                then = self._read(stmt.then_case, Block(stmt, False, block))
                block.steps.append((then, self._read(stmt.else_case, Block(stmt, True, block))))
            elif isinstance(stmt, tirx.For | tirx.While):
                block.steps.append(self._read(stmt.body, Block(stmt, False, block)))
            elif isinstance(stmt, tirx.AllocBuffer) and CURSOR_OF in stmt.annotations:
                self.cursors[stmt.buffer] = stmt
            elif isinstance(stmt, tirx.DeclBuffer):
                self.definitions[stmt.buffer] = self._instruction("view", [stmt.data], block)
            elif isinstance(stmt, tirx.Evaluate | tirx.BufferStore | tirx.Bind):
                self.instructions.append(instruction := self._statement(stmt, block))
                block.steps.append(instruction)
        return block

    def _statement(self, stmt: tirx.Stmt, block: Block) -> Instruction:
        value = stmt.value
        if isinstance(stmt, tirx.Bind):
            instruction = self._instruction("let", [stmt.var, value], block)
            if str(stmt.var.ty) == "uint64":
                self.definitions[stmt.var] = instruction
            return instruction
        if isinstance(stmt, tirx.BufferStore):
            # A step to the next slot is the one store to a cursor that may wrap round.
            turns = stmt.buffer in self.cursors and isinstance(value, tirx.Select)
            operands = [stmt.buffer[tuple(stmt.indices)], value]
            return self._instruction("=", operands, block, Kind.NEXT_SLOT if turns else None)
        arguments = list(value.args)
        words = [x.value for x in arguments if isinstance(x, ir.StringImm)]
        spelling = ".".join(filter(None, [value.op.name.rpartition(".")[2], *words]))
        operands = [x for x in arguments if not isinstance(x, ir.StringImm)]
        instruction = self._instruction(spelling, operands, block)
        if spelling.startswith(("mov.", "mapa")):
            self.definitions[instruction.target] = instruction
        return instruction

    def _instruction(
        self, spelling: str, operands: list[ir.Expr], block: Block, kind: Kind | None = None
    ) -> Instruction:
        mentions = variables(operands)
        for defined in mentions & self.definitions.keys():
            mentions |= self.definitions[defined].mentions
        cursors = mentions & self.cursors.keys()
        return Instruction(kind or _kind_of(spelling), spelling, operands, mentions, cursors, block)


def is_election(call: ir.Call) -> bool:
    return str(call.op.name).endswith("elect_sync")


@cache
def _kind_of(spelling: str) -> Kind:
    return next(kind for kind in Kind if re.match(kind.value, spelling))
