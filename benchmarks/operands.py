"""Random operands on the GPU, and a check of every element of a result."""

import math
from collections.abc import Callable

import torch
from suite import Shape


class Operands:
    """A and B as stored, standard normal; C, which all contenders write; and an fp32 reference."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.a, self.b, self.c = (
            torch.randn(sizes, dtype=getattr(torch, shape.dtype), device="cuda")
            for sizes in shape.tensor_shapes
        )
        self.left = self.a.mT if shape.trans_a else self.a
        self.right = self.b.mT if shape.trans_b else self.b
        torch.set_float32_matmul_precision("highest")  # No tf32.
        self.reference = self.left.float() @ self.right.float()

    def check(self, name: str, launch: Callable[[], object], rounds_partials: bool = False) -> None:
        """Raises unless the launch sets every element of C to the product."""
        self.c.fill_(math.nan)
        launch()
        error = (self.c.float() - self.reference).abs()
        wrong = int((~(error <= self._tolerance(rounds_partials))).sum())
        if wrong:
            worst = float(error.max())
            raise ArithmeticError(f"{name} has {wrong} wrong elements, off by up to {worst:.3g}")

    def _tolerance(self, rounds_partials: bool) -> torch.Tensor:
        """One rounding of the result, plus K roundings of fp32 sums whose size is about sqrt(K)."""
        epsilon, k = torch.finfo(self.c.dtype).eps, self.shape.k
        summing = (k + 256) * 2**-24 + (4 * epsilon if rounds_partials else 0)
        return 0.51 * epsilon * self.reference.abs() + summing * math.sqrt(k)
