"""Finds the fastest arguments of a function that makes a kernel, as `triton.autotune` does."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import tvm

from ..planner.work import Sizes
from ..target import TargetLike
from .checker import Checker, Inputs, require_plain_tensors, signature_of
from .pool import CompilePool, Kernel
from .record import TuningRecord, as_record
from .space import Arguments, Candidate, Maker, Space, make_candidates
from .tuner import load_and_check, notes_of, rank, require_gpu


def autotune(
    make: Maker,
    space: Space,
    target: TargetLike = "cuda",
    *,
    record: TuningRecord | str | os.PathLike[str] | None = None,
    retune: bool = False,
    sizes: Sizes | None = None,
    inputs: Inputs | None = None,
    pool: CompilePool | None = None,
    progress: bool = True,
) -> Arguments:
    """The arguments in `space` for which `make(**arguments)` is fastest on this machine's GPU.

    `space` is a dict of each argument's choices, or a list of dicts. A winner that `record` already
    has is returned with no GPU, unless you `retune`. The other options are those of `tune`.
    """
    candidates, sizes, inputs = make_candidates(make, space), sizes or {}, inputs or {}
    made = [x for x in candidates if x.error is None]
    if not made:
        first = candidates[0]
        raise RuntimeError(f"No kernel was made. For {first}: {first.error}") from first.error
    require_plain_tensors(made[0].func, sizes, inputs)
    _require_one_signature(made, sizes)
    if record is not None:
        record = as_record(record)
        if not retune and (known := record.lookup_winner(candidates, target, sizes)):
            return known.arguments
        record.check_writable()
    require_gpu(target)

    checker = Checker(made[0].func, tvm.cuda(), sizes, inputs, [x.func for x in made[1:]])
    with CompilePool() if pool is None else nullcontext(pool) as workers:
        builds = {workers.build(x.func, target): x for x in made}
        kernels, failures = load_and_check(builds, checker, progress)
    if not kernels:
        raise RuntimeError(f"All {len(made)} kernels failed. For {made[0]}: {failures[made[0]]}")
    failures |= {
        x: f"making it raises {type(x.error).__name__}: {x.error}" for x in candidates if x.error
    }
    failures |= _outvoted(kernels, checker)
    for candidate in filter(failures.__contains__, candidates):
        warnings.warn(f"Tuning skipped {candidate}: {failures[candidate]}", stacklevel=2)

    times = rank({x: partial(kernels[x], *checker.arguments) for x in made if x not in failures})
    winner = next(iter(times))
    if record is not None:
        record.store_winner(candidates, target, sizes, winner, **notes_of(times[winner]))
    return winner.arguments


def _require_one_signature(candidates: Sequence[Candidate], sizes: Sizes) -> None:
    first, *others = candidates
    wanted = signature_of(first.func, sizes)
    for other in others:
        if (found := signature_of(other.func, sizes)) != wanted:
            raise ValueError(
                f"All kernels run on the same arguments, but {first} takes {', '.join(wanted)} and "
                f"{other} takes {', '.join(found)}. Give them one signature, or tune them apart."
            )


def _outvoted(kernels: Mapping[Candidate, Kernel], checker: Checker) -> dict[Candidate, str]:
    """The fault of each kernel whose result is not that of more than half of them.

    Any may be wrong, so each new result takes a turn as the reference.
    """
    groups: dict[Candidate, list[Candidate]] = {}
    for reference, kernel in kernels.items():
        if any(reference in group for group in groups.values()):
            continue
        checker.expect(kernel)
        faults = {x: checker.fault(kernels[x]) for x in kernels if x is not reference}
        groups[reference] = [x for x in kernels if not faults.get(x)]
        if 2 * len(groups[reference]) > len(kernels):
            return {x: f"{y}, {reference}, with which most agree" for x, y in faults.items() if y}
    results = "".join(f"\n  {', '.join(map(str, group))}" for group in groups.values())
    raise RuntimeError(
        "The kernels disagree, and no result has a majority. Take the wrong ones out of the space. "
        f"Each line has those of one result:{results}"
    )
