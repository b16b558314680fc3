"""`zyxc doctor`."""

import platform
import tempfile
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import typer

from zyxc._api.compile import compile
from zyxc._api.targets import gpu_obstacle
from zyxc._cli.terminal import show
from zyxc._plans.source import EMBEDDED, chosen_server
from zyxc.compiler.ir.errors import Error
from zyxc.runtime.host.targets import NO_CUPY, NO_GPU, gpu_target, host_target, present_targets
from zyxc.server.explain.formatting import format_bytes, format_count
from zyxc.server.store.digest import COMPILER_LIBRARIES, library_version
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.system.home import find_home, make_folder

TRIAL_KERNEL = 'extern "C" __global__ void trial() {}'
TRIAL_LENGTH = 100
TRIAL_GRAPH = {
    "version": 1,
    "inputs": [{"name": "x", "dtype": "float32", "shape": [TRIAL_LENGTH]}],
    "nodes": [
        {"name": "squares", "op": "multiply", "args": ["x", "x"]},
        {"name": "total", "op": "sum", "args": ["squares"]},
    ],
    "outputs": ["total"],
}


def doctor_command() -> None:
    """Check what works on this machine. The exit status is 1 if anything that zyxc needs does not."""
    checks: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "CPU": _cpu,
        "Cache": _cache,
        "Server": _server,
        "Compiler": lambda: _try_on("cpu"),
        "GPU": _gpu,
        "NVRTC": _nvrtc,
        "CUDA": _cuda,
    }
    is_healthy = True
    for name, check in checks.items():
        try:
            finding = check()
        except (Error, OSError, ImportError) as error:
            finding, is_healthy = f"FAILED: {error}", False
        show(f"{name:<10}{finding}")
    if not is_healthy:
        raise typer.Exit(1)


def _versions() -> str:
    from zyxc.server.system.version import __version__

    libraries = [f"{name} {library_version(name)}" for name in ("numpy", *COMPILER_LIBRARIES)]
    return ", ".join([f"zyxc {__version__}", f"Python {platform.python_version()}", *libraries])


def _cpu() -> str:
    target = host_target()
    return f"{target}: {' '.join(target.features)}"


def _gpu() -> str:
    if (gpu := gpu_target()) is None:
        return NO_GPU
    return f"{gpu.gpu_model}, {gpu.architecture}, {format_bytes(gpu.gpu_bytes)}"


def _nvrtc() -> str:
    from zyxc.compiler.backends.cuda import nvrtc

    if nvrtc.build(TRIAL_KERNEL, "trial", "sm_80").cubin:
        return "builds CUDA kernels, which needs no GPU"
    return "missing, so a plan for CUDA would hold source but no code: install zyxc[cuda]"


def _cuda() -> str:
    """A machine need not have a GPU, but one that can be used must be right."""
    for gpu in present_targets()[1:]:
        if obstacle := gpu_obstacle(gpu):
            return f"the GPU is left out, since {obstacle}"
        return f"{_try_on('cuda')} on the GPU"
    return "CuPy is installed, but has no GPU to run on" if find_spec("cupy") else NO_CUPY


def _cache() -> str:
    home = find_home()
    tempfile.TemporaryFile(dir=make_folder(home, "plans")).close()
    cache = PlanCache(home)
    used = sum(plan.bytes for plan in cache.entries())
    return f"{home} can be written, and holds {format_bytes(used)} of {format_bytes(cache.max_bytes)}"


def _server() -> str:
    from zyxc._plans.connection import Connection
    from zyxc.server.daemon.launcher import ensure_daemon

    server = chosen_server(None)
    if server == EMBEDDED:
        return "none is used, since ZYXC_SERVER is 'embedded'"
    if server is None:
        with Connection.to_daemon(ensure_daemon(find_home())) as connection:
            return f"{connection.name} answers, with pid {connection.stats()['pid']}"
    with Connection.to_url(server) as connection:
        stats = connection.stats()  # This needs the certificate, the token and the protocol to be right.
    workers = format_count(len(stats.get("workers", ())), "worker")
    return f"{connection.name} answers and admits this client: zyxc {stats.get('version')}, {workers}"


def _try_on(target: str) -> str:
    x = np.arange(TRIAL_LENGTH, dtype=np.float32)
    total = compile(TRIAL_GRAPH, target=target, budget=0)({"x": x})["total"]
    if total != x @ x:  # Exact, since each partial sum is a small whole number.
        raise Error(f"a trial graph gave {total}, where NumPy gives {x @ x}")
    return "a trial graph compiles, runs and agrees with NumPy"
