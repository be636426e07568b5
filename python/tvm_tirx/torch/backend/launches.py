"""The operator that runs a region, and the builds of its programs.

A call carries its program, so that a graph from Inductor's cache needs nothing else.
"""

import base64
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import as_completed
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


def as_text(func: tirx.PrimFunc) -> str:
    named = func.with_attr("global_symbol", "main").with_attr(NO_FALLBACK, True)
    return base64.b64encode(zlib.compress(tvm.ir.save_json(named).encode())).decode()


def _from_text(_: Target, text: str) -> tirx.PrimFunc:
    return tvm.ir.load_json(zlib.decompress(base64.b64decode(text)).decode())


def build_all(programs: Sequence[tuple[str, Target]]) -> list[str | None]:
    """Build them side by side, into the disk cache. Returns why each failed, if it did."""
    if not programs:
        return []
    with CompilePool(min(len(programs), len(os.sched_getaffinity(0)))) as pool:
        builds = [pool.submit(why_not_built, _from_text(y, x), str(y)) for x, y in programs]
        done = as_completed(builds)
        list(tqdm(done, "tvm_tirx", len(builds), False, unit="region", delay=_PATIENCE_SECONDS))
        return [build.result() for build in builds]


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
