"""The description of the devices that a plan is made for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

Device: TypeAlias = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Target:
    """`architecture`, `features` and `gpu` are what a plan needs, and the rest is what it is tuned on."""

    device: Device
    architecture: str
    """For a CPU, `x86_64` or `aarch64`. For CUDA, a name such as `sm_90`."""
    system: str = ""
    """For a CPU, `linux` or `darwin`: it decides the format of object code."""
    features: tuple[str, ...] = ()
    """For a CPU, LLVM's names for the extensions that code may use, sorted."""
    model: str = "generic"
    """For a CPU, LLVM's name for the core."""
    threads: int = 1
    gpu: str = ""
    """For a CPU, the architecture of a GPU beside it. A plan may then place each kernel on either."""
    gpu_model: str = ""
    """The driver's name for the GPU, alone or beside a CPU, if it is known."""
    gpu_bytes: int = 0
    """And how much memory it has, or 0."""

    def __str__(self) -> str:
        if self.device == "cuda":
            return f"cuda:{self.architecture}" + f" ({self.gpu_model})" * bool(self.gpu_model)
        cpu = f"cpu:{self.architecture} ({self.model}, {self.threads} thread{'s' * (self.threads > 1)})"
        return f"{cpu} and {self.on('cuda')}" if self.gpu else cpu

    @property
    def devices(self) -> tuple[Device, ...]:
        return ("cpu", "cuda") if self.gpu else (self.device,)

    def on(self, device: Device) -> Target:
        """The target of one of its `devices` alone."""
        if not self.gpu:
            return self
        if device == "cuda":
            return Target("cuda", self.gpu, gpu_model=self.gpu_model, gpu_bytes=self.gpu_bytes)
        return replace(self, gpu="", gpu_model="", gpu_bytes=0)

    def beside(self, gpu: Target) -> Target:
        """This CPU and a GPU, as one target."""
        return replace(self, gpu=gpu.architecture, gpu_model=gpu.gpu_model, gpu_bytes=gpu.gpu_bytes)

    @property
    def triple(self) -> str:
        """LLVM's name for a CPU target."""
        return f"{self.architecture}-{'apple-darwin' if self.system == 'darwin' else 'unknown-linux-gnu'}"


def opposite(device: Device) -> Device:
    return "cuda" if device == "cpu" else "cpu"
