"""What a call promises about streams and graphs, for each thing that needs scratch memory."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from machines import GPU
from programs import matmul
from tvm import tirx
from tvm.script import tirx as T

from tvm_tirx import tile

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
M = tirx.Var("M", "int32")
LONG_CYCLES = 2_000_000_000  # about a second


@T.prim_func
def two_products(
    X: T.Buffer((M, 64), "float16"),
    W: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((M, 64), "float32"),
):
    """A recurrence that changes nothing keeps the products apart, so H is in scratch memory."""
    H = T.alloc_buffer((M, 64), "float16")
    for i, j in T.grid(M, 64):
        H[i, j] = T.float16(0)
        for k in range(64):
            H[i, j] += X[i, k] * W[j, k]
    for i, j in T.grid(M, 63):
        H[i, j + 1] = T.max(H[i, j] - T.float16(30000), H[i, j + 1])
    for i, j in T.grid(M, 64):
        Y[i, j] = 0.0
        for k in range(64):
            Y[i, j] += T.float32(H[i, k]) * T.float32(W[j, k])


@T.prim_func
def with_own_maps(
    X: T.Buffer((M, 64), "float16"),
    W: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((M, 64), "float32"),
):
    for m in T.parallel(M // 128):
        rows = tile.make_tensor_descriptor(X.ptr_to([m * 128, 0]), [128, 64], [64, 1], (128, 64))
        tile.store(Y, [m * 128, 0], tile.dot(rows.load([0, 0]), tile.load(W, [0, 0], (64, 64)).T))


@T.prim_func
def by_the_fallback(
    X: T.Buffer((M, 64), "float16"),
    W: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((M, 64), "float32"),
):
    H = T.alloc_buffer((M, 64), "float64")
    for i, j in T.grid(M, 64):
        H[i, j] = 0.0
        for k in range(64):
            H[i, j] += T.float64(X[i, k]) * T.float64(W[j, k])
    for i, j in T.grid(M, 64):
        total: T.float64 = 0.0
        for k in range(64):
            total += H[M - 1 - i, k] * T.float64(W[j, k])
        Y[M - 1 - i, j] = T.float32(total)


@T.prim_func(s_tir=True)
def scheduled_by_hand(
    X: T.Buffer((M, 64), "float16"),
    W: T.Buffer((64, 64), "float16"),
    Y: T.Buffer((M, 64), "float32"),
):
    H = T.alloc_buffer((M, 64), "float32")
    for i in T.thread_binding(M, "blockIdx.x"):
        for j in T.thread_binding(64, "threadIdx.x"):
            H[i, j] = 0.0
            for k in range(64):
                H[i, j] += T.float32(X[i, k]) * T.float32(W[j, k])
    for i in T.thread_binding(M, "blockIdx.x"):
        for j in T.thread_binding(64, "threadIdx.x"):
            Y[i, j] = H[i, j]


STREAMED = {"tvm_tirx.plan": {"tile_m": 128, "tile_k": 16, "swap": False, "stream_k": 1}}
# The function, how many products it chains, and how far X and Y are from an aligned address.
CASES = {
    "temporaries": (two_products, 2, 0),
    "fallback_temporaries": (by_the_fallback, 2, 0),
    "scheduled_temporaries": (scheduled_by_hand, 1, 0),
    "maps": (with_own_maps, 1, 0),
    "aligned_copies": (matmul("m", 64, 64, "float16", "float32"), 1, 1),
    "stream_k": (matmul("m", 64, 64, "float16", "float32").with_attr(STREAMED), 1, 0),
    "copies_within_temporaries": (two_products, 2, 1),
}


class Call:
    """Small integers, whose products are exact."""

    def __init__(self, kernel, products, shift, rows=1024):
        def placed(values):
            room = torch.empty(values.numel() + shift, dtype=values.dtype, device="cuda")
            return room[shift:].view(values.shape).copy_(values)

        x, self.w = (torch.randint(-2, 3, (n, 64), device="cuda").half() for n in (rows, 64))
        self.expected = x.double()
        for _ in range(products):
            self.expected = self.expected @ self.w.double().T
        self.kernel, self.x = kernel, placed(x)
        self.y = placed(torch.full((rows, 64), torch.nan, device="cuda"))
        torch.cuda.synchronize()

    def __call__(self, stream=None):
        with torch.cuda.stream(stream):
            self.kernel(self.x, self.w, self.y)

    def check(self):
        torch.cuda.synchronize()
        assert torch.equal(self.y.double(), self.expected)
        self.y.fill_(torch.nan)
        torch.cuda.synchronize()


@pytest.fixture(params=CASES)
def prepare(request):
    """Makes calls of a kernel that has never run."""
    func, products, shift = CASES[request.param]
    return functools.partial(Call, GPU.build(func), products, shift)


def test_a_first_call_is_captured_and_replays_after_a_larger_one(prepare):
    small, large = prepare(), prepare(rows=1 << 20)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        small()
    for _ in range(2):
        large()
        graph.replay()
        small.check(), large.check()


def test_two_streams_share_nothing(prepare):
    calls = {torch.cuda.Stream(): prepare(rows=1 << 16) for _ in range(2)}
    for _ in range(20):
        torch.cuda._sleep(2_000_000)
        start = torch.cuda.current_stream().record_event()
        for stream, call in calls.items():
            stream.wait_event(start)
            call(stream)
        for call in calls.values():
            call.check()


def test_a_new_size_does_not_wait_for_the_gpu(prepare):
    first, larger = prepare(), prepare(rows=1 << 22)
    first()
    torch.cuda._sleep(LONG_CYCLES)
    slept = torch.cuda.current_stream().record_event()
    larger()
    assert not slept.query()
    larger.check()


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_call_and_a_capture_in_another_thread_leave_each_other_alone(prepare, mode):
    captured, beside, stream = prepare(), prepare(rows=1 << 18), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph, capture_error_mode=mode):
        other.submit(beside, stream).result()
        captured()
        other.submit(beside, stream).result()
    graph.replay()
    captured.check(), beside.check()
