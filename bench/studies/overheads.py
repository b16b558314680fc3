"""Times what each library costs apart from its kernels: tracing, a cached call, and its import.

Each figure is taken in a new process, which loads only the library that it times.
"""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bench.harness import machine

Figures: TypeAlias = Mapping[str, Mapping[str, float]]
"""Seconds, by measure and then by library."""

LIBRARIES = ("zyxc", "jax", "torch")
LINKS = 300
"""Of the chain that is traced. Each is three ops."""
SHAPE = (4, 8)
CALLS = 2000

_TIMED_IMPORT = "import numpy, time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


class Measure(NamedTuple):
    label: str
    unit: str
    units_a_second: float


MEASURES = {
    "tape": Measure("recording on a tape, for each op", "us", 1e6),
    "trace": Measure("tracing a function to a graph, for each op", "us", 1e6),
    "call": Measure("a cached jit call, NumPy in and out", "us", 1e6),
    "import": Measure("import, beyond NumPy's", "ms", 1e3),
    "import_all": Measure("the same, with arrays and jit loaded", "ms", 1e3),
}
_LAZY_PARTS = {"zyxc": "zyxc.asarray, zyxc.jit", "jax": "import jax.numpy", "torch": "import torch._dynamo"}


def measure(libraries: Sequence[str], repeats: int) -> Figures:
    figures: dict[str, dict[str, float]] = {name: {} for name in MEASURES}
    with machine.scratch_folder() as folder:
        environment = machine.embedded(folder)

        def python(*args: str) -> float:
            command = [sys.executable, *args]
            return float(subprocess.check_output(command, env=environment, cwd=folder).split()[-1])

        for library in libraries:
            for name in ("tape", "trace", "call") if library == "zyxc" else ("trace", "call"):
                figures[name][library] = python("-m", __name__, name, library, str(repeats))
            plain = f"import {library}"
            for name, code in (("import", plain), ("import_all", f"{plain}; {_LAZY_PARTS[library]}")):
                times = [python("-c", _TIMED_IMPORT.format(code)) for _ in range(repeats)]
                figures[name][library] = statistics.median(times)
    return figures


def rows(figures: Figures, libraries: Sequence[str]) -> list[list[str]]:
    return [
        [label, *(f"{figures[name][x] * scale:.1f} {unit}" if x in figures[name] else "-" for x in libraries)]
        for name, (label, unit, scale) in MEASURES.items()
    ]


def _chain(x: Any, w: Any, b: Any) -> Any:
    for _ in range(LINKS):
        x = (x * w + b) - w
    return x


def _small(x: Any, w: Any, b: Any) -> Any:
    return x * w + b


def _on_a_tape(function: Callable[..., object], *arrays: NDArray[Any]) -> None:
    """Nothing holds the result, so the tape computes nothing."""
    import zyxc

    with zyxc.Tape():
        function(*map(zyxc.asarray, arrays))


def _tracer(library: str) -> Callable[..., object]:
    """What turns a function and arrays into the library's graph, and compiles nothing."""
    if library == "zyxc":
        import zyxc

        return lambda function, *arrays: zyxc.jit(function, fallback=False).trace(*map(zyxc.asarray, arrays))
    if library == "jax":
        import jax

        return lambda function, *arrays: jax.make_jaxpr(function)(*arrays)
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda function, *arrays: make_fx(function)(*map(torch.from_numpy, arrays))


def _jitted(library: str) -> Callable[..., NDArray[Any]]:
    if library == "zyxc":
        import zyxc

        return zyxc.jit(_small, fallback=False)
    if library == "jax":
        import jax

        in_jax = jax.jit(_small)
        return lambda x, w, b: np.asarray(in_jax(x, w, b))
    import torch

    in_torch = torch.compile(_small, fullgraph=True, dynamic=False)
    return lambda x, w, b: in_torch(torch.from_numpy(x), torch.from_numpy(w), torch.from_numpy(b)).numpy()


def _seconds(name: str, library: str, repeats: int) -> float:
    x, w, b = np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)
    if name == "call":
        function = _jitted(library)
        np.testing.assert_allclose(function(x, w, b), _small(x, w, b), rtol=1e-6, atol=1e-6)
        return _median(lambda: function(x, w, b), CALLS, repeats)
    trace = _on_a_tape if name == "tape" else _tracer(library)
    # A new function each time, so that no cache of traces answers.
    return _median(lambda: trace(lambda x, w, b: _chain(x, w, b), x, w, b), 1, repeats) / (3 * LINKS)


def _median(work: Callable[[], object], calls: int, repeats: int) -> float:
    """The seconds of one call, with the collector on as in a real program, after a round of warming up."""
    _, *times = timeit.repeat(work, setup="import gc; gc.enable()", number=calls, repeat=1 + repeats)
    return statistics.median(times) / calls


if __name__ == "__main__":
    print(_seconds(sys.argv[1], sys.argv[2], int(sys.argv[3])))
