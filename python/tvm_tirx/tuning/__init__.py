"""Finds the fastest plan by measurement, and remembers it for later builds."""

from tvm_tirx.tuning.pool import CompilePool
from tvm_tirx.tuning.record import RecordError, TuningRecord
from tvm_tirx.tuning.tuner import Trial, measure_plans, tune

__all__ = ["CompilePool", "RecordError", "Trial", "TuningRecord", "measure_plans", "tune"]
