"""Runs a Blackwell kernel on the CPU, in the NumSim simulator of `tirx-harness`.

The kernel is first rewritten for what NumSim lacks. `docs/simulator.md` lists every difference.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from ..backend.cuda.hardware import TMA
from ..backend.cuda.warps import has_tensor_memory
from ..driver.compiler import Compilation
from ..driver.pipeline import Program, bind_target, compile_module, entry_of
from ..errors import ProtocolError, ScheduleError
from ..ir import collect
from ..target import TargetLike, architecture
from ..transform.lower_descriptors import lower_descriptors
from ..transform.work_sources import COUNTERS
from .arguments import aligned, bind_arguments, flatten_tensors, new_array, with_distinct_names
from .assertions import assertions_raised
from .launch import bind_scratch, for_one_launch, launches
from .maths import with_decoded_fp8, with_simulated_maths
from .tensor_maps import bind_maps

_INSTALL = "pip install --no-deps tirx-harness==0.1.2.post2 threadpoolctl"


def simulate(
    func: Program, target: TargetLike, *arguments: Any, check: bool = False, sm_count: int = 8
) -> None:
    """Run the kernel on NumPy arrays, in place, as a GPU with `sm_count` SMs would.

    With `check`, also raise `ProtocolError` on a race or a barrier fault. The first run of each of
    the simulator's three engines builds it with cargo, which takes minutes.
    """
    compilations = compile_module(bind_target(func, target))
    done = entry_of({name.name_hint: done for name, done in compilations.items()})
    for part in (part for part in done.parts or [done] if not part.is_explicit):
        raise ScheduleError(f"only our kernels are simulated, and {part.fallback_reason}")
    arch = architecture(target)
    if not has_tensor_memory(arch):
        raise ScheduleError(f"the simulator has no wgmma; simulate sm_100a rather than {arch}")
    if done.partition is None:
        return _simulate(done, arguments, arch, check, sm_count)
    _, sizes = bind_arguments(done.source, arguments)
    shared = {tensor: new_array(tensor, sizes) for tensor in done.partition.shared}
    for part in done.parts:
        extra = (shared[tensor] for tensor in part.source.params[len(arguments) :])
        _simulate(part, (*arguments, *extra), arch, check, sm_count)


def _simulate(
    done: Compilation, arguments: Sequence[Any], arch: str, check: bool, sm_count: int
) -> None:
    inputs, sizes = bind_arguments(lowered := with_distinct_names(done.lowered), arguments)
    kernel = for_one_launch(lowered, sizes, sm_count)
    if collect(kernel.body, tirx.ScopeIdDefStmt):  # else the output is empty
        kernel, arrays = flatten_tensors(with_simulated_maths(with_decoded_fp8(kernel)), inputs)
        kernel, outputs = bind_scratch(kernel, arrays)
        for launch in launches(kernel):
            outputs = _run_launch(launch, outputs, arch, check)
        if np.any(outputs.get(f"tvm_tirx_{COUNTERS}", 0)):
            raise ProtocolError("the kernel did not leave its counters at zero")
        for name, array in arrays.items():
            if array.flags.writeable:
                array[...] = outputs[name]


def _run_launch(
    kernel: tirx.PrimFunc, arrays: Mapping[str, np.ndarray], arch: str, check: bool
) -> dict[str, np.ndarray]:
    """The arrays after one kernel has run on them."""
    unit = TMA.alignment_bytes
    arrays = {name: aligned(x) if x.ctypes.data % unit else x for name, x in arrays.items()}
    kernel, maps = bind_maps(kernel, arrays)
    kernel = lower_descriptors(kernel, simulated=True, arch=arch)
    with assertions_raised(kernel.with_attr("tirx.cuda_arch", arch)) as kernel:
        return dict(_run(kernel, arrays, maps, check))


def _run(
    kernel: tirx.PrimFunc, arrays: dict[str, np.ndarray], maps: dict[str, Any], check: bool
) -> Mapping[str, np.ndarray]:
    try:
        from tirx_harness import numsim, racecheck, synccheck
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"the simulator is missing; run `{_INSTALL}`") from error
    inputs = arrays | maps
    for checker in (synccheck, racecheck) if check else ():
        report = checker(kernel, inputs)
        if report.verdict != "clean":
            raise ProtocolError(f"{checker.__name__} is not clean:\n{report.format()}")
    engine = numsim.Engine(max_workers=1)  # Several race to complete a barrier's bytes.
    result = engine.run(numsim.transpile(kernel), inputs, outputs=tuple(arrays))
    return dict(result.outputs)
