"""The Triton contender: a persistent TMA kernel, and the configurations that it is tuned over.

Sizes are run-time arguments, so that one compile serves every shape. Compiling needs no GPU and
goes through Triton's disk cache, so that worker processes can do it ahead.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from suite import Shape
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

_SHARED_BYTES_AN_SM = 228 * 1024


@dataclass(frozen=True)
class Config:
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps: int
    halve_store: bool = False  # Stores half a tile at a time, which leaves room for a stage.


CONFIGS = [
    Config(128, 256, 64, 3, 8),
    Config(128, 256, 64, 4, 8, halve_store=True),
    Config(256, 128, 64, 4, 8, halve_store=True),
    Config(128, 128, 64, 3, 4, halve_store=True),
    Config(128, 128, 64, 5, 4),
    Config(128, 128, 64, 6, 8),
    Config(128, 128, 128, 3, 8),
    Config(64, 256, 64, 4, 4),
    Config(128, 64, 64, 4, 4),
    Config(128, 64, 128, 4, 4),
    Config(128, 32, 128, 5, 4),
    Config(64, 128, 64, 4, 4),
    Config(64, 128, 128, 4, 4),
    Config(64, 64, 64, 6, 4),
    Config(64, 64, 128, 6, 4),
    Config(64, 32, 128, 8, 4),
    Config(64, 32, 256, 4, 4),
    Config(64, 16, 256, 5, 4),
    Config(32, 64, 128, 6, 4),
    Config(32, 32, 256, 5, 4),
    Config(16, 128, 128, 5, 4),
    Config(16, 64, 128, 5, 4),
    Config(16, 64, 256, 5, 4),
    Config(16, 32, 256, 4, 4),
    Config(16, 32, 256, 8, 4),
    Config(16, 16, 512, 5, 2),
]


@triton.jit
def _load(source, layer, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if len(source.block_shape) == 3:
        return source.load([layer, row, column]).reshape(ROWS, COLUMNS)
    else:
        return source.load([row, column])


@triton.jit
def _store(target, layer, row, column, tile):
    if len(target.block_shape) == 3:
        target.store([layer, row, column], tile.to(target.dtype).reshape(target.block_shape))
    else:
        target.store([row, column], tile.to(target.dtype))


@triton.jit
def _locate(tile, rows, columns, TILE_M: tl.constexpr, TILE_N: tl.constexpr):
    """Tiles go down bands of eight rows, so that those in flight share operands in L2."""
    within_layer = tile % (rows * columns)
    top = within_layer // (8 * columns) * 8
    height = tl.minimum(rows - top, 8)
    within_band = within_layer % (8 * columns)
    layer = tile // (rows * columns)
    return layer, (top + within_band % height) * TILE_M, within_band // height * TILE_N


@triton.jit
def _matmul(
    a,
    b,
    c,
    layers,
    rows,
    columns,
    steps,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    TRANS_A: tl.constexpr,
    TRANS_B: tl.constexpr,
    HALVE_STORE: tl.constexpr,
):
    ctas = tl.num_programs(0)
    # Flattening lets the next tile's loads start during this tile's store. A second counter for
    # the store keeps the two ends of the flattened loop from depending on one another.
    stored = tl.program_id(0) - ctas
    for tile in tl.range(tl.program_id(0), layers * rows * columns, ctas, flatten=True):
        layer, m, n = _locate(tile, rows, columns, TILE_M, TILE_N)
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(steps):
            k = step * TILE_K
            if TRANS_A:
                left = _load(a, layer, k, m, TILE_K, TILE_M).T
            else:
                left = _load(a, layer, m, k, TILE_M, TILE_K)
            if TRANS_B:
                right = _load(b, layer, n, k, TILE_N, TILE_K).T
            else:
                right = _load(b, layer, k, n, TILE_K, TILE_N)
            total = tl.dot(left, right, total)
        stored += ctas
        layer, m, n = _locate(stored, rows, columns, TILE_M, TILE_N)
        if HALVE_STORE:
            first, second = total.reshape(TILE_M, 2, TILE_N // 2).permute(0, 2, 1).split()
            _store(c, layer, m, n, first)
            _store(c, layer, m, n + TILE_N // 2, second)
        else:
            _store(c, layer, m, n, total)


@dataclass(frozen=True)
class Variant:
    """All that a compile depends on."""

    config: Config
    trans_a: bool
    trans_b: bool
    batched: bool
    dtype: str
    capability: int

    @property
    def constants(self) -> tuple[int, ...]:
        c = self.config
        return c.tile_m, c.tile_n, c.tile_k, self.trans_a, self.trans_b, c.halve_store

    @property
    def boxes(self) -> list[list[int]]:
        """What one copy of A, B and C moves."""
        m, n, k = self.constants[:3]
        a, b = [k, m] if self.trans_a else [m, k], [n, k] if self.trans_b else [k, n]
        c = [m, n // 2 if self.config.halve_store else n]
        return [[1, *box] if self.batched else box for box in (a, b, c)]


def variants_for(shape: Shape, capability: int) -> list[Variant]:
    """Leaves out tiles that are mostly padding, and small tiles that would take many waves."""

    def is_sensible(config: Config) -> bool:
        tiles = shape.batch * shape.m * shape.n / (config.tile_m * config.tile_n)
        is_large = config.tile_m * config.tile_n >= 128 * 128
        return config.tile_m <= max(64, 2 * shape.m) and (is_large or tiles <= 1024)

    batched = bool(shape.batch_axes)
    return [
        Variant(config, shape.trans_a, shape.trans_b, batched, shape.dtype, capability)
        for config in filter(is_sensible, CONFIGS)
    ]


@functools.cache
def compile_variant(variant: Variant) -> CompiledKernel:
    element = {"bfloat16": "bf16", "float16": "fp16"}[variant.dtype]
    types = [f"tensordesc<{element}{box}>".replace(" ", "") for box in variant.boxes] + ["i32"] * 4
    names = _matmul.arg_names
    constants = dict(zip(names[len(types) :], variant.constants, strict=True))
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    return triton.compile(
        ASTSource(_matmul, signature, constants),
        target=GPUTarget("cuda", variant.capability, 32),
        options={"num_warps": variant.config.warps, "num_stages": variant.config.stages},
    )


def warm_cache(variant: Variant) -> None:
    compile_variant(variant)


def launcher(variant: Variant, shape: Shape, tensors: list[Any], sms: int) -> Callable[[], None]:
    """Raises `triton.OutOfResources` if this GPU cannot hold the configuration."""
    kernel, config = compile_variant(variant), variant.config
    maps = map(TensorDescriptor.from_tensor, tensors, variant.boxes)
    rows, columns = triton.cdiv(shape.m, config.tile_m), triton.cdiv(shape.n, config.tile_n)
    counts = (shape.batch, rows, columns, triton.cdiv(shape.k, config.tile_k))
    ctas_an_sm = 2 if 2 * (kernel.metadata.shared + 1024) <= _SHARED_BYTES_AN_SM else 1
    grid = (min(shape.batch * rows * columns, sms * ctas_an_sm), 1, 1)
    return functools.partial(kernel[grid], *maps, *counts, *variant.constants)
