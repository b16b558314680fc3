"""The emulated GPU gives CUDA's documented results, and catches the faults that are planted here."""

import numpy as np
import pytest
from compiling import document, without_nvrtc
from emulated_gpu import GUARDS, ORDERS, EmulatedGpu, KernelFault

import zyxc
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.plan import Gemm, KernelCode
from zyxc.runtime.cuda.device import emulating

THREADS = 128
NEIGHBOUR = "__shared__ int s[128]; s[t] = x[t]; {} y[t] = s[{}];"
BODIES = {
    "copy": "y[t] = x[t];",
    "reverse": NEIGHBOUR.format("__syncthreads();", "127 - t"),
    "no_barrier": NEIGHBOUR.format("", "127 - t"),
    "warp_barrier_only": NEIGHBOUR.format("__syncwarp();", "t ^ 32"),
    "no_warp_barrier": NEIGHBOUR.format("", "t ^ 1"),
    "overwritten_early": NEIGHBOUR.format("__syncthreads();", "127 - t") + "s[t] = -7;",
    "stale_shared": "__shared__ int s[128]; y[blockIdx.x * 64 + t] = s[t]; s[t] = 1;",
    "tickets": "y[1 + atomicAdd(y, 1)] = blockIdx.x * blockDim.x + t;",
    "down": "y[t] = __shfl_down_sync(~0u, x[t], 3, 16);",
    "up": "y[t] = __shfl_up_sync(~0u, x[t], 2);",
    "butterfly": "int v = x[t]; for (int by = 16; by; by /= 2) v += __shfl_xor_sync(~0u, v, by); y[t] = v;",
    "halves": "int v = x[t]; for (int n = t / 16 % 2; n < 3; ++n)"
    " v += __shfl_sync(t & 16 ? 0xffff0000 : 0xffff, v, 0, 16); y[t] = __shfl_xor_sync(~0u, v, 16);",
    "votes": "y[t] = __popc(__ballot_sync(~0u, x[t] % 3 == 0)) + 100 * __syncthreads_count(x[t] < 7);",
    "write_past": "y[t + 1] = 0;",
    "read_past": "y[t] = x[t + 1];",
    "write_before": "y[t - 1] = 0;",
    "read_before": "y[t] = x[t - 1];",
    "shared_index": NEIGHBOUR.format("__syncthreads();", "t + 2"),
    "shared_pointer": "__shared__ int s[128]; int* p = s; p[t + 1] = 0;",
    "shared_far": "__shared__ int s[1024], u[4]; int* p = s; u[0] = 0; y[t] = p[t + 1024] + p[-1 - t];",
    "misaligned": "if (t == 0) *(int4*)y = *(const int4*)(x + 1);",
    "overflow": "y[t] = x[t] * 0x7fffffff / 2;",
    "early_return": "if (t == 5) return; __syncthreads();",
    "two_barriers": "if (t < 64) __syncthreads();\nelse __syncthreads();",
    "lane_missing": "if (t % 32) y[t] = __shfl_xor_sync(~0u, t, 1);",
    "endless": "struct R { static int f(int n) { return n < 0 ? 0 : f(n + 1) + 1; } }; y[t] = R::f(0);",
}
X = np.arange(THREADS, dtype=np.int32)


def code(name, body):
    source = f'extern "C" __global__ void {name}(const int* x, int* y) {{ int t = threadIdx.x; {body} }}'
    return KernelCode(name, "cuda", source, b"", 1)


@pytest.fixture(scope="module")
def kernels():
    return dict(zip(BODIES, EmulatedGpu().load([code(*item) for item in BODIES.items()]), strict=True))


def uploaded(gpu, array):
    memory = gpu.allocate(array.nbytes)
    gpu.upload(memory.pointer, array)
    return memory


def downloaded(gpu, memory, like):
    gpu.download(result := np.empty_like(like), memory.pointer)
    return result


def run(kernel, blocks=1, threads=THREADS, y=None, **options):
    gpu, y = EmulatedGpu(**options), np.zeros_like(X) if y is None else y
    source, target = uploaded(gpu, X), uploaded(gpu, y)
    gpu.launch(kernel, blocks, threads, [source.pointer, target.pointer])
    return downloaded(gpu, target, y)


def halves():
    v = X.reshape(-1, 2, 16)
    return (v + v[..., :1] * np.array([[7], [3]]))[:, ::-1].reshape(-1)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "reverse": X[::-1],
        "down": np.where(X % 16 < 13, X + 3, X),
        "up": np.where(X % 32 < 2, X, X - 2),
        "butterfly": X.reshape(-1, 32).sum(1).repeat(32),
        "halves": halves(),
        "votes": (X % 3 == 0).reshape(-1, 32).sum(1).repeat(32) + 700,
    }.items(),
)
def test_threads_that_work_together_get_the_documented_results(kernels, name, expected, order):
    np.testing.assert_array_equal(run(kernels[name], order=order), expected)


def test_each_order_runs_every_thread_once_and_in_its_own_way(kernels):
    tickets = np.zeros(1 + 6 * 70, np.int32)
    forward, reverse, shuffled = (
        run(kernels["tickets"], 6, 70, tickets, order=x)[1:].tolist() for x in ORDERS
    )
    assert forward == reverse[::-1] == sorted(shuffled) == list(range(6 * 70))
    assert shuffled not in (forward, reverse)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("name", "intended"),
    {
        "no_barrier": X[::-1],
        "warp_barrier_only": X ^ 32,
        "no_warp_barrier": X ^ 1,
        "overwritten_early": X[::-1],
    }.items(),
)
def test_a_missing_barrier_spoils_the_result(kernels, name, intended, order):
    assert (run(kernels[name], order=order) != intended).sum() >= THREADS // 2


