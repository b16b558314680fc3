"""Bluestein's Fourier transform of short frames, in single precision and in ordinary kernels.

Vocoders take the phases of such frames. In a flat frame most bins hold only rounding error, and the first and last bins
of any frame lie on the branch cut, so the errors decide those phases. ONNX Runtime uses this algorithm for lengths that
are no power of two. With its precision of angles and order of butterflies, the errors lean the same way here.
"""

import numpy as np
from numpy.typing import NDArray

from zyxc.compiler.ir.builder import Value
from zyxc.onnx._ops.context import add, along, known, multiply, op, reshaped

LONGEST_FRAME = 32
"""Longer frames are quicker and more accurate in a library."""
PI = np.float32(np.pi)


def suits(length: int) -> bool:
    return length <= LONGEST_FRAME and length.bit_count() > 1


def transform(frames: Value, bins: int) -> Value:
    """The first `bins` bins along the first axis, as a convolution with a chirp."""
    length = known(frames.shape[0])
    period = 1 << (2 * length - 2).bit_length()
    steps = np.arange(length, dtype=np.float32)
    chirp = _turns(-PI * steps * steps / np.float32(length))
    gap = np.zeros(period - 2 * length + 1, chirp.dtype)
    kernel = frames.builder.constant(np.concatenate([chirp, gap, chirp[:0:-1]]).conj())

    padding = [(0, period - length), *[(0, 0)] * (frames.ndim - 1)]
    spectrum = _butterflies(op("pad", _scaled(frames, chirp), pad_width=padding))
    product = multiply(spectrum, along(_butterflies(kernel), 0, frames.ndim))
    # A second forward transform is the inverse, read backwards.
    backwards = frames.builder.constant(-np.arange(bins) % period)
    return _scaled(op("take", _butterflies(product), backwards, axis=0), chirp[:bins] / np.float32(period))


def _butterflies(x: Value) -> Value:
    """Stockham's radix-2 transform of the first axis. Each stage doubles the bins and halves the samples."""
    period, rest = known(x.shape[0]), x.shape[1:]
    for stage in range(period.bit_length() - 1):
        bins, samples = 1 << stage, period >> stage + 1
        halves = reshaped(x, 1, bins, 2, samples, *rest)
        even, odd = (op("unstack", halves, axis=2, index=n) for n in range(2))
        angles = np.arange(0, period, samples, dtype=np.float32) * (-2 * PI / np.float32(period))
        x = add(even, _scaled(odd, _turns(angles).reshape(2, bins)))
    return reshaped(x, period, *rest)


def _turns(angles: NDArray[np.floating]) -> NDArray[np.complex64]:
    return np.asarray(np.exp(1j * angles.astype(np.float64)), np.complex64)


def _scaled(x: Value, factors: NDArray[np.complex64]) -> Value:
    """`x` times `factors`, which lie along its first axes."""
    return multiply(x, x.builder.constant(factors.reshape(*factors.shape, *[1] * (x.ndim - factors.ndim))))
