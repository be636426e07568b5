"""Chooses a grouped product's tiles by the planner's cost model, from the mean size of a group.

The sizes themselves lie in device memory. So the model is given the work to expect if they follow
a negative binomial law, which is less even than a router's choices at random and more even than
cuts at random places.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product as every
from math import gcd
from typing import Any

import tvm_ffi
from tvm import tirx

from ..backend.cuda.warps import has_tensor_memory, mma_rows
from ..plan import Plan
from ..planner.products import ProductSpace
from ..planner.products.product import Decoding, Matrix, ProductShape
from ..planner.search import best_plan
from ..planner.work import Fields, Work
from ..tile_ir.mma import mma_scheme
from ..tile_ir.tensors import LINE_BYTES

SCALE_BLOCK = 128  # the steps of K, and the features of a weight, that share a scale
_READ_ONCE = 1.25  # Weights that fewer tiles read, on average, need not stay in L2.
_DEPTH = 64
_SHARING = 0.75  # Of `t` tiles that read the same weights, `t ** (1 - this)` miss L2.


@dataclass(frozen=True)
class GroupedShape:
    """All of a grouped product that its tiles depend on, but for the number of rows.

    Attributes:
        weights: How many multiply each row, which is 2 with a gate.
        outputs: How many are stored.
        decoding: Set if the weights have 4 bits, which threads decode.
    """

    groups: int
    n: int
    k: int
    dtype: str
    out_dtype: str
    transposed: bool
    gathered: bool
    activated: bool
    weights: int
    outputs: int
    decoding: Decoding | None = None

    @property
    def bits(self) -> int:
        return int(tvm_ffi.dtype(self.dtype).bits)

    @property
    def is_scaled(self) -> bool:
        return self.bits == 8


@cache
def grouped_plan(shape: GroupedShape, rows: int, arch: str) -> Plan:
    """With `swap`, features lie along the MMA's M. A cluster's CTAs differ only in features."""
    return best_plan(GroupedSpace(shape, max(rows, 1), arch), {})


@dataclass(frozen=True, eq=False)
class GroupedSpace:
    """Each plan works as on a dense product, in which every tile of rows has weights of its own."""

    shape: GroupedShape
    rows: int
    arch: str
    is_lenient = False

    def outlines(self, fixed: Fields) -> Iterator[tuple[Fields, float]]:
        """Few enough that a model which sees every number of rows builds about ten kernels."""
        shape, block, on_blackwell = self.shape, mma_rows(self.arch), has_tensor_memory(self.arch)
        if shape.decoding:
            yield from self._decoding_outlines()
            return
        arrangements = [(block, 2, True), (2 * block, 2, True), (2 * block, 2, False)]
        for (tile_m, consumers, ping_pong), (swap, tile_n), cluster in every(
            [(block, 1, False)] if on_blackwell else arrangements, self._widths(), (1, 2)
        ):
            features, height = (tile_m, tile_n) if swap else (tile_n, tile_m)
            is_thin = height < mma_rows("sm_90a")
            is_deep = shape.is_scaled or (is_thin and shape.k > _DEPTH)
            if cluster > 1 and (is_thin or features >= shape.n):
                continue
            if (
                tile_m > block
                and ping_pong == is_thin
                and not (shape.is_scaled or shape.weights > 1)
            ):
                continue  # Turns hide an epilogue, of which a thin tile has next to none.
            outline: dict[str, Any] = {"swap": swap, "tile_m": tile_m, "tile_n": tile_n}
            outline |= {"tile_k": SCALE_BLOCK if is_deep else _DEPTH}
            outline |= {"consumers": consumers, "ping_pong": ping_pong}
            outline |= {"cluster_m" if swap else "cluster_n": cluster}
            if self._reuse(height) < _READ_ONCE:
                outline["eviction_a" if swap else "eviction_b"] = "first"
            pairs = on_blackwell and swap and not shape.gathered and self._is_aligned
            yield outline | {"cta_group": cluster if pairs else 1}, 0

    def _decoding_outlines(self) -> Iterator[tuple[Fields, float]]:
        """The weights are the MMA's A, and each consumer has one block of their rows."""
        # A third leaves the producer too few registers for the loads of two weights.
        counts = [1] if has_tensor_memory(self.arch) else [2] if self.shape.weights > 1 else [2, 3]
        for consumers, tile_n, tile_k in every(counts, (8, 16, 32, 64, 128, 192), (128, 256)):
            outline: dict[str, Any] = {"swap": True, "tile_m": mma_rows(self.arch) * consumers}
            outline |= {"tile_n": tile_n, "tile_k": tile_k, "consumers": consumers}
            yield outline | ({"eviction_a": "first"} if self._reuse(tile_n) < _READ_ONCE else {}), 0

    def _widths(self) -> list[tuple[bool, int]]:
        """Whether rows lie along the MMA's N, and its width."""
        rows, features = [8, 16, 32, 64, 96, 128, 160], [64, 128]
        if self.shape.is_scaled:  # A scale for each column is not fetched ahead, and so is slow.
            rows = [8, 16]
        elif has_tensor_memory(self.arch):
            rows, features = [*rows, 256], [*features, 256]
        else:
            features.append(192)
        return [(True, width) for width in rows] + [(False, width) for width in features]

    def violations(self, plan: Plan) -> Iterator[str]:
        return self._dense(plan.tile_n if plan.swap else plan.tile_m).violations(plan)

    def work(self, plan: Plan) -> Work:
        height, along_rows = (plan.tile_n, "n") if plan.swap else (plan.tile_m, "m")
        work = self._dense(height).work(plan)
        reuse = self._reuse(height) ** _SHARING
        loads = (
            x if x.axes == along_rows else x._replace(axes="mn", reuse=reuse) for x in work.loads
        )
        return replace(work, loads=tuple(loads), prefetched_axis="")

    @property
    def _is_aligned(self) -> bool:
        lengths = self.shape.k, self.shape.n if self.shape.transposed else 0
        return all(length * self.shape.bits % 128 == 0 for length in lengths)

    def _reuse(self, height: int) -> float:
        """The tiles of a group that has any, all of which read its weights."""
        return self._tiles(height) / self._tiles(self.rows)

    def _tiles(self, height: int) -> float:
        """How many tiles of this height to expect: the sum of P(size > j * height) over j."""
        groups = max(self.shape.groups, 1)
        rest = 2 / (2 + self.rows / groups)
        ratio = (1 - rest) ** height
        first, step = 1 + rest, rest * height
        return groups * (1 - rest) * (first + step * ratio / (1 - ratio)) / (1 - ratio)

    @cache  # noqa: B019  `grouped_plan` keeps as much.
    def _dense(self, height: int) -> ProductSpace:
        shape, always = self.shape, tirx.const(True, "bool")

        def matrix(dtype: str, length: int, transposed: bool = False, sharing: int = 0) -> Matrix:
            bits = tvm_ffi.dtype(dtype).bits
            alignment = gcd(length * bits // 8, LINE_BYTES)
            return Matrix(dtype, bits, transposed, alignment, sharing * shape.is_scaled)

        pitch = shape.n if shape.transposed else shape.k
        scales = {"float32"} if shape.is_scaled else set()
        weight = matrix(shape.dtype, pitch, shape.transposed, SCALE_BLOCK)
        if shape.decoding:
            weight = replace(weight, bits=4, alignment_bytes=LINE_BYTES, decoding=shape.decoding)
        product = ProductShape(
            self.arch,
            1,
            max(round(self._tiles(height)), 1) * height,
            max(shape.n, 1),
            max(shape.k, 1),
            a=(matrix(shape.dtype, shape.k, sharing=1),),
            b=(weight,) * shape.weights,
            results=shape.weights,
            outputs=(matrix(shape.out_dtype, shape.n),) * shape.outputs,
            scheme=mma_scheme(self.arch, shape.dtype, shape.dtype, scales, SCALE_BLOCK),
            loads_aligned=always,
            stores_aligned=always,
            sparse_side="",
            decoded_side="b" if shape.decoding else "",
            epilogue_loads=0,
            epilogue_calls=shape.activated * shape.outputs,
            copies_side_inputs=not self._is_aligned,
            stores_by_tma=True,
            block=0,
            taps=1,
        )
        return ProductSpace(product)
