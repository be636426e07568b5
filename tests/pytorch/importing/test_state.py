"""Programs that update buffers and inputs, and the decode steps of `transformers` models."""

import copy

import pytest
import torch
import tvm
import tvm_ffi
from exports import build, export, machine_of
from machines import RARELY
from relax_models import HOPPER, launches_of, lowered, with_kernels
from tiny_models import WORDS, judge_of, model_of, static_step
from torch.utils._pytree import tree_leaves
from transformers.integrations.executorch import register_dynamic_cache_export_support

from tvm_tirx.relax import passes
from tvm_tirx.torch import to_relax

register_dynamic_cache_export_support()
AUTO = torch.export.Dim.AUTO
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
each_decoder = pytest.mark.parametrize("name", ["llama", pytest.param("qwen3", marks=RARELY)])
pytestmark = pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")


def on(device, *tensors):
    return [tvm.runtime.from_dlpack(x.to(device, copy=True).contiguous()) for x in tensors]


@with_kernels
@each_decoder
def test_decoding_with_a_static_cache(name, device):
    model, tokens = model_of(name, 64), torch.randint(WORDS, (1, 4))
    machine, check = machine_of(static_step(model), device), judge_of(model, tokens)
    state = machine["new_state"]()
    for at in torch.arange(4).split(1):
        check(torch.from_dlpack(machine["main"](*on(device, tokens[:, at], at), *state)), at)
    caches = [x for x in map(torch.from_dlpack, state) if x.ndim]
    assert len(caches) == 4 and all(x[:, :, :4].all() and not x[:, :, 4:].any() for x in caches)
    assert not any(torch.from_dlpack(x).any() for x in machine["new_state"]())


@pytest.mark.parametrize("device", ["cpu", ON_GPU])
def test_one_build_fills_a_static_cache_and_decodes(device):
    model, tokens = model_of("llama", 64), torch.randint(WORDS, (2, 22))
    mod = static_step(model, 2, {"input_ids": {1: AUTO}, "cache_position": {0: AUTO}})
    machine, check = machine_of(mod, device), judge_of(model, tokens)
    state = machine["new_state"]()
    for at in torch.arange(22).split([17, 1, 1, 3]):
        check(torch.from_dlpack(machine["main"](*on(device, tokens[:, at], at), *state)), at)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("tiles", marks=RARELY), ON_GPU], indirect=True
)
@each_decoder
def test_decoding_with_a_dynamic_cache(name, device):
    model, tokens = model_of(name, 64), torch.randint(WORDS, (1, 8))
    with torch.no_grad():
        cache = model(tokens[:, :5]).past_key_values
    past = [x.clone() for x in tree_leaves(cache)]
    shapes = {"input_ids": None, "past_key_values": [[{2: AUTO}] * 2] * 2}
    example = {"input_ids": tokens[:, 5:6], "past_key_values": cache}
    main = build(to_relax(torch.export.export(model, (), example, dynamic_shapes=shapes)), device)
    check = judge_of(model, tokens)
    for at in torch.arange(5, 8).split(1):
        logits, *past = main(tokens[:, at], *past)
        check(logits, at)


@pytest.mark.gpu
def test_a_decode_step_is_captured_in_a_cuda_graph():
    model, tokens = model_of("llama", 256), torch.randint(WORDS, (1, 6))
    machine, check = machine_of(static_step(model), "cuda"), judge_of(model, tokens)
    token, place = tokens[:, :1].cuda(), torch.zeros(1, dtype=torch.int64, device="cuda")
    state, graph = machine["new_state"](), torch.cuda.CUDAGraph()
    for _ in range(2):
        machine["main"](token, place, *state)
    torch.cuda.synchronize()
    with tvm_ffi.use_torch_stream(torch.cuda.graph(graph)):
        logits = machine["main"](token, place, *state)
    for at in torch.arange(6).split(1):
        token.copy_(tokens[:, at]), place.copy_(at)
        torch.from_dlpack(logits).fill_(torch.nan)
        graph.replay()
        check(torch.from_dlpack(logits), at)