@pytest.mark.parametrize(
    ("name", "guard", "cause"),
    [
        ("write_past", "end", "thread 127: illegal address, at byte 512 of 512"),
        ("read_past", "end", "illegal address, at byte 512 of 512"),
        ("write_before", "start", "illegal address, at byte -4 of 512"),
        ("read_before", "start", "illegal address, at byte -4 of 512"),
        ("write_past", "start", "writes beside an allocation"),
        ("write_before", "end", "writes beside an allocation"),
        ("shared_index", "end", "an index is outside its array on line 1"),
        ("shared_pointer", "end", "writes past the end of its shared memory"),
        ("shared_far", "end", "illegal address"),
        ("misaligned", "end", "misaligned address"),
        ("overflow", "end", "a signed integer overflows"),
        ("early_return", "end", "divergent barrier: only 127 of 128"),
        ("two_barriers", "end", "divergent barrier: some threads wait on line [12], and some on line [12]"),
        ("lane_missing", "end", "deadlock"),
        ("endless", "end", "illegal address"),
    ],
)
def test_a_planted_fault_is_an_exception_after_which_kernels_still_run(kernels, name, guard, cause):
    with pytest.raises(KernelFault, match=f"{name}.*{cause}"):
        run(kernels[name], guard=guard)
    np.testing.assert_array_equal(run(kernels["reverse"]), X[::-1])


@pytest.mark.parametrize("guard", GUARDS)
def test_fresh_memory_and_each_blocks_shared_memory_are_poisoned(kernels, guard):
    gpu = EmulatedGpu(guard=guard)
    assert np.isnan(downloaded(gpu, gpu.allocate(36), np.zeros(9, np.float32))).all()
    assert (run(kernels["stale_shared"], blocks=2, threads=64, guard=guard) == -1).all()


def test_work_waits_in_the_queue_and_keeps_released_memory_for_its_turn(kernels):
    gpu, data = EmulatedGpu(), X.copy()
    source, target = uploaded(gpu, data), gpu.allocate(X.nbytes)
    gpu.launch(kernels["copy"], 1, THREADS, [source.pointer, target.pointer])
    data[:] = 0
    del source
    assert (gpu.queued, gpu.allocated_bytes) == (2, X.nbytes)
    np.testing.assert_array_equal(downloaded(gpu, target, X), X)
    assert gpu.queued == 0


def test_a_recording_runs_only_when_replayed_and_must_not_outlive_its_memory(kernels):
    gpu = EmulatedGpu()
    source, target = uploaded(gpu, X), uploaded(gpu, 0 * X)
    pointers = [source.pointer, target.pointer]
    replay = gpu.record(lambda: gpu.launch(kernels["copy"], 1, THREADS, pointers))
    assert not downloaded(gpu, target, X).any()
    replay()
    np.testing.assert_array_equal(downloaded(gpu, target, X), X)
    del source
    with pytest.raises(KernelFault, match="not to the GPU's memory"):
        replay()
    with pytest.raises(KernelFault, match="cannot be recorded"):
        gpu.record(gpu.wait)


def test_the_limits_of_a_device_hold(kernels):
    gpu = EmulatedGpu(memory_bytes=1000)
    memory = gpu.allocate(X.nbytes)
    for blocks, threads in [(0, 1), (2**31, 1), (1, 0), (1, 1025)]:
        with pytest.raises(KernelFault, match="cannot be launched"):
            gpu.launch(kernels["copy"], blocks, threads, [memory.pointer] * 2)
    with pytest.raises(KernelFault, match="takes 2 arguments"):
        gpu.launch(kernels["copy"], 1, 1, [memory.pointer])
    with pytest.raises(KernelFault, match="not to the GPU's memory"):
        gpu.launch(kernels["copy"], 1, 1, [X.ctypes.data, memory.pointer])
    with pytest.raises(KernelFault, match="not all in one allocation"):
        gpu.upload(memory.pointer + 4, X)
    with pytest.raises(KernelFault, match="49156 bytes of shared memory"):
        gpu.load([code("large", "__shared__ int s[12288], u[1]; y[t] = s[t] + u[0];")])
    with pytest.raises(MemoryError, match="out of GPU memory"):
        gpu.allocate(X.nbytes)


def test_gemm_follows_transposes_leading_dimensions_and_strides():
    rng, gpu = np.random.default_rng(0), EmulatedGpu()
    a, b = (rng.integers(9, size=shape).astype(np.float32) for shape in ((2, 3, 6), (5, 4)))
    expected = a[..., :4] @ b.T
    left, right, result = uploaded(gpu, a), uploaded(gpu, b), gpu.allocate(expected.nbytes)
    gemm = Gemm(DType.FLOAT32, 2, 3, 5, 4, (False, True), (6, 4), (18, 0))
    gpu.gemm(gemm, left.pointer, right.pointer, result.pointer)
    np.testing.assert_array_equal(downloaded(gpu, result, expected), expected)


@pytest.mark.parametrize("target", ["cuda", ["cpu", "cuda"]])
def test_its_timings_never_count_as_measured(target, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    graph = document({"x": X}, [("y", "negative", ["x"])])
    graph["nodes"][0]["device"] = "cuda"
    with emulating(EmulatedGpu()), without_nvrtc():
        program = zyxc.compile(graph, target=target, budget=0.2)
        np.testing.assert_array_equal(program({"x": X})["y"], -X)
    assert [(kernel["device"], kernel["cost"]) for kernel in program.report["kernels"]] == [
        ("cuda", "estimated")
    ]
    assert program.report.get("link", {}).get("cost") != "measured"
