"""What makes one attention differ from another: the keys that a query sees, and their scores."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
from tvm import ir, tirx

from ... import tile
from ...tile import Tile
from ...tile.storage import stored
from .dropout import Dropout

ALIGNMENTS = "top_left", "bottom_right"
LOWEST = float(np.finfo("float32").min)  # A row of minus infinity must not subtract that.
_LEAST_LATE_SCALE = 2.0**-64
_HUGE = 2.0**27  # Neighbouring floats are at least 8 apart here, and their `probs` 2^8 times.
_WIDEST_WINDOW = 2**30  # Positions can move so far and not overflow.


def alignment_of(causal: bool | str, usual: str = "top_left") -> str | None:
    """The corner that a user's option names. True stands for the `usual` one."""
    return causal if isinstance(causal, str) else usual if causal else None


@dataclass(frozen=True)
class Place:
    """Where scores lie. Each is a scalar or a tile of int32, and they broadcast."""

    batch: Any
    head: Any
    query: Any
    key: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def turned(self) -> "Place":
        """That of the transposed scores, whose rows are of one head."""
        return Place(self.batch, self.head, self.query.reshape(1, -1), self.key.reshape(-1, 1))


@dataclass(frozen=True)
class Mods:
    """Functions of tiles, with the arguments of FlexAttention's.

    Attributes:
        score: Of the scaled scores and their `Place`, the scores that count.
        slope: Of the same, the derivative of `score`. None stands for 1.
        mask: Of a `Place`, whether the query sees the key.
        mask_axes: Whether `mask` depends on the batch, and on the head.
        captured: The tensors that they load.
        clamped: Those of them whose every index is kept within its axis.
    """

    score: Callable[..., Tile] | None = None
    slope: Callable[..., Tile] | None = None
    mask: Callable[..., Tile] | None = None
    mask_axes: tuple[bool, bool] = True, True
    captured: tuple[tirx.Buffer, ...] = ()
    clamped: tuple[tirx.Buffer, ...] = ()


@dataclass(frozen=True)
class Variant:
    """A dot is multiplied by `scale`, capped, and then given to `mods.score`.

    Attributes:
        causal: The corner of the scores that the diagonal passes through, if there is one.
        window: How many keys a query sees, the last of which is on that diagonal.
        has_sinks: Each head has one more score, whose value is zero.
        shifts_by_distance: As in Relax, "bottom_right" shifts right even if the keys are fewer.
    """

    scale: float
    causal: str | None = None
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    mods: Mods = Mods()
    dropout: Dropout | None = None
    shifts_by_distance: bool = False

    def __post_init__(self) -> None:
        if not math.isfinite(self.scale):
            raise ValueError(f"scale must be finite, not {self.scale}")
        if self.causal not in (None, *ALIGNMENTS):
            raise ValueError(f"a causal mask is one of {ALIGNMENTS}, not {self.causal!r}")
        if self.window is not None and not (self.causal and self.window > 0):
            raise ValueError(
                f"a window needs a causal mask and at least one key, not {self.window}"
            )
        if self.soft_cap is not None and not 0 < self.soft_cap < math.inf:
            raise ValueError(f"soft_cap must be positive and finite, not {self.soft_cap}")

    @property
    def _unit(self) -> float:
        return self.soft_cap or self.scale

    @property
    def late_scale(self) -> float:
        """What `scores` leaves to the exponent's multiply-add. It must keep the scores' order."""
        return self._unit if self._unit > _LEAST_LATE_SCALE and not self.mods.score else 1.0

    @property
    def to_base_two(self) -> float:
        return self.late_scale * math.log2(math.e)

    def scores(self, dots: Tile, place: Place) -> Tile:
        """The scores over `late_scale`."""
        scores = self._scaled(dots)
        return self.mods.score(scores, *place) if self.mods.score else scores

    @property
    def gain(self) -> float:
        """What `survivors` leaves to the end."""
        return self.dropout.gain if self.dropout else 1.0

    def survivors(self, x: Tile, place: Place) -> Any:
        return self.dropout.survivors(x, *place) if self.dropout else x

    def d_dots(self, d_probs: Tile, delta: Tile, dots: Tile, place: Place) -> Callable[[Any], Tile]:
        """What takes the probabilities to the gradient of the dots over `scale`.

        It is given the gradients of the survivors, and their mean. Whatever needs the dots is done
        at once, so that they do not stay in registers beside the scores.
        """
        d_all = self.survivors(d_probs, place) * self.gain if self.dropout else d_probs
        slope: Any = self.mods.slope(self._scaled(dots), *place) if self.mods.slope else None
        if not self.soft_cap and (slope is None or not slope.shape):
            even = d_all - delta if slope is None else (d_all - delta) * slope
            return lambda probs: probs * even
        factor = d_all - delta
        if self.soft_cap:
            capped = self._capped(dots)
            factor *= 1 - capped * capped
        factor = stored(factor if slope is None else factor * slope)
        if slope is None:
            return lambda probs: probs * factor
        # Where a key is hidden, the slope may be anything.
        return lambda probs: tile.where(probs == 0, 0.0, probs * factor)

    def exponent(self, best: Any) -> Tile:
        """The largest of a row's `scores`, in base two."""
        return best * self.factor(best * self.to_base_two)

    def factor(self, row_max: Tile) -> Tile:
        """What takes `scores` to base two, in a row whose largest has that `exponent`.

        The maximum's product is rounded and the scores' is not, so in a huge row even the largest
        score would miss it by far. There only that score counts, whatever the factor, and we take
        the next power of two, whose products are exact.
        """
        usual = self.to_base_two
        return tile.where(tile.abs(row_max) < _HUGE, usual, 2.0 ** math.ceil(math.log2(usual)))

    def _capped(self, dots: Any) -> Any:
        return tile.tanh(dots * _rounded(self.scale / self.soft_cap)) if self.soft_cap else dots

    def _scaled(self, dots: Tile) -> Tile:
        early = _rounded(self._unit / self.late_scale)
        return self._capped(dots) if early == 1 else self._capped(dots) * early


