"""Recognises what a function of plain loops computes, and describes it as a `Problem`.

`recognise.py` lists the steps. The function is run symbolically (`execute.py`), so that each output
is a graph of values (`value.py`) over polynomial indices (`index.py`). The outputs are put on one
set of loops (`space.py`), each sum is matched to a matrix product (`product.py`, `dot.py`,
`roles.py`), and `emit.py` writes the result (`graph.py`). A step that cannot prove its claim raises
`Unsupported` with the reason.
"""

from .problem import (
    Access,
    Contraction,
    Output,
    Problem,
    ProblemAxis,
    Prologue,
    Read,
    Scale,
    Sparsity,
)
from .recognise import recognise, recognise_any
