"""Threads for the steps of a build that release the GIL."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Threads(ThreadPoolExecutor):
    """A pool that runs a job at once if the main thread has ended, when Python starts no others."""

    def submit[T](self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(job, *args, **kwargs)
        except RuntimeError:
            done = Future[T]()
        done.set_result(job(*args, **kwargs))
        return done
