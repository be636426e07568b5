"""The one nest of loops that all of a kernel's tensors share, and what each loop is to it."""

from dataclasses import dataclass, field
from enum import StrEnum
from itertools import combinations, product

from tvm import ir, tirx

from ..ir import simplify
from ..problem import Problem
from .steps import Refusal, count

type Extent = int | ir.Expr


class LoopRole(StrEnum):
    BATCH = "a batch axis"
    WHOLE = "an axis that is not split yet"
    TILES = "a loop over tiles"
    GROUP = "a group of neighbouring tiles"
    WORK = "a merged loop over tiles"
    TURN = "the consumers' turns"
    PARTS = "the parts of a reduction"
    STEPS = "a loop over steps"
    TILE = "a tile's axis"
    CONSUMERS = "a tile's consumers"
    ROWS = "one consumer's rows"
    DEPTH = "one step's axis"


GRID = LoopRole.BATCH, LoopRole.TILES, LoopRole.GROUP, LoopRole.WORK
WITHIN_TILE = LoopRole.TILE, LoopRole.CONSUMERS, LoopRole.ROWS, LoopRole.DEPTH


@dataclass(frozen=True, eq=False)
class ScheduledLoop:
    """Splitting `m` gives `mo` and `mi`. A merged loop has `members`, and no root of its own."""

    name: str
    root: str
    role: LoopRole
    extent: Extent
    parent: "ScheduledLoop | None" = None
    members: tuple["ScheduledLoop", ...] = ()

    @property
    def leaves(self) -> tuple["ScheduledLoop", ...]:
        return self.members or (self,)


