"""Our own definitions of the Relax operators that TVM's legalisers get wrong.

Each is plain `te` or plain loops, the same for every target. The TIR pipeline gives it threads.
"""

from . import (
    attention,
    convolutions,
    elementwise,
    indexing,
    norms,
    pools,
    products,
    reductions,
    scans,
    sorting,
)
from .definition import Legaliser

_FAMILIES = (
    *(attention, convolutions, elementwise, indexing, norms),
    *(pools, products, reductions, scans, sorting),
)
LEGALISERS: dict[str, Legaliser] = {
    f"relax.{name}": legaliser for x in _FAMILIES for name, legaliser in x.LEGALISERS.items()
}
