"""Shares a scan's row among several blocks of one launch, each of which needs the totals of those before it.

A block publishes the total of its own stretch before it waits for any other. Blocks number themselves as they start,
so one waits only for blocks that are running or done. It combines their totals in a fixed order.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from zyxc.compiler.backends.cuda.emit.split import ARRIVE, BlockShare, GridSplit, Reader
from zyxc.compiler.backends.cuda.emit.writer import Writer

_TAKE_NUMBER = """
__device__ inline int take_number(unsigned* count, unsigned blocks, int* board) {
  if (threadIdx.x == 0) *board = atomicInc(count, blocks - 1);
  __syncthreads();
  return *board;
}
"""
# The last block to have seen its flags lowers them all, which leaves them ready for the next launch.
_AWAIT = """
__device__ inline void await_earlier(unsigned* flags, int first, int own, unsigned* count, int blocks) {
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) atomicExch(flags + own, 1u);
  for (int block = first + threadIdx.x; block < own; block += blockDim.x)
    while (!atomicAdd(flags + block, 0u)) {}
  if (is_last_to_arrive(count, blocks))
    for (int block = threadIdx.x; block < blocks; block += blockDim.x) flags[block] = 0;
}
"""


@contextmanager
def ordered_blocks(split: GridSplit, w: Writer) -> Iterator[BlockShare]:
    """In the place of `split.blocks`, for a fixed number of units."""
    w.helpers |= {"is_last_to_arrive": ARRIVE, "take_number": _TAKE_NUMBER, "await_earlier": _AWAIT}
    with w.blocks(count := split.typical_blocks):
        started, board = w.workspace("unsigned", 1, "counts"), w.shared("int", 4, 1, "board")
        number = w.variable("const int", f"take_number({started}, {count}, {board})", "number")
        unit, part = (w.integer(f"{number} {op} {split.typical_parts}") for op in "/%")
        yield BlockShare(w, split, unit, part, str(split.typical_parts))


def look_back(share: BlockShare, type: str, elements: int, store: Callable[[str], None]) -> Reader:
    """`store` writes this block's `elements` totals. The result reads those of the parts before this one."""
    w, count = share.w, share.split.typical_blocks
    first = w.integer(f"{share.unit} * {share.parts}", "first")
    partials = w.workspace(type, count * elements, "partials")
    flags, finished = w.workspace("unsigned", count, "counts"), w.workspace("unsigned", 1, "counts")
    store(f"({partials} + ({first} + {share.part}) * {elements})")
    w.line(f"await_earlier({flags}, {first}, {first} + {share.part}, {finished}, {count});")
    return lambda part, place: f"__ldcg({partials} + ({first} + {part}) * {elements} + ({place}))"
