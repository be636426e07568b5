"""What a worker does with a case: builds its contenders, checks them, and reads their clocks."""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
import tvm_ffi

from . import checking, clocks
from .cases import Case, Spec
from .contenders import Contender, Function, target_of

_PEER_ROUNDINGS = 32  # A peer's error is reported, and only one that is plainly wrong is not timed.

type Key = tuple[str, str]  # "ours" or "peers", and the contender's name


class Contests:
    """The cases of one process. Between `build` and `check` they hold no tensors."""

    def __init__(self, device: str, peers: bool, skipped: Sequence[str] = ()) -> None:
        self._device, self._peers, self._skipped = device, peers, skipped
        self._functions: dict[Spec, dict[Key, Function]] = {}
        self._errors: dict[Spec, dict[Key, str]] = {}
        self._clocks: dict[Spec, dict[Key, Callable[[], float]]] = {}
        self._streams = ExitStack()
        dynamo = torch._dynamo.config  # It compiles each shape anew.
        dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 10_000
        torch._inductor.config.compile_threads = 1
        torch.backends.cudnn.benchmark = True
        if device == "cuda":  # The default stream cannot be captured.
            self._streams.enter_context(
                tvm_ffi.use_torch_stream(torch.cuda.stream(torch.cuda.Stream()))
            )
        else:  # There is no graph whose outputs could be poisoned, so `torch.empty` does that.
            torch.use_deterministic_algorithms(True, warn_only=True)
        gc.freeze()

    def build(self, spec: Spec) -> None:
        """Builds and calls each contender, while other processes do the same.

        PyTorch keeps cuDNN's timed choices under a key that includes `deterministic`, so those made
        here, on a busy GPU, are not the ones that `check` finds.
        """
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
            self._build(spec)
        self._free_memory()

    def check(self, spec: Spec) -> dict[Key, dict[str, Any]]:
        """Each contender's error, or why it failed. Those that are right can then be timed."""
        if spec not in self._functions:  # The process that built them has died.
            self.build(spec)
        case, functions = spec.make(self._device), self._functions.pop(spec)
        exact, copies, entries = checking.expected(case), [case.inputs], {}
        if self._device == "cuda":
            size = sum(x.nbytes for x in case.inputs) + sum(2 * x.numel() for x in exact)
            count = clocks.timing.count_copies(size)
            copies += [[x.clone() for x in case.inputs] for _ in range(count - 1)]
        self._clocks[spec], contenders = {}, self._contenders(spec, case)
        for key, function in functions.items():
            contender = contenders[key]
            with self._noting_failure(spec, key):
                prepared = [contender.prepare(*copy) for copy in copies]
                function = contender.build(*prepared[0]) if contender.tunes else function
                launches = [partial(function, *inputs) for inputs in prepared]
                is_measured = case.measures_memory and self._device == "cuda"
                memory = {"peak_bytes": _peak_bytes(launches[0])} if is_measured else {}
                outputs, clock = self._run(launches)
                error = None
                if contender.is_checked:
                    error = checking.check(case, outputs, exact, contender.roundings)
                if spec.family == "host":
                    clock = partial(clocks.host_time, launches[0], self._device)
                elif spec.family == "builds":
                    target = target_of(torch.device(self._device))
                    clock = partial(clocks.build_time, contender.program(), target)
                entries[key], self._clocks[spec][key] = {"rms_error": error, **memory}, clock
        return entries | {key: {"error": text} for key, text in self._errors.pop(spec).items()}

    def time(self, spec: Spec, key: Key) -> float:
        return self._clocks[spec][key]()

    def release(self, spec: Spec) -> None:
        self._clocks.pop(spec, None)
        self._free_memory()

    def probe(self) -> None:
        """Raises if a fault or a failed capture has left this process unable to use its device."""
        torch.randn((), device=self._device).item()

    def _build(self, spec: Spec) -> None:
        case, functions, self._errors[spec] = spec.make(self._device), {}, {}
        for key, contender in self._contenders(spec, case).items():
            with self._noting_failure(spec, key):
                inputs = contender.prepare(*case.inputs)
                function = contender.build(*inputs)
                function(*inputs)
                self.probe()
                functions[key] = function
        self._functions[spec] = functions

    def _contenders(self, spec: Spec, case: Case) -> dict[Key, Contender]:
        contenders = {("ours", name): contender for name, contender in case.ours.items()}
        for name, peer in case.peers.items() if self._peers else ():
            contenders["peers", name] = replace(peer, roundings=_PEER_ROUNDINGS)
        return {
            key: contender
            for key, contender in contenders.items()
            if not any(fnmatch(f"{spec.family}/{key[1]}", pattern) for pattern in self._skipped)
        }

    def _run(self, launches: list[Function]) -> tuple[list[torch.Tensor], Callable[[], float]]:
        """What the very graph that is timed writes into poisoned outputs, and its clock."""
        if self._device == "cpu":
            return checking.as_list(launches[0]()), partial(clocks.host_time, launches[0], "cpu")
        graph = clocks.timing.TimedGraph(launches, clocks.capture)
        checking.poison(outputs := checking.as_list(graph.results[-1]))
        graph.replay()
        return outputs, graph.time

    @contextmanager
    def _noting_failure(self, spec: Spec, key: Key) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors[spec][key] = describe(error)
            self.probe()

    def _free_memory(self) -> None:
        gc.collect()
        gc.freeze()  # What survives is compiled code, which would slow each later collection.
        torch.cuda.empty_cache()
        tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()  # Relax's pool


def _peak_bytes(launch: Function) -> int:
    """The most that one call holds of PyTorch's memory, with its outputs but not its inputs."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    launch()
    torch.cuda.empty_cache()  # A capture could not use it.
    return torch.cuda.max_memory_allocated() - before


def describe(error: Exception) -> str:
    """A line that says what went wrong, and then the traceback."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return f"{lines[0]}\n{''.join(traceback.format_exception(error))}"
