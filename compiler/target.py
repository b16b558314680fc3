"""The description of a device that a plan is made for."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Device: TypeAlias = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Target:
    """`architecture` and `features` are what a plan needs; `model` and `threads` what it is tuned on."""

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

    def __str__(self) -> str:
        if self.device == "cuda":
            return f"cuda:{self.architecture}"
        return f"cpu:{self.architecture} ({self.model}, {self.threads} thread{'s' * (self.threads > 1)})"

    @property
    def triple(self) -> str:
        """LLVM's name for a CPU target."""
        return f"{self.architecture}-{'apple-darwin' if self.system == 'darwin' else 'unknown-linux-gnu'}"
