"""Updates a parameter in place where a function changes only a part of it, as of a cache.

    new = call_tir(scatter, cache, rows)              scatter_in_place(rows, cache)
    y = attention(q, new)                     ->      y = attention(q, cache)
    overwrite(new, cache)

A frontend writes the left, which is right in any pipeline. The scatter is any function that copies
an argument to its result, and then changes that. It stays as it is if the old tensor is read later.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import IRModule, ir, relax, tirx
from tvm_ffi import structural_equal

from ..fallback.loops import to_plain_loops
from ..fallback.syntax import perfect_nest
from ..fallback.temporaries import inline_temporaries
from ..ir import collect, proves, seq, statements, variables
from .fusion import OPAQUE
from .graphs import bindings, graphs, is_call, is_tensor
from .inlining import joined, joined_name
from .ops.definition import dtype_of, is_one
from .steps import Flow, Step, calling, is_plain, step_of, with_flows_edited

_MOST_JOINED = 32  # updates of one function
_KERNELS = "call_tir", "call_dps_packed"  # Their results have memory of their own.


def with_updates_fed(mod: IRModule) -> IRModule:
    """Let each partial update compute its indices, and the elementwise steps that only it reads."""
    overwrites = (_overwrite_of(x, mod) for x in bindings(mod))
    targets = {x.arguments[0]: x.results[0] for x in overwrites if x}

    def edit(builder: relax.BlockBuilder, flow: Flow) -> None:
        for step in reversed(flow.steps):
            if (
                step in flow.place
                and step.results[0] in targets
                and (old := updated_by(step)) is not None
            ):
                targets[old] = targets[step.results[0]]
                _feed(builder, flow, step, targets[old])
                for reader in (x for x in flow.readers(old) if x.func and updated_by(x) is None):
                    _keep_apart(builder, flow, reader)

    return with_flows_edited(mod, edit) if targets else mod


def _keep_apart(builder: relax.BlockBuilder, flow: Flow, step: Step) -> None:
    """TVM's fusion could move a read of the old tensor into a function that follows its update."""
    func = step.func.with_attr("op_pattern", OPAQUE)
    flow.replace([step], calling(builder, func, step.name, step.arguments, step.results))


def _feed(builder: relax.BlockBuilder, flow: Flow, update: Step, target: ir.Var) -> None:
    def may_take(step: Step) -> bool:
        is_map = step.func and not step.results[1:] and _store_of(_nests(step.func)) is not None
        if not is_map or not {target, updated_by(update)}.isdisjoint([*step.reads, *step.results]):
            return False
        is_index = dtype_of(step.results[0]) in ("int32", "int64")
        return is_index or flow.serves_only(step, steps)

    steps = [update]
    while more := list(filter(may_take, flow.before(steps))):
        steps += more
    func, arguments = joined(steps := flow.ordered(steps), update.results)
    func = to_plain_loops(func)
    func = func.with_body(inline_temporaries(func.body, set())).with_attr("op_pattern", OPAQUE)
    if not collect(func.body, tirx.AllocBuffer):
        flow.replace([update], calling(builder, func, update.name, arguments, update.results))


def with_updates_in_place(mod: IRModule) -> IRModule:
    """The module has no dataflow blocks, and the order of its calls is final."""
    builder = relax.BlockBuilder(mod.clone())
    for name, func in graphs(mod).items():
        given = [x for block in func.body.blocks for x in block.bindings]
        if any(_overwrite_of(x, mod) for x in given):
            block = relax.BindingBlock(list(_Updater(builder, mod, given, func).bindings()))
            body = builder.normalize(relax.SeqExpr([block], func.body.body))
            edited = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
            builder.update_func(name, edited)
    return builder.get()