@RARELY
def test_a_layer_of_a_decode_step_has_one_kernel_for_its_cache():
    kinds = launches_of(static_step(model_of("llama", 256)))
    assert kinds.count("fallback") == 2 and len(kinds) <= 18


def by_rows(cache, places, rows):
    return cache.index_copy_(1, places, rows * 2).sum(1)


def by_indices(cache, places, rows):
    cache[:, places - 8] = rows
    cache[1, 3] = 0
    return cache.sum(1)


def twice(cache, places, rows):
    cache[:, places - 8] = rows
    between = cache.sum(1)
    cache[:, 2:6:2] = rows
    cache[:, -1] = rows[:, 0]
    return between + cache.amax(1)


def read_before(cache, places, rows):
    before = cache.sum(1)
    cache.index_copy_(1, places, rows)
    return before, cache


def read_after(cache, places, rows):
    old = cache.clone().view(-1)
    return cache.index_copy_(1, places, rows).view(-1) - old


def from_itself(cache, places, rows):
    cache[:, places] = cache[:, places.flip(0)] + rows
    return cache.index_copy_(1, places - 1, cache[:, 4:6].clone()).sum(1)


def with_its_places(cache, places, rows):
    cache.index_copy_(1, places, rows)
    places += 1
    rows.index_copy_(1, places[:1] % 2, cache[:, 5:6])
    return cache.sum(1)


def inputs_of():
    return torch.randn(2, 8, 16), torch.tensor([5, 1]), torch.randn(2, 2, 16)


@with_kernels
@pytest.mark.parametrize(
    "update", [by_rows, by_indices, twice, read_before, read_after, from_itself, with_its_places]
)
def test_an_update_in_place_means_what_it_does_in_pytorch(update, device):
    main = machine_of(to_relax(export(update, *inputs_of())), device)["main"]
    theirs = inputs_of()
    ours = on(device, *theirs)
    results, expected = main(*ours), tree_leaves(update(*theirs))
    results = list(results) if expected[1:] else [results]
    for got, wanted in zip([*results, *ours], [*expected, *theirs], strict=True):
        torch.testing.assert_close(torch.from_dlpack(got).cpu(), wanted)
    assert not {torch.from_dlpack(x).data_ptr() for x in results} & {ours[0].data_ptr()}


@pytest.mark.parametrize("update", [by_rows, twice, read_after])
def test_a_write_of_rows_makes_no_second_cache(update):
    main = lowered(to_relax(export(update, *inputs_of())))[0]["main"]
    assert ("alloc_tensor(R.shape([2, 8, 16])" in main.script()) == (update is read_after)


def test_threads_share_the_rows_of_a_long_write():
    def fill(cache, start, rows):
        cache.index_copy_(0, start + torch.arange(len(rows)), rows)
        return start + 1

    mod = to_relax(export(fill, torch.ones(999, 8), torch.tensor(3), torch.ones(500, 8)))
    with HOPPER:
        (library,) = passes.lower_relax(mod).attrs["external_mods"]
    kernels = library.imports[0].inspect_source().split("__global__")
    (write,) = (
        x for x in kernels if "index_copy" in x.partition("{")[0] and "{" in x and "threadIdx" in x
    )
    assert "for (" not in write


def test_a_buffer_starts_as_it_was_exported():
    model, batches = torch.nn.BatchNorm1d(4), torch.randn(3, 8, 4)
    model(batches[0])
    machine = machine_of(to_relax(torch.export.export(copy.deepcopy(model), (batches[0],))), "cpu")
    first, state = [x.clone() for x in model.buffers()], machine["new_state"]()
    for x in batches:
        torch.testing.assert_close(torch.from_dlpack(machine["main"](x, *state)), model(x))
    torch.testing.assert_close([*map(torch.from_dlpack, state)], [*model.buffers()])
    torch.testing.assert_close([*map(torch.from_dlpack, machine["new_state"]())], first)
