"""The simulator notices a wrong descriptor bit and a missing wait, so its verdicts count."""

import numpy as np
import pytest
import tvm_ffi
from machines import SIMULATOR, assert_rounded, check_matmul, poison, product_of
from plans import PLAIN
from programs import arguments, matmul
from tvm import ir, tirx

import tvm_tirx
from tvm_tirx import TCGen05InstrDescriptorAttrs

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
