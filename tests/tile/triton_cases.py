"""More cases like those of `tile_cases.py`: scans, sorts, indices, jumps and random numbers."""

import math

import numpy as np
from meaning.reference import philox
from tile_cases import BF16, F16, F32, I32, ROWS, Case, between, gives, softmax, window
from tvm.script import tirx as T

from tvm_tirx import tile
from tvm_tirx import tile as tl


def with_ties_and_nan(rng, shape):
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf], shape)
    x = np.where(rng.random(shape) < 0.15, special, rng.integers(-9, 9, shape) / 4 + 0.125)
    x[1], x[2, 1:] = np.nan, np.nan
    return x


def order(x, axis=-1, descending=False):
    """The stable order, with NaN last."""
    return np.argsort(-x if descending else x, axis, kind="stable")


# Scans and reductions


def running(x, n, out, out_down, out_vector):
    out[...] = x.cumsum(1)
    out_down[...] = n[::-1].cumsum(0)[::-1]
    out_vector[...] = n[0].cumsum()


@Case.of(running, 1e-5)
@T.prim_func
def running_sums(
    X: T.Buffer((ROWS, 40), BF16),
    N: T.Buffer((12, 24), "int8"),
    out: T.Buffer((ROWS, 40), BF16),
    out_down: T.Buffer((12, 24), I32),
    out_vector: T.Buffer((24,), I32),
):
    for m in T.parallel(T.ceildiv(ROWS, 16)):
        tile.store(out, [m * 16, 0], tile.cumsum(tile.load(X, [m * 16, 0], (16, 40)), 1))
        if m == 0:
            tile.store(out_down, [0, 0], tile.load(N, [0, 0], (12, 24)).cumsum(reverse=True))
            tile.store(out_vector, [0], tile.cumsum(tile.load(N, [0, 0], (24,))))


def recurrence(gates, x, out):
    for direction, steps in enumerate((range(21), reversed(range(21)))):
        state = 0
        for step in steps:
            out[direction, :, step] = state = state * gates[:, step] + x[:, step]


def then(gate, value, next_gate, next_value):
    return gate * next_gate, value * next_gate + next_value


@Case.of(recurrence, 1e-5)
@T.prim_func
def a_scan_that_does_not_commute(
    G: T.Buffer((3, 21, 8), F32), X: T.Buffer((3, 21, 8), F32), out: T.Buffer((2, 3, 21, 8), F32)
):
    pair = tile.load(G, [0, 0, 0], (3, 21, 8)), tile.load(X, [0, 0, 0], (3, 21, 8))
    _, states = tile.associative_scan(pair, 1, then)
    tile.store(out, [0, 0, 0, 0], states)
    tile.store(out, [1, 0, 0, 0], tile.associative_scan(pair, 1, then, reverse=True)[1])


def welford(mean, squares, count, other_mean, other_squares, other_count):
    total, difference = count + other_count, other_mean - mean
    share = other_count / total
    spread = difference * difference * count * share
    return mean + difference * share, squares + other_squares + spread, total


def moments(x, n, *_):
    return x.mean(1), x.var(1)[:, None], np.bitwise_xor.reduce(n, None)


@Case.of(gives(moments), 1e-6)
@T.prim_func
def a_reduction_of_three_tiles(
    X: T.Buffer((20, 100), F32),
    N: T.Buffer((5, 7), "int16"),
    out_mean: T.Buffer((20,), F32),
    out_variance: T.Buffer((20, 1), F32),
    out_parity: T.Buffer((1,), "int16"),
):
    x = tile.load(X, [0, 0], (20, 100))
    mean, squares, _ = tile.reduce((x, tile.zeros_like(x), tile.full(x.shape, 1)), 1, welford, True)
    tile.store(out_mean, [0], mean.reshape(20))
    tile.store(out_variance, [0, 0], squares / 100)
    tile.store(out_parity, [0], tile.xor_sum(tile.load(N, [0, 0], (5, 7))))


def best_places(x, *_):
    first, last = order(x, 1, True)[:, 0], 49 - order(x[:, ::-1], 1)[:, 0]
    whole = order(x.ravel(), 0, True)[0]
    return np.stack([first, last]), x[range(24), first], order(x, 0)[0], whole


