"""The shared addresses of a subtile's reads, as constants beside one offset for each thread.

A swizzle inverts bits of an offset by other bits of it. So where the threads all read one pattern
that moves, each address is `(own ^ x) + y`, and `own` is computed once for the whole kernel.
"""

from functools import cached_property
from typing import Any

import numpy as np
from tvm import ir, tirx

from ...backend.cuda.warps import WARP_THREADS, WARPGROUP_WARPS
from ...ir import constant, substitute, variables
from ...ir.numeric import evaluate
from ..channels import held_offset
from ..hoist_invariants import Invariant
from ..layouts import SharedLayout
from .elements import ElementReader
from .subtile import Subtile

_SWIZZLED_BITS = 0x70


class SharedAddresses:
    """Indices may use the thread, the loops over subtiles, and `lower`, which is 0 or 1."""

    def __init__(self, elements: ElementReader, subtile: Subtile, lower: ir.Var) -> None:
        self.elements, self.kernel, layout = elements, elements.cores.kernel, subtile.layout
        warps = self.kernel.plan.consumers * WARPGROUP_WARPS
        self._threads = {self.kernel.warp: warps, self.kernel.lane: WARP_THREADS}
        self._loops = {lower: 2} | dict.fromkeys(variables(subtile.strip), layout.strips)
        self._loops |= dict.fromkeys(variables(subtile.column), layout.columns // subtile.width)
        self._firsts: dict[tirx.Buffer, ir.Expr] = {}

    def values(self, index: ir.Expr) -> Any:
        """For all threads and iterations, with the lane last. None if it depends on more."""
        return evaluate(index, self._grid.get)

    def layout(self, tile: tirx.Buffer) -> SharedLayout:
        return SharedLayout.of(self.kernel.allocations[tile])

    def is_inside(self, load: ir.TensorLoad) -> bool:
        places = zip(map(self.values, load.indices), load.source.shape, strict=True)
        return all(x is not None and 0 <= np.min(x) <= np.max(x) < int(size) for x, size in places)

    def of(self, load: ir.TensorLoad) -> ir.Expr:
        if not self.is_inside(load):
            return self.elements.address_of(load)
        tile, layout = load.source, self.layout(load.source)
        offset = layout.swizzled_offset(*map(constant, load.indices))
        own = self._firsts.setdefault(tile, _at_zero(offset, self._loops))
        wanted, start = _at_zero(offset, self._threads), _at_zero(own, self._threads)
        inverted = (wanted ^ start) & _SWIZZLED_BITS * bool(layout.swizzle)
        added = wanted - (start ^ inverted)
        if not np.all(self.values((own ^ inverted) + added) == self.values(offset)):
            return self.elements.address_of(load)
        slot = held_offset(self.kernel, tile, filling=False)
        return self.kernel.shared_address(slot + (Invariant(own).call() ^ inverted) + added)

    @cached_property
    def _grid(self) -> dict[ir.Var, np.ndarray]:
        extents = self._loops | self._threads
        return dict(zip(extents, np.indices(list(extents.values()), sparse=True), strict=True))


def _at_zero(expr: ir.Expr, counters: dict[ir.Var, int]) -> ir.Expr:
    return substitute(expr, {var: constant(0, var.ty.dtype) for var in counters})
