"""What a case is, how a family declares its kinds of case, and how they are chosen and drawn."""

import importlib
import inspect
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .contenders import Contender
from .families import FAMILIES


@dataclass(frozen=True)
class Case:
    """One computation on given inputs, and the contenders that each compute it from those.

    `reference` gets the inputs with their floats in float64. `tolerance` is what a result may be
    off by before its last rounding, as a part of its row's root mean square. `decode` turns several
    outputs into the one that the reference gives. With `measures_memory`, each contender's peak on
    a GPU is reported too. A row may also be off by twice as much as in a `yardstick`, which is
    PyTorch's kernel on the inputs as they are.
    """

    inputs: Sequence[torch.Tensor]
    reference: Callable[..., Any]
    ours: Mapping[str, Contender]
    peers: Mapping[str, Contender]
    tolerance: float = 2**-10
    decode: Callable[..., torch.Tensor] | None = None
    measures_memory: bool = False
    yardstick: Callable[..., Any] | None = None


class Draw(random.Random):
    def size(self, least: int, most: int, multiple: int = 1) -> int:
        """A log-uniform multiple."""
        size = math.exp(self.uniform(math.log(least), math.log(most)))
        return max(round(size / multiple), 1) * multiple

    def among[T](self, sizes: Sequence[T]) -> T:
        """Each is as likely. The smallest comes first."""
        return self.choice(sizes)

    def mnk(self, multiple: int = 8, most: int = 16384) -> tuple[int, int, int]:
        """The sizes of a product. N and K are multiples of 256, or as often only of `multiple`."""
        multiple = self.choice([multiple, 256])
        return self.size(1, most), *(self.size(512, most, multiple) for _ in "nk")


@dataclass(frozen=True)
class Kind:
    make: Callable[..., Case]
    fixed: Sequence[tuple]
    draw: Callable[[Draw], tuple] | None


def kind(*fixed: tuple, draw: Callable[[Draw], tuple] | None = None) -> Callable[..., Kind]:
    """Declares a function that makes a case, with its fixed arguments and a way to draw others."""
    return lambda make: Kind(make, fixed, draw)


def kinds_of(family: str) -> dict[str, Kind]:
    module = importlib.import_module(f"{__package__}.families.{family}")
    return {name: value for name, value in vars(module).items() if isinstance(value, Kind)}


class Spec(NamedTuple):
    """Names a case, so that any process can make it."""

    family: str
    kind: str
    arguments: tuple

    def make(self, device: str) -> Case:
        torch.manual_seed(0)
        with torch.device(device):
            return kinds_of(self.family)[self.kind].make(*self.arguments)

    def __str__(self) -> str:
        return f"{self.family}.{self.kind}:{','.join(map(str, self.arguments))}"

    def describe(self) -> str:
        names = inspect.signature(kinds_of(self.family)[self.kind].make).parameters
        return " ".join([self.kind, *map("{}={}".format, names, self.arguments)])


def select(selectors: Iterable[str], count: int = 0, seed: str = "0") -> list[Spec]:
    """The fixed cases of each `FAMILY[.KIND[:ARGUMENTS]]`, or `count` drawn ones.

    The kinds share the count, and each has at least one. One that cannot draw keeps its fixed ones.
    """
    specs = []
    for selector in selectors:
        path, _, arguments = selector.partition(":")
        family, _, name = path.partition(".")
        kinds = kinds_of(_one_of(FAMILIES, family, "family"))
        if name or arguments:
            kinds = {name: kinds[_one_of(kinds, name, f"kind of {family}")]}
        for place, (name, chosen) in enumerate(kinds.items()):
            if arguments:
                shapes = [_parse(arguments, chosen)]
            elif count and chosen.draw:
                draw, share = Draw(f"{seed} {family} {name}"), range(place, count, len(kinds))
                shapes = [chosen.draw(draw) for _ in share or [place]]
            else:
                shapes = chosen.fixed
            specs += [Spec(family, name, shape) for shape in shapes]
    return list(dict.fromkeys(specs))


def _one_of(known: Iterable[str], name: str, what: str) -> str:
    if name not in known:
        raise ValueError(f"{name!r} is no {what}; choose from {', '.join(known)}")
    return name


def _parse(text: str, chosen: Kind) -> tuple:
    arguments = tuple(int(word) if word.isdigit() else word for word in text.split(","))
    signature = inspect.signature(chosen.make)
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ValueError(f"this kind takes {','.join(signature.parameters)}, not {text}") from None
    return arguments


def normal(*shape: int, dtype: str = "bfloat16") -> torch.Tensor:
    return torch.randn(shape, dtype=getattr(torch, dtype))


def weights(*shape: int, dtype: str = "bfloat16") -> torch.Tensor:
    """Scaled so that an output, which the first axis counts, is standard normal."""
    return normal(*shape, dtype=dtype) * math.prod(shape[1:]) ** -0.5
