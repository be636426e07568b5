"""Mods as functions of tiles, against PyTorch running them on every place."""

import pytest
import torch
from machines import RARELY
from test_torch_attention import check_batched
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx import tile
from tvm_tirx.ir import collect
from tvm_tirx.ir import dtype_of as dtype_in
from tvm_tirx.torch.attention.mods import mods_of, record
from tvm_tirx.torch.kernels import dtype_of, launch

SIDE, BATCH, HEAD = 64, 1, 2
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def program(_, text, forms, role):
    """Applies a mod to a square of scores, whose first query and key are `first`."""
    mods = mods_of(text, forms, role == "slope")
    scores, out = (tirx.decl_buffer((SIDE, SIDE), "float32", x) for x in ("scores", "out"))
    first = tirx.Var("first", "int32")

    def apply():
        at = first + tile.arange(SIDE)
        given = [] if role == "mask" else [tile.load(scores, [0, 0], (SIDE, SIDE))]
        found = getattr(mods, role)(*given, BATCH, HEAD, at[:, None], at[None, :])
        tile.store(out, [0, 0], found + tile.zeros((SIDE, SIDE), "float32"))

    @T.prim_func(check_well_formed=False)
    def main() -> None:
        for _ in T.parallel(1):
            apply()

    return tirx.PrimFunc([*mods.captured, first, scores, out], main.body, attrs=main.attrs)


def recorded(mod, role):
    text, captured = record(*((None, mod) if role == "mask" else (mod, None)))
    forms = tuple((dtype_of(x), tuple(n != 1 for n in x.shape)) for x in captured)
    return (text, forms, role), captured


def applied(mod, role, scores, first=0):
    (options, captured), out = recorded(mod, role), torch.empty_like(scores)
    launch(program, options, *captured, first, scores, out)
    return out


def places(device, first=0):
    at = torch.arange(SIDE, dtype=torch.int32, device=device) + first
    return torch.broadcast_tensors(at.new_tensor(BATCH), at.new_tensor(HEAD), at[:, None], at)


@on_each_device
def test_integers_keep_their_types_and_signs(device):
    torch.manual_seed(0)
    table = torch.randint(-(2**40), 2**40, (2 * SIDE,), device=device)

    def mod(b, h, i, j):
        wide = (i.long() * 4 + j) % 7 + (i.long() + j.long()) // 2**30
        wrapped = (i * 1103515245 + j) % 5 + (i - j) // 3 + (j - i).long().abs() % 4
        read = table[i - j] % 11 + (table[j - i].clamp(-5, 9) - i).clamp(min=-3)
        return ((wide + wrapped + read) % 2 == 0) ^ ((i > j) & (table[h] < j) | (j % 8 == b))

    scores = torch.zeros(SIDE, SIDE, device=device)
    for first in 0, 2**31 - 2**17:
        assert torch.equal(applied(mod, "mask", scores, first), mod(*places(device, first)).float())


@on_each_device
def test_a_mod_reduces_the_axes_that_it_takes_whole(device):
    torch.manual_seed(0)
    scores = torch.randn(SIDE, SIDE, device=device)
    b, h, i, j = places(device)
    ends = torch.tensor([5, 20, 41], device=device)

    def mod_with(q, k):
        def mod(x, b, h, i, j):
            dot = (
                torch.dot(q[b, h, i], k[j]) + (q[b, h, i] - k[j]).abs().amax() * k[j].softmax(0)[h]
            )
            return x + dot * ((i >= ends).sum() == (j >= ends).sum())

        return mod

    texts = []
    for length, size in (SIDE, 4), (SIDE + 9, 4), (SIDE, 3):
        q, k = (
            torch.randn(2, 3, length, size, device=device),
            torch.randn(length, size, device=device),
        )
        rows, keys = q[b, h, i].double(), k[j].double()
        dots = (rows * keys).sum(2) + (rows - keys).abs().amax(2) * keys.softmax(2)[..., HEAD]
        is_near = torch.bucketize(i.long(), ends, right=True) == torch.bucketize(
            j.long(), ends, right=True
        )
        found = applied(mod_with(q, k), "score", scores)
        torch.testing.assert_close(found, (scores + dots * is_near).float())
        texts.append(record(mod_with(q, k), None)[0])
    assert texts[0] == texts[1] != texts[2]


@torch.library.custom_op("tvm_tirx_tests::bent", mutates_args=())
def bent(x: torch.Tensor, knee: float) -> torch.Tensor:
    return torch.tanh(x * knee) + x


@on_each_device
def test_a_custom_operator_is_traced_and_derived(device):
    def mod(x, b, h, i, j):
        return bent(x / 3, 2.0)

    scores = torch.randn(
        SIDE, SIDE, device=device, generator=torch.Generator(device).manual_seed(0)
    )
    curve = torch.tanh(scores.double() * 2 / 3)
    torch.testing.assert_close(applied(mod, "score", scores), (curve + scores / 3).float())
    torch.testing.assert_close(applied(mod, "slope", scores), (1 - 2 / 3 * curve**2).float())


def test_what_a_mod_cannot_do_is_named():
    wide = torch.zeros(SIDE, 3, 5)
    for reason, mod in (
        ("one value", lambda b, h, i, j: wide[i].sum(1).amax() > j),
        ("elementwise", lambda b, h, i, j: wide[i, 0].cumsum(0)[j] > 0),
    ):
        with pytest.raises(NotImplementedError, match=reason):
            program(None, *recorded(mod, "mask")[0])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=RARELY), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_attention_and_its_gradients_with_reductions(device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 200, 64, device=device).bfloat16()
    of_queries, of_keys = torch.randn(2, 2, 200, 16, device=device) / 2
    ends = torch.tensor([50, 170], device=device)

    def score_mod(x, b, h, i, j):
        return x * (of_queries[h, i] * of_keys[h, j]).sum(-1).tanh()

    def mask_mod(b, h, i, j):
        return (i.unsqueeze(-1) >= ends).sum(-1) == (j.unsqueeze(-1) >= ends).sum(-1)

    check_batched([q, k, v], score_mod=score_mod, mask_mod=mask_mod)


def test_a_slope_stays_in_float32():
    options, _ = recorded(lambda x, *_: (x * 0.3).exp() * x, "slope")
    products = collect(program(None, *options).body, tirx.Mul)
    assert {dtype_in(x) for x in products} - {"int32"} == {"float32"}


def test_a_clamped_index_takes_no_choice():
    table = torch.zeros(9)
    options, _ = recorded(lambda x, b, h, i, j: x + table[(i - j).clamp(-4, 4) + 4], "score")
    assert "Select" not in program(None, *options).script()


def test_positions_stay_in_32_bits():
    document = torch.zeros(2, 9, dtype=torch.int32)

    def mod(b, h, i, j):
        is_near = ((i // 64 - j // 64).abs() < 3) | (j % 5 == 0)
        return (document[b, i] == document[b, j]) & torch.where(is_near, 1, 0).bool()

    assert "int64" not in program(None, *recorded(mod, "mask")[0]).script()


def test_a_recording_has_a_name_that_inductor_can_put_in_a_comment():
    first, second = (record(lambda x, *_, n=n: x * n, None)[0] for n in (2, 3))
    assert first != second and first.isalnum()
