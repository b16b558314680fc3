"""The ONNX front end. `zyxc.compile` reads an .onnx file through it, and `Backend` is ONNX's own interface.

`InferenceSession` and `SessionOptions` take the place of ONNX Runtime's.

The rarer cases:

- A dimension with a name such as `past_length + 1` is read as that sum. Two dimensions that must broadcast become
  one. Start a range at 0 for an axis that may be empty: `ReduceMax` then gives minus infinity, and `ArgMax` an error.
- If a model only branches on a size, `zyxc compile` narrows its range to the branch that the typical value takes.
  Giving a range always asks for one plan. `Backend` compiles for each kind of call, so no size is out of range.
- `If` computes one branch if its condition is known, and both if they give the same types and index nothing.
  Otherwise each value of the condition gets a plan.
- A half-precision `Softmax` rounds after each step of its definition, unless a `MatMul` takes its result.
- `MatMul` and `Gemm` take a half-precision weight in blocks before `DequantizeLinear` rounds it.
- `Cast` to 4 or 2 bits wraps an integer, and gives 0 for a float that is out of range. Such values cannot enter or
  leave `If`, `Loop` or `Scan`, though a subgraph may read them from outside. `Backend` gives them in their own dtype.
- `GroupQueryAttention` reads all its `position_ids`, where ONNX Runtime counts on from the first in a first prompt.
- `GatherBlockQuantized` gives zeros for an index that is out of range. `DynamicQuantizeLSTM` finds one scale for the
  states of a whole batch, as ONNX Runtime does on one thread.
- With `count_include_pad`, `AveragePool` does not count what `ceil_mode` lets overhang, as in ONNX Runtime but not
  in ONNX's reference. Of equal maxima, `MaxPool` gives the first by rows, in either `storage_order`.
- A model that is a link, as in Hugging Face's cache, may have external data that links into the same folder. A
  `ModelProto` in memory reads no files.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from zyxc._machine import check_machine as _check_machine
from zyxc.compiler.ir.errors import MissingExtraError as _MissingExtraError

_check_machine()
if _find_spec("onnx") is None:
    raise _MissingExtraError("ONNX models need the onnx package: pip install 'zyxc[onnx]'")

__all__ = ["Backend", "InferenceSession", "SessionOptions"]
_HOMES = {
    "Backend": "zyxc.onnx._backend",
    "InferenceSession": "zyxc.onnx._session.session",
    "SessionOptions": "zyxc.onnx._session.options",
}

if TYPE_CHECKING:
    from zyxc.onnx._backend import Backend
    from zyxc.onnx._session.options import SessionOptions
    from zyxc.onnx._session.session import InferenceSession
else:
    # Each loads on first use, since a warm start of a file needs none of the onnx package.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'zyxc.onnx' has no attribute {name!r}")
        return getattr(_import_module(_HOMES[name]), name)

    def __dir__():
        return __all__


del TYPE_CHECKING
