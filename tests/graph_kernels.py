"""Runs the tile programs that a function's graph is cut into, as plain loops on the CPU."""

from functools import lru_cache

import numpy as np
from machines import CPU
from tvm import tirx

from tvm_tirx.driver.pipeline import bind_target, compile_module, entry_of
from tvm_tirx.fallback.tiles import tiles_to_loops
from tvm_tirx.ir import simplify, substitute
from tvm_tirx.plan import Plan
from tvm_tirx.simulation.arguments import bind_arguments, new_array
from tvm_tirx.tile_ir.program import Program
from tvm_tirx.tile_ir.tensors import strides
from tvm_tirx.tiling.products import product_program
from tvm_tirx.transform.normalise import is_tile_program


@lru_cache(4)
def compiled(func, arch="sm_90a"):
    done = compile_module(bind_target(func.with_attr("global_symbol", "main"), arch))
    return entry_of({name.name_hint: x for name, x in done.items()})


class GraphKernels:
    """It leaves out all passes after tiling, and gives each product the plainest plan."""

    def run(self, func, args, check=False):
        whole = compiled(func, "sm_90a")
        _, sizes = bind_arguments(whole.source, args)
        shared = {x: new_array(x, sizes) for x in (whole.partition.shared if whole.parts else ())}
        for array in shared.values():
            array[...] = np.nan if "float" in str(array.dtype) else 111
        for part in whole.parts or [whole]:
            extra = [shared[x] for x in part.source.params[len(args) :]]
            program = _program(part, sizes)
            _check_views(program, sizes)
            CPU.run(tiles_to_loops(tirx.PrimFunc(program.params, program.body)), [*args, *extra])


def _check_views(program, sizes):
    """A GPU's loads are bounded only by their view, so all of it must lie in its tensor."""

    def numbers(values):
        return [int(simplify(substitute(x, sizes))) for x in values]

    def reach(tensor):
        shape, steps, (first,) = map(numbers, (tensor.shape, strides(tensor), [tensor.elem_offset]))
        spans = [(n - 1) * step for n, step in zip(shape, steps, strict=True)]
        ends = [first + sum(side(x, 0) for x in spans) for side in (min, max)]
        return range(ends[0], ends[1] + 1) if min(shape, default=1) > 0 else range(0)

    parts = Program.of(program) if is_tile_program(program) else None
    if parts and min(numbers(x.extent for x in parts.grid)) > 0:
        for view, owner in parts.owners.items():
            seen, whole = reach(view), reach(owner)
            assert not seen or (seen[0] in whole and seen[-1] in whole), (view, seen, whole)


def _program(part, sizes):
    if part.problem:
        return product_program(part.problem, Plan(64, 64, 64, 2), "sm_90a", False)
    fitting = (x for x in part.variants if simplify(substitute(x.guard, sizes)) != 0)
    return next((x.program for x in fitting if x.plan.split_k <= 2 or x.is_spare), None) or (
        part.variants[0].program if part.variants else part.source
    )


GRAPH_KERNELS = GraphKernels()
