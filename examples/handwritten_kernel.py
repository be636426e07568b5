"""A Blackwell matmul with hand-written barriers, whose descriptors all come from attrs.

One warp feeds a ring of shared-memory stages through TMA, another issues the MMAs, and then every
thread reads one row of the result from tensor memory. Run this file to print the kernel and to
check it in the simulator.
"""

import ml_dtypes
import numpy as np
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc, const

import tvm_tirx
from tvm_tirx.backend.cuda.hardware import choose_atom, matrix_descriptor
from tvm_tirx.backend.cuda.mma import MmaF16BF16Op

ARCH = "sm_100a"
TILE, DEPTH, STAGES = 128, 64, 3
ROW_BYTES = 2 * DEPTH
TILE_BYTES = TILE * ROW_BYTES

MMA = MmaF16BF16Op("bfloat16", "float32", (TILE, TILE))
MMA_DEPTH = MMA.instruction_shape[2]
# One atom settles both how TMA writes a tile and how the MMA reads it.
ATOM = choose_atom("bfloat16", ROW_BYTES, mn_major=False)
MAP = tvm_tirx.TensorMapEncodeTiledAttr("bfloat16", rank=2, swizzle=ATOM.swizzle)

copy_tile = T.ptx["cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"]
arrive_after_mmas = T.ptx["tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"]
read_8_columns = T.ptx["tcgen05.ld.sync.aligned.32x32b.x8.b32"]


def operand(tiles: Buffer, stage: Expr, step: Expr) -> Expr:
    """The matrix descriptor of one MMA's slice of a stage."""
    address = T.cuda.cvta_generic_to_shared(tiles.ptr_to([stage, 0])) + 2 * MMA_DEPTH * step
    layout = const(matrix_descriptor(ARCH, ATOM, TILE_BYTES), "uint64")
    return layout + T.Cast("uint64", (address & 0x3FFFF) >> 4)


def registers(values: Buffer) -> list[Expr]:
    return [values[index] for index in range(8)]


def matmul(M: int, N: int, K: int) -> PrimFunc:
    """`C = A @ B.T`, for M and N that are multiples of the tile."""
    box, steps = (DEPTH, TILE), -(-K // DEPTH)

    @T.prim_func
    def main(
        A: T.Buffer((M, K), "bfloat16"),
        B: T.Buffer((N, K), "bfloat16"),
        C: T.Buffer((M, N), "float32"),
    ):
        a_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        b_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.tvm_tirx.encode_tensor_map(MAP, a_map, A.data, (K, M), (2 * K,), box, (1, 1), name="A")
        T.tvm_tirx.encode_tensor_map(MAP, b_map, B.data, (K, N), (2 * K,), box, (1, 1), name="B")

        T.device_entry()
        tile_m, tile_n = T.cta_id([M // TILE, N // TILE])
        warp = T.warp_id([4])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        a_tiles = pool.alloc((STAGES, TILE_BYTES), "uint8", align=ATOM.period_bytes)
        b_tiles = pool.alloc((STAGES, TILE_BYTES), "uint8", align=ATOM.period_bytes)
        loaded = pool.alloc((STAGES,), "uint64")
        consumed = pool.alloc((STAGES,), "uint64")
        summed = pool.alloc((1,), "uint64")
        accumulator = pool.alloc((1,), "uint32")
        pool.commit()

        if warp == 0:
            T.ptx["tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32"](
                accumulator.ptr_to([0]), T.uint32(TILE)
            )
            T.ptx["tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned"]()
        if warp == 1 and lane == 0:
            for stage in range(STAGES):
                T.ptx.mbarrier.init.shared.b64(loaded.ptr_to([stage]), T.uint32(1))
                T.ptx.mbarrier.init.shared.b64(consumed.ptr_to([stage]), T.uint32(1))
            T.ptx.mbarrier.init.shared.b64(summed.ptr_to([0]), T.uint32(1))
            T.ptx.fence.proxy.async_.shared__cta()
        T.ptx.tcgen05.fence__before_thread_sync()
        T.cuda.cta_sync()
        T.ptx.tcgen05.fence__after_thread_sync()

        if warp == 0 and lane == 0:
            for k in range(steps):
                slot: T.let = k % STAGES
                if k >= STAGES:
                    T.cuda.mbarrier_wait(consumed.ptr_to([slot]), (k // STAGES - 1) % 2)
                T.ptx.mbarrier.arrive.expect_tx.shared.b64(
                    loaded.ptr_to([slot]), T.uint32(2 * TILE_BYTES)
                )
                copy_tile(
                    a_tiles.ptr_to([slot, 0]),
                    T.address_of(a_map),
                    k * DEPTH,
                    tile_m * TILE,
                    loaded.ptr_to([slot]),
                )
                copy_tile(
                    b_tiles.ptr_to([slot, 0]),
                    T.address_of(b_map),
                    k * DEPTH,
                    tile_n * TILE,
                    loaded.ptr_to([slot]),
                )
        if warp == 1 and lane == 0:
            for k in range(steps):
                slot: T.let = k % STAGES
                T.cuda.mbarrier_wait(loaded.ptr_to([slot]), k // STAGES % 2)
                T.ptx.tcgen05.fence__after_thread_sync()
                for step in range(DEPTH // MMA_DEPTH):
                    MMA(
                        accumulator[0],
                        operand(a_tiles, slot, step),
                        operand(b_tiles, slot, step),
                        accumulate=k + step > 0,
                    )
                arrive_after_mmas(consumed.ptr_to([slot]))
            arrive_after_mmas(summed.ptr_to([0]))
        T.cuda.warp_sync()

        T.cuda.mbarrier_wait(summed.ptr_to([0]), 0)
        T.ptx.tcgen05.fence__after_thread_sync()
        values = T.alloc_buffer((8,), "float32", scope="local")
        for chunk in range(TILE // 8):
            # A tensor-memory address holds the lane above the 16 bits of the column.
            offset: T.let = T.Cast("uint32", (32 * warp << 16) + 8 * chunk)
            read_8_columns(*registers(values), accumulator[0] + offset)
            T.ptx.tcgen05.wait__ld.sync.aligned()
            for i in range(8):
                C[tile_m * TILE + 32 * warp + lane, tile_n * TILE + 8 * chunk + i] = values[i]
        T.ptx.tcgen05.fence__before_thread_sync()
        T.cuda.cta_sync()
        if warp == 0:
            T.ptx["tcgen05.dealloc.cta_group::1.sync.aligned.b32"](accumulator[0], T.uint32(TILE))

    return main


def main() -> None:
    M, N, K = 256, 128, 328
    kernel = matmul(M, N, K)
    print(kernel.script())
    print("Simulating. The first run builds the simulator's engine, which takes minutes.")
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, K)).astype(ml_dtypes.bfloat16) for rows in (M, N))
    c = np.zeros((M, N), "float32")
    tvm_tirx.simulate(kernel, {"kind": "cuda", "arch": ARCH}, a, b, c)
    np.testing.assert_allclose(c, a.astype("float64") @ b.astype("float64").T, atol=1e-3)
    print("The result matches NumPy.")


if __name__ == "__main__":
    main()
