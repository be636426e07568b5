"""Random numbers are Philox's, and so Triton's."""

import numpy as np
import pytest
from machines import CPU, GPU
from tvm.script import tirx as T

from tvm_tirx import tile

# Of Philox4x32-10, as its authors publish them with Random123: the key, a counter and its result.
KNOWN_ANSWERS = [
    (0, (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    (2**64 - 1, (2**32 - 1,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        0x299F31D0_A4093822,
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]
COUNT = 1024


@pytest.mark.parametrize("key, counter, answer", KNOWN_ANSWERS)
def test_known_answers(key, counter, answer):
    def write(out):
        for at, word in enumerate(tile.philox(key, *counter)):
            tile.store(out, [at], word)

    @T.prim_func
    def main(out: T.Buffer((4,), "uint32")):
        write(out)

    CPU.run(main, [out := np.ones(4, "uint32")])
    assert tuple(out) == answer


def kernel(seed_dtype, offset_dtype):
    def write(out, tiles):
        for at, x in enumerate(tiles):
            tile.store(out, [at, 0], x)

    @T.prim_func
    def main(
        seed: T.Buffer((1,), seed_dtype),
        offsets: T.Buffer((COUNT,), offset_dtype),
        words: T.Buffer((4, COUNT), "int32"),
        uniform: T.Buffer((4, COUNT), "float32"),
        normal: T.Buffer((4, COUNT), "float32"),
    ):
        at = tile.load(offsets, [0], (COUNT,))
        write(words, tile.randint4x(seed[0], at))
        write(uniform, tile.rand4x(seed[0], at))
        write(normal, tile.randn4x(seed[0], at))

    return main


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [("int32", "int64"), ("int64", "int32")])
def test_they_equal_tritons(dtypes):
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def theirs(seed, offsets, words, uniform, normal, count: tl.constexpr):
        places = tl.arange(0, count)
        key, at = tl.load(seed), tl.load(offsets + places)
        a, b, c = tl.randint4x(key, at), tl.rand4x(key, at), tl.randn4x(key, at)
        for row in tl.static_range(4):
            tl.store(words + row * count + places, a[row].to(tl.int32, bitcast=True))
            tl.store(uniform + row * count + places, b[row])
            tl.store(normal + row * count + places, c[row])

    rng, built = np.random.default_rng(0), GPU.build(kernel(*dtypes))
    for _ in range(8):
        limits = map(np.iinfo, dtypes)
        given = zip(limits, (1, COUNT), strict=True)
        arrays = [rng.integers(x.min, x.max, size, x.dtype) for x, size in given]
        arrays += [np.full((4, COUNT), 7, dtype) for dtype in ("int32", "float32", "float32")]
        expected = [torch.from_numpy(array).cuda() for array in arrays]
        theirs[(1,)](*expected, COUNT)
        GPU.call(built, arrays)
        words, uniform, normal = (tensor.cpu().numpy() for tensor in expected[2:])
        np.testing.assert_array_equal(arrays[2], words)
        np.testing.assert_array_equal(arrays[3], uniform)
        np.testing.assert_allclose(
            arrays[4], normal, rtol=2**-21
        )  # Triton's roots are approximate.
