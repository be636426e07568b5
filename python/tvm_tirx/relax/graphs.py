"""Helpers that find and rewrite the Relax functions of a module."""

from collections.abc import Callable

from tvm import IRModule, ir, relax


def graphs(mod: IRModule) -> dict[ir.GlobalVar, relax.Function]:
    return {name: f for name, f in mod.functions_items() if isinstance(f, relax.Function)}


def rewritten(
    mod: IRModule, pattern: relax.dpl.DFPattern, rewrite: Callable[..., ir.Expr]
) -> IRModule:
    mod = mod.clone()
    for name, func in graphs(mod).items():
        mod[name] = relax.dpl.rewrite_call(pattern, rewrite, func)
    return mod
