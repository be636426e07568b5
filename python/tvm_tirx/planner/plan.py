"""The plan: every choice that the passes leave open, as one printable value."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import tirx

from ..errors import ScheduleError

PLAN_ATTRIBUTE = "tvm_tirx.plan"

_COUNTS: Sequence[Any] = range(1, 2**16)
_CHOICES: dict[str, Sequence[Any]] = {
    "store_stages": range(2**16),
    "consumers": (1, 2, 3),
    "cta_group": (1, 2),
    "scheduler": ("persistent", "one_shot", "launch_control"),
    "band_axis": ("m", "n"),
    "eviction_a": ("normal", "first", "last"),
    "eviction_b": ("normal", "first", "last"),
}


@dataclass(frozen=True)
class Plan(tvm_ffi.ObjectConvertible):
    """How one kernel computes its tiles. `m` and `a` mean the MMA's rows, `n` and `b` its columns.

    Attributes:
        tile_m, tile_n, tile_k: One CTA's output tile, and the depth of one pipeline stage.
        stages: Operand tiles in flight in shared memory.
        consumers: Warpgroups that hold the output. They divide a tile's rows among them.
        ping_pong: Two consumers take whole tiles in turn instead, which hides the epilogue.
        swap: Compute the transposed product, so that a small M becomes the MMA's flexible N.
        cluster_m, cluster_n: Neighbouring tiles that share their operands by multicast.
        cta_group: CTAs that run one MMA together (Blackwell). They count in `cluster_m`.
        accumulators: Accumulators in the tensor-memory ring (Blackwell).
        split_k: CTAs of a cluster that divide K, and sum their tiles in a fixed order.
        store_stages: Slabs through which each warp stages the output; 0 stores from registers.
        scheduler: A cluster strides over the tiles (`persistent`), takes one (`one_shot`), or
            takes over those not yet launched (`launch_control`, Blackwell).
        band, band_axis: Tiles are visited in bands, `band` clusters wide on `band_axis`.
        eviction_a, eviction_b: Whether L2 should drop an operand `first` or `last`.
        prefetch_descriptors: Fetch the tensor maps while the barriers are set up.
        dependent_launch: Set up while the previous kernel of the stream is still running.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    consumers: int = 1
    ping_pong: bool = False
    swap: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    cta_group: int = 1
    accumulators: int = 1
    split_k: int = 1
    store_stages: int = 2
    scheduler: str = "persistent"
    band: int = 8
    band_axis: str = "m"
    eviction_a: str = "normal"
    eviction_b: str = "normal"
    prefetch_descriptors: bool = True
    dependent_launch: bool = True

    def __post_init__(self) -> None:
        check_fields(vars(self))

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def cooperating_consumers(self) -> int:
        """The warpgroups that work on one tile."""
        return 1 if self.ping_pong else self.consumers

    def __str__(self) -> str:
        chosen = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        )
        return f"Plan({', '.join(chosen)})"

    def asobject(self) -> tvm_ffi.Map:
        return tvm_ffi.Map(vars(self))


_TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Plan)}
_VALUES = {name: (False, True) if kind is bool else _COUNTS for name, kind in _TYPES.items()}
_VALUES |= _CHOICES


def check_fields(fields: Mapping[str, Any]) -> None:
    """Refuse a value that no problem and no target could make legal."""
    for name, value in fields.items():
        if name not in _TYPES:
            raise ScheduleError(f"a plan has no field {name!r}; it has {', '.join(_TYPES)}")
        if type(value) is not _TYPES[name]:
            raise ScheduleError(f"{name} must be of type {_TYPES[name].__name__}, not {value!r}")
        if value not in (allowed := _VALUES[name]):
            span = f"from {allowed[0]} to {allowed[-1]}"
            choice = span if isinstance(allowed, range) else f"one of {allowed}"
            raise ScheduleError(f"{name} must be {choice}, not {value!r}")


def requested_fields(func: tirx.PrimFunc) -> dict[str, Any]:
    """The fields that the function's plan attribute fixes: all of them, some or none."""
    attribute = func.attrs.get(PLAN_ATTRIBUTE)
    if attribute is None:
        return {}
    if not isinstance(attribute, Mapping):
        raise ScheduleError(
            f"{PLAN_ATTRIBUTE} must be a Plan or a dict of its fields, not {attribute!r}"
        )
    fields = {str(name): _plain(value, _TYPES.get(name)) for name, value in attribute.items()}
    check_fields(fields)
    return fields


def _plain(value: Any, kind: type | None) -> Any:
    """Undo the wrapping that TVM gives the values of an attribute."""
    value = getattr(value, "value", value)
    if kind is bool and value in (0, 1):
        return bool(value)
    return str(value) if isinstance(value, str) else value