@dataclass
class Nest:
    """`order` has pairs of loops, the first of which must run outside the second."""

    roots: dict[str, ScheduledLoop]
    reduced: str
    is_row_kernel: bool
    loops: list[ScheduledLoop]
    bindings: dict[ScheduledLoop, str] = field(default_factory=dict)
    order: list[tuple[ScheduledLoop, ScheduledLoop]] = field(default_factory=list)
    starts: dict[str, int] = field(default_factory=dict)  # where each root's tiles begin
    least_gain: int = 0  # of stream-K, if it is asked for

    @classmethod
    def of(cls, problem: Problem) -> "Nest":
        extents = {name: axis.extent for name, axis in problem.space.items()}
        if depths := [c.k.extent for c in problem.contractions]:
            extents["k"] = max(depths, key=lambda k: getattr(k, "value", float("inf")))
        roles = dict.fromkeys("mnk", LoopRole.WHOLE)
        roots = {
            name: ScheduledLoop(name, name, roles.get(name, LoopRole.BATCH), plain(extent))
            for name, extent in extents.items()
        }
        reduced = "k" if depths else "n" if problem.steps else ""
        return cls(roots, reduced, not depths, list(roots.values()))

    def having(self, role: LoopRole, root: str = "") -> list[ScheduledLoop]:
        """Merged loops count as their members too. Those of one root come outermost first."""
        found = {leaf: None for loop in self.loops for leaf in (loop, *loop.members)}
        wanted = (x for x in found if x.role is role and root in ("", x.root))
        return sorted(wanted, key=lambda loop: loop.name, reverse=True)

    def split(self, loop: ScheduledLoop, factor: int, inner: bool) -> None:
        if loop in self.bindings:
            raise Refusal(f"{loop.name} is bound to {self.bindings[loop]}; split it before that")
        rest = divided(loop.extent, count("the factor", factor))
        sizes = (rest, factor) if inner else (factor, rest)
        roles = self._roles(loop, inner)
        is_sized = roles[1] is not LoopRole.STEPS
        if is_sized and not isinstance(sizes[1], int):
            raise Refusal(f"{loop.name} has a symbolic extent, so only its inner part can be fixed")
        if loop.role in (LoopRole.TILE, LoopRole.GROUP) and loop.extent % factor:
            raise Refusal(f"{factor} does not divide the {loop.extent} of {loop.name}")
        if is_sized and not inner and divided(loop.extent, sizes[1]) != factor:
            raise Refusal(f"{loop.extent} cannot be cut into {factor} parts of one size and a rest")
        if roles[1] is LoopRole.TURN and sizes[1] != 2:
            raise Refusal(f"merged tiles split only by 2, among consumers, and not by {sizes[1]}")
        outer = ScheduledLoop(f"{loop.name}o", loop.root, roles[0], sizes[0], loop, loop.members)
        within = ScheduledLoop(f"{loop.name}i", loop.root, roles[1], sizes[1], loop)
        self._replace([loop], outer, within)
        self.order = [(outer if a is loop else a, outer if b is loop else b) for a, b in self.order]

    def merge(self, outer: ScheduledLoop, inner: ScheduledLoop) -> None:
        if outer is inner:
            raise Refusal(f"{outer.name} cannot merge with itself")
        for loop in (x for x in (outer, inner) if x in self.bindings):
            raise Refusal(f"{loop.name} is bound to {self.bindings[loop]}; merge it before that")
        if outer.parent and outer.parent is inner.parent and outer.name > inner.name:
            if any(loop in pair for pair in self.order for loop in (outer, inner)):
                raise Refusal(f"{outer.name} or {inner.name} has been reordered since the split")
            return self._replace([outer, inner], outer.parent)
        for loop in (x for x in (outer, inner) if x.role not in GRID):
            raise Refusal(
                f"{loop.name} is {loop.role}; only batches and loops over tiles merge, "
                "or else the two halves of a split"
            )
        name, members = f"{outer.name}*{inner.name}", (*outer.leaves, *inner.leaves)
        extent = plain(tirx.convert(outer.extent * inner.extent))
        self._replace([outer, inner], ScheduledLoop(name, "", LoopRole.WORK, extent, None, members))
        self.order += product(outer.leaves, inner.leaves)

    def reorder(self, loops: list[ScheduledLoop]) -> None:
        """The loops take one another's places. What was said before of their order is void."""
        if len(set(loops)) < max(len(loops), 2):
            raise Refusal("it needs two or more different loops")
        places = iter(loops)
        self.loops = [next(places) if loop in loops else loop for loop in self.loops]
        pairs = [pair for a, b in combinations(loops, 2) for pair in product(a.leaves, b.leaves)]
        self.order = [(a, b) for a, b in self.order if (b, a) not in pairs] + pairs

    def _roles(self, loop: ScheduledLoop, inner: bool) -> tuple[LoopRole, LoopRole]:
        if loop.root == self.reduced and loop.role in (LoopRole.WHOLE, LoopRole.STEPS):
            if inner and not self.having(LoopRole.DEPTH):
                return LoopRole.STEPS, LoopRole.DEPTH
            if parts := self.having(LoopRole.PARTS):
                raise Refusal(f"{loop.root} already has parts, and they are {parts[0].name}")
            if inner and not isinstance(loop.extent, int):
                raise Refusal("the number of parts must be fixed, so it needs inner=False")
            return LoopRole.PARTS, LoopRole.STEPS
        match loop.role:
            case LoopRole.WHOLE:
                return LoopRole.TILES, LoopRole.TILE
            case LoopRole.TILES | LoopRole.GROUP:
                return loop.role, LoopRole.GROUP
            case LoopRole.TILE if self.is_row_kernel and loop.root == "n":
                return LoopRole.STEPS, LoopRole.DEPTH
            case LoopRole.TILE:
                return LoopRole.CONSUMERS, LoopRole.ROWS
            case LoopRole.WORK if not self.having(LoopRole.TURN):
                return LoopRole.WORK, LoopRole.TURN
        raise Refusal(f"{loop.name} is {loop.role}, which the kernel does not divide further")

    def _replace(self, old: list[ScheduledLoop], *new: ScheduledLoop) -> None:
        kept = (new if loop is old[0] else [] if loop in old else [loop] for loop in self.loops)
        self.loops = [loop for group in kept for loop in group]


def plain(extent: ir.Expr | int) -> Extent:
    """As a Python number, if it is static."""
    extent = extent if isinstance(extent, int) else simplify(extent)
    return extent.value if isinstance(extent, tirx.IntImm) else extent


def divided(extent: Extent, factor: int) -> Extent:
    return plain((extent + (factor - 1)) // factor)
