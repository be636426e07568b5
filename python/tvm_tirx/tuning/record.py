"""A JSON file of winners, keyed by the arch and the structure of what was tuned.

Its `entries` are the plans that `tune` found, and its `winners` the kernels that `autotune` chose.
"""

import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm_ffi
from tvm import IRModule, tirx

from ..cache.store import key_of
from ..plan import PLAN_ATTRIBUTE, Plan, migrated
from ..planner.work import Sizes
from ..target import TargetLike, architecture
from .space import Arguments, Candidate, Maker, Space, make_candidates

_FORMAT = "tvm_tirx tuning record"
_VERSION = 1
# These say where a function goes and what it is called, not what it computes.
_NOT_STRUCTURE = ("global_symbol", "target", "tirx.is_entry_func")


class RecordError(ValueError):
    """A file is not a tuning record that this release can read or write. It is left as it is."""


class TuningRecord:
    """The record at a path. Any number of processes may read it and add to it at once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._read()

    def lookup(self, func: tirx.PrimFunc, target: TargetLike) -> Plan | None:
        entry = self._read()["entries"].get(_key(func, target))
        return None if entry is None else Plan(**migrated(entry["plan"]))

    def apply(self, program: tirx.PrimFunc | IRModule, target: TargetLike) -> Any:
        """The function or module with its recorded plans. A function with none is unchanged."""
        if not self.path.exists():
            raise RecordError(f"There is no record at {self.path}. Check the path, or tune first.")
        if isinstance(program, tirx.PrimFunc):
            plan = self.lookup(program, target)
            return program if plan is None else program.with_attr(PLAN_ATTRIBUTE, plan)
        planned = program.clone()
        for name, func in program.functions_items():
            if isinstance(func, tirx.PrimFunc):
                planned[name] = self.apply(func, target)
        return planned

    def store(self, func: tirx.PrimFunc, target: TargetLike, plan: Plan, **notes: Any) -> None:
        """Adds or replaces the function's entry. `notes` are kept beside it, for people."""
        entry = {"tensors": _describe(func), **notes, "plan": dataclasses.asdict(plan)}
        self._add("entries", _key(func, target), entry)

    def lookup_arguments(
        self, make: Maker, space: Space, target: TargetLike, sizes: Sizes | None = None
    ) -> Arguments | None:
        """What `autotune` returned for the same kernels, arch and sizes."""
        winner = self.lookup_winner(make_candidates(make, space), target, sizes or {})
        return winner.arguments if winner else None

    def lookup_winner(
        self, candidates: Sequence[Candidate], target: TargetLike, sizes: Sizes
    ) -> Candidate | None:
        entry = self._read().get("winners", {}).get(_contest_key(candidates, target, sizes))
        made = (x for x in candidates if entry and x.error is None)
        return next((x for x in made if _key(x.func, target) == entry["kernel"]), None)

    def store_winner(
        self,
        candidates: Sequence[Candidate],
        target: TargetLike,
        sizes: Sizes,
        winner: Candidate,
        **notes: Any,
    ) -> None:
        """The kernel's hash identifies the winner, so its arguments need not suit JSON."""
        entry = {"tensors": _describe(winner.func), "sizes": dict(sizes), **notes}
        entry |= {"arguments": str(winner), "kernel": _key(winner.func, target)}
        self._add("winners", _contest_key(candidates, target, sizes), entry)

    def _add(self, table: str, key: str, entry: dict[str, Any]) -> None:
        self.check_writable()
        with self._refusing("written"), _locked(self.path.parent):
            document = self._read()
            document.setdefault(table, {})[key] = entry
            _replace(self.path, json.dumps(document, indent=2) + "\n")

    def check_writable(self) -> None:
        """Raises now what `store` would raise later."""
        self._read()
        folder = self.path.parent
        if not folder.is_dir():
            raise RecordError(f"Cannot write {self.path}: create the folder {folder} first.")
        if not all(os.access(path, os.W_OK) for path in (folder, self.path) if path.exists()):
            raise RecordError(f"Cannot write {self.path}: it is read-only. Name another path.")

    def _read(self) -> dict[str, Any]:
        with self._refusing("read"):
            try:
                document = json.loads(self.path.read_bytes())
            except FileNotFoundError:
                return {"format": _FORMAT, "version": _VERSION, "entries": {}}
            except ValueError as error:
                raise self._refusal(f"is damaged, or is not JSON ({error})") from None
            return self._checked(document)

    def _checked(self, document: Any) -> dict[str, Any]:
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise self._refusal("is not a tuning record")
        if (version := document.get("version")) != _VERSION:
            raise self._refusal(f"has version {version!r}, and this release reads {_VERSION}")
        if not isinstance(entries := document.get("entries"), dict):
            raise self._refusal("is damaged: it has no table of entries")
        for key, entry in entries.items():
            try:
                Plan(**migrated(entry["plan"]))
            except (KeyError, TypeError, ValueError) as error:
                raise self._refusal(f"is damaged: {key} holds no plan ({error})") from None
        winners = document.get("winners", {})
        if not isinstance(winners, dict):
            raise self._refusal("is damaged: its winners are no table")
        for key, entry in winners.items():
            if not (isinstance(entry, dict) and isinstance(entry.get("kernel"), str)):
                raise self._refusal(f"is damaged: {key} names no kernel")
        return document

    @contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        """Turns a fault of the file system, or of JSON's depth, into a `RecordError`."""
        try:
            yield
        except OSError as error:
            raise self._refusal(f"cannot be {action} ({error.strerror})") from None
        except RecursionError:
            raise self._refusal(f"cannot be {action} (its JSON is nested too deeply)") from None

    def _refusal(self, fault: str) -> RecordError:
        return RecordError(f"{self.path} {fault}. It is unchanged; move it, or name another path.")


def as_record(record: TuningRecord | str | os.PathLike[str]) -> TuningRecord:
    return record if isinstance(record, TuningRecord) else TuningRecord(record)


def _contest_key(candidates: Sequence[Candidate], target: TargetLike, sizes: Sizes) -> str:
    """It changes with any of the kernels, but not with their order or their arguments' names."""
    kernels = sorted({_key(x.func, target) for x in candidates if x.error is None})
    return f"{architecture(target)}/{key_of(kernels, sorted(sizes.items()))[:16]}"


def _key(func: tirx.PrimFunc, target: TargetLike) -> str:
    for name in _NOT_STRUCTURE:
        func = func.without_attr(name)
    digest = tvm_ffi.structural_hash(func, map_free_vars=True)
    return f"{architecture(target)}/{digest % 2**64:016x}"


def _describe(func: tirx.PrimFunc) -> str:
    tensors = filter(tirx.is_buffer_var, func.params)
    return ", ".join(f"{t.name}: {t.dtype}[{', '.join(map(str, t.shape))}]" for t in tensors)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder, since the file itself is replaced and a lock file would be litter."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    """Readers, and a crash, see either the old file or the new one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
