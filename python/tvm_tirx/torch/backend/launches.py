"""The operator that runs a region, and the builds of its programs.

A call carries its program, so that a graph from Inductor's cache needs nothing else.
"""

import base64
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import tvm
from torch import Tensor
from tqdm.auto import tqdm
from tvm import tirx
from tvm.target import Target

from ...driver.pipeline import NO_FALLBACK
from ...tuning.pool import CompilePool, why_not_built
from ..kernels import define, launch

_PATIENCE_SECONDS = 3  # before the progress bar shows
_START_SECONDS = 5  # of a worker, which imports TVM and PyTorch
_FEWEST_TIMED = 2  # builds, since the first also loads the compiler


def as_text(func: tirx.PrimFunc) -> str:
    named = func.with_attr("global_symbol", "main").with_attr(NO_FALLBACK, True)
    return base64.b64encode(zlib.compress(tvm.ir.save_json(named).encode())).decode()


def _from_text(_: Target, text: str) -> tirx.PrimFunc:
    return tvm.ir.load_json(zlib.decompress(base64.b64decode(text)).decode())


def build_all(programs: Sequence[tuple[str, Target]]) -> list[str | None]:
    """Build them into the disk cache. Returns why each failed, if it did."""
    builds = _builds([(_from_text(y, x), str(y)) for x, y in programs])
    return list(
        tqdm(builds, "tvm_tirx", len(programs), False, unit="region", delay=_PATIENCE_SECONDS)
    )


def _builds(jobs: list[tuple[tirx.PrimFunc, str]]) -> Iterator[str | None]:
    """Here, until those that are done show that the rest would repay the start of workers."""
    start = time.perf_counter()
    for done, job in enumerate(jobs):
        seconds = (time.perf_counter() - start) / max(done, _FEWEST_TIMED) * (len(jobs) - done)
        workers = min(int(seconds / _START_SECONDS), len(jobs) - done, len(os.sched_getaffinity(0)))
        if workers > 1 and seconds / workers + _START_SECONDS < seconds:
            with CompilePool(workers) as pool:
                yield from (
                    x.result() for x in [pool.submit(why_not_built, *x) for x in jobs[done:]]
                )
            return
        yield why_not_built(*job)


def _new_outputs(*arguments: Any) -> list[Tensor]:
    """`layouts` has each output's shape and then its strides."""
    _, _, inputs, _, dtypes, ranks, layouts, _ = arguments
    numbers = iter(layouts)
    return [
        inputs[0].new_empty_strided(
            *([*islice(numbers, n)] for _ in range(2)), dtype=vars(torch)[x]
        )
        for x, n in zip(dtypes, ranks, strict=True)
    ]


def _run(*arguments: Any) -> list[Tensor]:
    program, sizes, inputs, strides = arguments[:4]
    outputs = _new_outputs(*arguments)
    tensors = *_as_declared(inputs, strides), *_in_parts(outputs, arguments[-1])
    launch(_from_text, (program,), *sizes, *tensors)
    return outputs


def _run_into(*arguments: Any) -> None:
    """The outputs that are `written` by indices are taken whole."""
    program, inputs, outputs, strides, written, parts = arguments
    tensors = _as_declared([*inputs, *outputs], strides)
    pairs = zip(tensors[len(inputs) :], written, strict=True)
    pieces = (y for x, is_written in pairs for y in _in_parts([x], [] if is_written else parts))
    launch(_from_text, (program,), *tensors[: len(inputs)], *pieces)


def _in_parts(outputs: list[Tensor], parts: list[int]) -> list[Tensor]:
    return [part for x in outputs for part in x.split(*parts)] if parts else outputs


def _as_declared(tensors: list[Tensor], strides: list[int]) -> list[Tensor]:
    numbers = iter(strides)
    return [_restrided(x, tuple(islice(numbers, x.ndim))) for x in tensors]


def _restrided(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Inductor promises no stride for an axis of one element, and a program checks them all."""
    if x.stride() == strides:
        return x
    axes = zip(x.shape, x.stride(), strides, strict=True)
    return x.as_strided(x.shape, [own if n > 1 else wanted for n, own, wanted in axes])


REGION = define(
    "region(str program, SymInt[] sizes, Tensor[] inputs, SymInt[] strides, str[] dtypes, "
    "int[] ranks, SymInt[] layouts, int[] parts) -> Tensor[]",
    _run,
    _new_outputs,
)
REGION_INTO = define(
    "region_into(str program, Tensor[] inputs, Tensor(a!)[] outputs, int[] strides, "
    "bool[] written, int[] parts) -> ()",
    _run_into,
    lambda *_: None,
)
