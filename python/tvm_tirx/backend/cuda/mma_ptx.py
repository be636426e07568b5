"""Spells a `tcgen05_mma` call as the PTX instruction that its attrs select."""

import re
from typing import Any

from tvm.ir import Call, Expr
from tvm.script import tirx as T
from tvm.tirx import Cast, IntImm, const

from . import native, op

# TVM's PTX table, and so the simulator, has sparse MMAs only with these qualifiers. They restate
# the defaults, but ptxas 13.0 does not know them.
_COLLECTORS = ".collector::a::discard.collector::b::discard"


def mma_ptx(attrs: op.InstrAttrs, word: Expr, operands: dict[str, Any], simulated: bool) -> Call:
    """The instruction for the operands of a `tcgen05_mma` call, whose descriptor is `word`."""
    scaled = "block_size" in operands
    kind, block = attrs.kind, ""
    if scaled:
        kind, block_size = native.call("instr_scaling", attrs, operands["block_size"], 0, 0, 0)
        block = f".block{block_size}"
    opcode = f"tcgen05.mma{'.sp' * attrs.is_sparse}.cta_group::{attrs.n_cta_groups}.kind::{kind}"
    opcode += ".block_scale" * scaled

    a_type = "uint64" if op.is_matrix_descriptor(operands["a"]) else "uint32"
    types = {"d": "uint32", "a": a_type, "b": "uint64", "metadata": "uint32"}
    types |= {"word": "uint32", "sfa": "uint32", "sfb": "uint32"}
    given = operands | {"word": word}
    values = {name: _cast(dtype, given[name]) for name, dtype in types.items() if name in given}
    accumulate = _cast("bool", operands["accumulate"])

    if attrs.is_sparse and not simulated:
        return _inline_assembly(opcode + block, values, accumulate)
    opcode += _COLLECTORS if attrs.is_sparse else block
    disabled_lanes = [] if scaled else [0] * (4 * attrs.n_cta_groups)
    return T.ptx[opcode](*values.values(), *disabled_lanes, T.ptx.pred(accumulate))


def _inline_assembly(opcode: str, values: dict[str, Expr], accumulate: Expr) -> Call:
    name = "tvm_tirx_" + re.sub(r"\W+", "_", opcode) + f"_a{values['a'].ty.dtype.bits}"
    parameters, slots, inputs = [], [], []
    for index, (operand, value) in enumerate(values.items()):
        wide = op.is_matrix_descriptor(value)
        parameters.append(f"unsigned {'long long' if wide else 'int'} {operand}")
        slots.append(f"%{index}" if wide or operand == "word" else f"[%{index}]")
        inputs.append(f'"{"l" if wide else "r"}"({operand})')
    text = f"{{ .reg .pred p; setp.ne.b32 p, %{len(values)}, 0; {opcode} {', '.join(slots)}, p; }}"
    source = (
        f"__forceinline__ __device__ void {name}({', '.join(parameters)}, int accumulate) {{"
        f' asm volatile("{text}" :: {", ".join(inputs)}, "r"(accumulate) : "memory"); }}'
    )
    return T.cuda.func_call(name, *values.values(), _cast("int32", accumulate), source_code=source)


def _cast(dtype: str, value: Expr) -> Expr:
    if value.ty.dtype == dtype:
        return value
    if isinstance(value, IntImm):
        return const(bool(value.value) if dtype == "bool" else int(value.value), dtype)
    return Cast(dtype, value)