@Case.of(gives(best_places), X=with_ties_and_nan)
@T.prim_func
def places_of_extremes(
    X: T.Buffer((24, 50), F16),
    out: T.Buffer((2, 24), I32),
    out_values: T.Buffer((24,), F16),
    out_down: T.Buffer((1, 50), I32),
    out_all: T.Buffer((1,), I32),
):
    x = tile.load(X, [0, 0], (24, 50))
    values, places = tile.max(x, 1, return_indices=True)
    tile.store(out, [0, 0], places)
    tile.store(out, [1, 0], tile.argmin(x, 1, tie_break_left=False))
    tile.store(out_values, [0], values)
    tile.store(out_down, [0, 0], tile.argmin(x, 0, keep_dims=True))
    out_all[0] = x.argmax(None)


# Sorts


def in_order(x, *_):
    places = order(x, 1, True)
    return np.take_along_axis(x, places, 1), places, np.sort(x, 0)


@Case.of(gives(in_order), X=with_ties_and_nan)
@T.prim_func
def sorts(
    X: T.Buffer((7, 27), F32),
    out: T.Buffer((7, 27), F32),
    out_places: T.Buffer((7, 27), I32),
    out_down: T.Buffer((7, 27), F32),
):
    x = tile.load(X, [0, 0], (7, 27))
    values, places = tile.sort(x, descending=True, return_indices=True)
    tile.store(out, [0, 0], values)
    tile.store(out_places, [0, 0], places)
    tile.store(out_down, [0, 0], tile.sort(x, 0))


def routed(x, w, *_):
    places = order(scores := x @ w.T, 1, True)[:, :3]
    return softmax(np.take_along_axis(scores, places, 1)), places


@Case.of(gives(routed), 1e-6, X=between(-1, 2), W=between(-1, 2))
@T.prim_func
def the_greatest_of_a_product(
    X: T.Buffer((ROWS, 64), F16),
    W: T.Buffer((48, 64), F16),
    out: T.Buffer((ROWS, 3), F32),
    out_places: T.Buffer((ROWS, 3), I32),
):
    for m in T.parallel(T.ceildiv(ROWS, 128)):
        scores = tile.load(X, [m * 128, 0], (128, 64)) @ tile.load(W, [0, 0], (48, 64)).T
        values, places = tile.topk(scores, 3, return_indices=True)
        tile.store(out, [m * 128, 0], tile.softmax(values, 1))
        tile.store(out_places, [m * 128, 0], places)


def counted(x, _):
    x = x[:, 1:]
    return np.bincount(x[(x >= 0) & (x < 10)], minlength=10)


@Case.of(gives(counted), X=between(-2, 13))
@T.prim_func
def histogram(X: T.Buffer((3, 20), "int8"), out: T.Buffer((10,), I32)):
    tile.store(out, [0], tile.histogram(tile.load(X, [0, 0], (3, 20)), 10, tile.arange(20) > 0))


# Rearranging


def joined(x, y, *_):
    pairs = np.stack([x, y], -1).reshape(8, 24)
    swapped = np.stack([-pairs[:, 1::2], pairs[:, ::2]], -1).reshape(8, 24)
    return np.stack([pairs, swapped, np.hstack([x[::-1], y[:, ::-1]])]), np.vstack([x, y[-1]])


@Case.of(gives(joined))
@T.prim_func
def joins(
    X: T.Buffer((8, 12), F16),
    Y: T.Buffer((8, 12), F16),
    out: T.Buffer((3, 8, 24), F16),
    out_longer: T.Buffer((9, 12), F16),
):
    x, y = tile.load(X, [0, 0], (8, 12)), tile.load(Y, [0, 0], (8, 12))
    pairs = tile.interleave(x, y)
    even, odd = tile.split(pairs.reshape(8, 12, 2))
    tile.store(out, [0, 0, 0], pairs)
    tile.store(out, [1, 0, 0], tile.join(-odd, even).reshape(8, 24))
    tile.store(out, [2, 0, 0], tile.cat(tile.flip(x, 0), tile.flip(y), dim=1))
    tile.store(out_longer, [0, 0], tile.cat(x, y[-1, None]))


def with_bits(x, *_):
    bits = x.astype(F32).view(I32)
    halves = (bits >> 16).astype("int16").view(BF16)
    return bits, halves, x.astype(F16).view("uint16"), (bits ^ -(2**31)).view(F32)


