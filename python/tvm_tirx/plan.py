"""The plan: every choice that the passes leave open, as one printable value."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tvm_ffi
from tvm import tirx

from .backend.cuda.hardware import SM, SWIZZLE_BYTES
from .errors import ScheduleError
from .ir.powers import powers_up_to

PLAN_ATTRIBUTE, SCHEDULE_ATTRIBUTE = "tvm_tirx.plan", "tvm_tirx.schedule"
MAX_SLOTS = 16  # of one ring; more hides no more latency
FOLDS = 1, 2, 4, 8, 16  # the rows of a tile in fragments that may hold one of a row kernel's

_COUNTS: Sequence[Any] = range(1, 2**16)
_POWERS = tuple(powers_up_to(SM.max_threads))
_CHOICES: dict[str, Sequence[Any]] = {
    "tile_m": range(1, 2**31),
    "tile_n": range(1, 2**31),  # A row kernel's may be a whole row, and so may its step.
    "tile_k": range(1, 2**31),
    "start_m": range(2**31),
    "start_n": range(2**31),
    "store_stages": range(2**16),
    "stream_k": range(2**16),
    **{f"prefetch_{side}": range(2**16) for side in "ab"},
    "consumers": (1, 2, 3),
    "threads": (0, *_POWERS),
    "items": _POWERS,
    "lookahead": range(2**31),
    "occupancy": (1, 2, 3),
    "cta_group": (1, 2),
    "scheduler": ("persistent", "one_shot", "launch_control"),
    "band_axis": ("m", "n"),
    "longest": ("none", "first", "last"),
    **{f"eviction_{side}": ("normal", "first", "last") for side in "abc"},
    **{f"copy_{side}": ("tma", "vector", "plain", "repack", "none") for side in "ab"},
    **{f"read_{side}": ("none", "ldmatrix", "plain") for side in "ab"},
    **{f"swizzle_{side}": (-1, *SWIZZLE_BYTES) for side in "ab"},
}


@dataclass(frozen=True)
class CopyKind:
    """The way that the inputs of one side take, from global memory to where they are used.

    Attributes:
        copy: To shared memory, by `tma`, or by threads 16 bytes (`vector`) or an element (`plain`)
            at a time. With `repack`, TMA loads a product's operand from a copy that a kernel makes
            first, with aligned rows or in bfloat16 parts. A row kernel may have `none`.
        read: On to registers, by `ldmatrix` or by `plain` loads. With `none`, the MMA reads them.
        swizzle: Its span in bytes, 0 for none. -1 is the widest that fits.
        transpose: The copy turns the tile.
    """

    copy: str = "tma"
    read: str = "none"
    swizzle: int = -1
    transpose: bool = False

    @classmethod
    def of(cls, fields: Mapping[str, Any], side: str) -> Self:
        return cls(**{name: fields.get(f"{name}_{side}", x) for name, x in vars(cls()).items()})


TMA_COPY = CopyKind()


@dataclass(frozen=True)
class Plan(tvm_ffi.ObjectConvertible):
    """How one kernel computes its tiles. `m` and `a` mean the MMA's rows, `n` and `b` its columns.

    Attributes:
        tile_m, tile_n, tile_k: One CTA's output tile, and the depth of one pipeline stage. With
            roles, a `tile_n` that is a part of a reduced row folds it into several of the tile's.
        stages: Operand tiles in flight in shared memory.
        consumers: Warpgroups that hold the output. They divide a tile's rows among them.
        ping_pong: Two consumers take whole tiles in turn instead, which hides the epilogue.
        swap: Compute the transposed product, so that a small M becomes the MMA's flexible N.
        cluster_m, cluster_n: Neighbouring tiles that share their operands by multicast.
        cta_group: CTAs that run one MMA together (Blackwell). They count in `cluster_m`.
        accumulators: Accumulators in the tensor-memory ring (Blackwell).
        split_k: CTAs of a cluster that divide K, and sum their tiles in a fixed order.
        stream_k: The tiles of the last wave are divided along K among all clusters, if that saves
            this many steps. With 0 they never are.
        store_stages: Subtiles through which each warp stages the output; 0 stores from registers.
        scheduler: A cluster strides over the tiles (`persistent`), takes one (`one_shot`), or
            takes over those not yet launched (`launch_control`, Blackwell).
        band, band_axis: Tiles are visited in bands, `band` clusters wide on `band_axis`.
        eviction_a, eviction_b, eviction_c: Whether L2 should drop an operand, or the output,
            `first` or `last`.
        prefetch_descriptors: Fetch the tensor maps while the barriers are set up.
        dependent_launch: Set up while the previous kernel of the stream is still running.
        prefetch_a, prefetch_b: Meanwhile, ask L2 for that operand's tiles of so many first steps.
        clip: TMA leaves an operand's rows beyond the matrix as they are, and writes no zeros there.
        copy_a, read_a, swizzle_a, transpose_a, and the same for b: Each side's `CopyKind`.
        stmatrix: Stage 16-bit outputs as matrices, and not an element at a time.
        threads: In a kernel with no dot, so many of a CTA hold a work item's tiles, in the blocked
            layout. `split_k` CTAs may share them. With 0, a kernel has roles and fragments.
        items: The work items of one such CTA.
        lookahead: Each of those asks L2 for the first tiles of the one so many later, if any.
        occupancy: The CTAs of a tile program with dots that share an SM, which hides their waits.
        start_m, start_n: Tiles are visited from the one that holds this index, and round again.
        longest: The end of `n` whose tiles take longest. They go first, and there are no bands.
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
    copy_a: str = "tma"
    copy_b: str = "tma"
    read_a: str = "none"
    read_b: str = "none"
    swizzle_a: int = -1
    swizzle_b: int = -1
    transpose_a: bool = False
    transpose_b: bool = False
    stmatrix: bool = True
    eviction_c: str = "normal"
    start_m: int = 0
    start_n: int = 0
    stream_k: int = 0
    prefetch_a: int = 0
    prefetch_b: int = 0
    clip: bool = False
    threads: int = 0
    items: int = 1
    lookahead: int = 0
    occupancy: int = 1
    longest: str = "none"

    def __post_init__(self) -> None:
        check_fields({k: v for k, v in vars(self).items() if v is not DEFAULTS[k]})

    def copy_kind(self, side: str) -> CopyKind:
        return CopyKind.of(vars(self), side)

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def team_threads(self) -> int:
        """All that hold one work item's blocked tiles."""
        return self.threads * self.split_k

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
DEFAULTS: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(Plan)}
COPY_FIELDS = [f"{name}_{side}" for name in vars(TMA_COPY) for side in "ab"]
# Only a product from plain loops takes these.
PRODUCT_FIELDS = "swap", "split_k", "stream_k", "prefetch_a", "prefetch_b", "clip"
TILE_FIELDS = "tile_m", "tile_n", "tile_k"
# What a kernel in the blocked layout can choose, and what else it is. Other fields are for roles.
BLOCKED_FIELDS = "threads", "items", "lookahead", "split_k", "dependent_launch"
WITHOUT_ROLES: dict[str, Any] = {"stages": 1, "store_stages": 0, "scheduler": "one_shot"}
WITHOUT_ROLES |= {
    "copy_a": "none",
    "copy_b": "none",
    "cluster_m": 1,
    "cluster_n": 1,
    "cta_group": 1,
}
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
    check_fields(fields := migrated(fields))
    return fields


def migrated(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Today's fields for a whole plan that 0.1.0 stored, whose `fold` divided its `tile_n`."""
    today = dict(fields)
    is_whole = all(type(today.get(x)) is int for x in ("tile_m", "tile_n", "tile_k", "stages"))
    if is_whole and today.get("fold") in FOLDS:
        today["tile_n"] //= today.pop("fold")
    return today


def _plain(value: Any, kind: type | None) -> Any:
    """Undo the wrapping that TVM gives the values of an attribute."""
    value = getattr(value, "value", value)
    if kind is bool and value in (0, 1):
        return bool(value)
    return str(value) if isinstance(value, str) else value
