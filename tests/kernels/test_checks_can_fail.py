"""Our checks notice a wrong descriptor bit, a missing wait and slow code, so they count."""

import numpy as np
import pytest
import tvm_ffi
from binaries import assert_lean
from machines import SIMULATOR, assert_rounded, check_matmul, poison, product_of
from plans import PLAIN
from programs import arguments, matmul
from tvm import ir, tirx
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import TCGen05InstrDescriptorAttrs
from tvm_tirx.ir import seq, when
from tvm_tirx.ir.assertion import fail_assertion

SHAPE = (128, 64, 256)
NEGATE_A = 1 << 13


def test_a_flipped_descriptor_bit_makes_the_result_wrong(monkeypatch):
    check_matmul(SIMULATOR, SHAPE, PLAIN)
    encode = TCGen05InstrDescriptorAttrs.encode
    monkeypatch.setattr(TCGen05InstrDescriptorAttrs, "encode", lambda *a: encode(*a) ^ NEGATE_A)
    func = matmul(*SHAPE).with_attr("tvm_tirx.plan", PLAIN)
    a, b, c = args = arguments(func)
    poison(c)
    SIMULATOR.run(func, args)
    assert not np.allclose(c.astype(np.float64), product_of(a, b), atol=1)
    assert_rounded(c, -product_of(a, b), SHAPE[2])


def test_dropping_the_barrier_waits_is_reported():
    func = tvm_tirx.lower(matmul(*SHAPE).with_attr("tvm_tirx.plan", PLAIN), "sm_100a")["main"]

    def drop(stmt):
        waits = isinstance(stmt.value, ir.Call) and "mbarrier_wait" in stmt.value.op.name
        return tirx.Evaluate(0) if waits else stmt

    broken = tvm_ffi.structural_map(func, (tirx.Evaluate, drop))
    with pytest.raises(tvm_tirx.ProtocolError, match="ERROR"):
        SIMULATOR.run(broken, arguments(func), check=True)


@pytest.mark.parametrize("rows", [256, "m"], ids=["one kernel", "several"])
def test_serialised_wgmma_is_reported(rows):
    func = tvm_tirx.lower(matmul(rows, 64, 256), "sm_90a")["main"]

    def add_call(stmt):
        if "wgmma_commit" not in str(getattr(stmt.value, "op", "")):
            return stmt
        return seq(stmt, when(T.cuda.elect_sync() == 0, fail_assertion("a call")))

    report = tvm_tirx.explain(tvm_ffi.structural_map(func, (tirx.Evaluate, add_call)), "sm_90a")
    with pytest.raises(AssertionError, match="C7510"):
        assert_lean(report)
