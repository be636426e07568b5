"""A float32 as three bfloat16 parts, whose products the tensor cores take exactly.

The six largest of the nine products are kept, as in Henry, Tang and Heinecke's "Leveraging the
bfloat16 Artificial Intelligence Datatype For Higher-Precision Computations". Each part is rounded
to nearest, so the other three come to under 2^-24 of the product, with either sign.
"""

from tvm import ir, tirx

PARTS, PART_DTYPE = 3, "bfloat16"
PRODUCTS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)  # of A's and B's parts, smallest first
SCALE = 2.0**16  # of what is split. It brings float32's least subnormal up to bfloat16's.
# The tensor cores round each sum toward zero, so they sum no more of K than this.
PARTIAL_DEPTH = 32
FEWEST_TERMS = 16  # A float32 loop rounds a shorter sum less than they do, so it takes those.
# Up to this width, registers and time allow more care, which halves the error: the largest product
# has a sum of its own, and the total carries its rounding errors along, as in Kahan's summation.
COMPENSATED_COLUMNS = 32
FEW_ROWS = 8  # Libraries sum so few as a tree, which only a compensated sum can match.


def rest_of(value: ir.Expr, part: ir.Expr) -> ir.Expr:
    """What is left of a float32 after its rounding `part`, which is exact."""
    bits = tirx.reinterpret("uint16", part).astype("uint32")  # A cast takes one more instruction.
    return value - tirx.reinterpret("float32", bits << tirx.const(16, "uint32"))
