"""The shapes that the benchmark runs."""

import math
import random
import re
from dataclasses import dataclass

LAYOUTS = ("nt", "nn", "tn", "tt")
RANDOM_M = (1, 8192)
RANDOM_N_AND_K = (256, 16384)

_SPELLING = re.compile(r"(?:(\d+)x)?(\d+)x(\d+)x(\d+)(?::([nt]{2}))?(?::(bfloat16|float16))?")


@dataclass(frozen=True)
class Shape:
    """`C = A @ B`. A "t" in the layout means that A, or B, is stored transposed."""

    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "nt"
    dtype: str = "bfloat16"

    @staticmethod
    def parse(text: str) -> "Shape":
        """The inverse of `str`."""
        match = _SPELLING.fullmatch(text)
        sizes = [int(size or 1) for size in match.groups()[:4]] if match else []
        if not match or 0 in sizes:
            raise ValueError(f"{text!r} is not [BATCHx]MxNxK[:nt|nn|tn|tt][:bfloat16|float16]")
        batch, m, n, k = sizes
        return Shape(m, n, k, batch, match[5] or Shape.layout, match[6] or Shape.dtype)

    def __str__(self) -> str:
        sizes = "x".join(map(str, (*self.batch_axes, self.m, self.n, self.k)))
        unusual = [word for word in (self.layout, self.dtype) if word not in ("nt", "bfloat16")]
        return ":".join([sizes, *unusual])

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def trans_a(self) -> bool:
        return self.layout[0] == "t"

    @property
    def trans_b(self) -> bool:
        return self.layout[1] == "t"

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return () if self.batch == 1 else (self.batch,)

    @property
    def tensor_shapes(self) -> list[tuple[int, ...]]:
        """Those of A, B and C, as stored."""
        a = (self.k, self.m) if self.trans_a else (self.m, self.k)
        b = (self.n, self.k) if self.trans_b else (self.k, self.n)
        return [(*self.batch_axes, *matrix) for matrix in (a, b, (self.m, self.n))]


SUITE = [
    *(Shape(size, size, size) for size in (512, 1024, 2048, 4096, 8192)),
    *(
        Shape(m, n, k)
        for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
        for m in (1, 16, 64, 128, 512, 2048, 8192)
    ),
    Shape(4000, 4104, 4040),
    Shape(1752, 4720, 584),
    Shape(8192, 8192, 512),
    Shape(128, 128, 32768),
    Shape(512, 512, 128, batch=64),
    *(Shape(4096, 4096, 4096, layout=layout) for layout in LAYOUTS[1:]),
    Shape(4096, 4096, 4096, dtype="float16"),
]


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Sizes are log-uniform over `RANDOM_M` and `RANDOM_N_AND_K`; N and K are multiples of 8."""
    rng = random.Random(seed)

    def draw(bounds: tuple[int, int], multiple: int) -> int:
        return round(math.exp(rng.uniform(*map(math.log, bounds))) / multiple) * multiple

    return [
        Shape(draw(RANDOM_M, 1), draw(RANDOM_N_AND_K, 8), draw(RANDOM_N_AND_K, 8))
        for _ in range(count)
    ]
