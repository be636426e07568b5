"""bf16 products with an odd N or K, whose rows TMA cannot address."""

from ..cases import kind
from .symbolic import linear_case


def _draw(draw):
    (m, n, k), (more_n, more_k) = draw.mnk(most=8192), draw.choice([(1, 0), (0, 1), (3, 5)])
    return m, n + more_n, k + more_k


@kind((16, 4096, 4095), (4096, 4096, 4095), (4096, 50257, 768), draw=_draw)
def linear(m, n, k):
    return linear_case(m, n, k)
