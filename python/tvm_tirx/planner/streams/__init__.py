"""Plans a `Stream`: `tiles.py` cuts its loops, `cost.py` times it, and `divide.py` shares long rows."""