@Case.of(gives(with_bits))
@T.prim_func
def bit_casts(
    X: T.Buffer((16, 32), F32),
    out: T.Buffer((16, 32), I32),
    out_cut: T.Buffer((16, 32), F32),
    out_half: T.Buffer((16, 32), I32),
    out_negated: T.Buffer((16, 32), F32),
):
    x = tile.load(X, [0, 0], (16, 32))
    bits = x.to(tl.uint32, bitcast=True)
    tile.store(out, [0, 0], bits.to(tl.int32, bitcast=True))
    tile.store(out_cut, [0, 0], (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True))
    tile.store(out_half, [0, 0], x.to(tl.float16).to(tl.uint16, bitcast=True))
    tile.store(out_negated, [0, 0], tl.cast(bits ^ 2**31, tl.float32, bitcast=True))


# Masks and indices


def filled(x, _):
    far, near = window(x, (-2, 8), (16, 40), -np.inf), window(x, (0, 0), (16, 40))
    is_even = np.arange(40) % 2 == 0
    either = np.where(is_even & (window(x, (0, 0), (16, 40), np.nan) == near), near, far)
    return np.stack([far, near * is_even, either, np.full((16, 40), 7)])


@Case.of(gives(filled))
@T.prim_func
def masked_loads(X: T.Buffer((12, 32), F16), out: T.Buffer((4, 16, 40), F16)):
    far = tile.load(X, [-2, 8], (16, 40), other=-math.inf)
    is_even = tile.arange(40) % 2 == 0
    tile.store(out, [0, 0, 0], far)
    tile.store(out, [1, 0, 0], tile.load(X, [0, 0], (16, 40), mask=is_even))
    tile.store(out, [2, 0, 0], tile.load(X, [0, 0], (16, 40), mask=is_even, other=far))
    beyond = T.int64(2**32) + T.int64(X[0, 0] > 2)
    tile.store(out, [3, 0, 0], tile.load(X, [beyond, 0], (16, 40), other=7))


def looked_up(x, rows, columns, *_):
    inside = (rows >= 0) & (rows < 30) & (columns >= 0) & (columns < 20)
    picked = x[rows % 30, columns % 20]
    outer = np.pad(x, 5)[np.clip(rows[:, :1], -1, 30) + 5, columns[0] + 5]
    return np.where(inside & (columns != 3), picked, -1), outer


def any_row(rng, shape):
    return rng.integers(-3, 33, shape) + (rng.random(shape) < 0.2) * 2**32


@Case.of(gives(looked_up), R=any_row, C=between(-3, 23))
@T.prim_func
def gathers(
    X: T.Buffer((30, 20), F32),
    R: T.Buffer((9, 24), "int64"),
    C: T.Buffer((9, 24), "int8"),
    out: T.Buffer((9, 24), F32),
    out_outer: T.Buffer((9, 24), F32),
):
    rows, columns = tile.load(R, [0, 0], (9, 24)), tile.load(C, [0, 0], (9, 24))
    tile.store(out, [0, 0], tile.load(X, [rows, columns], mask=columns != 3, other=-1))
    tile.store(out_outer, [0, 0], X[rows[:, :1], columns[0]])


def updated(x, places, shuffle, sums, most, counts, out):
    columns = np.broadcast_to(np.arange(24), x.shape)
    kept = (places >= 0) & (places < 10)
    np.add.at(sums, (places[kept], columns[kept]), x[kept])
    np.maximum.at(most, places[kept & (x < 0)], x[kept & (x < 0)])
    np.add.at(counts, places[kept], 1)
    out[:, shuffle] = x


@Case.of(
    updated,
    X=between(-50, 50),
    P=between(-1, 12),
    shuffle=lambda rng, _: rng.permutation(25)[:24],
    sums=between(-9, 9),
    most=-40,
)
@T.prim_func
def atomic_updates(
    X: T.Buffer((ROWS, 24), F32),
    P: T.Buffer((ROWS, 24), I32),
    shuffle: T.Buffer((24,), I32),
    sums: T.Buffer((10, 24), F32),
    most: T.Buffer((10,), F32),
    counts: T.Buffer((10,), I32),
    out: T.Buffer((ROWS, 25), F16),
):
    for m in T.parallel(T.ceildiv(ROWS, 32)):
        x = tile.load(X, [m * 32, 0], (32, 24))
        places = tile.load(P, [m * 32, 0], (32, 24), other=-1)
        tile.atomic_add(sums, [places, tile.arange(24)], x)
        tile.atomic_max(most, [places], x, mask=x < 0)
        tile.store(counts, places, 1, reduce="add")
        out[m * 32 + tile.arange(32)[:, None], shuffle[tile.arange(24)]] = x


