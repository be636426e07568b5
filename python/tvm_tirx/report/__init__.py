"""What the compiler made of a function, and why. Needs no GPU."""

from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from textwrap import indent

from tvm import IRModule, tirx

from ..backend.cuda import nvrtc
from ..driver.builds import cached_build
from ..driver.compiler import Compilation
from ..driver.pipeline import Program, bind_target, compile_module, entry_of
from ..plan import Plan
from ..planner.streams.variants import StreamKernel
from ..problem.graph.text import graph_text, stream_text
from ..problem.problem import as_text
from ..target import TargetLike
from .anatomy import Anatomy
from .costs import describe_costs, describe_grid
from .pictures import Picture, draw_pipeline, draw_swizzle
from .usage import describe_usage


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """About a function, or a module's `main`. The code is the whole module's, made on demand."""

    _module: IRModule
    _compilations: dict[str, Compilation]

    @property
    def plans(self) -> list[Plan]:
        """One for each of our kernels, among which the launcher chooses or which it chains."""
        return [v.plan for part in self._entry.parts or [self._entry] for v in part.variants]

    @property
    def plan(self) -> Plan | None:
        """The plan for large, aligned tensors; None on the fallback."""
        return self._entry.main_plan

    @property
    def fallback_reason(self) -> str | None:
        return self._entry.fallback_reason

    @cached_property
    def cuda(self) -> str:
        target = next(iter(self._compilations.values())).source.attrs["target"]
        built = cached_build(self._module, target)
        return "\n".join(module.inspect_source("cuda") for module in built.imports)

    @property
    def ptx(self) -> str:
        return self._binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @property
    def assembler_log(self) -> str:
        """Each kernel's registers, spills and warnings."""
        return self._binary.log

    @property
    def shared_tiles(self) -> list[str]:
        """The names that `draw_swizzle` takes."""
        return list(self._anatomy.layouts())

    def details(self) -> str:
        """The report, and the anatomy of each function's kernel for large, aligned tensors."""
        parts = []
        for name, done in self._compilations.items():
            parts.append(_describe(name, done, self._notes(done)))
            for title, lines in _anatomy_of(done).sections().items() if done.variants else ():
                parts.append(indent(f"{title}:\n" + indent("\n".join(lines), "  "), "  "))
        return "\n".join(parts)

    def ir_after(self, name: str) -> tirx.PrimFunc:
        """The kernel of `plan` as the `tile_program`, or after the pass of that name."""
        return _named("pass", name, self._anatomy.stages)

    def draw_pipeline(self) -> Picture:
        return draw_pipeline(self._anatomy)

    def draw_swizzle(self, tile: str | None = None) -> Picture:
        """Of the first tile in shared memory, unless another is named."""
        tile = tile or next(iter(self.shared_tiles), "")
        return draw_swizzle(tile, _named("tile in shared memory", tile, self._anatomy.layouts()))

    @cached_property
    def _anatomy(self) -> Anatomy:
        ours = [part for part in self._entry.parts or [self._entry] if part.variants]
        if not ours:
            raise ValueError(f"the function has no kernel of ours, because {self.fallback_reason}")
        return _anatomy_of(ours[-1])

    @property
    def _entry(self) -> Compilation:
        return entry_of(self._compilations)

    @property
    def _binary(self) -> nvrtc.Binary:
        if not self.cuda:
            raise ValueError("the function has no CUDA kernel")
        return nvrtc.compile_cuda(self.cuda)

    def _notes(self, done: Compilation) -> list[list[str]]:
        """For each of a function's kernels, the lines that say what may make it slow."""
        if not done.variants:
            return []
        anatomies = [Anatomy(done.source, x.program, done.planned) for x in done.variants]
        kernels = [anatomy.placed for anatomy in anatomies]
        try:
            usages = describe_usage(self.assembler_log, done.source.attrs["global_symbol"], kernels)
        except (ValueError, RuntimeError, ImportError) as error:  # NVRTC may be missing.
            usages = ["registers unknown: " + str(error).partition("\n")[0]] * len(kernels)
        return [
            [f"{describe_grid(anatomy)}, {usage}", *describe_costs(anatomy)]
            for anatomy, usage in zip(anatomies, usages, strict=True)
        ]

    def __str__(self) -> str:
        functions = self._compilations.items()
        return "\n".join(_describe(name, done, self._notes(done)) for name, done in functions)

    def __repr__(self) -> str:
        """The problems and the plans alone, which compiles nothing."""
        return "\n".join(_describe(name, done, []) for name, done in self._compilations.items())


def explain(func: Program, target: TargetLike) -> Report:
    mod = bind_target(func, target)
    return Report(mod, {name.name_hint: done for name, done in compile_module(mod).items()})


def _anatomy_of(done: Compilation) -> Anatomy:
    main = [variant for variant in done.variants if not variant.is_spare][-1]
    return Anatomy(done.source, main.program, done.planned)


def _named[T](what: str, name: str, known: dict[str, T]) -> T:
    if name not in known:
        raise ValueError(f"there is no {what} called {name!r}; choose from {', '.join(known)}")
    return known[name]


def _describe(name: str, done: Compilation, notes: list[list[str]]) -> str:
    target = done.source.attrs["target"]
    heading = f"{name} for {target.attrs.get('arch', target.kind.name)}"
    if done.fallback_reason:
        return f"{heading}: left to TVM, because {done.fallback_reason}"
    if done.parts:
        names = ", then ".join(part.source.attrs["global_symbol"] for part in done.parts)
        graphs = [indent(graph_text(x.graph.graph), "  ") for x in done.parts if x.graph]
        return "\n".join([f"{heading}: {names}{', which are cut from' * bool(graphs)}", *graphs])
    lines = [str(done.problem or "a tile program")]
    if isinstance(done.planned, StreamKernel):
        rewrites = done.graph.graph.rewrites if done.graph and len(done.graph.kernels) == 1 else ()
        lines = [stream_text(done.planned.stream), *rewrites]
    cases = [f"if {as_text(variant.guard)}: " for variant in done.variants[:-1]]
    cases.append("otherwise: " if cases else "")
    plans = (f"{case}{variant.plan}" for case, variant in zip(cases, done.variants, strict=True))
    for plan, own in zip_longest(plans, notes, fillvalue=()):
        lines += [str(plan), *(f"  {note}" for note in own)]
    return f"{heading}:\n" + indent("\n".join(lines), "  ")
