"""Measures the roofline of this machine: its peak arithmetic, and its bandwidth from cache and from memory."""

from collections.abc import Callable
from typing import NamedTuple

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.plan import KernelCode
from zyxc.compiler.profiler import Profiler, TimingStore, Trial, TrialBuffer
from zyxc.compiler.target import Target
from zyxc.runtime.host.limits import last_level_cache_bytes
from zyxc.runtime.native.loader import build_object

CHAINS = 12
"""Independent sums: enough to hide the latency of a multiply and add, and few enough for 16 registers."""
ARITHMETIC_STEPS = 1 << 15
CACHED_BYTES = 3 << 16
"""For each thread: past the first-level cache, and within the second."""
CACHED_PASSES = 32
UNCACHED_BYTES = 3 << 20
MOST_PROBED_BYTES = 256 << 20
"""A larger array is no further from the core."""
RACES = 2
"""A peak is the best that was seen, and other processes only ever lower it."""


class Peaks(NamedTuple):
    """Rates are for each microsecond, on all of a target's threads."""

    flops: float
    """In float32."""
    cache_bandwidth: float
    memory_bandwidth: float
    cache_bytes: int


class _Probe(NamedTuple):
    name: str
    steps: int
    """Each takes one vector into each chain."""
    buffer_bytes: int
    """For each thread. Without any, the vectors come from a register."""
    work: int
    """For each thread, in FLOPs or bytes."""
    cold: bool = False


def measure_peaks(target: Target, profiler: Profiler, store: TimingStore) -> Peaks | None:
    """The probes are timed once for each hardware. None if there is no memory to run them."""
    lanes = _lanes(target)
    step_bytes = CHAINS * lanes * 4
    streamed = CACHED_BYTES * CACHED_PASSES
    probes = [
        _arithmetic_probe(lanes),
        _Probe("peak_cache", streamed // step_bytes, CACHED_BYTES, streamed),
        _Probe("peak_memory", UNCACHED_BYTES // step_bytes, UNCACHED_BYTES, UNCACHED_BYTES, cold=True),
    ]
    timings = [store.get(profiler.hardware, probe.name) for probe in probes]
    if not all(timings):
        trials = [_trial(probe, target, lanes) for probe in probes]
        races = [profiler.time(trials) for _ in range(RACES)]
        timings = [min(filter(None, results), default=None) for results in zip(*races, strict=True)]
        for probe, timing in zip(probes, timings, strict=True):
            if timing:
                store.put(profiler.hardware, probe.name, timing)
    rates = [p.work * target.threads / t.microseconds for p, t in zip(probes, timings, strict=True) if t]
    if len(rates) < len(probes):
        return None
    flops, cache, memory = (round(rate, 1) for rate in rates)
    return Peaks(flops, cache, memory, last_level_cache_bytes())


def rate_meter(target: Target, profiler: Profiler, footprint: int) -> Callable[[], tuple[float, ...]]:
    """A function that measures the peak FLOPs, and the bytes read from an array of `footprint` bytes.

    The array is read over and over, so it comes from whichever caches hold it. Rates are as in `Peaks`.
    The function gives neither if there is no memory for the array.
    """
    lanes = _lanes(target)
    step_bytes = CHAINS * lanes * 4
    period = max(min(footprint, MOST_PROBED_BYTES) // (target.threads * step_bytes), 1)
    steps = period * max(CACHED_BYTES * CACHED_PASSES // (period * step_bytes), 1)
    probes = _arithmetic_probe(lanes), _Probe("peak_reading", steps, period * step_bytes, steps * step_bytes)
    trials = [_trial(probe, target, lanes) for probe in probes]

    def measure() -> tuple[float, ...]:
        timings = zip(probes, profiler.time(trials), strict=True)
        rates = tuple(p.work * target.threads / t.microseconds for p, t in timings if t)
        return rates if len(rates) == len(probes) else ()

    return measure


def _lanes(target: Target) -> int:
    return 16 if "avx512f" in target.features else 8 if "avx" in target.features else 4


def _arithmetic_probe(lanes: int) -> _Probe:
    return _Probe("peak_flops", ARITHMETIC_STEPS, 0, ARITHMETIC_STEPS * CHAINS * lanes * 2)


def _trial(probe: _Probe, target: Target, lanes: int) -> Trial:
    source = _source(probe, lanes)
    binary = build_object(source, target)
    elements = target.threads * max(probe.buffer_bytes // 4, lanes * CHAINS)
    data = TrialBuffer(DType.FLOAT32, elements, cold=probe.cold)
    sums = TrialBuffer(DType.FLOAT32, target.threads * lanes * CHAINS)
    return Trial(KernelCode(probe.name, "cpu", source, binary, target.threads), (data,), (sums,))


def _source(probe: _Probe, lanes: int) -> str:
    """A kernel whose task sums its own part of the input, or else multiplies and adds in registers."""
    vector, chains = f"<{lanes} x float>", range(CHAINS)
    fused = f"@llvm.fmuladd.v{lanes}f32"
    period = max(probe.buffer_bytes // (CHAINS * lanes * 4), 1)
    if probe.buffer_bytes:
        step = "%at{0} = getelementptr {1}, ptr %row, i64 {0}\n%x{0} = load {1}, ptr %at{0}, align 4\n"
        step += "%next{0} = fadd {1} %sum{0}, %x{0}"
    else:
        # The product takes the sum, so that it cannot be hoisted where there is no fused instruction.
        step = "%next{0} = call {1} {2}({1} %sum{0}, {1} splat (float 0.5), {1} %first0)"
    block = f"[{CHAINS} x {vector}]"
    lines = [
        f"declare {vector} {fused}({vector}, {vector}, {vector})",
        f'define void @{probe.name}(ptr %args, i64 %task, ptr %scratch) "min-legal-vector-width"="512" {{',
        "entry:\n%data = load ptr, ptr %args",
        "%second = getelementptr ptr, ptr %args, i64 1\n%sums = load ptr, ptr %second",
        f"%own = getelementptr [{period} x {block}], ptr %data, i64 %task",
        *(f"%from{c} = getelementptr {vector}, ptr %own, i64 {c}" for c in chains),
        *(f"%first{c} = load {vector}, ptr %from{c}, align 4" for c in chains),
        "br label %loop\nloop:\n%step = phi i64 [0, %entry], [%after, %loop]",
        *(f"%sum{c} = phi {vector} [%first{c}, %entry], [%next{c}, %loop]" for c in chains),
        f"%turn = urem i64 %step, {period}\n%row = getelementptr {block}, ptr %own, i64 %turn",
        *(step.format(c, vector, fused) for c in chains),
        f"%after = add i64 %step, 1\n%more = icmp ult i64 %after, {probe.steps}",
        "br i1 %more, label %loop, label %done\ndone:",
        *(f"%to{c} = getelementptr {block}, ptr %sums, i64 %task, i64 {c}" for c in chains),
        *(f"store {vector} %next{c}, ptr %to{c}, align 4" for c in chains),
        "ret void\n}",
    ]
    return "\n".join(lines)
