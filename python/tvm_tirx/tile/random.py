"""Random numbers that depend only on a seed and an offset, and equal Triton's.

The generator is Philox4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
Its key is the seed's two halves, and its counter is the offset's two halves and two zeros.
"""

import math
from typing import Any

from . import dtypes, maths, shapes, values
from .arrays import broadcast_to
from .source import refuse
from .storage import stored
from .values import Operand, Tile, common_dtype, converted

type Four = tuple[Tile, Tile, Tile, Tile]

_ROUNDS, _MOST_ROUNDS = 10, 16
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_TO_UNIT = (1 - 2**-24) / 2**31  # The greatest float32 that keeps 2^31 times it below 1.
_LEAST_UNIFORM = 1e-7  # whose logarithm is taken


def philox(
    seed: Operand, c0: Operand, c1: Operand, c2: Operand, c3: Operand, n_rounds: int = _ROUNDS
) -> Four:
    """Four uint32 tiles, from a seed of 64 bits and a counter of four words of 32."""
    if not 0 <= (rounds := shapes.static(n_rounds, "n_rounds")) <= _MOST_ROUNDS:
        refuse(f"n_rounds must be from 0 to {_MOST_ROUNDS}, not {rounds}")
    key: Any = _halves(_integer(seed, "a seed"))
    words: Any = [converted(_integer(x, "a counter"), "uint32") for x in (c0, c1, c2, c3)]
    shape = shapes.broadcast(*(x.shape for x in (*key, *words)))
    for number in range(rounds):
        keys = [half + number * step % 2**32 for half, step in zip(key, _KEY_STEPS, strict=True)]
        (low_0, high_0), (low_2, high_2) = (
            _halves(stored(maths.multiply(converted(word, "uint64"), multiplier)))
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = words[1] ^ high_2 ^ keys[0], low_2, words[3] ^ high_0 ^ keys[1], low_0
    first, second, third, fourth = (broadcast_to(word, shape) for word in words)
    return first, second, third, fourth


def randint4x(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Four:
    """Four uint32 tiles, for the work of one."""
    place = _integer(offset, "an offset")
    low, high = _halves(place) if dtypes.bits(place.dtype) == 64 else (place, 0)
    return philox(seed, low, high, 0, 0, n_rounds)


def rand4x(seed: Operand, offsets: Operand, n_rounds: int = _ROUNDS) -> Four:
    first, second, third, fourth = map(_uniform, randint4x(seed, offsets, n_rounds))
    return first, second, third, fourth


def randn4x(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Four:
    uniform = rand4x(seed, offset, n_rounds)
    return *_normal(*uniform[:2]), *_normal(*uniform[2:])


def randint(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Tile:
    """Any uint32, each as likely."""
    return randint4x(seed, offset, n_rounds)[0]


def rand(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Tile:
    """A float32 from 0 up to 1."""
    return _uniform(randint(seed, offset, n_rounds))


def randn(seed: Operand, offset: Operand, n_rounds: int = _ROUNDS) -> Tile:
    """A float32 from the standard normal distribution."""
    return _normal(*rand4x(seed, offset, n_rounds)[:2])[0]


def _integer(operand: Operand, name: str) -> Tile:
    if isinstance(value := values.scalar(operand), int) and -(2**63) <= value < 2**64:
        wrapped = (value + 2**63) % 2**64 - 2**63
        return converted(wrapped, "int32" if -(2**31) <= value < 2**31 else "int64")
    if isinstance(value, int) or (dtype := common_dtype(value)) not in dtypes.INTEGERS:
        refuse(f"{name} must be an integer of at most 64 bits, not {value}")
    return converted(value, dtype)


def _halves(x: Tile) -> tuple[Tile, Tile]:
    """The low and the high 32 bits of an integer, whose sign is extended to 64."""
    wide: Any = x if dtypes.bits(x.dtype) == 64 else converted(x, "int64")
    return converted(wide, "uint32"), converted(wide >> 32, "uint32")


def _uniform(word: Tile) -> Tile:
    """Fold the word onto 31 bits by its sign, and scale those."""
    signed: Any = converted(word, "int32")
    return maths.multiply(signed ^ signed >> 31, _TO_UNIT)


def _normal(first: Tile, second: Tile) -> tuple[Tile, Tile]:
    """The transform of Box and Muller."""
    radius = maths.sqrt(maths.multiply(maths.log(maths.maximum(first, _LEAST_UNIFORM)), -2.0))
    angle = maths.multiply(second, math.tau)
    return maths.multiply(radius, maths.cos(angle)), maths.multiply(radius, maths.sin(angle))