@dataclass(frozen=True)
class Band:
    """The keys that each of one sequence's queries sees, before any `Mods.mask`.

    A span of positions is its first, and the one after its last.
    """

    variant: Variant
    queries: ir.Expr
    keys: ir.Expr

    def keys_of(self, first: ir.Expr, end: ir.Expr) -> tuple[Any, Any]:
        """The span of keys that any of these queries sees."""
        return self._first_key(first), self._end_of_keys(end - 1)

    def queries_of(self, first: ir.Expr, end: ir.Expr) -> tuple[Any, Any]:
        """The span of queries that see any of these keys."""
        if not self.variant.causal:
            return 0, self.queries
        start = tirx.max(first - self._shift, 0)
        if not self._window:
            return start, self.queries
        return start, tirx.min(end - 1 - self._shift, self.queries - self._window) + self._window

    def cuts(self, queries: tuple[Any, Any], keys: tuple[Any, Any]) -> ir.Expr:
        """Whether any of a span of queries misses any of a span of keys."""
        is_ahead = keys[1] > self._end_of_keys(queries[0])
        return (
            tirx.any(is_ahead, keys[0] < self._first_key(queries[1] - 1))
            if self._window
            else is_ahead
        )

    def sees(self, place: Place, first_key: ir.Expr, offsets: Tile) -> Tile:
        """Whether each query sees each key, whose position is `first_key + offsets`."""
        query, mask = place.query, self.variant.mods.mask
        end = (
            tile.minimum(query + (self._shift + 1), self.keys) if self.variant.causal else self.keys
        )
        terms = [offsets < end - first_key]
        terms += (
            [offsets > query + (self._shift - self._window - first_key)] if self._window else []
        )
        # Were a costly mask the last term, each score would branch around it.
        return reduce(and_, ([mask(*place)] if mask else []) + terms)

    @property
    def _shift(self) -> Any:
        shift = self.keys - self.queries
        shift = tirx.max(shift, -shift) if self.variant.shifts_by_distance else shift
        return shift if self.variant.causal == "bottom_right" else 0

    @property
    def _window(self) -> int:
        return min(self.variant.window or 0, _WIDEST_WINDOW)

    def _first_key(self, query: ir.Expr) -> Any:
        return tirx.max(query + self._shift + 1 - self._window, 0) if self._window else 0

    def _end_of_keys(self, query: ir.Expr) -> ir.Expr:
        return tirx.min(query + self._shift + 1, self.keys) if self.variant.causal else self.keys


def _rounded(x: float) -> float:
    return float(np.float32(x))
