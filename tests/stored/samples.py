"""Writes one sample of each format that users store. Run it at a release, into a new folder."""

import sys
from pathlib import Path

import tvm
from tvm.script import tirx as T

import tvm_tirx
from tvm_tirx import tile

ARCHS = "sm_90a", "sm_100a"
PLAN = {"tile_m": 128, "tile_n": 64, "tile_k": 64, "stages": 3}
A, Y = ((128, 64), "float16"), ((128, 128), "float32")


@T.prim_func
def loops(a: T.Buffer(*A), b: T.Buffer(*A), y: T.Buffer(*Y)):
    for i, j in T.grid(128, 128):
        y[i, j] = 0.0
        for k in range(64):
            y[i, j] += T.float32(a[i, k]) * T.float32(b[j, k])


@T.prim_func
def tiles(a: T.Buffer(*A), b: T.Buffer(*A), y: T.Buffer(*Y)):
    """Its tensor map is in scratch memory."""
    rows = tile.make_tensor_descriptor(a.ptr_to([0, 0]), [128, 64], [64, 1], (128, 64))
    total = tile.dot(rows.load([0, 0]), tile.load(b, [0, 0], (128, 64)).T)
    tile.store(y, [0, 0], tile.where(total != total, 0, total))


def attrs():
    return [
        tvm_tirx.TCGen05InstrDescriptorAttrs(
            d_dtype="float32",
            a_dtype="float16",
            b_dtype="float16",
            M=128,
            N=64,
            K=16,
            trans_a=False,
            trans_b=True,
        ),
        tvm_tirx.TensorMapEncodeTiledAttr(descriptor_dtype="float16", rank=2, swizzle=3),
    ]


def write(folder):
    folder.mkdir(exist_ok=True)
    tvm_tirx.TuningRecord(folder / "record.json").store(loops, ARCHS[0], tvm_tirx.Plan(**PLAN))
    schedule = tvm_tirx.Schedule.automatic(loops, ARCHS[0])
    (folder / "schedule.json").write_text(schedule.to_json())
    lowered = tvm_tirx.lower(tiles, ARCHS[0])["tiles"]
    for name, value in {"attrs": attrs(), "tiles": tiles, "lowered": lowered}.items():
        here = str(Path(__file__).resolve().parent).replace("/", "\\/")  # as the spans have it
        text = tvm.ir.save_json(value).replace(here, ".")
        (folder / f"{name}.json").write_text(text)
    tvm_tirx.export(tiles, folder / "library.so", *ARCHS)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
