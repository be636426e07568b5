"""Joins calls of a Relax function into one PrimFunc, whose graph the compiler can cut anew."""

from collections.abc import Sequence
from typing import Any

from tvm import IRModule, ir, relax, s_tir, tirx

from ..errors import Unsupported
from ..ir import collect, seq, substitute
from .graphs import is_call, is_tensor
from .ops import LEGALISERS
from .steps import Step

_LONGEST_NAME = 80


def as_one_function(
    mod: IRModule, params: Sequence[ir.Var], outputs: Sequence[tirx.Buffer]
) -> tirx.PrimFunc:
    """`main` with these scalars and buffers for its parameters, and `outputs` for its results.

    Each result must be a tensor of its own, which a call gives.
    """
    mod = relax.transform.LegalizeOps(LEGALISERS, skip_ops=["relax.permute_dims"])(mod)
    mod = relax.transform.DeadCodeElimination()(relax.transform.LegalizeOps()(mod))
    main, temporaries, nests = mod["main"], [], []
    places: dict[ir.Var, Any] = dict(zip(main.params, params, strict=True))
    results = dict(zip(main.body.body.fields, outputs, strict=True))

    def allocated(ty: relax.TensorType) -> tirx.Buffer:
        temporaries.append(tirx.decl_buffer(list(ty.shape), str(ty.dtype), "tensor"))
        return temporaries[-1]

    for binding in collect(main.body, (relax.VarBinding, relax.MatchCast)):
        var, value = binding.var, binding.value
        if isinstance(value, ir.Var):
            places[var] = places[value]
        elif isinstance(value, ir.TupleGetItem):
            places[var] = places[value.tuple_value][value.index]
        elif is_call(value, "call_tir") and not collect(value, ir.GenericConst):
            is_one = isinstance(var.ty, relax.TensorType)
            types = [var.ty] if is_one else var.ty.fields
            made = [results[var]] if var in results else list(map(allocated, types))
            given = [places.get(x, x) for x in value.args[1].fields]
            root = _called(mod[value.args[0]], [*given, *made])
            temporaries.extend(root.alloc_buffers)
            nests.append(root.body)
            places[var] = made[0] if is_one else made
        else:
            raise Unsupported(f"a step is no plain kernel: {value}")
    return _function([*params, *outputs], temporaries, nests)


def joined(steps: Sequence[Step], results: Sequence[ir.Var]) -> tuple[tirx.PrimFunc, list[ir.Expr]]:
    """A function that runs the steps in order, and its arguments before the `results`.

    Those are the tensors that the steps take from elsewhere, and the sizes that no shape gives.
    """
    made = [x for step in steps for x in step.results]
    places = {x: _buffer(x, "y" if x in results else "tensor") for x in made}
    taken = (x for step in steps for x in step.arguments if is_tensor(x) and x not in places)
    inputs = list(dict.fromkeys(taken))
    places |= {x: _buffer(x, "x") for x in inputs}
    calls = [[places.get(x, x) for x in (*step.arguments, *step.results)] for step in steps]
    roots = [_called(step.func, call) for step, call in zip(steps, calls, strict=True)]
    temporaries = [places[x] for x in made if x not in results]
    temporaries += [x for root in roots for x in root.alloc_buffers]
    numbers = [list(x.shape) if tirx.is_buffer_var(x) else x for call in calls for x in call]
    symbols = dict.fromkeys(collect(numbers, ir.Var))
    given = {size for x in inputs for size in x.ty.shape}
    arguments = [*inputs, *(x for x in symbols if x not in given)]
    params = [places.get(x, x) for x in (*arguments, *results)]
    func = _function(params, temporaries, [root.body for root in roots])
    return substitute(func, {x: ir.Var(x.name, x.ty) for x in symbols}), arguments


def joined_name(steps: Sequence[Step]) -> str:
    return "_".join(["fused", *(x.name.removeprefix("fused_") for x in steps)])[:_LONGEST_NAME]


def _buffer(x: ir.Expr, name: str) -> tirx.Buffer:
    return tirx.decl_buffer(list(x.ty.shape), str(x.ty.dtype), name)


def _function(
    params: Sequence[ir.Var], temporaries: Sequence[tirx.Buffer], nests: Sequence[tirx.Stmt]
) -> tirx.PrimFunc:
    root = s_tir.SBlock([], [], [], "root", seq(nests), alloc_buffers=temporaries)
    attrs = ir.make_node("ir.DictAttrs", **{"s_tir": True, "tirx.noalias": True})
    return tirx.PrimFunc(params, s_tir.SBlockRealize([], True, root), attrs=attrs)


def _called(func: tirx.PrimFunc, arguments: Sequence[ir.Expr]) -> s_tir.SBlock:
    """The function's root block, in terms of the arguments."""
    func = s_tir.renew_defs(func)
    values = dict(zip(func.params, arguments, strict=True))
    for own, given in [(x, values[x]) for x in func.params if tirx.is_buffer_var(x)]:
        sizes = zip(own.shape, given.shape, strict=True)
        values |= {x: y for x, y in sizes if isinstance(x, ir.Var)}
    body = substitute(func.body, values)
    is_root = isinstance(body, s_tir.SBlockRealize) and not body.block.iter_vars
    return body.block if is_root else s_tir.SBlock([], [], [], "root", body)
