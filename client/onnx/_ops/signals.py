"""ONNX's Fourier transforms, in which a last axis of 2 holds the parts of a complex number, and one of 1 a real."""

import numpy as np

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.typecheck.extents import axis_of
from zyxc.onnx._ops import bluestein
from zyxc.onnx._ops.context import (
    Lowering,
    NodeContext,
    Setting,
    along,
    divide,
    known,
    multiply,
    only,
    op,
    subtract,
    unsupported,
    where,
    widened,
)
from zyxc.onnx._values import dtype_of

MOST_BANDS = 1 << 16


def _numbers(x: Value) -> Value:
    """A real signal is taken in double precision. In single, a flat one has bins of exactly 0, which have no phase."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise BadValueError(f"the last axis of {x.type} must hold 1 or 2 parts, and follow the signal's")
    parts = [op("unstack", widened(x), axis=-1, index=n) for n in range(known(x.shape[-1]))]
    return op("complex", *parts) if len(parts) == 2 else parts[0].astype(DType.FLOAT64)


def _parts(x: Value) -> Value:
    return op("stack", *((op("real", x), op("imag", x)) if x.dtype.is_complex else (x,)), axis=-1)


def _forward(x: Value, axis: int, length: Size, onesided: int) -> Value:
    if onesided and x.dtype.is_complex:
        raise unsupported("a one-sided transform of complex numbers")
    return op("rfftn" if onesided else "fftn", x, shape=[length], axes=[axis])


def dft(
    site: NodeContext,
    x: Value,
    dft_length: Value | None = None,
    axis: Setting | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    signal, default = _numbers(x), 1 if site.version < 20 else -2
    chosen = axis_of(axis_of(default if axis is None else site.number(axis), x.ndim), signal.ndim)
    length = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    length = length if dft_length is None else only(site.sizes(dft_length))
    site.env.prefer(length, 1)
    if not site.env.at_least(length, 1):
        raise BadValueError(f"its length must be 1 or more, not {length}")
    if inverse:
        y = op("irfftn" if onesided else "ifftn", signal, shape=[length], axes=[chosen])
    else:
        y = _forward(signal, chosen, length, onesided)
    return _parts(y).astype(x.dtype)


def stft(
    site: NodeContext,
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    # PyTorch's exporter leaves out the last axis.
    signal = x.astype(DType.FLOAT64) if x.ndim == 2 else _numbers(x)
    if signal.ndim != 2:
        raise BadValueError(f"the signal must have a batch, a length and its parts, not {x.type}")
    if frame_length is not None:
        size = site.number(frame_length)
    else:
        size = known(signal.shape[1] if window is None else only(window.shape))
    if window is not None and window.shape != (size,):
        raise BadValueError(f"the window {window.type} must be as long as a frame, which is {size}")
    site.env.prefer(signal.shape[1], size)
    frames = op("windows", signal, axis=1, size=size, step=site.number(frame_step))
    frames = frames if window is None else multiply(frames, widened(window))
    if x.dtype.widened is DType.FLOAT32 and not frames.dtype.is_complex and bluestein.suits(size):
        columns = op("permute_dims", frames.astype(DType.FLOAT32), axes=(2, 0, 1))
        spectra = bluestein.transform(columns, size // 2 + 1 if onesided else size)
        return _parts(op("permute_dims", spectra, axes=(1, 2, 0))).astype(x.dtype)
    return _parts(_forward(frames, 2, size, onesided)).astype(x.dtype)


def mel_weight_matrix(site: NodeContext, *settings: Value, output_datatype: int = 1) -> Value:
    """A triangle for each band, whose corners are whole bins at equal steps of the mel scale."""
    bands, length, rate, lowest, highest = map(site.number, settings)
    if min(bands, length, rate) < 1 or not 0 <= lowest <= highest <= rate / 2:
        raise BadValueError("its counts must be 1 or more, and its edges in order from 0 to half the rate")
    if bands > MOST_BANDS:
        raise unsupported(f"a matrix of more than {MOST_BANDS:,} bands")
    low, high = np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** (low + np.arange(bands + 2) * (high - low) / (bands + 2)) - 1)
    corners = site.builder.constant((length + 1) * hertz // rate)
    left, peak, right = (corners.slice(0, n, bands) for n in range(3))
    bins = along(corners.iota(length // 2 + 1), 0, 2).astype(corners.dtype)
    rising, falling = divide(subtract(bins, left), peak - left), divide(subtract(right, bins), right - peak)
    slopes = op("maximum", where(op("less", bins, peak), rising, falling), 0)
    return where(op("equal", bins, peak), 1, slopes).astype(dtype_of(output_datatype))


LOWERINGS: dict[str, Lowering] = {"DFT": dft, "MelWeightMatrix": mel_weight_matrix, "STFT": stft}