class _Updater:
    """Turns one function's partial updates into writes, and joins writes that are neighbours."""

    def __init__(
        self,
        builder: relax.BlockBuilder,
        mod: IRModule,
        given: list[relax.Binding],
        func: relax.Function,
    ) -> None:
        self.builder, self.mod, self.given = builder, mod, given
        self.places = {x.var: at for at, x in enumerate(given)}
        self.holders = defaultdict[ir.Var, set[ir.Var]](set)  # whose memory each may look into
        self.reads = defaultdict[ir.Var, list[int]](list)
        for at, binding in enumerate(given):
            held = self._memory_of(binding.value)
            for x in held:
                self.reads[x].append(at)
            if not any(is_call(binding.value, x) for x in _KERNELS):
                self.holders[binding.var] = held
        self.returned = self._memory_of(func.body.body)
        self.writes: dict[int, Step | None] = {}  # by the places of the bindings that they replace
        for at, binding in enumerate(given):
            if overwrite := _overwrite_of(binding, mod):
                chain = overwrite.results[0] in set(func.params) and self._chain(overwrite, at)
                self.writes |= {at: None, **chain} if chain else {at: overwrite}

    def _memory_of(self, value: object) -> set[ir.Var]:
        return {y for x in variables(value) for y in (x, *self.holders.get(x, ()))}

    def _chain(self, overwrite: Step, end: int) -> dict[int, Step]:
        """The writes that take the target to its new value, if each ends the life of the last."""
        (value,), (target,), writes = overwrite.arguments, overwrite.results, {}
        while not value.same_as(target):
            if (at := self.places.get(value)) is None or value in self.returned:
                return {}
            step = step_of(self.given[at], [], self.mod)
            if (old := updated_by(step)) is None or old in self.returned:
                return {}
            others = [x for x in step.arguments if not x.same_as(old)]
            is_read_late = any(at < x != end for x in self.reads[old])
            if is_read_late or old in self._memory_of(others):
                return {}
            func = _without_copy(step.func)
            writes[at], value = replace(step, func=func, arguments=others, results=[target]), old
        return writes

    def bindings(self) -> Iterator[relax.Binding]:
        """A write waits for the next for as long as nothing between them needs its tensor."""
        waiting: list[Step] = []
        for at, binding in enumerate(self.given):
            write = self.writes.get(at)
            if at in self.writes and not write:
                continue
            if waiting and not self._may_wait(waiting, binding, write):
                yield from self._launched(waiting)
                waiting = []
            if write:
                waiting.append(write)
            else:
                yield binding
        yield from self._launched(waiting) if waiting else ()

    def _may_wait(self, waiting: list[Step], binding: relax.Binding, write: Step | None) -> bool:
        changed = {y for x in waiting for y in (*x.results, x.bindings[0].var)}
        if not changed.isdisjoint(self._memory_of(binding.value)):
            return False
        if not write:
            return isinstance(binding.value, ir.Var | ir.TupleGetItem) or any(
                is_call(binding.value, x) for x in (*_KERNELS, "reshape")
            )
        read = self._memory_of([list(x.arguments) for x in waiting])
        is_alike = _is_overwrite(write) == _is_overwrite(waiting[0])
        return is_alike and len(waiting) < _MOST_JOINED and read.isdisjoint(self._names(write))

    def _names(self, write: Step) -> set[ir.Var]:
        """The variables that the tensor which it writes has had."""
        same = (x for x in self.writes.values() if x and x.results[0].same_as(write.results[0]))
        return {*write.results, *(x.bindings[0].var for x in same)}

    def _launched(self, writes: list[Step]) -> Iterator[relax.Binding]:
        targets = [x.results[0] for x in writes]
        func, arguments = joined(writes, targets)
        name = self.builder.add_func(func, joined_name(writes))
        call = self.builder.normalize(relax.Call(name, [*arguments, *targets]))
        yield relax.VarBinding(relax.Var("written", call.ty), call)
        for write in (x for x in writes if not _is_overwrite(x)):
            yield relax.VarBinding(write.bindings[0].var, write.results[0])


def _is_overwrite(write: Step) -> bool:
    return not is_call(write.bindings[0].value, "call_tir")


def _overwrite_of(binding: relax.Binding, mod: IRModule) -> Step | None:
    """The binding as a step, if it calls a function that copies one tensor into another."""
    call = binding.value
    if not (
        isinstance(call, ir.Call) and isinstance(call.op, ir.GlobalVar) and len(call.args) == 2
    ):
        return None
    if not (is_plain(func := mod[call.op]) and all(map(is_tensor, call.args))):
        return None
    first, *others = _nests(func)
    is_copy = not others and _copied_by(first, func.params[1]) is not None
    return (
        Step([binding], call.args[1:], func, call.args[:1], call.op.name_hint) if is_copy else None
    )


def updated_by(step: Step) -> ir.Expr | None:
    """The argument that a step copies to its result, before loops that do not read it again."""
    if not step.func or step.results[1:] or len(nests := _nests(step.func)) < 2:
        return None
    source = _copied_by(nests[0], step.func.params[-1])
    if source is None or source in variables(nests[1:]):
        return None
    pairs = list(zip(step.func.params, step.arguments, strict=False))
    old = next((x for param, x in pairs if param.same_as(source)), None)
    return old if old is not None and sum(x.same_as(old) for _, x in pairs) == 1 else None


def _without_copy(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A partial update of its last parameter, which no longer takes the tensor that it copied."""
    copy, *others = statements((func := to_plain_loops(func)).body)
    source = _copied_by(copy, func.params[-1])
    return tirx.PrimFunc([x for x in func.params if not x.same_as(source)], seq(others))


def _nests(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    return statements(to_plain_loops(func).body)


def _store_of(nests: Sequence[tirx.Stmt]) -> tirx.BufferStore | None:
    """The one store of the nests, if it sets each element of its tensor once."""
    loops, store = perfect_nest(seq(nests))
    if not isinstance(store, tirx.BufferStore) or store.buffer in variables(store.value):
        return None
    extents = {x.loop_var: x.extent for x in loops if not is_one(x.extent)}
    axes = [x for x in zip(store.indices, store.buffer.shape, strict=True) if not is_one(x[1])]
    is_whole = all(x in extents and proves(extents[x] == size) for x, size in axes)
    return store if is_whole and len({x for x, _ in axes}) == len(axes) == len(extents) else None


def _copied_by(nest: tirx.Stmt, target: tirx.Buffer) -> tirx.Buffer | None:
    store = _store_of([nest])
    if store is None or not isinstance(store.value, ir.TensorLoad):
        return None
    source = store.value.source
    if not structural_equal(list(source.shape), list(store.buffer.shape)):
        return None
    axes = zip(store.indices, store.value.indices, source.shape, strict=True)
    is_same = all(is_one(size) or structural_equal(a, b) for a, b, size in axes)
    return source if is_same and store.buffer.same_as(target) else None
