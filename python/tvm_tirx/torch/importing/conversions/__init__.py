"""The closed set of operators: each has one conversion, in the file of its family."""

from ..registry import CONVERSIONS
from . import (
    checks,
    creation,
    indexing,
    linalg,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    scans,
    special,
    views,
)
