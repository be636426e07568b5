"""Apply a schedule's steps to the loops and the tensors. Each public method is a primitive."""

import inspect
from collections.abc import Sequence
from dataclasses import replace

from ..errors import Unsupported
from ..problem import Problem, recognise
from .loops import GRID, WITHIN_TILE, LoopRole, Nest, ScheduledLoop
from .mesh import Placement, shard
from .steps import MAX_STEPS, Refusal, Step, count, one_of, refused
from .tensors import Graph, Tensor

_PRIMITIVES = (
    *("split", "merge", "reorder", "parallelize", "rfactor", "cache_after", "cache_before"),
    *("set_memory_type", "set_allocation_domain", "swizzle", "set_stages"),
    *("set_device_mesh", "swizzle1d", "stream_k"),
)
_BINDABLE = {
    "block": (*GRID, LoopRole.WHOLE, LoopRole.PARTS),
    "cluster": (LoopRole.GROUP, LoopRole.PARTS),
    "thread": (LoopRole.CONSUMERS, LoopRole.TURN, LoopRole.PARTS),
    "mma": (*WITHIN_TILE, LoopRole.GROUP),
    "bulk": (*WITHIN_TILE, LoopRole.WHOLE),
    "vector": (*WITHIN_TILE, LoopRole.WHOLE),
}


