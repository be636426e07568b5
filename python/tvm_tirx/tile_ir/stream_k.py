"""What stream-K's combine needs of a tile, which the planner must know before the passes run."""

from ..backend.cuda.warps import STRIP_ROWS, SUBTILE_ROW_BYTES

MOST_SUBTILES = 32  # of a warp, since each has a counter that one lane tends
WIDEST_BITS = 32  # Wider outputs do not make the subtiles narrower, as they otherwise would.
RECEIVED_VALUES = 32  # partial sums that a thread loads at once


def counters_a_tile(rows: int, columns: int) -> int:
    """One for each subtile, at the narrowest that those are."""
    return rows // STRIP_ROWS * -(-columns * WIDEST_BITS // 8 // SUBTILE_ROW_BYTES)
