"""Mods as functions of tiles, against PyTorch running them on every place."""

import pytest
import torch
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx import tile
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


def test_positions_stay_in_32_bits():
    document = torch.zeros(2, 9, dtype=torch.int32)

    def mod(b, h, i, j):
        is_near = ((i // 64 - j // 64).abs() < 3) | (j % 5 == 0)
        return (document[b, i] == document[b, j]) & torch.where(is_near, 1, 0).bool()

    assert "int64" not in program(None, *recorded(mod, "mask")[0]).script()
