"""The counters give the answers that NVIDIA's programming guide and occupancy calculator give."""

import pytest
from counting_gpu import CountingGpu

from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.occupancy import A100, H100, BlockResources
from zyxc.compiler.plan import KernelCode

# A case is a branch, so that g++ builds a single kernel.
TRANSPOSE = (
    "for (int r = 0; r < 32; ++r) s[r * n + t] = x[r * 32 + t]; __syncthreads();"
    "for (int r = 0; r < 32; ++r) y[r * 32 + t] = s[t * n + r];"
)
BODIES = {
    "strided": "y[t] = x[t * n];",
    "offset": "y[t] = x[t + n];",
    "vectors": "((float4*)y)[t] = ((const float4*)x)[t * n];",
    "in_helper": "auto at = [&](int i) { return x[i]; }; y[t] = at(t) + at(t + 32);",
    "skipping": "for (int r = 0; r < 8; ++r) if (t / 8 != r) y[r * 32 + t] = 0;",
    "naive_transpose": "for (int r = 0; r < 32; ++r) y[t * 32 + r] = x[r * 32 + t];",
    "transpose": TRANSPOSE,
    "shared_bytes": "y[t] = ((char*)s)[t * n];",
    "shared_words": "y[t] = s[t * n];",
    "shared_doubles": "y[t] = ((double*)s)[t * n];",
    "shared_vectors": "float4 v = ((float4*)s)[t * n]; y[t] = v.x;",
    "ldmatrix": "unsigned f[4]; load_fragments(f, (unsigned short*)s + t * n); y[t] = f[0];",
    "copied": "start_copy((float4*)s + t * n, (const float4*)x + t, true); commit_copies(); await_copies<0>();",
    "registers": "float a[4] = {}; for (int r = 0; r < 4; ++r) a[r] = __shfl_xor_sync(~0u, t, r); y[t] = a[n];",
    "some_blocks": "if (blockIdx.x < n) for (int r = 0; r < 1000; ++r) y[t] = 0;",
}
SOURCE = f"""extern "C" __global__ void cases(const float* x, float* y, long long which, long long n) {{
  __shared__ __attribute__((aligned(16))) float s[2048];
  int t = threadIdx.x;
  {" ".join(f"if (which == {number}) {{ {body} }}" for number, body in enumerate(BODIES.values()))}
}}"""


@pytest.fixture(scope="module")
def count():
    gpu = CountingGpu()
    gpu.wanted = {"cases"}
    [kernel] = gpu.load([KernelCode("cases", "cuda", SOURCE, b"", 1)])
    x, y = gpu.allocate(1 << 14), gpu.allocate(1 << 14)

    def count(name, n=0, blocks=1):
        gpu.launch(kernel, blocks, 32, [x.pointer, y.pointer, list(BODIES).index(name), n])
        gpu.wait()
        return gpu.launches.pop("cases")

    return count


@pytest.mark.parametrize(
    ("name", "n", "sectors", "ideal"),
    [
        ("strided", 0, 1, 1),
        ("strided", 1, 4, 4),
        ("strided", 2, 8, 4),
        ("strided", 8, 32, 4),
        ("strided", 32, 32, 4),
        ("offset", 1, 5, 4),
        ("offset", 8, 4, 4),
        ("vectors", 1, 16, 16),
        ("vectors", 2, 32, 16),
        ("in_helper", 0, 8, 8),
        ("registers", 0, 0, 0),
    ],
)
def test_a_request_takes_each_sector_that_it_touches_once(count, name, n, sectors, ideal):
    counts = count(name, n)
    assert (counts.load_sectors, counts.ideal_load_sectors, counts.wavefronts) == (sectors, ideal, 0)


def test_lanes_that_skip_a_step_of_a_loop_join_the_others_at_the_next(count):
    counts = count("skipping")
    assert counts.store_sectors == counts.ideal_store_sectors == 4 * 3 + 4 * 4


def test_a_transpose_needs_shared_memory_to_coalesce_and_padding_to_avoid_conflicts(count):
    naive, unpadded, padded = count("naive_transpose"), count("transpose", 32), count("transpose", 33)
    assert [x.load_sectors for x in (naive, unpadded, padded)] == [128, 128, 128]
    assert [x.store_sectors for x in (naive, unpadded, padded)] == [1024, 128, 128]
    assert (unpadded.worst_conflict, unpadded.wavefronts, unpadded.ideal_wavefronts) == (32, 32 + 32 * 32, 64)
    assert (padded.worst_conflict, padded.wavefronts, padded.ideal_wavefronts) == (1, 64, 64)


@pytest.mark.parametrize(
    ("name", "passes", "ways_by_stride"),
    [
        ("shared_bytes", 1, {1: 1, 4: 1, 8: 2}),
        ("shared_words", 1, {0: 1, 1: 1, 2: 2, 3: 1, 8: 8}),
        ("shared_doubles", 2, {1: 1, 2: 2, 3: 1, 16: 16}),
        ("shared_vectors", 4, {1: 1, 2: 2, 5: 1, 8: 8}),
        ("copied", 4, {1: 1, 4: 4}),
        ("ldmatrix", 4, {8: 1, 32: 4, 40: 1, 64: 8}),
    ],
)
def test_bank_conflicts_follow_the_stride_and_the_width(count, name, passes, ways_by_stride):
    for stride, ways in ways_by_stride.items():
        counts = count(name, stride)
        assert (counts.worst_conflict, counts.wavefronts) == (ways, ways * passes)
        assert counts.ideal_wavefronts == passes


def test_a_sample_of_the_grid_finds_how_many_blocks_do_work(count):
    assert count("some_blocks", 7, blocks=300).working_blocks == 7
    assert count("some_blocks", 5000, blocks=5000).working_blocks == 5000
    sampled = count("some_blocks", 1000, blocks=4000)
    assert sampled.working_blocks == pytest.approx(1000, rel=0.1)
    assert sampled.store_sectors < 50 * 1000 * 4


@pytest.mark.parametrize(
    ("block", "on_a100", "on_h100"),
    [
        (BlockResources(32, 16), 32, 32),
        (BlockResources(256, 32), 8, 8),
        (BlockResources(256, 33), 6, 6),
        (BlockResources(64, 168), 6, 6),
        (BlockResources(1024, 65), 0, 0),
        (BlockResources(128, 32, 32 << 10), 4, 6),
        (BlockResources(128, 32, 48 << 10), 3, 4),
    ],
)
def test_warps_registers_and_shared_memory_each_limit_the_resident_blocks(block, on_a100, on_h100):
    assert (A100.resident_blocks(block), H100.resident_blocks(block)) == (on_a100, on_h100)


def test_occupancy_and_waves_follow_from_what_ptxas_reports():
    source = 'extern "C" __global__ void k(int* y) { __shared__ int s[12288]; s[*y] = 1; *y = s[y[1]]; }'
    built = nvrtc.build(source, "k", H100.architecture)
    block = BlockResources(256, built.registers, built.shared_bytes)
    assert (built.shared_bytes, H100.occupancy(block), H100.waves(1056, block)) == (48 << 10, 0.5, 2)
