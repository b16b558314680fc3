"""Describes this machine as a target, reads the targets that users name, and says which can run here."""

import ctypes
import os
import platform
import re
import sys
from dataclasses import replace
from functools import cache

from zyxc.compiler.ir.errors import BadValueError, DeviceError
from zyxc.compiler.target import Target
from zyxc.runtime.cpu_models import FEATURES, MODELS, X86_LEVELS, safe_model
from zyxc.runtime.limits import usable_cores

MAX_THREADS = 1024
SYSTEMS = ("linux", "darwin")

_CUDA_ARCHITECTURE = re.compile(r"sm_[1-9][0-9]{1,2}[af]?")
_CPU_NAMES = {**{level: ("x86_64", level) for level in X86_LEVELS}, "aarch64": ("aarch64", "generic")}
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76


def host_target() -> Target:
    """This machine's CPU, with every feature that it has."""
    return replace(_host_cpu(), threads=host_threads())


def host_threads() -> int:
    """The number of threads that kernels run on: `ZYXC_THREADS`, or else one for each usable core."""
    text = os.environ.get("ZYXC_THREADS", "").strip()
    if not text:
        return min(usable_cores(), MAX_THREADS)
    if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MAX_THREADS):
        raise BadValueError(f"ZYXC_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text)


def host_architecture() -> str:
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if architecture not in MODELS or sys.platform not in SYSTEMS:
        raise DeviceError(f"zyxc needs Linux or macOS on x86-64 or aarch64, not {sys.platform} on {machine}")
    return architecture


def resolve_target(text: str) -> Target:
    """The target that `text` names, as in `--target`."""
    device, _, name = text.partition(":")
    if text == "cpu":
        return host_target()
    if text == "cuda":
        return Target("cuda", _gpu_architecture())
    if device == "cuda" and _CUDA_ARCHITECTURE.fullmatch(name):
        return Target("cuda", name)
    if device == "cpu" and name in _CPU_NAMES:
        architecture, model = _CPU_NAMES[name]
        features = tuple(sorted(MODELS[architecture][model]))
        return Target("cpu", architecture, sys.platform, features, model, host_threads())
    choices = ", ".join(("cpu", *(f"cpu:{name}" for name in _CPU_NAMES), "cuda"))
    raise BadValueError(f"unknown target {text!r}: use {choices}, or a GPU architecture such as cuda:sm_90")


def validate_target(target: Target) -> None:
    """Refuses a description that LLVM or NVRTC would not understand. LLVM ends the process on one."""
    if problem := _target_problem(target):
        raise BadValueError(f"target: {problem}")


def can_run(target: Target) -> bool:
    return _obstacle(target) is None


def check_runnable(target: Target) -> None:
    if obstacle := _obstacle(target):
        raise DeviceError(obstacle)


def _obstacle(target: Target) -> str | None:
    """Why a plan for `target` cannot run here, if it cannot."""
    if target.device == "cuda":
        return f"the plan is for {target}, and CUDA plans cannot run here: compile it for the target cpu"
    host = _host_cpu()
    if (target.architecture, target.system) != (host.architecture, host.system):
        return (
            f"the plan is for {target.architecture} {target.system}, "
            f"and this machine is {host.architecture} {host.system}: compile it again here"
        )
    needed = MODELS[host.architecture].get(target.model, frozenset()).union(target.features)
    if missing := sorted(needed.difference(host.features)):
        return f"the plan needs {', '.join(missing)}, which this CPU lacks: compile it again here"
    return None


def _target_problem(target: Target) -> str | None:
    if type(target.threads) is not int or not 1 <= target.threads <= MAX_THREADS:
        return f"threads must be a whole number from 1 to {MAX_THREADS}, not {target.threads!r}"
    texts = (target.device, target.architecture, target.system, target.model)
    if not (isinstance(target.features, tuple) and all(isinstance(t, str) for t in texts + target.features)):
        return "device, architecture, system, model and each of the features must be strings"
    if target.device == "cuda":
        if not _CUDA_ARCHITECTURE.fullmatch(target.architecture):
            return f"a CUDA architecture is a name such as sm_90, not {target.architecture!r}"
        plain = target == Target("cuda", target.architecture)
        return None if plain else "a CUDA target has no system, features, model or threads"
    if target.device != "cpu":
        return f"device must be cpu or cuda, not {target.device!r}"
    return _cpu_problem(target)


def _cpu_problem(target: Target) -> str | None:
    if target.architecture not in MODELS:
        return f"architecture must be {' or '.join(MODELS)}, not {target.architecture!r}"
    if target.system not in SYSTEMS:
        return f"system must be {' or '.join(SYSTEMS)}, not {target.system!r}"
    if unknown := set(target.features) - FEATURES[target.architecture]:
        return f"{min(unknown)!r} is not a known feature of {target.architecture}"
    if target.features != tuple(sorted(set(target.features))):
        return "features must be sorted, and each given once"
    if target.model not in MODELS[target.architecture]:
        return f"{target.model!r} is not a known model of {target.architecture}"
    if implied := MODELS[target.architecture][target.model].difference(target.features):
        return f"the model {target.model} implies features that are not listed: {', '.join(sorted(implied))}"
    return None


@cache
def _host_cpu() -> Target:
    import llvmlite.binding as llvm  # Here, so that only those who ask about the CPU wait for LLVM to load.

    architecture = host_architecture()
    detected = {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    features = MODELS[architecture]["generic"] | (FEATURES[architecture] & detected)
    model = safe_model(architecture, llvm.get_host_cpu_name(), features)
    return Target("cpu", architecture, sys.platform, tuple(sorted(features)), model)


def _gpu_architecture() -> str:
    """Asks NVIDIA's driver about the first GPU."""
    absent = DeviceError(
        "no CUDA GPU was found: to compile without one, name an architecture, as in cuda:sm_90"
    )
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise absent from None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    ):
        raise absent
    return f"sm_{major.value}{minor.value}"
