"""Which devices a plan is made for: those that the user names, or else each front end's default."""

import os
from collections.abc import Iterable
from importlib import import_module
from typing import TypeAlias

from zyxc.compiler.ir.errors import BadTypeError, Error
from zyxc.compiler.target import Target
from zyxc.runtime.host import targets
from zyxc.server.system.log import log

TargetNames: TypeAlias = str | Iterable[str] | None

AUTO = "auto"
"""Every device that works."""


def resolve_targets(target: TargetNames) -> tuple[Target, ...]:
    """By default, those of `ZYXC_TARGET`, or else every device that works."""
    if names := target_names(target):
        return _resolve(names)
    return _from_environment() or working_targets()


def default_targets(is_on_gpu: bool) -> tuple[Target, ...]:
    """For work on a user's arrays, which stays where they are unless `ZYXC_TARGET` says otherwise.

    So work on the CPU never starts CUDA, which would break it in every child that the process forks later.
    """
    chosen = _from_environment()
    if is_on_gpu and not any(target.device == "cuda" for target in chosen):
        return (targets.resolve_target("cuda"),)
    return chosen or (targets.host_target(),)


def target_names(target: TargetNames) -> tuple[str, ...]:
    if target is None:
        return ()
    names = tuple(target) if isinstance(target, Iterable) and not isinstance(target, str) else (target,)
    if not all(isinstance(name, str) for name in names):
        raise BadTypeError(f"target must be a string such as 'cpu', or several, not {target!r}")
    return names


def working_targets() -> tuple[Target, ...]:
    cpu, *gpus = targets.present_targets()
    if gpus and (obstacle := gpu_obstacle(gpus[0])):
        log.info("the GPU is left out, since %s", obstacle)
        return (cpu,)
    return cpu, *gpus


def gpu_obstacle(gpu: Target) -> str | None:
    """Why zyxc cannot use a GPU that the driver reports, if it cannot. It takes none of the GPU's memory."""
    if targets.emulated_gpus:
        return None
    from zyxc.compiler.backends.cuda import (
        nvrtc,  # Here, so that a machine with no GPU loads nothing of CUDA's.
    )

    if (toolkit := nvrtc.toolkit()) is None:
        return "NVRTC is missing: install zyxc[cuda]"
    if gpu.architecture not in toolkit.architectures:
        return f"NVRTC {toolkit.major} builds no code for {gpu.architecture}"
    if (driver := targets.driver_major()) < toolkit.major:
        return f"NVIDIA's driver is for CUDA {driver}, and NVRTC needs one for CUDA {toolkit.major}"
    try:
        import_module("cupy")
    except (ImportError, OSError, RuntimeError) as error:
        return f"CuPy cannot be loaded: {error}"
    return None


def _resolve(names: Iterable[str]) -> tuple[Target, ...]:
    groups = (working_targets() if name == AUTO else [targets.resolve_target(name)] for name in names)
    return tuple(target for group in groups for target in group)


def _from_environment() -> tuple[Target, ...]:
    try:
        return _resolve(os.environ.get("ZYXC_TARGET", "").replace(",", " ").split())
    except Error as error:
        raise error.at("ZYXC_TARGET") from None
