"""All that the runtime needs of a GPU. Everything above this interface runs the same on an emulated one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.plan import Gemm, KernelCode
from zyxc.runtime.host.targets import emulated_gpus

STREAM = 1
"""DLPack's number for the legacy default stream, on which all work runs. It is PyTorch's and CuPy's default too."""


class DeviceMemory(Protocol):
    """Bytes on a GPU, aligned to 256. They are released, in stream order, when this is no longer referenced."""

    @property
    def pointer(self) -> int: ...


class Gpu(Protocol):
    """One device and its stream. Work is queued, runs in order, and is only known to be done after `wait`.

    Any number of threads may use it at once. It is never asked to allocate, copy or launch nothing.
    """

    architecture: str
    """Such as `sm_90`."""
    name: str
    memory_bytes: int
    is_hardware: bool
    """Only then is what `microseconds` gives a measurement."""

    def allocate(self, nbytes: int) -> DeviceMemory: ...

    def release_idle_memory(self) -> None:
        """Gives back to the driver what is kept for later allocations."""

    def upload(self, pointer: int, data: Array) -> None:
        """`data` is contiguous, and may be changed as soon as this returns."""

    def download(self, data: Array, pointer: int) -> None:
        """Waits for the work before it, and fills `data`, which is contiguous."""

    def copy(self, target: int, source: int, nbytes: int) -> None: ...

    def load(self, codes: Sequence[KernelCode]) -> list[Any]:
        """A handle to launch each by. None of them is a `gemm`."""

    def launch(self, kernel: Any, blocks: int, threads: int, args: Sequence[int]) -> None:
        """Each argument is 64 bits: a pointer, or the value of a named size."""

    def gemm(self, gemm: Gemm, left: int, right: int, result: int) -> None:
        """All sizes of `gemm` are numbers."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """What queues all that `work` would queue, which may be only launches and copies. Recording runs nothing."""

    def hand_over(self, stream: int) -> None:
        """Makes another stream, by DLPack's number for it, wait for the work so far."""

    def wait(self) -> None:
        """For all the work on the device, that of other streams too."""

    def mark(self) -> Any:
        """Queues a reading of the device's clock."""

    def between(self, start: Any, end: Any) -> float:
        """The microseconds from one mark to a later one, for which it waits."""

    def microseconds(self, work: Callable[[], None]) -> float:
        """How long the device takes over what `work` queues."""


def current_gpu() -> Gpu:
    """Raises a `DeviceError` that says what is missing, if there is none."""
    if emulated_gpus:
        emulated: Gpu = emulated_gpus[-1]
        return emulated
    from zyxc.runtime.cuda.cupy_device import open_gpu

    return open_gpu()


@contextmanager
def emulating(gpu: Gpu) -> Iterator[None]:
    """Makes `gpu` this process's GPU, for tests."""
    emulated_gpus.append(gpu)
    try:
        yield
    finally:
        emulated_gpus.pop()
