"""Drawn programs give, in every element, what Python gives by running their text.

`TVM_TIRX_SEED` names another series of them, and `TVM_TIRX_DRAWS` says how many a GPU runs.
"""

import os
from dataclasses import replace

import pytest
import tvm
from drawing import draw, naming
from graph_kernels import GRAPH_KERNELS, compiled
from machines import CPU, GPU, SIMULATOR, in_fragments
from serial_threads import THREADS

from tvm_tirx.driver import pipeline
from tvm_tirx.target import device_target

SEED = os.environ.get("TVM_TIRX_SEED", "0")
BATCH = ["loops"] * 5 + ["graph"] * 4 + ["tiles"]
BATCHES = int(os.environ.get("TVM_TIRX_DRAWS", "300")) // len(BATCH)


def check(machine, drawn):
    drawn.check(lambda arguments: machine.run(drawn.func, arguments))


@pytest.mark.parametrize("number", range(24))
@pytest.mark.parametrize("kind", ["loops", "graph"])
def test_on_llvm_and_by_threads_in_any_order(kind, number):
    drawn = draw(kind, f"{SEED} {number}")
    check(CPU, drawn)
    check(THREADS, drawn)


def check_no_fallback(drawn, arch):
    whole = compiled(drawn.func, arch)
    for part in whole.parts or [whole]:
        assert part.variants or "writes nothing" in part.fallback_reason, drawn.title


@pytest.mark.parametrize("number", range(24))
@pytest.mark.parametrize("kind", ["loops", "graph"])
def test_by_the_kernels_of_its_graph(kind, number):
    drawn = draw(kind, f"{SEED} cut {number}")
    check(GRAPH_KERNELS, drawn)
    if kind == "graph":
        check_no_fallback(drawn, "sm_100a")


@pytest.mark.parametrize("number", range(4))
def test_graphs_in_the_simulator(number):
    check(SIMULATOR, draw("graph", f"{SEED} {number}"))


@pytest.mark.parametrize("number", range(16))
def test_tiles_on_llvm(number):
    check(CPU, draw("tiles", f"{SEED} {number}"))


@pytest.mark.parametrize("number", range(4))
def test_tiles_in_the_simulator(number):
    check(SIMULATOR, draw("tiles", f"{SEED} {number}"))


@pytest.fixture
def own_context(request):
    """Ends the process if the test has lost its CUDA context. pytest-xdist starts another."""
    import torch

    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if hasattr(request.config, "workerinput"):
            os._exit(1)
        request.session.shouldfail = "the CUDA context is lost"


def build_together(programs):
    """If that fails, each is built alone to find the one at fault."""
    functions = {name: x.func.with_attr("global_symbol", name) for name, x in programs.items()}
    try:
        return tvm.tirx.build(tvm.IRModule(functions), device_target(), pipeline="tvm_tirx")
    except Exception:
        for drawn in programs.values():
            with naming(drawn.title):
                GPU.build(drawn.func)
        raise


@pytest.mark.gpu
@pytest.mark.usefixtures("own_context")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_on_the_gpu(batch, monkeypatch):
    """They are built together, since NVRTC takes longer over its headers than over one."""
    import torch

    def run(kernel, arguments):
        GPU.call(kernel, arguments)
        torch.cuda.synchronize()  # Copying back empty tensors does not wait.

    programs = {f"drawn_{i}": draw(kind, f"{SEED} {batch} {i}") for i, kind in enumerate(BATCH)}
    if batch % 2:
        tiles = programs[name := f"drawn_{BATCH.index('tiles')}"]
        programs[name] = replace(tiles, func=in_fragments(tiles.func))
    fallen, lower = [], pipeline._lower_fallback
    monkeypatch.setattr(pipeline, "_lower_fallback", lambda x: fallen.append(x) or lower(x))
    monkeypatch.setenv("TVM_TIRX_CACHE_MIB", "0")
    library = build_together(programs)
    for name, drawn in programs.items():
        drawn.check(lambda arguments, name=name: run(library[name], arguments))
    names = {x.name_hint for module in fallen for x in module.functions}
    for (name, drawn), kind in zip(programs.items(), BATCH, strict=True):
        if kind == "graph" and any(x.startswith(name) for x in names):
            check_no_fallback(drawn, device_target())
