"""Plain programs over narrow, block-scaled and sparse operands. A string is a symbolic size."""

from tvm import te, tirx


def scaled_matmul(
    M,
    N,
    K,
    a_dtype,
    b_dtype,
    scale_dtype,
    block,
    *,
    a_rows=1,
    b_rows=1,
    tiled=False,
    out_dtype="float32",
):
    """`main(A[M, K], B[N, K], SA, SB, C[M, N])`, with a scale for each `block` steps of K.

    `a_rows` rows of A share a scale, so SA is `[ceildiv(M, a_rows), ceildiv(K, block)]`, and SB
    likewise. With `tiled`, those matrices are 1-D, in padded tiles of 128 x 4. Integer operands are
    summed in int32 within a block, and their K is a multiple of the block.
    """
    M, N, K = _sizes(M, N, K)
    blocks = tirx.ceildiv(K, block)
    A, B = te.placeholder((M, K), a_dtype, "A"), te.placeholder((N, K), b_dtype, "B")

    def scales(rows, name):
        padded = (tirx.ceildiv(rows, 128) * tirx.ceildiv(blocks, 4) * 512,)
        return te.placeholder(padded if tiled else (rows, blocks), scale_dtype, name)

    def scale(tensor, row, s):
        return _f32(tensor[tiled_offset(row, s, blocks)] if tiled else tensor[row, s])

    SA, SB = scales(tirx.ceildiv(M, a_rows), "SA"), scales(tirx.ceildiv(N, b_rows), "SB")

    def of_floats(i, j):
        k = te.reduce_axis((0, K), "k")
        a = _f32(A[i, k]) * scale(SA, i // a_rows, k // block)
        b = _f32(B[j, k]) * scale(SB, j // b_rows, k // block)
        return te.sum(a * b, k)

    def of_one_block(i, j, s):
        t = te.reduce_axis((0, block), "t")
        return te.sum(A[i, s * block + t].astype("int32") * B[j, s * block + t].astype("int32"), t)

    def of_integers(i, j):
        partial = te.compute((M, N, K // block), of_one_block, "partial")
        s = te.reduce_axis((0, K // block), "s")
        both = scale(SA, i // a_rows, s) * scale(SB, j // b_rows, s)
        return te.sum(_f32(partial[i, j, s]) * both, s)

    total = te.compute((M, N), of_integers if "int" in a_dtype else of_floats, "total")
    return te.create_prim_func([A, B, SA, SB, _output(total, out_dtype)])


def mixed_matmul(M, N, K, a_dtype, b_dtype, out_dtype, scaling=None, trans_a=False, trans_b=True):
    """`main(A, B, [SA, SB,] C[M, N])`, summed in float32, or in int32 for integers.

    A is `[M, K]`, or `[K, M]` with `trans_a`. B is `[N, K]` with `trans_b`, else `[K, N]`. The
    float32 scales are `[1]` each with `scaling="tensor"`, and `[M]` and `[N]` with `"row"`.
    """
    M, N, K = _sizes(M, N, K)
    wide = "int32" if "int" in a_dtype else "float32"
    A = te.placeholder((K, M) if trans_a else (M, K), a_dtype, "A")
    B = te.placeholder((N, K) if trans_b else (K, N), b_dtype, "B")
    k = te.reduce_axis((0, K), "k")

    def element(i, j):
        a, b = A[k, i] if trans_a else A[i, k], B[j, k] if trans_b else B[k, j]
        return te.sum(a.astype(wide) * b.astype(wide), k)

    total = te.compute((M, N), element, "total")
    if scaling is None:
        return te.create_prim_func([A, B, _output(total, out_dtype)])
    by_row = {"tensor": False, "row": True}[scaling]
    SA = te.placeholder((M if by_row else 1,), "float32", "SA")
    SB = te.placeholder((N if by_row else 1,), "float32", "SB")

    def scaled(i, j):
        product = _f32(total[i, j]) * SA[i if by_row else 0] * SB[j if by_row else 0]
        return product.astype(out_dtype)

    return te.create_prim_func([A, B, SA, SB, te.compute((M, N), scaled, "C")])


def sparse_matmul(M, N, K, dtype, sparse_side="a", dense_k_major=True, out_dtype="float32"):
    """`main(V, E, D, C[M, N])`: a 2:4 sparse matrix times the dense D. K is a multiple of 4.

    The sparse matrix has M rows if `sparse_side` is "a", and N if it is "b"; D has the others.
    V is `[rows, K // 2]` and the uint8 E is `[rows, ceildiv(K, 8)]`. D is `[others, K]` with
    `dense_k_major`, else `[K, others]`.
    """
    M, N, K = _sizes(M, N, K)
    order = {"a": 1, "b": -1}[sparse_side]
    rows, others = (M, N)[::order]
    wide = "int32" if "int" in dtype else "float32"
    V = te.placeholder((rows, K // 2), dtype, "V")
    E = te.placeholder((rows, tirx.ceildiv(K, 8)), "uint8", "E")
    D = te.placeholder((others, K) if dense_k_major else (K, others), dtype, "D")
    r = te.reduce_axis((0, K // 4 * 2), "r")

    def element(i, j):
        row, other = (i, j)[::order]
        k = r // 2 * 4 + ((E[row, r // 4].astype("int32") >> (r % 4 * 2)) & 3)
        dense = D[other, k] if dense_k_major else D[k, other]
        return te.sum(V[row, r].astype(wide) * dense.astype(wide), r)

    return te.create_prim_func([V, E, D, _output(te.compute((M, N), element, "total"), out_dtype)])


def tiled_offset(row, s, blocks):
    """Where scale `s` of a row lies in tiles of 128 x 4, for integers, arrays or expressions."""
    tile = row // 128 * ((blocks + 3) // 4) + s // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + s % 4


def _sizes(*sizes):
    symbols = {size: tirx.Var(size, "int32") for size in sizes if isinstance(size, str)}
    return [symbols[size] if size in symbols else tirx.const(size, "int32") for size in sizes]


def _f32(expr):
    return expr.astype("float32")


def _output(total, dtype):
    if total.dtype == dtype:
        return total
    return te.compute(total.shape, lambda i, j: total[i, j].astype(dtype), "C")
