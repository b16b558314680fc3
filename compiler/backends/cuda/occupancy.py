"""Describes the GPUs that schedules are made for, and works out how many blocks of a launch they hold at once."""

from dataclasses import dataclass
from typing import NamedTuple

from zyxc.compiler.backends.cuda.emit.writer import WARP
from zyxc.compiler.ir.sizes import Size, ceil_div, round_up, typical

_REGISTER_UNIT = 256
"""A warp's registers are allocated in multiples of this, from one of the `_PARTITIONS` of a multiprocessor."""
_PARTITIONS = 4
_SHARED_UNIT = 128
_RESERVED_SHARED_BYTES = 1 << 10
"""What the driver adds to the shared memory of each block."""


class BlockResources(NamedTuple):
    threads: int
    registers: int = 32
    """For each thread."""
    shared_bytes: int = 0


@dataclass(frozen=True)
class GpuModel:
    """From NVIDIA's data sheets. The rates are the whole GPU's peaks, and the capacities one multiprocessor's."""

    name: str
    architecture: str
    multiprocessors: int
    bytes_a_microsecond: float
    flops_a_microsecond: float
    """In float32, without the tensor cores."""
    cache_bytes: int
    """Of the second level, for the whole GPU."""
    shared_bytes: int
    registers: int = 1 << 16
    warps: int = 64
    blocks: int = 32

    def resident_blocks(self, block: BlockResources) -> int:
        """How many one multiprocessor holds at once."""
        warps = ceil_div(block.threads, WARP)
        warp_registers = round_up(max(block.registers, 1) * WARP, _REGISTER_UNIT)
        by_registers = self.registers // _PARTITIONS // warp_registers * _PARTITIONS // warps
        by_shared = self.shared_bytes // round_up(block.shared_bytes + _RESERVED_SHARED_BYTES, _SHARED_UNIT)
        return min(self.blocks, self.warps // warps, by_registers, by_shared)

    def occupancy(self, block: BlockResources) -> float:
        """The share of a multiprocessor's warps that are resident, if there are blocks enough."""
        return self.resident_blocks(block) * ceil_div(block.threads, WARP) / self.warps

    def waves(self, blocks: int, block: BlockResources) -> float:
        """How many times the blocks fill every multiprocessor with all that it holds."""
        return blocks / (self.multiprocessors * self.resident_blocks(block))

    def busy_share(self, blocks: int) -> float:
        """The share of the multiprocessors that get a block."""
        return min(blocks / self.multiprocessors, 1.0)

    def least_microseconds(self, blocks: int, nbytes: float, flops: float) -> float:
        """The time of this work if each multiprocessor that gets a block reaches its share of the peaks."""
        at_peak = max(nbytes / self.bytes_a_microsecond, flops / self.flops_a_microsecond)
        return at_peak / self.busy_share(max(blocks, 1))


A100 = GpuModel("A100", "sm_80", 108, 2.039e6, 19.5e6, cache_bytes=40 << 20, shared_bytes=164 << 10)
H100 = GpuModel("H100", "sm_90", 132, 3.35e6, 67e6, cache_bytes=50 << 20, shared_bytes=228 << 10)
"""Both are the SXM boards with 80 GB."""

MULTIPROCESSORS = H100.multiprocessors
"""Grids are sized for this GPU whatever the target, since what fills it fills the earlier ones."""


def parts_to_fill(units: Size, blocks_each: int = 1) -> int:
    """The fewest blocks for each unit of work that give every multiprocessor `blocks_each`, at the typical sizes."""
    return ceil_div(blocks_each * MULTIPROCESSORS, max(typical(units), 1))


def parts_that_fit(units: Size, blocks_each: int) -> int:
    """The most that give no multiprocessor more than `blocks_each`. It is 0 if the units alone are too many."""
    return blocks_each * MULTIPROCESSORS // max(typical(units), 1)


def is_ampere_or_later(architecture: str) -> bool:
    """Whether it has asynchronous copies, and the tensor cores' instructions that kernels use."""
    return _generation(architecture) >= _generation(A100.architecture)


def model_of(architecture: str) -> GpuModel:
    return H100 if _generation(architecture) >= _generation(H100.architecture) else A100


def _generation(architecture: str) -> int:
    return int("".join(filter(str.isdigit, architecture)))
