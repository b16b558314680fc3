"""The ONNX front end. `zyxc.compile` reads an .onnx file through it, and `Backend` is ONNX's own interface."""

from importlib.util import find_spec as _find_spec

from zyxc import _check_machine
from zyxc.compiler.ir.errors import MissingExtraError as _MissingExtraError

_check_machine()
if _find_spec("onnx") is None:
    raise _MissingExtraError("ONNX models need the onnx package: pip install 'zyxc[onnx]'")

from zyxc.onnx._backend import Backend  # noqa: E402

__all__ = ["Backend"]
