"""Give each tile a memory and a layout, from the operations that touch it.

A dot's operands go to shared memory, under the widest swizzle that fits. Its result goes to tensor
memory where there is any. Every other tile is a fragment, spread over the consumers' registers.
"""

import tvm_ffi
from tvm import tirx

from ..backend.cuda import hardware
from ..errors import ScheduleError
from ..ir import seq, substitute
from ..tile.method import shared_bits
from ..tile.ops import Dot, Elementwise, Load, is_tile, new_tile, read_tiles, shape, written_tile
from .kernel import Kernel


def assign_layouts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kernel = Kernel.of(func)
    dots = [op for op in kernel.ops if isinstance(op, Dot)]
    layouts: dict[tirx.Buffer, dict[str, object]] = {}
    for dot in dots:
        for tile, layout in _shared_layouts(dot).items():
            if layouts.setdefault(tile, layout) != layout:
                raise ScheduleError(
                    f"two dots need {tile.name} in different layouts; load it twice"
                )
    results = {dot.result for dot in dots}
    _check_homes(kernel, set(layouts), results)

    def scope(tile: tirx.Buffer) -> str:
        if tile in layouts:
            return "shared"
        return "tmem" if tile in results and kernel.has_tensor_memory else "fragment"

    placed = {
        tile: new_tile(tile.name, *shape(tile), tile.dtype, scope(tile))
        for tile in filter(is_tile, kernel.allocations)
    }

    def annotate(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.AllocBuffer(allocation.buffer, layouts.get(allocation.buffer, {}))

    body = tvm_ffi.structural_map(seq(kernel.device), (tirx.AllocBuffer, annotate))
    return kernel.with_device(substitute(body, placed)).to_func()


def _shared_layouts(dot: Dot) -> dict[tirx.Buffer, dict[str, object]]:
    """The annotations that `SharedLayout` reads, for each tile that the dot reads."""
    layouts: dict[tirx.Buffer, dict[str, object]] = {tile: {} for tile in dot.side_inputs}
    if dot.positions is not None:
        layouts[dot.positions] = {"atom": hardware.SmemLayoutAtom.K_INTER.name}
    for tile, other, mn_major in (
        (dot.a, dot.b, dot.transpose_a),
        (dot.b, dot.a, not dot.transpose_b),
    ):
        bits = shared_bits(str(tile.dtype), str(other.dtype), scaled=bool(dot.scale_dtype))
        atom = hardware.choose_atom(str(tile.dtype), shape(tile)[1] * bits // 8, mn_major)
        if layouts.setdefault(tile, {"atom": atom.name, "bits": bits})["atom"] != atom.name:
            raise ScheduleError(f"a dot sums {tile.name} along both its axes; load it twice")
    return layouts


def _check_homes(kernel: Kernel, operands: set[tirx.Buffer], results: set[tirx.Buffer]) -> None:
    """Refuse a tile that would have to live in two memories."""
    for op in kernel.ops:
        written, read = written_tile(op), read_tiles(op)
        if isinstance(op, Load) and written not in operands:
            raise ScheduleError(
                f"{op.tile.name} is loaded but is no dot's operand; read the tensor directly "
                f"in an elementwise step"
            )
        if written in operands and read:
            raise ScheduleError(
                f"a dot's operand must come from a tensor, but {written.name} is made from "
                f"the tile {read[0].name}"
            )
        if isinstance(op, Elementwise) and written in results:
            raise ScheduleError(
                f"only dots may write {op.tile.name}, which is a dot's result; write to a new tile"
            )
        for tile in read:
            if tile in operands and not isinstance(op, Dot):
                raise ScheduleError(f"only dots may read {tile.name}, which is a dot's operand")
