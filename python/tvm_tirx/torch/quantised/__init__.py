"""Linear layers on 4-bit weights.

`checkpoints.py` reads each format into one plain form, which `weight.py` repacks and holds.
`programs.py` has the maths, and `operators.py` runs it.
"""

from .checkpoints import load_quantised
from .operators import quantised_linear
from .weight import QuantisedWeight

__all__ = ["QuantisedWeight", "load_quantised", "quantised_linear"]
