"""What stream-K's combine needs of a tile, which the planner must know before the passes run."""

from ..backend.cuda.warps import STRIP_ROWS, SUBTILE_ROW_BYTES

MOST_SUBTILES = 32  # of a warp, since each has a counter that one lane tends
RECEIVED_VALUES = 32  # partial sums that a thread loads at once


def counters_a_tile(rows: int, columns: int) -> int:
    """One for each subtile, at the narrowest that those are."""
    return rows // STRIP_ROWS * -(-columns * 4 // SUBTILE_ROW_BYTES)