class State:
    def __init__(self, problem: Problem, steps: Sequence[Step] = ()) -> None:
        self._start(problem)
        self.devices = 0  # in the mesh, if there is one
        self.placements: list[Placement] = []
        self.made_by: dict[ScheduledLoop, int] = {}  # the number of a step
        for number, step in enumerate(steps):
            try:
                if number == MAX_STEPS:
                    raise Refusal(f"a schedule has at most {MAX_STEPS} steps")
                self._number = number
                self._apply(step)
            except Refusal as reason:
                raise refused(number, step, reason) from None
            self.made_by = dict.fromkeys(self.nest.loops, number) | self.made_by

    def loops_of(self, tensor: Tensor) -> list[ScheduledLoop]:
        def has(loop: ScheduledLoop) -> bool:
            if loop.root == tensor.reduces and tensor.partial:
                return loop.role is LoopRole.PARTS
            return loop.root in (*tensor.axes, tensor.reduces)

        def roots(loop: ScheduledLoop) -> tuple[ScheduledLoop, ...]:
            return loop.parent.leaves if loop.parent and loop.role is LoopRole.TURN else loop.leaves

        return [loop for loop in self.nest.loops if any(map(has, roots(loop)))]

    def is_in_shared_memory(self, tensor: Tensor) -> bool:
        is_shared = tensor.kind != "plain" or tensor.memory == "shared"
        return tensor.copies_a_parameter and (is_shared or self.is_for_the_mma(tensor))

    def is_for_the_mma(self, tensor: Tensor) -> bool:
        return tensor.reduces == "k" or (bool(tensor.sides) and not self.nest.is_row_kernel)

    def split(self, tensor: Tensor, loop: str, factor: int, inner: bool = True) -> None:
        self.nest.split(self._loop(tensor, loop), factor, one_of("inner", inner, (True, False)))

    def merge(self, tensor: Tensor, outer: str, inner: str) -> None:
        loops = self._loop(tensor, outer), self._loop(tensor, inner)
        if any(t.partial for t in self.graph.tensors.values()) and loops[0].role is LoopRole.PARTS:
            raise Refusal(f"{outer} has been through rfactor")
        self.nest.merge(*loops)

    def reorder(self, tensor: Tensor, *loops: str) -> None:
        self.nest.reorder([self._loop(tensor, name) for name in loops])

    def parallelize(self, tensor: Tensor, name: str, kind: str) -> None:
        loop, nest = self._loop(tensor, name), self.nest
        if kind == "device":
            return self._shard(loop)
        if loop.role not in _BINDABLE[one_of("the kind", kind, [*_BINDABLE, "device"])]:
            raise Refusal(f"{name} is {loop.role}, which cannot be bound to {kind}")
        if kind in ("bulk", "vector"):
            return self._copy_by(tensor, loop, kind)
        if loop.role is LoopRole.WHOLE and loop.root == nest.reduced:
            raise Refusal(f"{name} is reduced; split off its parts, and rfactor them")
        if loop.role is LoopRole.PARTS and (kind == "thread") != nest.is_row_kernel:
            raise Refusal("the parts of K go to a cluster's blocks, and those of a row to threads")
        if kind == "mma" and nest.is_row_kernel:
            raise Refusal("the function has no contraction")
        if nest.bindings.setdefault(loop, kind) != kind:
            raise Refusal(f"{name} is already bound to {nest.bindings[loop]}")

    def rfactor(self, tensor: Tensor, name: str) -> None:
        """All reductions share the nest, so each gets a tensor of partial results."""
        loop = self._loop(tensor, name)
        if not tensor.reduces or tensor.partial or tensor.is_partial:
            raise Refusal(f"{tensor.name} is not a reduction, or has been through rfactor")
        if loop.role is not LoopRole.PARTS:
            raise Refusal(
                f"{name} is {loop.role}; split off parts with inner=False, and name those"
            )
        for total in [other for other in self.graph.tensors.values() if other.reduces]:
            shape = (*total.shape, loop.extent)
            partial = replace(total, name=f"{total.name}_partial", shape=shape, is_partial=True)
            total.partial = self.graph.add(partial)
            total.formula, total.inputs = f"{partial.name}, reduced over {name}", [partial]

    def cache_after(self, tensor: Tensor, kind: str | None = None, hint: str | None = None) -> None:
        one_of("the kind", kind, (None, "tma", "ldmatrix", "plain"))
        if tensor.after:
            raise Refusal(f"{tensor.name} is already cached, in {tensor.after.name}")
        if tensor.is_parameter and self.graph.users(tensor):
            if not tensor.sides and kind in ("tma", "ldmatrix"):
                raise Refusal(f"{tensor.name} is read an element at a time, so its kind is 'plain'")
            if kind == "ldmatrix":
                return self.cache_after(self._cache_after(tensor, "tma", hint), kind)
            self._cache_after(tensor, kind or ("tma" if tensor.sides else "plain"), hint)
        elif self.is_in_shared_memory(tensor) and not tensor.is_stored:
            kind = one_of("the kind", kind or "ldmatrix", ("ldmatrix", "plain"))
            self._cache_after(tensor, kind, hint)
        else:
            raise Refusal(f"{tensor.name} is neither an input nor its copy in shared memory")

    def cache_before(
        self, tensor: Tensor, kind: str | None = None, hint: str | None = None
    ) -> None:
        one_of("the kind", kind, (None, "tma", "stmatrix", "plain"))
        if tensor.before:
            raise Refusal(f"{tensor.name} is already cached, in {tensor.before.name}")
        if tensor.by_block:
            raise Refusal(f"{tensor.name} has an element for each block, which threads store")
        if tensor.is_parameter and tensor.formula:
            if kind == "stmatrix":
                return self.cache_before(self._cache_before(tensor, "tma", hint), kind)
            self._cache_before(tensor, kind or "tma", hint)
        elif self.is_in_shared_memory(tensor) and tensor.is_stored:
            kind = one_of("the kind", kind or "stmatrix", ("stmatrix", "plain"))
            self._cache_before(tensor, kind, hint)
        else:
            raise Refusal(f"{tensor.name} is neither an output nor its copy in shared memory")

    def set_memory_type(self, tensor: Tensor, memory: str) -> None:
        one_of("the memory", memory, ("global", "shared", "local", "tensor"))
        if memory not in (homes := self._homes(tensor)):
            raise Refusal(f"{tensor.name} can only be in {' or '.join(homes)} memory")
        tensor.memory = memory

    def set_allocation_domain(self, tensor: Tensor, *axes: str) -> None:
        if sorted(axes, key=str) != sorted(tensor.axes):
            raise Refusal(f"it needs each of the axes {', '.join(tensor.axes)} once")
        is_sum = tensor.reduces == "k"
        may_turn = is_sum or (self.is_in_shared_memory(tensor) and not tensor.is_stored)
        if axes[: -2 if may_turn else None] != tensor.axes[: -2 if may_turn else None]:
            fixed = "batch axes come first" if may_turn else f"{tensor.name} lies as it must"
            raise Refusal(f"{fixed}: {', '.join(tensor.axes)}")
        tensor.layout = axes

    def swizzle(self, tensor: Tensor, rows: str, columns: str, size: int = 8) -> None:
        if not self.is_in_shared_memory(tensor) or tensor.is_stored:
            raise Refusal(f"{tensor.name} is not an input's copy in shared memory")
        roots = [x if x in tensor.axes else self._loop(tensor, x).root for x in (rows, columns)]
        if roots != list((tensor.layout or tensor.axes)[-2:]):
            lies = ", ".join((tensor.layout or tensor.axes)[-2:])
            raise Refusal(f"it needs a loop of the rows and then one of the columns: {lies}")
        tensor.swizzle = one_of("the size", size, (1, 2, 4, 8))

    def set_stages(self, tensor: Tensor, stages: int) -> None:
        if not (self.is_in_shared_memory(tensor) or tensor.reduces == "k"):
            raise Refusal(f"{tensor.name} is neither in shared memory nor a contraction's sum")
        tensor.stages = count("the stages", stages)

    def stream_k(self, tensor: Tensor, least_gain: int) -> None:
        if tensor.reduces != "k":
            raise Refusal(f"{tensor.name} is not a contraction's sum")
        self.nest.least_gain = count("the least gain", least_gain)

    def set_device_mesh(self, _: Tensor, devices: int) -> None:
        if self._number:
            raise Refusal("it must be the first step")
        self.devices = count("the number of devices", devices)

    def swizzle1d(self, tensor: Tensor, name: str, start: int | None = None) -> None:
        """`start` is where a rank's own part of the axis begins, in its own schedule."""
        loop = self._loop(tensor, name)
        if loop.role not in (LoopRole.WHOLE, LoopRole.TILES) or loop.root == self.nest.reduced:
            raise Refusal(f"{name} is no loop over the tiles of m or n")
        is_static = isinstance(self.nest.roots[loop.root].extent, int)
        if start is None and not (self.devices and is_static):
            raise Refusal(f"it needs a device mesh, and a static extent for {loop.root}")
        self.nest.starts[loop.root] = start or 0

    def _start(self, problem: Problem) -> None:
        self.problem, self.nest = problem, Nest.of(problem)
        self.graph = Graph(problem, self.nest)

    def _shard(self, loop: ScheduledLoop) -> None:
        if not self.devices or self._number != 1:
            raise Refusal("an axis goes to devices in the step just after set_device_mesh")
        func, self.placements = shard(self.problem, loop.root, self.devices)
        try:
            self._start(recognise(func))
        except Unsupported as reason:
            raise Refusal(f"a shard cannot be scheduled: {reason}") from None

    def _apply(self, step: Step) -> None:
        primitive = getattr(self, one_of("the primitive", step.primitive, _PRIMITIVES))
        tensor = self.graph.tensors[one_of("the tensor", step.tensor, list(self.graph.tensors))]
        try:
            inspect.signature(primitive).bind(tensor, *step.arguments)
        except TypeError as error:
            raise Refusal(error) from None
        primitive(tensor, *step.arguments)

    def _loop(self, tensor: Tensor, name: str) -> ScheduledLoop:
        loops = {loop.name: loop for loop in self.loops_of(tensor)}
        return loops[one_of(f"a loop of {tensor.name}", name, list(loops))]

    def _homes(self, tensor: Tensor) -> list[str]:
        if tensor.is_parameter:
            return ["global"]
        if not tensor.copies_a_parameter:
            return ["local", "tensor"] if self.is_for_the_mma(tensor) else ["local"]
        if tensor.kind != "plain" or self.is_for_the_mma(tensor):
            return ["shared"]
        if tensor.after or tensor.stages or tensor.swizzle or tensor.layout:
            return [tensor.memory or "local"]
        return ["local", "shared"] if tensor.sides else ["local"]

    def _copy_by(self, tensor: Tensor, loop: ScheduledLoop, kind: str) -> None:
        if not (tensor.copies_a_parameter and (tensor.sides or tensor.is_stored)):
            raise Refusal(f"{tensor.name} is not the cache of an operand or of an output")
        if kind == "vector" and (tensor.is_stored or loop.root != tensor.axes[-1]):
            raise Refusal(f"only an input's contiguous axis goes by vectors, and not {loop.name}")
        if tensor.memory == "local" or set(tensor.marks.values()) - {kind}:
            raise Refusal(f"{tensor.name} is in registers, or is already copied in another way")
        tensor.kind = "tma" if kind == "bulk" else kind
        tensor.marks[loop.root] = kind

    def _cache(self, tensor: Tensor, kind: str, hint: str | None, suffix: str) -> Tensor:
        one_of("the hint", hint, (None, "normal", "first", "last"))
        if kind.endswith("matrix") and tensor.dtype not in ("float16", "bfloat16"):
            raise Refusal(f"{kind} moves 16-bit floats, and {tensor.name} is {tensor.dtype}")
        name = f"{(tensor.copied or tensor).name}_{suffix if tensor.is_parameter else 'registers'}"
        cache = self.graph.add(Tensor(name, tensor.dtype, tensor.shape, tensor.axes))
        cache.copied, cache.kind, cache.hint = tensor, kind, hint
        return cache

    def _cache_after(self, tensor: Tensor, kind: str, hint: str | None) -> Tensor:
        users, cache = self.graph.users(tensor), self._cache(tensor, kind, hint, "in")
        for user in users:
            user.inputs = [cache if read is tensor else read for read in user.inputs]
        cache.formula, cache.inputs = f"a copy of {tensor.name}", [tensor]
        cache.sides, tensor.after = tensor.sides, cache
        return cache

    def _cache_before(self, tensor: Tensor, kind: str, hint: str | None) -> Tensor:
        tensor.before = cache = self._cache(tensor, kind, hint, "out")
        cache.formula, cache.inputs = tensor.formula, tensor.inputs
        tensor.formula, tensor.inputs = f"a copy of {cache.name}", [cache]
        return cache
