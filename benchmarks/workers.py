"""A process that holds `Contests` for one checkout, and is replaced when it faults or hangs.

This file imports no TVM, since the checkout must be on the path before that.
"""

import multiprocessing
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, checkout: Path | None, timeout: float, *options: Any) -> None:
        """The `options` are those of `Contests`."""
        self._options, self._timeout = (checkout, *options), timeout
        self._process: Any = None
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the process's `Contests`."""
        with self._lock:
            if self._process is None:
                self._start()
            try:
                self._pipe.send((method, arguments))
                answer = self._pipe.recv() if self._pipe.poll(self._timeout) else None
            except (EOFError, OSError):
                answer = None, "Its process died.", False
            value, error, is_usable = answer or (None, f"It took over {self._timeout:g} s.", False)
            if not is_usable:
                self.close()
            if error:
                raise WorkerError(error)
            return value

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, *self._options))
        self._process.start()
        theirs.close()


def _serve(pipe: Connection, checkout: Path | None, *options: Any) -> None:
    if checkout:
        sys.path.insert(0, str(checkout.resolve()))
    import tvm_tirx

    from .contest import Contests, describe

    if checkout and not Path(tvm_tirx.__file__).is_relative_to(checkout.resolve()):
        raise ImportError(f"The baseline is in {checkout}, but Python took {tvm_tirx.__file__}.")
    contests = Contests(*options)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((getattr(contests, method)(*arguments), None, True))
        except Exception as error:
            try:
                contests.probe()
            except Exception:
                return pipe.send((None, describe(error), False))
            pipe.send((None, describe(error), True))
