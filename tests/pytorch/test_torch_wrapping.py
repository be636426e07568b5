"""Functions that users wrap as operators: their outputs' first values, and their derivatives."""

import pytest
import torch
from relax_models import normal, on_each_device
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_tirx.torch as ops
from tvm_tirx import tile
from tvm_tirx.torch.outputs import start_of

ROWS = tirx.Var("rows", "int32")
MATRIX, VECTOR = (128, 64), (64,)


def column_reduction(kind, reduce, dtype):
    @T.prim_func
    def main(X: T.Buffer(MATRIX, dtype), Y: T.Buffer(VECTOR, dtype)):
        for m in T.parallel(2):
            tile.store(Y, [0], reduce(tile.load(X, [m * 64, 0], (64, 64)), 0), reduce=kind)

    return main


@T.prim_func
def adds(X: T.Buffer(MATRIX, "float32"), Y: T.Buffer(VECTOR, "float32")):
    for i, j in T.grid(128, 64):
        Y[j] += X[i, j]


@T.prim_func
def writes_a_part(X: T.Buffer(MATRIX, "float32"), Y: T.Buffer(VECTOR, "float32")):
    for j in range(63):
        Y[j] = X[0, j]


@T.prim_func
def writes_if(X: T.Buffer(MATRIX, "float32"), Y: T.Buffer(VECTOR, "float32")):
    for j in range(64):
        if X[0, j] < -8.0:
            Y[j] = X[0, j]


@T.prim_func
def reads_ahead(X: T.Buffer(MATRIX, "float32"), Y: T.Buffer(VECTOR, "float32")):
    for j in range(64):
        Y[j] = X[0, j]
        Y[j] += Y[T.min(j + 1, 63)]


@T.prim_func
def diagonal(X: T.Buffer(MATRIX, "float32"), Y: T.Buffer((64, 64), "float32")):
    for j in range(64):
        Y[j, j] = X[0, j]


@T.prim_func
def masks(X: T.Buffer(MATRIX, "float32"), Y: T.Buffer(MATRIX, "float32")):
    for m in T.parallel(2):
        x = tile.load(X, [m * 64, 0], (64, 64))
        tile.store(Y, [m * 64, 0], x, mask=x < -8.0)


STARTED = {
    "sum": (column_reduction("add", tile.sum, "float32"), lambda x: x.sum(0)),
    "max": (column_reduction("max", tile.max, "int32"), lambda x: x.amax(0)),
    "adds": (adds, lambda x: x.sum(0)),
    "writes_a_part": (writes_a_part, lambda x: x[0].index_fill(0, torch.tensor(63), 0)),
    "writes_if": (writes_if, lambda x: x[0] * (x[0] < -8)),
    "reads_ahead": (reads_ahead, lambda x: torch.cat([x[0, :63], x[0, 63:] * 2])),
    "diagonal": (diagonal, lambda x: x[0].diag()),
    "masks": (masks, lambda x: x * (x < -8)),
}


@pytest.fixture
def poisoned_allocations(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda shape, **options: torch.full(shape, 111, **options))


@on_each_device
@pytest.mark.parametrize("name", STARTED)
def test_an_output_starts_from_a_defined_value(name, device, poisoned_allocations):
    func, reference = STARTED[name]
    x = -1 - (normal(*MATRIX) * 9).abs().round().to(getattr(torch, str(func.params[0].dtype)))
    assert torch.equal(ops.wrap(func, f"started_{name}")(x.to(device)).cpu(), reference(x))


def test_an_output_that_is_wholly_written_is_not_filled_first():
    @T.prim_func
    def tiled(X: T.Buffer((ROWS, 64), "float32"), Y: T.Buffer((ROWS, 64), "float32")):
        for m in T.parallel(T.ceildiv(ROWS, 64)):
            tile.store(Y, [m * 64, 0], tile.load(X, [m * 64, 0], (64, 64)))

    x, k = te.placeholder((ROWS, 64)), te.reduce_axis((0, 64))
    gram = te.compute((ROWS, ROWS), lambda i, j: te.sum(x[i, k] * x[j, k], k))
    for func in (tiled, te.create_prim_func([x, gram]), scaled_by(2.0)):
        assert start_of(func, func.params[-1]) is None


def scaled_by(factor):
    @T.prim_func
    def main(X: T.Buffer((4,), "float32"), Y: T.Buffer((4,), "float32")):
        for i in range(4):
            Y[i] = X[i] * factor

    return main


@T.prim_func
def scale_in_place(X: T.Buffer((4,), "float32")):
    for i in range(4):
        X[i] = X[i] * 4.0


@on_each_device
def test_an_update_in_place_refuses_derivatives(device):
    operator = ops.wrap(scale_in_place, "scale_in_place", outputs=0)

    def loss(x):
        operator(y := x.clone())
        return (y + x).sum()

    x, compiled = torch.ones(4, device=device), torch.compile(loss, backend="aot_eager")
    assert compiled(x) == 20
    for attempt in (loss, compiled, torch.func.grad(loss)):
        with pytest.raises(RuntimeError, match="scale_in_place has no backward"):
            attempt(x.clone().requires_grad_())
    with pytest.raises(NotImplementedError, match="no forward derivative"):
        torch.func.jvp(loss, (x,), (x,))


def test_an_update_through_a_pointer_is_declared():
    @T.prim_func
    def clear(X: T.Buffer((4,), "float32")):
        T.call_extern("handle", "memset", X.data, 0, T.int64(16))

    x = torch.ones(8)
    ops.wrap(clear, "clear_by_pointer", outputs=0)(x[::2])
    assert x.tolist() == [0, 1] * 4


def test_an_output_with_a_maximum_and_a_plain_store_starts_from_zero():
    @T.prim_func
    def main(X: T.Buffer(MATRIX, "int32"), Y: T.Buffer((65,), "int32")):
        tile.store(Y, [0], tile.max(tile.load(X, [0, 0], (64, 64)), 0), reduce="max")
        Y[64] += X[0, 0]

    assert start_of(main, main.params[-1]) == 0


@on_each_device
def test_a_notebook_wraps_and_differentiates_one_name_again(device):
    x = torch.ones(4, device=device, requires_grad=True)
    for factor in (2.0, 3.0):
        operator = ops.wrap(scaled_by(factor), "scaled")
        with pytest.raises(NotImplementedError, match="no backward"):
            operator(x).sum().backward()
        torch.library.register_autograd(operator, lambda _, dy, operator=operator: operator(dy))
        for call in (torch.ops.tvm_tirx.scaled, torch.compile(operator, backend="aot_eager")):
            y = call(x)
            assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [factor] * 4
        assert torch.func.vmap(operator)(x.detach().expand(2, 4)).tolist() == [[factor] * 4] * 2
        with pytest.raises(NotImplementedError, match="no forward derivative"):
            torch.func.jvp(operator, (x.detach(),), (x.detach(),))


@pytest.mark.parametrize("name", ["column_sums", "mlp", "hidden_gradients"])
def test_a_name_is_free_though_one_of_our_own_operators_has_it(name):
    assert ops.wrap(scaled_by(2.0), name)(torch.ones(4)).tolist() == [2.0] * 4
