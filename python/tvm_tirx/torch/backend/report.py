"""What the backend claimed, what it left to Inductor, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from ..kernels import dtype_of
from .nodes import tensors_of

_MOST_NAMES = 8


class Finding(NamedTuple):
    """`reason` is why it was left, or None if it was claimed."""

    kind: str
    operators: tuple[str, ...]
    result: str
    reason: str | None

    def __str__(self) -> str:
        names = ", ".join(self.operators[:_MOST_NAMES])
        names += ", ..." * (len(self.operators) > _MOST_NAMES)
        return f"{self.kind} {self.result}: {names}" + f"; {self.reason}" * bool(self.reason)


@dataclass
class Report:
    """Counts the equal regions of every graph that a call compiled."""

    findings: Counter[Finding] = field(default_factory=Counter)

    @property
    def claimed(self) -> list[Finding]:
        return [x for x in self.findings.elements() if not x.reason]

    @property
    def left(self) -> list[Finding]:
        return [x for x in self.findings.elements() if x.reason]

    def add(self, kind: str, nodes: Sequence[Node], reason: str | None) -> None:
        names = (getattr(x.target, "overloadpacket", x.target).__name__ for x in nodes)
        x = tensors_of(nodes[-1])[0]
        operators = tuple(name for name in names if name != "getitem")
        self.findings[Finding(kind, operators, f"{dtype_of(x)}{list(x.shape)}", reason)] += 1

    def __str__(self) -> str:
        lines = []
        for title, findings in ("Claimed", self.claimed), ("Left to Inductor", self.left):
            lines.append(f"{title}: {len(findings)}")
            lines += (f"  {count} x {x}" for x, count in Counter(findings).items())
        return "\n".join(lines)
