"""A few kernels that together serve every value of a symbolic size, and where each one runs.

The search supplies plans that are best at some size. Of those, the ones are kept that most reduce
the time lost against the best at each size. The cost model then ranks them on a fine grid, which
becomes the launcher's table.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..plan import Plan
from .cost import estimate_us
from .machines import machine_of
from .products import ProductSpace
from .products.outlines import least_gain, may_stream
from .search import NoPlan, best_plan, ranked_plans
from .work import Fields

MOST_KERNELS = 6  # Each one adds to the time of a build.
_MOST_IN_PARTS = 5  # A float32 kernel takes twice as long to plan and to build.
_WORTH_A_KERNEL = 1.004  # what one more must gain, for the time that it takes to build
_WORTH_A_CHANGE = 1.01  # and what a new row of the table must
_WORST_CASE_WEIGHT = 8  # the power of the mean over the sizes
# Kernels differ most from 64 to 1,024. Round sizes would find tiles that fit just them.
_SEARCHED = 7, 22, 46, 70, 94, 126, 158, 190, 250, 310, 380, 500, 620, 780, 1100, 2200, 8200
_SLACK = 1.1
_UNSUITED = 100  # times the time of a kernel that should run only where there is no other
_OUTLINE = (
    *("tile_m", "tile_n", "tile_k", "consumers", "ping_pong", "swap", "copy_a", "copy_b"),
    *("cluster_m", "cluster_n", "cta_group", "split_k", "stream_k"),
)
_WEIGHED = [1, 3, 6, 10, 14, 20, 28, *(round(2 ** (fifth / 5 + 0.1)) for fifth in range(25, 70))]
_TABULATED = sorted({(8 << octave) * step for octave in range(8) for step in range(1, 33)})
_SEARCHED_IMAGES, _MOST_FOR_IMAGES = (1, 2, 4, 8, 16, 32, 64, 128), 4
_WEIGHED_IMAGES = 1, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256  # One is most usual.
_TABULATED_IMAGES = *range(1, 32), *range(32, 128, 4), *range(128, 513, 32)


class Sample(NamedTuple):
    """The sizes at which plans are `searched` for, `weighed` and `tabulated`."""

    searched: Sequence[int] = _SEARCHED
    weighed: Sequence[int] = _WEIGHED
    tabulated: Sequence[int] = _TABULATED
    most_kernels: int = MOST_KERNELS

    @classmethod
    def of_decoding(cls) -> "Sample":
        """For narrow weights, whose main use is a few tokens, and where each column costs time."""
        return cls((7, 14, *_SEARCHED[2:]), [*range(1, 17), *_WEIGHED], most_kernels=7)

    @classmethod
    def of_images(cls, size_for: Callable[[int], int]) -> "Sample":
        """For a size that follows from the number of images in a batch."""
        counts = _SEARCHED_IMAGES, _WEIGHED_IMAGES, _TABULATED_IMAGES
        searched, weighed, tabulated = (list(map(size_for, x)) for x in counts)
        return cls(searched, weighed, tabulated, _MOST_FOR_IMAGES)


class Span(NamedTuple):
    """The sizes above `after`, up to and with `last`. The ends of a table are infinite."""

    after: float
    last: float


@dataclass(frozen=True)
class Choice:
    """A kernel, the sizes that it serves, and those of them at which it does without stream-K."""

    plan: Plan
    spans: list[Span]
    unstreamed: list[Span]


_ANY_SIZE = Sample()


def portfolio(
    space_at: Callable[[int], ProductSpace], fixed: Fields, sample: Sample = _ANY_SIZE
) -> list[Choice]:
    """The kernels, in the order of the largest sizes that they serve."""
    space_at = cache(space_at)

    @cache
    def timings(plan: Plan, size: int) -> dict[Plan, float]:
        """The launcher can turn stream-K off, unless it was asked for."""
        space = space_at(size)
        forms = {plan, plan if "stream_k" in fixed else _unstreamed(plan)}
        work, machine = space.work(plan), machine_of(space.arch)
        handicap = 1 if space.product.suits_few_rows(plan.tile_n) else _UNSUITED
        return {form: estimate_us(form, work, machine) * handicap for form in forms}

    in_parts = space_at(1).product.scheme.in_parts
    searched = sample.searched[:: 1 + in_parts]
    most = min(sample.most_kernels, _MOST_IN_PARTS) if in_parts else sample.most_kernels
    plans = list(_candidates(map(space_at, searched), fixed))
    if len(plans) == 1:
        return [Choice(plans[0], [Span(-inf, inf)], [])]
    times = np.array([[min(timings(x, size).values()) for size in sample.weighed] for x in plans])
    # A kernel that can stream takes longer to build, so it must win outright.
    times *= np.array([[1.005 if plan.stream_k else 1] for plan in plans])
    kept = [plans[number] for number in _cover(times / times.min(axis=0), most)]

    table: list[tuple[Plan, Plan]] = []
    for size in sample.tabulated:
        now = {(x, form): time for x in kept for form, time in timings(x, size).items()}
        best = min(now, key=now.__getitem__)
        stays = table and now[table[-1]] < now[best] * _WORTH_A_CHANGE
        table.append(table[-1] if stays else best)
    # Beyond the table, only the launcher's own count of the last wave can tell whether to stream.
    table[-1] = table[-1][0], table[-1][0]
    choices = [_choice(plan, table, space_at, fixed, sample) for plan in dict(table)]
    return sorted(choices, key=lambda choice: choice.spans[-1])


def _candidates(spaces: Iterable[ProductSpace], fixed: Fields) -> Iterator[Plan]:
    """The best at each of some sizes, and its tiles with stream-K in place of any split."""
    seen = set()
    for space in spaces:
        (best,) = ranked_plans(space, fixed, 1, _SLACK)
        outline, changes = _outline(best.plan), [{"stream_k": 0}]
        if may_stream(fixed, best.plan.cluster_m * best.plan.cluster_n):
            gain = least_gain(outline, space.product.turned(best.plan.swap))
            changes.append({"stream_k": gain, "split_k": 1})
        for change in changes:
            if (key := tuple((fields := {**outline, **change, **fixed}).items())) not in seen:
                seen.add(key)
                with suppress(NoPlan):
                    (twin,) = ranked_plans(space, fields, 1)
                    yield from [twin.plan] if twin[:2] <= best[:2] else []


def _outline(plan: Plan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in _OUTLINE}


def _cover(losses: np.ndarray, most: int) -> list[int]:
    """The few rows whose least value in each column is lowest, found by adding and swapping."""
    losses = losses**_WORST_CASE_WEIGHT

    def best_with(rows: list[int]) -> tuple[float, int]:
        means = np.minimum(losses, losses[rows].min(axis=0, initial=inf)).mean(axis=1)
        return means.min() ** (1 / _WORST_CASE_WEIGHT), int(means.argmin())

    kept, loss = list[int](), inf
    while len(kept) < most:
        rows = [*kept, best_with(kept)[1]]
        for _ in range(2 * len(rows)):
            lower, row = best_with(rows[1:])
            rows = [*rows[1:], row]
        if lower * _WORTH_A_KERNEL > loss:
            break
        kept, loss = rows, lower
    return kept


def _choice(
    plan: Plan,
    table: list[tuple[Plan, Plan]],
    space_at: Callable[[int], ProductSpace],
    fixed: Fields,
    sample: Sample,
) -> Choice:
    """The kernel's tiles go in the order that suits its largest size, which does for the rest."""
    own = [kernel == plan for kernel, _ in table]
    spans, streamed = _spans(own, sample), _spans([x == plan == y for x, y in table], sample)
    unstreamed = _spans([form != plan == kernel for kernel, form in table], sample)
    space = space_at(int(min(spans[-1].last, sample.searched[-1])))
    final = best_plan(space, {**_outline(plan if streamed else _unstreamed(plan)), **fixed})
    return Choice(final, spans, unstreamed if streamed else [])


def _spans(holds: list[bool], sample: Sample) -> list[Span]:
    """The runs of the table's rows for which something holds."""
    ends = [-inf, *sample.tabulated[:-1], inf]
    runs = (list(run) for held, run in groupby(range(len(holds)), holds.__getitem__) if held)
    return [Span(ends[run[0]], ends[run[-1] + 1]) for run in runs]


@cache
def _unstreamed(plan: Plan) -> Plan:
    return replace(plan, stream_k=0)
