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
from tvm_tirx.tiling.products import product_program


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
            CPU.run(tiles_to_loops(tirx.PrimFunc(program.params, program.body)), [*args, *extra])


def _program(part, sizes):
    if part.problem:
        return product_program(part.problem, Plan(64, 64, 64, 2), "sm_90a", False)
    fitting = (x for x in part.variants if simplify(substitute(x.guard, sizes)) != 0)
    return next((x.program for x in fitting if x.plan.split_k <= 2 or x.is_spare), None) or (
        part.variants[0].program if part.variants else part.source
    )


GRAPH_KERNELS = GraphKernels()
