"""Turns the results of the formats benchmark into Markdown. Needs neither a GPU nor PyTorch."""

from collections.abc import Iterator
from typing import Any

from report import Results, _table
from suite import Shape

_HEADER = ["Case", "Contender", "µs", "Tera-op/s", "Speed / best peer", "RMS error", "Worst error"]


def markdown(results: Results) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    flops = Shape.parse(results["shape"]).flops
    rows = [[name, *row] for name, case in results["cases"].items() for row in _rows(case, flops)]
    sections = [
        f"# Formats at {results['shape']}",
        f"{machine}. Random inputs, cold L2, interleaved, medians. Sparse products count as dense. "
        "Errors are against float64, as parts of the result's root mean square. "
        "The first plan of a case is the default.",
        _table(_HEADER, rows),
        "\n".join(f"- **Failed**, {name}: {error}" for name, error in failures(results).items()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def failures(results: Results) -> dict[str, str]:
    outcomes = dict(results["cases"])
    for name, case in results["cases"].items():
        outcomes |= {f"{name} with {label}": entry for label, entry in _entries(case).items()}
    return {
        name: outcome["error"].strip().splitlines()[-1]
        for name, outcome in outcomes.items()
        if "error" in outcome
    }


def _entries(case: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {**case.get("peers", {}), **case.get("ours", {})}


def _rows(case: dict[str, Any], flops: int) -> Iterator[list[str]]:
    timed = {label: entry for label, entry in _entries(case).items() if "microseconds" in entry}
    peer_times = [entry["microseconds"] for label, entry in timed.items() if label in case["peers"]]
    for label, entry in timed.items():
        time = entry["microseconds"]
        ratio = f"{min(peer_times) / time:.3f}" if peer_times else ""
        errors = (f"{entry[key]:.2e}" for key in ("rms_error", "max_error"))
        yield [label, f"{time:.1f}", f"{flops / time / 1e6:.0f}", ratio, *errors]
