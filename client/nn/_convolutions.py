"""Convolutional and pooling layers, on inputs of (batch, channels, *space)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import zyxc._array_api as xp
from zyxc._tensor.tensor import Tensor
from zyxc.compiler.ir.errors import BadValueError
from zyxc.nn import _initial
from zyxc.nn._module import Module
from zyxc.nn._settings import check_divides, shaped, sizes_of

Sizes: TypeAlias = int | Sequence[int]
"""One for each axis of space, or one for them all."""

SPACE = ("depth", "height", "width")


class _Spatial(Module):
    """Applies an op with the options that the layer was made with. The input may lack the batch axis."""

    _op: ClassVar[Callable[..., Tensor]]
    _rank: ClassVar[int]
    _options: dict[str, Any]

    def __init_subclass__(cls, op: Callable[..., Tensor] | None = None, rank: int = 0) -> None:
        if op:
            cls._op, cls._rank = op, rank

    def forward(self, x: Any) -> Tensor:
        return self._apply(x, "channels")

    def _apply(self, x: Any, channels: int | str, *operands: Tensor | None) -> Tensor:
        sample = (channels, *SPACE[-self._rank :])
        x = shaped(self, "the input", x, ("batch", *sample), sample)
        if x.ndim == len(sample):
            return self._apply(x[None], channels, *operands)[0]
        return type(self)._op(x, *operands, **self._options)


class _Weighted(_Spatial):
    def _initialise(self, inputs: int, outputs: int, kernel_size: Sizes, bias: bool, *leading: int) -> None:
        self.in_channels, self.out_channels = inputs, outputs
        self.kernel_size = sizes_of(self, "kernel_size", kernel_size, self._rank)
        if len(self.kernel_size) != self._rank:
            raise BadValueError(
                f"{type(self).__name__}: 'kernel_size' {kernel_size} is not {self._rank} sizes"
            )
        fan_in = leading[1] * math.prod(self.kernel_size)
        self.weight = _initial.by_fan_in(fan_in, *leading, *self.kernel_size)
        self.bias = _initial.by_fan_in(fan_in, outputs) if bias else None

    def forward(self, x: Any) -> Tensor:
        return self._apply(x, self.in_channels, self.weight, self.bias)


class _Conv(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | Literal["same", "valid"] = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check_divides(self, "groups", groups, in_channels=in_channels, out_channels=out_channels)
        self._initialise(in_channels, out_channels, kernel_size, bias, out_channels, in_channels // groups)
        self._options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


class _ConvTranspose(_Weighted):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        check_divides(self, "groups", groups, in_channels=in_channels, out_channels=out_channels)
        self._initialise(in_channels, out_channels, kernel_size, bias, in_channels, out_channels // groups)
        self._options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        self._options["output_padding"] = output_padding


class _MaxPool(_Spatial):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        self._options |= {"dilation": dilation, "ceil_mode": ceil_mode}


class _AvgPool(_Spatial):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._options = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        self._options |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}


class _AdaptiveAvgPool(_Spatial):
    def __init__(self, output_size: Sizes) -> None:
        self._options = {"output_size": output_size}


class Conv1d(_Conv, op=xp.conv1d, rank=1):
    """A convolution, over a sequence."""


class Conv2d(_Conv, op=xp.conv2d, rank=2):
    """A convolution, over an image."""


class Conv3d(_Conv, op=xp.conv3d, rank=3):
    """A convolution, over a volume."""


class ConvTranspose1d(_ConvTranspose, op=xp.conv_transpose1d, rank=1):
    """A transposed convolution, over a sequence."""


class ConvTranspose2d(_ConvTranspose, op=xp.conv_transpose2d, rank=2):
    """A transposed convolution, over an image."""


class ConvTranspose3d(_ConvTranspose, op=xp.conv_transpose3d, rank=3):
    """A transposed convolution, over a volume."""


class MaxPool1d(_MaxPool, op=xp.max_pool1d, rank=1):
    """The maximum of each window, over a sequence."""


class MaxPool2d(_MaxPool, op=xp.max_pool2d, rank=2):
    """The maximum of each window, over an image."""


class MaxPool3d(_MaxPool, op=xp.max_pool3d, rank=3):
    """The maximum of each window, over a volume."""


class AvgPool1d(_AvgPool, op=xp.avg_pool1d, rank=1):
    """The mean of each window, over a sequence."""


class AvgPool2d(_AvgPool, op=xp.avg_pool2d, rank=2):
    """The mean of each window, over an image."""


class AvgPool3d(_AvgPool, op=xp.avg_pool3d, rank=3):
    """The mean of each window, over a volume."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, op=xp.adaptive_avg_pool1d, rank=1):
    """Means that give `output_size`, over a sequence."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, op=xp.adaptive_avg_pool2d, rank=2):
    """Means that give `output_size`, over an image."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, op=xp.adaptive_avg_pool3d, rank=3):
    """Means that give `output_size`, over a volume."""
