"""Plans a `Stream`.

`shape.py` says how its tensors lie, `reshape.py` evens its rows, `tiles.py` cuts its loops,
`cost.py` times it, `divide.py` shares its long rows among work items, and `variants.py` gives its
programs.
"""
