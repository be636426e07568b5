"""Runs a Relax function of scalars on tiles, with each of its kernels as elementwise steps.

A tensor with axes is never made. It is a function from an index to an element, which is computed
where it is read. A reduction over such a tensor is a loop over its terms.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import tvm_ffi
from tvm import IRModule, ir, relax, s_tir, tirx

from ...ir import collect, dtype_of, op_name, substitute
from ...ir.scalars import MOST_COPIED_NODES
from ...relax.ops.definition import is_one
from ...tile import Tile
from ...tile.source import repeated
from ...tile.storage import copied, overwrite, stored
from ...tile.values import converted, mapped
from ..importing.scalars import unravel
from .integers import Ranges, is_integer

type Element = Callable[[Sequence[ir.Expr]], ir.Expr]
type Lazy = tuple[Sequence[ir.Expr], Element]  # a tensor's shape and its elements

_LAST_INDEX = 2**31 - 1


def check_kernels(module: IRModule) -> None:
    """Refuses any kernel but a map, and a reduction to one value."""
    functions = ((x, f) for x, f in module.functions_items() if isinstance(f, tirx.PrimFunc))
    for name, block in ((x.name_hint, block) for x, f in functions for block in _blocks(f)):
        is_store = isinstance(block.body, tirx.BufferStore)
        if not (is_store and all(isinstance(x, ir.Var | tirx.IntImm) for x in block.body.indices)):
            raise NotImplementedError(f"a mod must be elementwise or reduce, but it has {name}")
        if _summed(block) and not all(map(is_one, block.body.buffer.shape)):
            raise NotImplementedError(f"a mod must reduce to one value, but its {name} has more")


def interpret(module: IRModule, *arguments: Any) -> Tile:
    """Each argument is a tensor, the scores, or positions, which are not negative."""
    return _Interpreter(module).run(arguments)


class _Interpreter:
    def __init__(self, module: IRModule) -> None:
        self.module, self.tiles, self.ranges = module, dict[ir.Var, Tile](), Ranges()
        self.tensors: dict[ir.Var, Lazy] = {}

    def run(self, arguments: Sequence[Any]) -> Tile:
        main = self.module["main"]
        for param, x in zip(main.params, arguments, strict=True):
            if tirx.is_buffer_var(x):
                self.tensors[param] = x.shape, partial(_clamped, x)
                self.ranges |= {n: (1, _LAST_INDEX) for n in x.shape if isinstance(n, ir.Var)}
            else:
                name = self._named(converted(x, str(param.ty.dtype)))
                self.tensors[param] = (), _scalar(name)
                self.ranges |= {name: (0, _LAST_INDEX)} if is_integer(name) else {}
        for binding in (x for block in main.body.blocks for x in block.bindings):
            if isinstance(binding.var.ty, relax.TensorType):
                self.tensors[binding.var] = self._tensor(binding.value)
        return self._tile(self._tensor(main.body.body)[1](()))

    def _tensor(self, value: ir.Expr) -> Lazy:
        if isinstance(value, ir.Var):
            return self.tensors[value]
        if op_name(value) != "relax.call_tir":
            if not isinstance(value, ir.GenericConst) or value.ty.ndim:
                raise NotImplementedError(
                    f"a mod must be elementwise or reduce, but it has {value}"
                )
            return (), _scalar(tirx.const(value.value.numpy().item(), str(value.ty.dtype)))
        func, operands = self.module[value.args[0]], map(self._tensor, value.args[1].fields)
        known = dict(zip(func.params[:-1], operands, strict=True))
        sizes = {
            own: tirx.Cast(own.ty, size) if isinstance(size, ir.Expr) else size
            for param, (shape, _) in known.items()
            for own, size in zip(param.shape, shape, strict=True)
            if isinstance(own, ir.Var)
        }
        for block in _blocks(func):
            element: Element = partial(self._element, block, sizes, known)
            result = block.body.buffer
            shape = substitute(list(result.shape), sizes)
            if all(map(is_one, shape)):
                element = _scalar(self._step(element([tirx.const(0)] * len(shape))))
            known[result] = shape, element
        return known[func.params[-1]]

    def _element(self, block: s_tir.SBlock, sizes: Any, tensors: Any, at: Any) -> ir.Expr:
        """What a block leaves at an index."""
        store, summed = block.body, _summed(block)
        pairs = zip(store.indices, at, strict=True)
        values = sizes | {
            axis: tirx.Cast(axis.ty, x) for axis, x in pairs if isinstance(axis, ir.Var)
        }
        if not summed:
            return _inlined(store.value, values, tensors)
        term, total = ir.Var("term", "int32"), ir.Var("total", dtype_of(store.value))
        at = unravel(term, list(summed.values()))
        values |= {axis: tirx.Cast(axis.ty, x) for axis, x in zip(summed, at, strict=True)}
        so_far = {store.buffer: (store.buffer.shape, _scalar(total))}
        self.ranges[term] = 0, prod(summed.values()) - 1
        value = self.ranges.narrowed(_inlined(store.value, values, tensors | so_far))
        return self._reduced(value, block.init.value, term, total)

    def _reduced(self, value: ir.Expr, start: ir.Expr, term: ir.Var, total: ir.Var) -> ir.Var:
        """Emits a loop in which, for each `term`, the `total` becomes the `value`."""
        operands = {x: stored(self.tiles[x]) for x in self._names(value)}
        self.tiles |= operands
        first = mapped(lambda *_: start, dtype_of(total), *operands.values())
        self.tiles[total] = held = copied(first, "total")
        count = self.ranges[term][1] + 1
        repeated(count, lambda i: overwrite(held, self._tile(substitute(value, {term: i}))))
        return total

    def _step(self, value: ir.Expr) -> ir.Expr:
        """What stands for the value from here on. Its tile has 32 bits, if they are enough."""
        small = self.ranges.smallest(self.ranges.narrowed(value))
        name = self._named(self._tile(small))
        self.ranges |= {name: self.ranges.of(small)} if is_integer(name) else {}
        return name.astype(dtype_of(value))

    def _named(self, x: Tile) -> ir.Var:
        self.tiles[name := ir.Var("step", x.dtype)] = x
        return name

    def _names(self, value: ir.Expr) -> list[ir.Var]:
        return [x for x in dict.fromkeys(collect(value, ir.Var)) if x in self.tiles]

    def _tile(self, value: ir.Expr) -> Tile:
        names = self._names(value)
        for name in (x for x in names if self.tiles[x].weight > MOST_COPIED_NODES):
            self.tiles[name] = stored(self.tiles[name])

        def function(*elements: ir.Expr) -> ir.Expr:
            return substitute(value, dict(zip(names, elements, strict=True)))

        return mapped(function, dtype_of(value), *(self.tiles[x] for x in names))


def _scalar(value: ir.Expr) -> Element:
    return lambda _: value


def _blocks(func: tirx.PrimFunc) -> list[s_tir.SBlock]:
    return [x for x in collect(func.body, s_tir.SBlock) if x.name_hint != "root"]


def _summed(block: s_tir.SBlock) -> dict[ir.Var, int]:
    """The axes that a block reduces, and their sizes."""
    axes = (x for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce)
    return {x.var: int(x.dom.extent) for x in axes}


def _clamped(tensor: tirx.Buffer, at: Sequence[ir.Expr]) -> ir.Expr:
    """The nearest element. A partial tile asks for places beyond the last query and key."""
    pairs = zip(at, tensor.shape, strict=True)
    return tensor[tuple(tirx.max(tirx.min(x, n - 1), 0).astype("int32") for x, n in pairs)]


def _inlined(value: ir.Expr, values: Any, tensors: Any) -> ir.Expr:
    """The value, with the `tensors`' elements in place of its loads."""
    edits = [
        (
            ir.TensorLoad,
            lambda load, walk: tensors[load.source][1]([*map(walk.mutate, load.indices)]),
        ),
        (ir.Var, lambda var, _: values.get(var, var)),
    ]
    return tvm_ffi.structural_mutate(value, edits)
