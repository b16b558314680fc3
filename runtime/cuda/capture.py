"""Tells whether the caller is recording a CUDA graph, which zyxc's work, on a stream of its own, could not join."""

import sys
from contextlib import suppress

CAPTURING = "zyxc cannot run while a CUDA graph is captured, since a replay would skip it: call it outside"


def is_capturing() -> bool:
    """Whether PyTorch's or CuPy's current stream is captured. One that has no GPU raises."""
    with suppress(RuntimeError):
        if (torch := sys.modules.get("torch")) and torch.cuda.is_current_stream_capturing():
            return True
    with suppress(RuntimeError):
        if cupy := sys.modules.get("cupy"):
            stream = cupy.cuda.get_current_stream()
            return bool(stream.ptr and stream.is_capturing())
    return False
