"""Steer a kernel by transforming its loops and tensors. A schedule comes down to a plan."""

from ..plan import SCHEDULE_ATTRIBUTE
from .define import define_function, define_scalar, define_tensor
from .resolve import with_scheduled_plan
from .steps import Step
from .views import Axis, Expression, Schedule, TensorView

__all__ = [
    "SCHEDULE_ATTRIBUTE",
    "Axis",
    "Expression",
    "Schedule",
    "Step",
    "TensorView",
    "define_function",
    "define_scalar",
    "define_tensor",
    "with_scheduled_plan",
]
