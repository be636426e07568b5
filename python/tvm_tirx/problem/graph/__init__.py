"""Any dense function as a graph of maps, reductions, scans and contractions.

`trace.py` runs the function, and names its stages (`stages.py`). `online.py` and `operands.py`
rewrite the graph. A set of its stages is one kernel if it has the shape of a product (`products.py`)
or of a `Stream` (`streams.py`), whose reductions run in `passes.py`. `text.py` prints them all.
"""
