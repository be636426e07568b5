"""Quantised weights that were saved in each version of their layout still give the product.

Run this file to write the sample of a new version.
"""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
ops = pytest.importorskip("tvm_tirx.torch")

from checkpoints import checkpoint  # noqa: E402

from tvm_tirx.formats.four_bit import VERSION  # noqa: E402

FOLDER = Path(__file__).parent / "weights"


def write():
    torch.manual_seed(0)
    samples = {}
    for format, is_plain in ("gptq", False), ("mxfp4", False), ("nvfp4", False), ("nvfp4", True):
        layer = checkpoint(format, 8, 64, group=32, act_order=True)
        weight = ops.load_quantised(format, **layer.tensors, narrow_inputs=is_plain)
        samples[format + " plain" * is_plain] = weight.state_dict(), layer.exact.float()
    torch.save(samples, FOLDER / f"layout_{VERSION}.pt")


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_weight(version):
    for state, exact in torch.load(FOLDER / f"layout_{version}.pt").values():
        (weight := ops.QuantisedWeight()).load_state_dict(state)
        rows = ops.quantised_linear(torch.eye(64, dtype=torch.float16), weight)
        torch.testing.assert_close(rows.T.float(), exact, rtol=2**-11, atol=2**-25)


if __name__ == "__main__":
    write()