@Case.of(gives(lambda x, y, _: 2 * x - np.minimum(np.maximum(y, -0.5), 0.25) * 3), 1e-6)
@T.prim_func
def as_triton_spells_it(
    X: T.Buffer((ROWS,), F16), Y: T.Buffer((ROWS,), F32), out: T.Buffer((ROWS,), F32)
):
    for pid in T.parallel(tl.cdiv(ROWS, 64)):
        offsets = tl.multiple_of(pid.to(tl.int64) * 64, 64) + tl.arange(0, 64)
        mask = offsets < ROWS
        x = tl.load(X, [offsets], mask=mask, other=0.0).to(tl.float32)
        y = tl.clamp(tl.load(Y, [offsets], mask=mask), -0.5, 0.25)
        tl.store(out, [offsets], tl.fma(y, -3.0, 2 * x).to(out.dtype), mask)


@Case.of(
    gives(lambda a, b, picks, _: np.pad(a, ((0, 9), (0, 0)))[picks] @ b),
    1e-4,
    picks=between(0, 159),
)
@T.prim_func
def a_product_by_offsets(
    A: T.Buffer((ROWS, 200), F16),
    B: T.Buffer((200, 72), F16),
    picks: T.Buffer((ROWS,), "int64"),
    out: T.Buffer((ROWS, 72), F32),
):
    for m in T.parallel(tl.cdiv(ROWS, 128)):
        for n in T.parallel(2):
            rows, columns = m.to(tl.int64) * 128 + tl.arange(0, 128), n * 64 + tl.arange(0, 64)
            steps, total = tl.arange(0, 64), tl.zeros((128, 64), dtype=tl.float32)
            picked = tl.load(picks, [rows])
            for k in tl.range(0, tl.cdiv(200, 64), num_stages=3):
                ks, left = k * 64 + steps, 200 - k * 64
                a = tl.load(A, [picked[:, None], ks], mask=steps[None, :] < left, other=0.0)
                b = tl.load(B, [ks[:, None], columns[None, :]], mask=steps[:, None] < left)
                total = tl.dot(a, b, total, out_dtype=tl.float32)
            inside = (rows[:, None] < ROWS) & (columns[None, :] < 72)
            tl.store(out, [rows[:, None], columns[None, :]], total, mask=inside)


@Case.of(gives(lambda x, _: np.stack([np.sin(64 * x), np.cos(64 * x)])), 2e-7)
@T.prim_func
def sine_and_cosine(X: T.Buffer((8, 32), F32), out: T.Buffer((2, 8, 32), F32)):
    x = 64 * tile.load(X, [0, 0], (8, 32))
    tile.store(out, [0, 0, 0], tile.sin(x))
    tile.store(out, [1, 0, 0], tile.cos(x))


def with_infinity_in_one_batch(rng, shape):
    x = rng.uniform(0.5, 1, shape)
    x[1, 2, 3] = np.inf
    return x


def batches(a, b, *_):
    return np.einsum("bmk,bnk->bmn", a, b) + 1, np.einsum("bmk,nk->bmn", a, b[0])


@Case.of(gives(batches), 1e-5, B=with_infinity_in_one_batch)
@T.prim_func
def batched_dots(
    A: T.Buffer((3, 16, 32), F16),
    B: T.Buffer((3, 24, 32), F16),
    out: T.Buffer((3, 16, 24), F32),
    out_shared: T.Buffer((3, 16, 24), F32),
):
    a, b = tile.load(A, [0, 0, 0], (3, 16, 32)), tile.load(B, [0, 0, 0], (3, 24, 32))
    tile.store(out, [0, 0, 0], tile.dot(a, tile.trans(b), tile.full((3, 16, 24), 1.0)))
    tile.store(out_shared, [0, 0, 0], a @ b[0].T)


# Scalars from tiles, and jumps


def followed(lengths, x, out):
    for item, row in enumerate(lengths):
        total = x[row.argmax()] * row[item] + x[: row.max()].sum(0)
        while abs(total).max() > 20:
            total = total // 2
        if row.sum() % 2 and row.min() == 0:
            total = -total
        out[item] = total + row[-1]


