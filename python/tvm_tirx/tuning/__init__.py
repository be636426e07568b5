"""Finds the fastest plan, or a kernel's own constants, by measurement, and remembers them."""

from .autotuner import autotune
from .pool import CompilePool
from .record import RecordError, TuningRecord
from .tuner import Trial, measure_plans, tune

__all__ = [
    "CompilePool",
    "RecordError",
    "Trial",
    "TuningRecord",
    "autotune",
    "measure_plans",
    "tune",
]
