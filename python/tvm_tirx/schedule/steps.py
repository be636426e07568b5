"""A schedule as a list of values, which print as Python and are stored as JSON."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ScheduleError

MAX_STEPS = 256
_FORMAT, _VERSION = "tvm_tirx schedule", 1

type Argument = str | int | bool | None


@dataclass(frozen=True)
class Step:
    """One call of a primitive. Tensors and loops go by their names."""

    tensor: str
    primitive: str
    arguments: tuple[Argument, ...] = ()

    def __str__(self) -> str:
        return f"s[{self.tensor!r}].{self.primitive}({', '.join(map(repr, self.arguments))})"


class Refusal(Exception):
    """Why a step cannot take effect."""


def refused(number: int, step: Step, reason: object) -> ScheduleError:
    return ScheduleError(f"step {number + 1}, {step}: {reason}")


def one_of[T](name: str, value: T, choices: Sequence[T]) -> T:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise Refusal(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def count(name: str, value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**16:
        raise Refusal(f"{name} must be an integer from 1 to {2**16 - 1}, not {value!r}")
    return value


def to_json(steps: Sequence[Step]) -> str:
    rows = [[step.tensor, step.primitive, *step.arguments] for step in steps]
    return json.dumps({"format": _FORMAT, "version": _VERSION, "steps": rows})


def from_json(text: str) -> list[Step]:
    try:
        document = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ScheduleError(f"the schedule is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ScheduleError("the JSON is not a schedule")
    if (version := document.get("version")) != _VERSION:
        seen = reprlib.repr(version)
        raise ScheduleError(f"the schedule has version {seen}, and we read {_VERSION}")
    rows = document.get("steps")
    if not isinstance(rows, list) or not all(map(_is_step, rows)):
        raise ScheduleError("the schedule is damaged: its steps are not lists of names and values")
    return [Step(tensor, primitive, tuple(rest)) for tensor, primitive, *rest in rows]


def _is_step(row: object) -> bool:
    match row:
        case [str(), str(), *arguments]:
            return all(isinstance(argument, str | int | None) for argument in arguments)
    return False