@Case.of(followed, L=between(0, 7))
@T.prim_func
def scalars_from_tiles(
    L: T.Buffer((6, 8), I32), X: T.Buffer((8, 16, 64), I32), out: T.Buffer((6, 16, 64), I32)
):
    for item in T.parallel(6):
        row = tile.load(L, [item, 0], (8,))
        total = tile.load(X, [tile.argmax(row, 0), 0, 0], (16, 64)) * row[item]
        for step in range(tile.max(row)):
            total += tile.load(X, [step, 0, 0], (16, 64))
        while tile.max(abs(total)) > 20:
            total //= 2
        if tile.sum(row) % 2 and not tile.min(row):
            total = -total
        last = row[-1].item()
        tile.store(out, [item, 0, 0], total + last)


def until_large(a, b, skips, out):
    for m in range(6):
        if skips[m] == 2:
            continue
        total = np.zeros((128, 64))
        for k in range(8):
            if skips[k] == 1:
                continue
            total += a[m, :, k * 64 : k * 64 + 64] @ b[:, k * 64 : k * 64 + 64].T
            if total.max() > 30 + 4 * m:
                break
        out[m] = total


@Case.of(until_large, A=between(-1, 2), B=between(-1, 2), skips=[0, 1, 2, 0, 0, 1, 0, 0])
@T.prim_func
def a_product_that_stops_early(
    A: T.Buffer((6, 128, 512), F16),
    B: T.Buffer((64, 512), F16),
    skips: T.Buffer((8,), I32),
    out: T.Buffer((6, 128, 64), F32),
):
    for m in T.parallel(6):
        if skips[m] == 2:
            return
        total = tile.zeros((128, 64))
        for k in range(8):
            if skips[k] == 1:
                continue
            total += tile.load(A, [m, 0, k * 64], (128, 64)) @ tile.load(B, [0, k * 64], (64, 64)).T
            if tile.max(tile.max(total, 1)) > 30 + 4 * m:
                break
        tile.store(out, [m, 0, 0], total)


def wandered(x, codes, out):
    def item(m):
        total, i = 0 * x[0], 0
        while i < 4:
            i += 1
            for j in range(5, -1, -1):
                if (code := codes[m, i - 1, j]) > 3:
                    if code == 9:
                        return
                    if code > 6:
                        break
                    if code == 4:
                        continue
                    total = total * 2
                total = total + x[j]
            out[m, i - 1] = total
            if code == 8:
                break

    for m in range(12):
        item(m)


@Case.of(wandered, codes=between(-4, 10))
@T.prim_func
def nested_jumps(
    X: T.Buffer((6, 16, 64), I32),
    codes: T.Buffer((12, 4, 6), I32),
    out: T.Buffer((12, 4, 16, 64), I32),
):
    for m in T.parallel(12):
        total, i, code = tile.zeros((16, 64), I32), 0, 0
        while i < 4:
            i += 1
            for j in range(5, -1, -1):
                code = codes[m, i - 1, j]
                if code > 3:
                    if code == 9:
                        return
                    if code > 6:
                        break
                    if code == 4:
                        continue
                    total *= 2
                total += tile.load(X, [j, 0, 0], (16, 64))
            tile.store(out, [m, i - 1, 0, 0], total)
            if code == 8:
                break


# Random numbers


def drawn(seed, *_):
    seed = int(seed[0])
    narrow = np.array([philox(seed, at, 0, 0, 0) for at in range(-8, 56)]).T
    wide = np.array([philox(2**64 - 3, at << 28, at >> 4, 0, 0) for at in range(64)]).T
    folded = np.where(narrow < 2**31, narrow, 2**32 - 1 - narrow).astype(F32)
    first, second = (folded * np.float32(4.6566127342e-10))[:2]
    angle = (second * np.float32(math.tau)).astype(float)
    normal = np.sqrt(-2 * np.log(first.astype(float))) * np.cos(angle)
    return np.stack([narrow[0], wide[3]]), first.view(I32), normal


@Case.of(gives(drawn), 1e-6, seed=-(2**40) - 5)
@T.prim_func
def random_numbers(
    seed: T.Buffer((1,), "int64"),
    out: T.Buffer((2, 64), "uint32"),
    out_uniform: T.Buffer((64,), I32),
    out_normal: T.Buffer((64,), F32),
):
    offsets = tile.arange(-8, 56)
    tile.store(out, [0, 0], tile.randint(seed[0], offsets))
    tile.store(out, [1, 0], tile.randint4x(2**64 - 3, tile.arange(64).to(tl.int64) << 28)[3])
    tile.store(out_uniform, [0], tile.rand(seed[0], offsets).to(tl.int32, bitcast=True))
    tile.store(out_normal, [0], tile.randn(seed[0], offsets))
