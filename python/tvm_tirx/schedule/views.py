"""What a user holds: a schedule, and views of its tensors, axes and expressions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from numbers import Integral
from typing import Any, Self

from tvm import tirx

from ..backend.cuda import hardware
from ..backend.cuda.warps import has_tensor_memory
from ..errors import DescriptorError, ScheduleError, Unsupported
from ..plan import PLAN_ATTRIBUTE, SCHEDULE_ATTRIBUTE, Plan, requested_fields
from ..planner.variants import plan_variants
from ..problem import recognise_any
from ..problem.problem import as_text
from ..target import TargetLike, architecture
from .automatic import steps_of
from .loops import WITHIN_TILE, Extent, LoopRole, divided
from .mesh import Placement
from .resolve import check, resolve
from .state import State
from .steps import Step, from_json, refused, to_json
from .tensors import Tensor

type AxisLike = Axis | str | int

_EITHER_ARCH = "sm_90a", "sm_100a"
_BEYOND_STEPS = "prefetch_descriptors", "dependent_launch"


class Schedule:
    """Steps that steer a function's kernel. Each is checked at once, and undone if it is refused.

    Without a `target`, a step need only be legal on Hopper or on Blackwell, and a build checks
    the rest.
    """

    def __init__(self, func: tirx.PrimFunc, target: TargetLike | None = None) -> None:
        if not isinstance(func, tirx.PrimFunc):
            raise TypeError(f"a schedule is of one PrimFunc, not of a {type(func).__name__}")
        self._archs = _EITHER_ARCH if target is None else (architecture(target),)
        try:
            for arch in self._archs:
                hardware.limits(arch)
            self._problem = recognise_any(func.without_attr(SCHEDULE_ATTRIBUTE))
            self._state, self._steps = State(self._problem), tuple[Step, ...]()
        except (DescriptorError, Unsupported) as reason:
            raise ScheduleError(f"the function cannot be scheduled: {reason}") from None
        self.replay(str(func.attrs[SCHEDULE_ATTRIBUTE]) if SCHEDULE_ATTRIBUTE in func.attrs else ())

    @classmethod
    def automatic(cls, func: tirx.PrimFunc, target: TargetLike) -> Self:
        """The compiler's own choice for large sizes, as steps to print and edit."""
        kept = {name: x for name, x in requested_fields(func).items() if name in _BEYOND_STEPS}
        func = func.without_attr(SCHEDULE_ATTRIBUTE).without_attr(PLAN_ATTRIBUTE)
        schedule = cls(func.with_attr(PLAN_ATTRIBUTE, kept) if kept else func, target)
        plan, problem = schedule.plan(target), schedule._problem
        if problem.contractions:  # A symbolic size has several kernels, chosen together.
            variants = plan_variants(problem, architecture(target))
            plan = [variant.plan for variant in variants if not variant.is_spare][-1]
        return schedule.replay(steps_of(problem, plan))

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._steps

    @property
    def tensors(self) -> list["TensorView"]:
        return [self[name] for name in self._state.graph.tensors]

    @property
    def func(self) -> tirx.PrimFunc:
        """The function with this schedule, to build, explain or simulate."""
        return self._problem.func.with_attr(SCHEDULE_ATTRIBUTE, self.to_json())

    @property
    def placements(self) -> dict[str, Placement]:
        """How each tensor parameter lies on the device mesh."""
        names = [name for name, tensor in self._state.graph.tensors.items() if tensor.is_parameter]
        whole = [Placement("replicated")] * len(names)
        return dict(zip(names, self._state.placements or whole, strict=True))

    def for_rank(self, rank: int) -> tirx.PrimFunc:
        """The function that one device of the mesh builds, and calls on its own shards."""
        state = self._state
        if not 0 <= rank < state.devices:
            raise ScheduleError(f"there is no rank {rank} in a mesh of {state.devices} devices")

        def local(step: Step) -> Step:
            if step.primitive != "swizzle1d":
                return step
            name = str(step.arguments[0])
            start = state.nest.roots[name[0]].extent * rank // state.devices
            return replace(step, arguments=(name, start))

        steps = map(local, self._steps[2 if state.placements else 1 :])
        return state.problem.func.with_attr(SCHEDULE_ATTRIBUTE, to_json(list(steps)))

    def plan(self, target: TargetLike) -> Plan:
        return resolve(self._problem, self._steps, architecture(target))[1]

    def to_json(self) -> str:
        return to_json(self._steps)

    def replay(self, steps: Iterable[Step] | str) -> Self:
        """Append steps, or those of a stored schedule."""
        steps = (*self._steps, *(from_json(steps) if isinstance(steps, str) else steps))
        check(self._problem, steps, self._archs, known=len(self._steps))
        self._state, self._steps = State(self._problem, steps), steps
        return self

    def __getitem__(self, name: str) -> "TensorView":
        if name not in (known := self._state.graph.tensors):
            raise ScheduleError(f"there is no tensor {name!r}; there are {', '.join(known)}")
        return TensorView(self, name)

    def __repr__(self) -> str:
        return "\n".join(map(str, self._steps)) or "# no steps"


