"""Any dense function as a graph of maps, reductions, scans and contractions.

`trace.py` runs the function, and names its stages (`stages.py`). `online.py` and `operands.py`
rewrite the graph. Some of its stages are one kernel if they make a product (`products.py`) or
a `Stream` (`streams.py`), whose reductions run in `passes.py`. `text.py` prints them all.
"""
