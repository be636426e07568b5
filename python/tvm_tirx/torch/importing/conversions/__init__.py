"""The closed set of operators: each has one conversion, in the file of its family."""

from ..registry import CONVERSIONS
from . import (  # noqa: F401
    checks,
    creation,
    indexing,
    linalg,
    pointwise,
    pooling,
    products,
    reductions,
    scans,
    special,
    views,
)

__all__ = ["CONVERSIONS"]