@dataclass(frozen=True, repr=False)
class Axis:
    """A loop or a dimension, as it was when it was asked for."""

    tensor: "TensorView" = field(compare=False)
    name: str
    extent: Extent = field(compare=False)
    is_reduction: bool = False
    parallel_type: str | None = None

    def parallelize(self, kind: str) -> None:
        self.tensor.parallelize(self, kind)

    def __repr__(self) -> str:
        extent = self.extent if isinstance(self.extent, int) else as_text(self.extent)
        binding = f" @{self.parallel_type}" if self.parallel_type else ""
        return f"{'reduce ' * self.is_reduction}{self.name}: {extent}{binding}"


@dataclass(frozen=True, repr=False)
class Expression:
    formula: str
    inputs: tuple["TensorView", ...]
    outputs: tuple["TensorView", ...]

    def __repr__(self) -> str:
        return f"{self.outputs[0].name} = {self.formula}"


@dataclass(frozen=True, repr=False)
class TensorView:
    """All tensors share the kernel's loops, so a transform of one's applies to the others' too.

    An axis is given as an `Axis`, by its name, or by its place in the loop domain.
    """

    schedule: Schedule
    name: str

    @property
    def shape(self) -> tuple[Extent, ...]:
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    def size(self, dimension: int | None = None) -> Extent:
        """Of one dimension, or else the number of elements."""
        return prod(self.shape) if dimension is None else self.shape[dimension]

    @property
    def definition(self) -> Expression | None:
        inputs = tuple(self.schedule[tensor.name] for tensor in self._tensor.inputs)
        return Expression(self._tensor.formula, inputs, (self,)) if self._tensor.formula else None

    @property
    def uses(self) -> list[Expression]:
        users = (self.schedule[user.name] for user in self._state.graph.users(self._tensor))
        return [user.definition for user in users if user.definition]

    @property
    def memory_type(self) -> str:
        tensor, state = self._tensor, self._state
        if tensor.is_parameter or state.is_in_shared_memory(tensor):
            return "global" if tensor.is_parameter else "shared"
        if tensor.memory or not state.is_for_the_mma(tensor):
            return tensor.memory or "local"
        homes = ("tensor" if has_tensor_memory(arch) else "local" for arch in self.schedule._archs)
        return " or ".join(homes)

    @property
    def root_domain(self) -> list[Axis]:
        """A parameter's dimensions as declared. For another tensor, its axes before rfactor."""
        if self._tensor.is_parameter:
            return [Axis(self, f"dim{i}", extent) for i, extent in enumerate(self.shape)]
        return self._problem_axes

    @property
    def logical_domain(self) -> list[Axis]:
        """The problem's axes that it has. After rfactor, the parts are one of them."""
        tensor, roots = self._tensor, self._problem_axes
        if not (tensor.partial or tensor.is_partial):
            return roots
        kept = [axis for axis in roots if not axis.is_reduction]
        (parts,) = self._state.nest.having(LoopRole.PARTS)
        rest = Axis(self, tensor.reduces, divided(roots[-1].extent, parts.extent), True)
        kept.append(Axis(self, parts.name, parts.extent, not tensor.is_partial))
        return [*kept, rest] if tensor.is_partial else kept

    @property
    def loop_domain(self) -> list[Axis]:
        tensor, axes = self._tensor, []
        for loop in self._state.loops_of(tensor):
            is_kept = tensor.is_partial and loop.role is LoopRole.PARTS
            is_reduction = loop.root == tensor.reduces != "" and not is_kept
            marks = tensor.marks if loop.role in (*WITHIN_TILE, LoopRole.WHOLE) else {}
            binding = marks.get(loop.root) or self._state.nest.bindings.get(loop)
            axes.append(Axis(self, loop.name, loop.extent, is_reduction, binding))
        return axes

    @property
    def allocation_domain(self) -> list[Axis]:
        """Its axes in the order of its memory, the contiguous one last."""
        return self._roots(self._tensor.layout or self._tensor.axes)

    def axis(self, which: int | str) -> Axis:
        loops = self.loop_domain
        for place, axis in enumerate(loops):
            if which in (place, place - len(loops), axis.name):
                return axis
        raise ScheduleError(f"{self.name} has no axis {which!r}; its loops are {loops}")

    def split(self, axis: AxisLike, factor: int, inner: bool = True) -> tuple[Axis, Axis]:
        """`factor` is the extent of the inner loop, or else of the outer one. Returns the two."""
        name = self._name(axis)
        self._step("split", name, factor, *([] if inner is True else [inner]))
        return self.axis(f"{name}o"), self.axis(f"{name}i")

    def merge(self, outer: AxisLike, inner: AxisLike | None = None) -> Axis:
        """Without `inner`, the loop that follows `outer`."""
        before, name = [axis.name for axis in self.loop_domain], self._name(outer)
        following = before.index(name) + 1 if name in before else None
        self._step("merge", name, self._name(following if inner is None else inner))
        return next(axis for axis in self.loop_domain if axis.name not in before)

    def reorder(self, *axes: AxisLike | Sequence[AxisLike] | Mapping[int, int]) -> None:
        """The given loops take one another's places. A mapping moves old places to new ones."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], list | tuple | dict) else axes
        if isinstance(order, dict):
            moved = {self._name(new): self._name(old) for old, new in order.items()}
            rest = (axis.name for axis in self.loop_domain if axis.name not in moved.values())
            unknown = [new for new in moved if not isinstance(new, str)]
            order = unknown or [moved.get(x.name) or next(rest, None) for x in self.loop_domain]
        self._step("reorder", *map(self._name, order))

    def parallelize(self, axis: AxisLike, kind: str) -> None:
        self._step("parallelize", self._name(axis), kind)

    def rfactor(self, axis: AxisLike) -> "TensorView":
        """Reduce each of the parts that `axis` counts by itself. Returns the partial results."""
        self._step("rfactor", self._name(axis))
        assert self._tensor.partial
        return self.schedule[self._tensor.partial.name]

    def stream_k(self, least_gain: int = 1) -> None:
        """Divide the last wave's tiles along K among all clusters, if that saves so many steps."""
        self._step("stream_k", least_gain)

    def cache_after(self, kind: str | None = None, hint: str | None = None) -> "TensorView":
        """Returns the copy that its readers then read."""
        self._step("cache_after", *_given(kind, hint))
        return self.schedule.tensors[-1]

    def cache_before(self, kind: str | None = None, hint: str | None = None) -> "TensorView":
        """Returns the tensor that is then computed, and copied to this one."""
        self._step("cache_before", *_given(kind, hint))
        return self.schedule.tensors[-1]

    def set_memory_type(self, memory: str) -> None:
        self._step("set_memory_type", memory)

    def set_allocation_domain(self, *axes: Axis | str | Sequence[Axis | str]) -> None:
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], list | tuple) else axes
        self._step("set_allocation_domain", *map(self._name, order))

    def swizzle(self, rows: AxisLike, columns: AxisLike, size: int = 8) -> None:
        """XOR the row into the column, in runs of `size` pieces of 16 bytes. 1 is no swizzle."""
        self._step("swizzle", self._name(rows), self._name(columns), size)

    def set_device_mesh(self, mesh: Any) -> None:
        """A number of devices, a list of them, or PyTorch's `DeviceMesh` with one dimension."""
        devices = len(mesh) if isinstance(mesh, Sequence) else mesh
        self._step("set_device_mesh", mesh.size() if getattr(mesh, "ndim", 0) == 1 else devices)

    def swizzle1d(self, axis: AxisLike) -> None:
        """Each rank starts on its own part of the axis, which is the first that it has."""
        self._step("swizzle1d", self._name(axis))

    def set_stages(self, stages: int) -> None:
        self._step("set_stages", stages)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype} in {self.memory_type} memory, {self.loop_domain}"

    @property
    def _state(self) -> State:
        return self.schedule._state

    @property
    def _tensor(self) -> Tensor:
        return self._state.graph.tensors[self.name]

    @property
    def _problem_axes(self) -> list[Axis]:
        own = *self._tensor.axes, self._tensor.reduces
        return self._roots(root for root in self._state.nest.roots if root in own)

    def _roots(self, names: Iterable[str]) -> list[Axis]:
        roots = self._state.nest.roots
        return [Axis(self, x, roots[x].extent, x == self._tensor.reduces) for x in names]

    def _name(self, axis: Any) -> Any:
        """A place that it does not have stays a number, for the step to refuse."""
        loops = self.loop_domain
        if isinstance(axis, Integral) and -len(loops) <= int(axis) < len(loops):
            return loops[int(axis)].name
        return axis.name if isinstance(axis, Axis) else axis

    def _step(self, primitive: str, *arguments: Any) -> None:
        whole = Integral | tirx.IntImm
        values = [int(x) if isinstance(x, whole) and type(x) is not bool else x for x in arguments]
        step = Step(self.name, primitive, tuple(values))
        if not all(isinstance(value, str | int | None) for value in values):
            raise refused(len(self.schedule.steps), step, "it takes only names and integers")
        self.schedule.replay([step])


def _given(kind: str | None, hint: str | None) -> list[str | None]:
    return [kind, hint] if hint is not None else [kind] if kind is not None else []
