"""A block of Relax bindings as a graph of steps, which passes join and then write back in order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import tvm_ffi
from tvm import IRModule, ir, relax, tirx

from ..ir import collect, variables
from .graphs import graphs, is_call, is_tensor

_PLAIN_ATTRIBUTES = {"op_pattern", "s_tir", "tirx.noalias"}  # Any other is a wish of its author's.


@dataclass(frozen=True, eq=False)
class Step:
    """Bindings that run together. If they call a plain `func`, that writes the `results`."""

    bindings: Sequence[relax.Binding]
    results: Sequence[ir.Var]
    func: tirx.PrimFunc = None
    arguments: Sequence[ir.Expr] = ()
    name: str = ""

    @cached_property
    def reads(self) -> list[ir.Var]:
        """The variables that it needs, with those of sizes."""
        own = {x.var for x in self.bindings}
        needed = collect([[x.value, x.var.ty] for x in self.bindings], ir.Var)
        return [x for x in dict.fromkeys(needed) if x not in own]


def is_plain(func: ir.BaseFunc) -> bool:
    """Whether it is loops alone on dense tensors, and so may be written into another function."""
    if not (isinstance(func, tirx.PrimFunc) and _PLAIN_ATTRIBUTES.issuperset(func.attrs.keys())):
        return False
    return not any(x.strides for x in func.params if tirx.is_buffer_var(x))


def calling(
    builder: relax.BlockBuilder,
    func: tirx.PrimFunc,
    name: str,
    arguments: Sequence[ir.Expr],
    results: Sequence[ir.Var],
) -> Step:
    """A step that defines the `results` by `func`, which the builder's module gains."""
    types = [x.ty for x in results]
    call = builder.normalize(relax.call_tir(builder.add_func(func, name), arguments, types))
    whole = relax.DataflowVar("results", call.ty) if results[1:] else results[0]
    items = enumerate(results if results[1:] else ())
    taken = [relax.VarBinding(x, builder.normalize(relax.TupleGetItem(whole, i))) for i, x in items]
    return Step([relax.VarBinding(whole, call), *taken], results, func, arguments, name)


class Flow:
    """The steps of one dataflow block. A step's `place` is that of the last binding it replaces."""

    def __init__(self, block: relax.DataflowBlock, mod: IRModule) -> None:
        self.place: dict[Step, int] = {}
        self._makers: dict[ir.Var, Step] = {}
        self._readers: dict[ir.Var, dict[Step, None]] = defaultdict(dict)
        users, taken, seen = defaultdict(list), set[ir.Var](), set[ir.Var]()
        for binding in block.bindings:
            for var in variables(binding.value):
                users[var].append(binding)
        for place, binding in enumerate(block.bindings):
            if binding.var not in taken:
                self._add(step := step_of(binding, users[binding.var], mod), place)
                taken.update(x.var for x in step.bindings)
                if isinstance(binding, relax.MatchCast):  # It defines the sizes that are new.
                    sizes = variables(binding.ty) - seen - variables(binding.value)
                    self._makers |= dict.fromkeys(sizes, step)
                seen.update(step.reads)

    @property
    def steps(self) -> list[Step]:
        return sorted(self.place, key=self.place.__getitem__)

    def maker(self, x: ir.Expr) -> Step | None:
        return self._makers.get(x)

    def readers(self, x: ir.Expr) -> list[Step]:
        return sorted(self._readers.get(x, ()), key=self.place.__getitem__)

    def before(self, steps: Sequence[Step]) -> list[Step]:
        """The others whose results they read."""
        makers = (self.maker(x) for step in steps for x in step.reads)
        return [x for x in dict.fromkeys(makers) if x and x not in steps]

    def is_needed(self, x: ir.Var, outside: Sequence[Step]) -> bool:
        """Whether anything but these steps reads it."""
        return not isinstance(x, relax.DataflowVar) or any(
            reader not in outside for reader in self._readers.get(x, ())
        )

    def serves_only(self, step: Step, readers: Sequence[Step]) -> bool:
        return not any(self.is_needed(x, readers) for x in step.results)

    def has_detour(self, steps: Sequence[Step]) -> bool:
        """Whether a path leaves the steps and comes back, so that they cannot run as one."""
        todo = self.before(steps)
        seen = set(todo)
        while todo:
            for earlier in self.before([todo.pop()]):
                if earlier in steps:
                    return True
                if earlier not in seen:
                    seen.add(earlier)
                    todo.append(earlier)
        return False

    def replace(self, old: Sequence[Step], *new: Step) -> None:
        place = max(self.place.pop(step) for step in old)
        for step in old:
            for x in step.reads:
                del self._readers[x][step]
            for binding in step.bindings:
                del self._makers[binding.var]
        for step in new:
            self._add(step, place)

    def ordered(self, steps: Iterable[Step]) -> list[Step]:
        """Each after those that it reads, and otherwise by their places."""
        listed = sorted(steps, key=self.place.__getitem__)
        numbers = {step: number for number, step in enumerate(listed)}
        waits = [{numbers[x] for x in self.before([step]) if x in numbers} for step in listed]
        later = defaultdict(list)
        for number, earlier in enumerate(waits):
            for x in earlier:
                later[x].append(number)
        ready, done = [number for number, earlier in enumerate(waits) if not earlier], []
        while ready:
            done.append(listed[first := heapq.heappop(ready)])
            for number in later[first]:
                waits[number].remove(first)
                if not waits[number]:
                    heapq.heappush(ready, number)
        assert len(done) == len(listed), "Steps were joined around a detour."
        return done

    def _add(self, step: Step, place: int) -> None:
        self.place[step] = place
        self._makers |= {x.var: step for x in step.bindings}
        for x in step.reads:
            self._readers[x][step] = None


def step_of(binding: relax.Binding, users: list[relax.Binding], mod: IRModule) -> Step:
    """A call of several results is one step with the bindings that take them."""
    var, call = binding.var, binding.value
    other = Step([binding], [var])
    if not (isinstance(binding, relax.VarBinding) and is_call(call, "call_tir")):
        return other
    name, arguments, results = call.args[0], list(call.args[1].fields), [var]
    if isinstance(var.ty, ir.TupleType):
        takers = (x for x in users if isinstance(x, relax.VarBinding))
        items = {x.value.index: x.var for x in takers if isinstance(x.value, ir.TupleGetItem)}
        if len(items) < len(users) or not isinstance(var, relax.DataflowVar):
            return other
        fields = enumerate(var.ty.fields)
        results = [items[i] if i in items else relax.DataflowVar("unused", ty) for i, ty in fields]
    else:
        users = []
    is_known = all(is_tensor(x) or ir.is_prim_expr(x) for x in (*arguments, *results))
    if not (is_known and is_plain(mod[name])):
        return other
    return Step([binding, *users], results, mod[name], arguments, name.name_hint)


def with_flows_edited(mod: IRModule, edit: Callable[[relax.BlockBuilder, Flow], None]) -> IRModule:
    """The module with each dataflow block as `edit` leaves its flow."""
    builder = relax.BlockBuilder(mod.clone())

    def edited(block: relax.DataflowBlock) -> relax.DataflowBlock:
        edit(builder, flow := Flow(block, mod))
        return relax.DataflowBlock([x for step in flow.ordered(flow.place) for x in step.bindings])

    for name, func in graphs(mod).items():
        builder.update_func(name, tvm_ffi.structural_map(func, (relax.DataflowBlock, edited)))
    return builder.get()
