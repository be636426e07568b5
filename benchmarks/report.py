"""The results as Markdown, in the form that docs/performance.md has them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

type Row = dict[str, Any]

COPY = "a copy"  # the peer that only moves as many bytes, which is a yardstick and no rival
_WORDS = "Family", "Case", "Interface", "Best peer", "Worst case"


class Line(NamedTuple):
    """One of our interfaces on one case. A time is None where there is none."""

    family: str
    case: str
    interface: str
    time: float | None
    peer: str | None
    peer_time: float | None
    baseline_time: float | None
    copy_time: float | None
    peak_bytes: int | None
    peer_peak_bytes: int | None  # the least of any peer


def markdown(results: dict[str, Any]) -> str:
    rows = results["cases"]
    lines = [line for row in rows for line in _lines(row)]
    parts = [
        f"{results['machine']}, by `{results['command']}`.",
        "### Families",
        _table(_summaries(lines)),
        "### Cases",
        _table(map(_details, lines)),
    ]
    for title, found in [
        ("Failures", failures(rows)),
        ("Failures of the baseline", failures(rows, "baseline")),
        ("Peers that did not run", failures(rows, "peers")),
    ]:
        parts += [f"### {title}", "\n".join(found)] if found else []
    return "\n\n".join(parts) + "\n"


def failures(rows: Iterable[Row], group: str = "ours") -> list[str]:
    """An item for each message, with the first contender that gave it."""
    places: dict[str, list[str]] = {}
    for row in rows:
        for name, entry in row[group].items():
            if "error" in entry:
                message = entry["error"].splitlines()[0][:200]
                places.setdefault(message, []).append(f"`{row['selector']}`, {name}")
    return [
        f"- {first}{f', and {len(rest)} more' if rest else ''}: {message}"
        for message, (first, *rest) in places.items()
    ]


def _lines(row: Row) -> Iterator[Line]:
    ours, peers, baseline = (
        {name: entry.get("microseconds") for name, entry in row[group].items()}
        for group in ("ours", "peers", "baseline")
    )
    copy = peers.pop(COPY, None)
    best = min(filter(peers.get, peers), key=peers.get, default=None)
    least = min((x["peak_bytes"] for x in row["peers"].values() if "peak_bytes" in x), default=None)
    for name, time in ours.items():
        times = time, best, peers.get(best), baseline.get(name), copy
        peak = row["ours"][name].get("peak_bytes")
        yield Line(row["family"], row["case"], name, *times, peak, least)


def _summaries(lines: Sequence[Line]) -> Iterator[dict[str, str]]:
    for family in dict.fromkeys(line.family for line in lines):
        own = [line for line in lines if line.family == family]
        interfaces = list(dict.fromkeys(line.interface for line in own))
        yield _summary(f"**{family}**", "all" if interfaces[1:] else interfaces[0], own)
        for name in interfaces if interfaces[1:] else []:
            yield _summary("", name, [line for line in own if line.interface == name])


def _summary(family: str, interface: str, lines: Sequence[Line]) -> dict[str, str]:
    timed = [line for line in lines if line.time]
    peers = [line.peer_time / line.time for line in timed if line.peer_time]
    baseline = [line.baseline_time / line.time for line in timed if line.baseline_time]
    worst = min(timed, key=_standing, default=None)
    return {
        "Family": family,
        "Interface": interface,
        "Geometric mean": _ratio(geometric_mean(peers)) if peers else "",
        "Worst": _ratio(min(peers)) if peers else "",
        "Losses": f"{sum(ratio < 1 for ratio in peers)} of {len(peers)}" if peers else "",
        "Worst case": worst.case if worst else "",
        "Our µs there": f"{worst.time:,.1f}" if worst else "",
        "Over baseline": f"{geometric_mean(baseline):.3f}" if baseline else "",
        "Worst over baseline": f"{min(baseline):.3f}" if baseline else "",
        "Failed": str(len(lines) - len(timed) or ""),
    }


def _standing(line: Line) -> tuple[float, float]:
    """Lowest for the largest loss or, where there is no peer, for the longest time."""
    return (line.peer_time or math.inf) / line.time, -line.time


def _details(line: Line) -> dict[str, str]:
    time = line.time
    return {
        "Case": f"{line.family}.{line.case}",
        "Interface": line.interface,
        "Best peer": line.peer or "",
        "Peer µs": f"{line.peer_time:,.1f}" if line.peer_time else "",
        "Our µs": f"{time:,.1f}" if time else "failed",
        "Over peer": _ratio(line.peer_time / time) if time and line.peer_time else "",
        "Of a copy": f"{line.copy_time / time:.0%}" if time and line.copy_time else "",
        "Over baseline": f"{line.baseline_time / time:.3f}" if time and line.baseline_time else "",
        "Least peer MiB": f"{line.peer_peak_bytes / 2**20:,.0f}" if line.peer_peak_bytes else "",
        "Our MiB": f"{line.peak_bytes / 2**20:,.0f}" if line.peak_bytes else "",
    }


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def _table(records: Iterable[dict[str, str]]) -> str:
    """Leaves out each column that is empty, and aligns the numbers to the right."""
    records = list(records)
    heads = [head for head in records[0] if any(record[head] for record in records)]
    rules = ["---" if head in _WORDS else "---:" for head in heads]
    rows = [heads, rules, *([record[head] for head in heads] for record in records)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
