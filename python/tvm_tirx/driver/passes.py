"""The passes that take a tile program down to explicit TIRx, in order."""

from collections.abc import Callable

from tvm import tirx

from ..launcher.build import build_launcher
from ..transform.assign_layouts import assign_layouts
from ..transform.distribute import distribute
from ..transform.hoist_invariants import hoist_invariants
from ..transform.legalise import legalise
from ..transform.lower_channels import lower_channels
from ..transform.lower_maps import lower_maps
from ..transform.lower_tiles import lower_tiles
from ..transform.plan_memory import plan_memory
from ..transform.share_scans import share_scans
from ..transform.specialise_warps import specialise_warps
from ..transform.verify import verify

PASSES: tuple[Callable[[tirx.PrimFunc], tirx.PrimFunc], ...] = (
    legalise,
    distribute,
    assign_layouts,
    specialise_warps,
    share_scans,
    plan_memory,
    lower_tiles,
    hoist_invariants,
    lower_maps,
    lower_channels,
    verify,
    build_launcher,
)
