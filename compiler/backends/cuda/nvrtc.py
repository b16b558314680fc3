"""Builds CUDA C++ with NVRTC, which needs no GPU."""

import re
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from zyxc.compiler.ir.errors import BadValueError, ServiceError


class Built(NamedTuple):
    cubin: bytes = b""
    ptx: str = ""
    registers: int = 0
    """For each thread."""
    spilled_bytes: int = 0
    shared_bytes: int = 0


class Toolkit(NamedTuple):
    major: int
    architectures: frozenset[str]


def toolkit() -> Toolkit | None:
    """None if NVRTC is not installed."""
    if (nvrtc := _library()) is None:
        return None
    return Toolkit(nvrtc.nvrtcVersion()[1], frozenset(f"sm_{n}" for n in nvrtc.nvrtcGetSupportedArchs()[1]))


def build(source: str, name: str, architecture: str) -> Built:
    """Empty if NVRTC is not installed."""
    if (nvrtc := _library()) is None:
        return Built()
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--ptxas-options=-v"]
    unit = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), 0, [], [])[1]
    try:
        [status] = nvrtc.nvrtcCompileProgram(unit, len(options), [option.encode() for option in options])
        log = _text(_fetch(nvrtc, unit, "ProgramLog"))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            if re.search("--gpu-architecture|--nv_arch", log):
                raise BadValueError(f"target: the installed NVRTC knows no architecture {architecture}")
            raise ServiceError(f"NVRTC could not build {name} for {architecture}: {log.strip()}")
        return Built(
            _fetch(nvrtc, unit, "CUBIN"),
            _text(_fetch(nvrtc, unit, "PTX")),
            max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
            sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
            max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0),
        )
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


@cache
def _library() -> ModuleType | None:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The bindings look for the library at their first call.
    except (ImportError, RuntimeError, OSError):
        return None
    library: ModuleType = nvrtc
    return library


def _fetch(nvrtc: ModuleType, unit: Any, what: str) -> bytes:
    buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(unit)[1])
    getattr(nvrtc, f"nvrtcGet{what}")(unit, buffer)
    return bytes(buffer)


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
