"""Every ONNX op that has a lowering. Others are expanded through the function bodies of their schemas."""

from zyxc.onnx import (
    _control,
    _elementwise,
    _grids,
    _indexing,
    _networks,
    _quantization,
    _recurrent,
    _reductions,
    _resampling,
    _shapes,
    _windows,
)
from zyxc.onnx._site import Lowering

LOWERINGS: dict[str, Lowering] = {
    **_control.LOWERINGS,
    **_elementwise.LOWERINGS,
    **_grids.LOWERINGS,
    **_indexing.LOWERINGS,
    **_networks.LOWERINGS,
    **_quantization.LOWERINGS,
    **_recurrent.LOWERINGS,
    **_reductions.LOWERINGS,
    **_resampling.LOWERINGS,
    **_shapes.LOWERINGS,
    **_windows.LOWERINGS,
}
