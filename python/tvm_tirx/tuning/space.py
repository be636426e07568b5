"""The kernels that a user's function makes, one for each point of a space of its arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tvm import tirx

type Arguments = dict[str, Any]
type Maker = Callable[..., tirx.PrimFunc]
type Space = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Candidate:
    """Arguments of the user's function, with the kernel that it returned or the error it raised."""

    arguments: Arguments
    func: tirx.PrimFunc = None
    error: Exception | None = None

    def __str__(self) -> str:
        return f"({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"


def make_candidates(make: Maker, space: Space) -> list[Candidate]:
    if isinstance(make, tirx.PrimFunc) or not callable(make):
        raise TypeError(
            f"make is a Python function that returns a PrimFunc, not a {type(make).__name__}. "
            "To tune the plan of one PrimFunc, use tune."
        )
    return [_candidate(make, arguments) for arguments in _points(space)]


def _candidate(make: Maker, arguments: Arguments) -> Candidate:
    try:
        func = make(**arguments)
    except Exception as error:  # Any exception may be the user's way to rule a point out.
        return Candidate(arguments, error=error)
    if not isinstance(func, tirx.PrimFunc):
        given = Candidate(arguments)
        raise TypeError(f"make{given} must return a PrimFunc, not a {type(func).__name__}.")
    return Candidate(arguments, func)


def _points(space: Space) -> list[Arguments]:
    """Every combination of a dict's choices, or each dict of a list."""
    if isinstance(space, Mapping):
        for name, choices in space.items():
            if isinstance(choices, str | Mapping) or not isinstance(choices, Iterable):
                raise TypeError(f"space[{name!r}] must be a list of choices, as [{choices!r}].")
        points = [dict(zip(space, values, strict=True)) for values in product(*space.values())]
    elif isinstance(space, Sequence) and all(isinstance(point, Mapping) for point in space):
        points = list(map(dict, space))
    else:
        raise TypeError(f"space is a dict of lists of choices, or a list of dicts, not {space!r}.")
    if not points:
        raise ValueError(f"space has no point to try: {space!r}.")
    return points
