import pytest
import tvm
from tvm.target import Target

from tvm_tirx.target import architecture, device_target, resolve_target


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("sm_90", "sm_90a"),
        ("sm_90a", "sm_90a"),
        ("SM_90A", "sm_90a"),
        ("sm90", "sm_90a"),
        ("9.0", "sm_90a"),
        ("compute_90", "sm_90a"),
        ("sm_100", "sm_100a"),
        ("sm_100f", "sm_100a"),
        ("10.3", "sm_103a"),
        ("sm110", "sm_110a"),
        ("sm_80", "sm_80"),
        ("compute_89", "sm_89"),
        ("sm_120", "sm_120"),
        ("sm_120f", "sm_120f"),
    ],
)
def test_spellings_of_an_arch(spelling, meaning):
    assert architecture({"kind": "cuda", "arch": spelling}) == meaning
    assert architecture(spelling) == meaning


@pytest.mark.parametrize(
    "target",
    [
        "nvidia/nvidia-h100",
        {"tag": "nvidia/nvidia-h100"},
        '{"kind": "cuda", "arch": "sm_90"}',
        Target({"kind": "cuda", "arch": "sm_90"}),
    ],
    ids=str,
)
def test_forms_of_a_target(target):
    assert architecture(target) == "sm_90a"


def test_host_and_other_keys_are_kept():
    host = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
    given = Target({"kind": "cuda", "arch": "sm_100", "max_num_threads": 512}, host=host)
    resolved = resolve_target(given)
    assert resolved.attrs["arch"] == "sm_100a"
    assert resolved.attrs["max_num_threads"] == 512
    assert resolved.host.attrs["mtriple"] == "aarch64-linux-gnu"


def test_a_cpu_target_resolves_to_itself_and_has_no_arch():
    assert str(resolve_target("llvm")) == str(Target("llvm"))
    with pytest.raises(ValueError, match="no CUDA arch"):
        architecture("llvm")


def test_an_unknown_arch_is_named():
    with pytest.raises(ValueError, match="'hopper' is not a CUDA arch"):
        resolve_target({"kind": "cuda", "arch": "hopper"})


@pytest.mark.skipif(tvm.cuda().exist, reason="needs a machine with no GPU")
def test_no_arch_and_no_gpu():
    assert device_target() is None
    for target in ("cuda", {"kind": "cuda"}, Target("cuda")):
        with pytest.raises(ValueError, match=r"names no arch.*sm_90a"):
            resolve_target(target)


@pytest.mark.gpu
def test_plain_cuda_means_the_gpu_present():
    expected = architecture(tvm.cuda().compute_version)
    assert architecture("cuda") == architecture(device_target()) == expected
