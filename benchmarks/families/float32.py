"""float32 products that keep their precision. `formats` has tf32."""

from ..cases import kind
from .symbolic import linear_case

_TOLERANCE = 2**-14


@kind((1, 512, 512), (16, 4096, 4096), (512, 512, 512), draw=lambda draw: draw.mnk(most=8192))
def linear(m, n, k):
    return linear_case(m, n, k, "float32", tolerance=_TOLERANCE)


@kind(
    *[(size, size, size) for size in (2048, 4096)],
    draw=lambda draw: (draw.size(2048, 8192), *(draw.size(2048, 8192, 8) for _ in "nk")),
)
def large(m, n, k):
    """No size is below 2,048, so the tensor cores set the pace."""
    return linear_case(m, n, k, "float32", tolerance=_TOLERANCE)
