"""Drops probabilities at random, by a hash of their place, so that any kernel finds the same ones.

Philox would take several times as long as the softmax. The hash has the shifts and multipliers of
Wellons's `lowbias32`, and is keyed by the seed, the batch and the head.
"""

from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from ... import tile
from ...tile import Tile
from ...tile.storage import stored
from ...tile.values import converted

SEED_WORDS = 2
_ROW_STEP = 0x9E3779B1  # By the golden ratio, the counters of 40,000 rows lie 40,000 apart.


@dataclass(frozen=True)
class Dropout:
    """It drops the share `rate`, and its `seed` is in device memory."""

    rate: float
    seed: tirx.Buffer = field(
        default_factory=lambda: tirx.decl_buffer((SEED_WORDS,), "int32", "seed"), compare=False
    )

    def __post_init__(self) -> None:
        if not 0 <= self.rate <= 1:
            raise ValueError(f"dropout_p must be from 0 to 1, not {self.rate}")

    @property
    def gain(self) -> float:
        """The factor of the survivors."""
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def survivors(self, x: Tile, *place: Any) -> Tile:
        """`x`, with zeros in place of what is dropped."""
        words = *place, self.seed[0], self.seed[1]
        batch, head, query, key, first, second = (converted(word, "uint32") for word in words)
        stream = stored(_hashed(_hashed(batch + first, second) + head, second))
        word = _hashed(query * _ROW_STEP + key + first, stream)
        return tile.where(word < min(round(self.rate * 2**32), 2**32 - 1), 0.0, x)


def _hashed(x: Any, key: Any) -> Any:
    x = (x ^ x >> 16) * 0x7FEB352D
    return (x ^ x >> 15 ^ key) * 0x846CA68B
