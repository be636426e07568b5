"""The host time of a call that makes two descriptors, beside that of one that passes tensors.

python benchmarks/descriptors.py
"""

import itertools

import torch
import tvm
from timing import host_microseconds
from tvm.script import tirx as T

from tvm_tirx import TensorDescriptor, tile

SIZE, BLOCK = 256, (64, 64)
Block = TensorDescriptor.Type("float32", BLOCK)
_NEW_ADDRESSES = 20_000  # more than are remembered


@T.prim_func
def of_tensors(
    source: T.Buffer((SIZE, SIZE), "float32"), target: T.Buffer((SIZE, SIZE), "float32")
):
    for m in T.parallel(SIZE // 64):
        for n in T.parallel(SIZE // 64):
            tile.store(target, [m * 64, n * 64], 2 * tile.load(source, [m * 64, n * 64], BLOCK))


@T.prim_func
def of_descriptors(source: Block, target: Block):
    for m in T.parallel(T.ceildiv(source.shape[0], 64)):
        for n in T.parallel(T.ceildiv(source.shape[1], 64)):
            target.store([m * 64, n * 64], 2 * source.load([m * 64, n * 64]))


def main() -> None:
    plain = tvm.tirx.build(of_tensors, "cuda", pipeline="tvm_tirx")["of_tensors"]
    kernel = tvm.tirx.build(of_descriptors, "cuda", pipeline="tvm_tirx")["of_descriptors"]
    x, y = torch.randn(2, SIZE, SIZE, device="cuda")
    made, layout = (Block.from_tensor(x), Block.from_tensor(y)), (x.shape, x.stride(), BLOCK)
    xs, ys = (
        itertools.cycle([rows[first : first + SIZE] for first in range(_NEW_ADDRESSES)])
        for rows in torch.randn(2, _NEW_ADDRESSES + SIZE, SIZE, device="cuda")
    )
    launches = {
        "tensors": lambda: plain(x, y),
        "descriptors made earlier": lambda: kernel(*made),
        "kind.from_tensor": lambda: kernel(Block.from_tensor(x), Block.from_tensor(y)),
        "TensorDescriptor.from_tensor": lambda: kernel(
            TensorDescriptor.from_tensor(x, BLOCK), TensorDescriptor.from_tensor(y, BLOCK)
        ),
        "TensorDescriptor": lambda: kernel(
            TensorDescriptor(x, *layout), TensorDescriptor(y, *layout)
        ),
    }
    for name, launch in launches.items():
        y.fill_(torch.nan)
        launch()
        assert torch.equal(y, 2 * x), f"{name} gave a wrong result"
    moving = {
        "tensors at new addresses": lambda: plain(next(xs), next(ys)),
        "kind.from_tensor at new addresses": lambda: kernel(
            Block.from_tensor(next(xs)), Block.from_tensor(next(ys))
        ),
    }
    for times in map(host_microseconds, (launches, moving)):
        for name, time in times.items():
            print(f"{name:36}{time:6.1f} us  {time / next(iter(times.values())):.2f}")


if __name__ == "__main__":
    main()
