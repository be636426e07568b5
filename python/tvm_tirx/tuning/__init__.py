"""Finds the fastest plan by measurement, and remembers it for later builds."""

from .pool import CompilePool
from .record import RecordError, TuningRecord
from .tuner import Trial, measure_plans, tune

__all__ = ["CompilePool", "RecordError", "Trial", "TuningRecord", "measure_plans", "tune"]
