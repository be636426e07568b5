"""With `clip`, TMA loads only the rows that exist, and with a prefetch it starts on them early."""

import pytest
from binaries import assert_lean, sass_of
from machines import GPU, check_matmul, on_each_machine
from plans import PLAIN
from programs import matmul

import tvm_tirx

CLIPPED = PLAIN | {"clip": True, "prefetch_a": 2, "prefetch_b": 9}
PLANS = {
    "alone": {},
    "multicast": {"cluster_m": 2, "swap": True},
    "two_boxes": {"tile_m": 384, "consumers": 3, "stages": 2},
}


@on_each_machine
@pytest.mark.parametrize("name", PLANS)
def test_a_last_tile_of_any_height(machine, name):
    """Its rows end within a box, at the end of one, or before a peer's part."""
    for m in (1, 31, 32, 33, 128, 192, 193, 385, 3000) if machine is GPU else (70,):
        check_matmul(
            machine, ("m", 136, 328 if machine is GPU else 136), CLIPPED | PLANS[name], {"m": m}
        )


def test_hopper_clips_and_prefetches_by_default():
    report = tvm_tirx.explain(matmul(83, 5064, 1496), "sm_90a")
    assert_lean(report)
    assert "mbarrier.complete_tx" in report.ptx and "UTMAPF" in sass_of(report)
    assert report.ptx.index("bulk.prefetch") < report.ptx.index("griddepcontrol.wait")


def test_float32_cannot_clip_since_it_checks_every_sum():
    func = matmul(200, 200, 200, "float32", "float32")
    assert not tvm_tirx.explain(func, "sm_90a").plan.clip
    with pytest.raises(tvm_tirx.ScheduleError, match="clip must be off"):
        tvm_tirx.explain(func.with_attr("tvm_tirx.plan", {"clip": True}), "sm_90a")


def test_a_cluster_on_both_axes_cannot_clip_since_a_cta_might_wait_for_nothing():
    func, plan = matmul(384, 384, 4096), PLAIN | {"tile_n": 128, "cluster_m": 2, "cluster_n": 2}
    assert not tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan), "sm_90a").plan.clip
    with pytest.raises(tvm_tirx.ScheduleError, match="clip must be off"):
        tvm_tirx.explain(func.with_attr("tvm_tirx.plan", plan | {"clip": True}), "sm_90a")
