"""The normalisation layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

import zyxc._array_api as xp
from zyxc._tensor.autodiff.grad import stop_gradient
from zyxc._tensor.tensor import Tensor, apply
from zyxc.compiler.ir.errors import BadValueError
from zyxc.nn import _initial
from zyxc.nn._module import Module
from zyxc.nn._settings import check_divides, check_range, check_sizes, shaped, sizes_of


class LayerNorm(Module):
    """Standardises over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        check_range(self, eps=eps)
        self.normalized_shape, self.eps = sizes_of(self, "normalized_shape", normalized_shape), eps
        self.weight = _initial.filled(1, *self.normalized_shape) if elementwise_affine else None
        self.bias = _initial.filled(0, *self.normalized_shape) if elementwise_affine and bias else None

    def forward(self, x: Any) -> Tensor:
        x = shaped(self, "the input", x, ("...", *self.normalized_shape))
        return apply(
            "trailing_norm", x, self.weight, self.bias, axis=-len(self.normalized_shape), eps=self.eps
        )


class RMSNorm(Module):
    """Divides by the root mean square of the last axes. `eps` is that of the arithmetic, unless given."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        check_range(self, eps=eps or 0)
        self.normalized_shape, self.eps = sizes_of(self, "normalized_shape", normalized_shape), eps
        self.weight = _initial.filled(1, *self.normalized_shape) if elementwise_affine else None

    def forward(self, x: Any) -> Tensor:
        x = shaped(self, "the input", x, ("...", *self.normalized_shape))
        eps = float(np.finfo(_working_dtype(x)).eps) if self.eps is None else self.eps
        axis = -len(self.normalized_shape)
        return apply("trailing_norm", x, self.weight, axis=axis, eps=eps, centered=False)


class GroupNorm(Module):
    """Standardises each group of channels of each sample."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        check_divides(self, "num_groups", num_groups, num_channels=num_channels)
        check_range(self, eps=eps)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = _initial.filled(1, num_channels) if affine else None
        self.bias = _initial.filled(0, num_channels) if affine else None

    def forward(self, x: Any) -> Tensor:
        x = shaped(self, "the input", x, ("batch", self.num_channels, "..."))
        group_size = self.num_channels // self.num_groups
        return apply("group_norm", x, self.weight, self.bias, group_size=group_size, eps=self.eps)


class _BatchNorm(Module):
    """Standardises each channel: by the batch in training, and by running averages in evaluation."""

    _spatial_axes: ClassVar[tuple[tuple[str, ...], ...]]
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        """`momentum` is the share of each new batch in the averages. With None, all batches count alike."""
        check_sizes(self, num_features=num_features)
        check_range(self, eps=eps)
        check_range(self, most=1, momentum=momentum or 0)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = _initial.filled(1, num_features) if affine else None
        self.bias = _initial.filled(0, num_features) if affine else None
        if track_running_stats:
            self.register_buffer("running_mean", _initial.filled(0, num_features))
            self.register_buffer("running_var", _initial.filled(1, num_features))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))

    def forward(self, x: Any) -> Tensor:
        layouts: list[list[int | str]] = [["batch", self.num_features, *axes] for axes in self._spatial_axes]
        x = shaped(self, "the input", x, *layouts)
        if self.training or not self.track_running_stats:
            mean, variance = self._measure(xp.astype(x, _working_dtype(x)))
        else:
            mean, variance = self.running_mean, self.running_var
        return apply("batch_norm", x, mean, variance, self.weight, self.bias, eps=self.eps)

    def _measure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        count, axes = x.size // self.num_features, (0, *range(2, x.ndim))
        if count < 2:
            raise BadValueError(
                f"{type(self).__name__}: a batch of shape {x.shape} has too few values for a variance"
            )
        mean, variance = xp.mean(x, axis=axes), xp.var(x, axis=axes)
        if self.track_running_stats:
            self.num_batches_tracked = self.num_batches_tracked + 1
            self.running_mean = self._blend(self.running_mean, mean)
            self.running_var = self._blend(self.running_var, variance * (count / (count - 1)))
        return mean, variance

    def _blend(self, running: Tensor, latest: Tensor) -> Tensor:
        share = (
            1 / xp.astype(self.num_batches_tracked, latest.dtype) if self.momentum is None else self.momentum
        )
        return xp.astype(running * (1 - share) + stop_gradient(latest) * share, running.dtype)


class BatchNorm1d(_BatchNorm):
    _spatial_axes = ((), ("length",))


class BatchNorm2d(_BatchNorm):
    _spatial_axes = (("height", "width"),)


class BatchNorm3d(_BatchNorm):
    _spatial_axes = (("depth", "height", "width"),)


def _working_dtype(x: Tensor) -> str:
    return "float64" if x.dtype == np.float64 else "float32"
