"""Builds functions in worker processes, which hand back shared libraries."""

import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.support.popen_pool import PopenPoolExecutor

from ..driver import NAME, pipeline
from ..target import TargetLike, resolve_target

type Kernel = Callable[..., None]

_TIMEOUT_SECONDS = 300
_FALLBACK_PIPELINE = "tvm_tirx.fallback"


class CompilePool:
    """Worker processes. They take seconds to start, so keep one pool for many calls of `tune`.

    They are fresh interpreters that never import the caller's script, and never start CUDA.
    """

    def __init__(self, workers: int | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tvm_tirx-")
        self._pending: set[Future[Any]] = set()
        self._executor = PopenPoolExecutor(
            workers or len(os.sched_getaffinity(0)),
            timeout=_TIMEOUT_SECONDS,
            initializer=_use_import_path,
            initargs=(list(sys.path),),
        )

    def submit(self, job: Callable[..., Any], *args: Any) -> Future[Any]:
        future = self._executor.submit(job, *args)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def build(self, func: tirx.PrimFunc, target: TargetLike, fallback: bool = False) -> Future[str]:
        """Starts a build, through the fallback if asked. Give the result to `load`."""
        path = os.path.join(self._folder.name, f"{uuid.uuid4().hex}.so")
        return self.submit(_export, func, str(resolve_target(target)), fallback, path)

    @staticmethod
    def load(build: Future[str]) -> Kernel:
        """Waits for a build, and returns its function or raises its error. Call it once."""
        path = build.result()
        kernel: Kernel = tvm.runtime.load_module(path)["main"]
        os.unlink(path)
        return kernel

    def close(self) -> None:
        for future in list(self._pending):
            future.cancel()
        self._executor.shutdown()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def build_library(func: tirx.PrimFunc, target: TargetLike, fallback: bool) -> tvm.runtime.Module:
    """Builds the function, under the name "main", in this process."""
    name = _FALLBACK_PIPELINE if fallback else NAME
    return tirx.build(func.with_attr("global_symbol", "main"), target, pipeline=name)


def why_not_built(func: tirx.PrimFunc, target: str) -> str | None:
    """Build the function into the disk cache, or else return why that failed."""
    try:
        build_library(func, resolve_target(target), fallback=False)
    except Exception as reason:
        return str(reason)
    return None


def _export(func: tirx.PrimFunc, target: str, fallback: bool, path: str) -> str:
    build_library(func, target, fallback).export_library(path)
    return path


def _use_import_path(path: list[str]) -> None:
    sys.path[:] = path


def _fallback_pipeline() -> tuple[Any, Any, Any]:
    _, finalize_host, finalize_device = tirx.get_tir_pipeline(NAME)
    return pipeline.lower_by_fallback, finalize_host, finalize_device


tirx.register_tir_pipeline(_FALLBACK_PIPELINE, _fallback_pipeline)
