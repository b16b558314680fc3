"""A library of arrays on the emulated GPU, which speaks DLPack as CuPy and PyTorch do and records what it is asked.

NumPy makes and reads its capsules, and only the device and dtype are changed, at the offsets of dlpack.h.
"""

import ctypes
from types import SimpleNamespace

import numpy as np

from zyxc.runtime.cuda.device import current_gpu

events = []
"""("export", stream) when an array is asked for, and ("import", stream) when one is taken."""
stream = 1

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TENSOR, _DEVICE_TYPE, _DEVICE_ID, _CODE = 32, 8, 12, 20
_CPU, _CUDA, _UINT, _BFLOAT = 1, 2, 1, 4


def _field(capsule, offset, type=ctypes.c_int32):
    return type.from_address(_pointer(capsule, b"dltensor_versioned") + _TENSOR + offset)


class Array:
    """`view` is a NumPy array over the device's memory, with bfloat16 as uint16."""

    def __init__(self, view, dtype, device_id=0):
        self._view, self.dtype, self.shape, self._device_id = view, dtype, view.shape, device_id

    @property
    def pointer(self):
        return self._view.ctypes.data

    def get(self):
        current_gpu().wait()
        return self._view.copy().view(self.dtype)

    def fill(self, value):
        """At once, as a stream that waited for nothing would."""
        self._view[...] = value

    def detach(self):
        return self

    def permute(self, axes):
        return type(self)(self._view.transpose(axes), self.dtype)

    def __getitem__(self, key):
        return type(self)(self._view[key], self.dtype)

    def __dlpack_device__(self):
        return _CUDA, self._device_id

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        events.append(("export", stream))
        capsule = self._view.__dlpack__(max_version=max_version)
        _field(capsule, _DEVICE_TYPE).value, _field(capsule, _DEVICE_ID).value = self.__dlpack_device__()
        if self.dtype.name == "bfloat16":
            _field(capsule, _CODE, ctypes.c_uint8).value = _BFLOAT
        return capsule

    def __array__(self, *args, **kwargs):
        raise TypeError("an array on the GPU is not converted implicitly")


def asarray(array, kind=Array, **options):
    gpu, array = current_gpu(), np.asarray(array, order="C")
    memory = gpu.allocate(max(array.nbytes, 1))
    if array.size:
        gpu.upload(memory.pointer, array)
    gpu.wait()
    typestr = "<u2" if array.dtype.name == "bfloat16" else array.dtype.str
    interface = {"version": 3, "data": (memory.pointer, False), "typestr": typestr, "shape": array.shape}
    return kind(
        np.asarray(SimpleNamespace(__array_interface__=interface, memory=memory)), array.dtype, **options
    )


def ascontiguousarray(array):
    return asarray(array.get())


def from_dlpack(producer):
    events.append(("import", stream))
    assert producer.__dlpack_device__() == (_CUDA, 0)
    capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    device, code = _field(capsule, _DEVICE_TYPE), _field(capsule, _CODE, ctypes.c_uint8)
    assert device.value == _CUDA
    device.value, is_bfloat = _CPU, code.value == _BFLOAT
    code.value = _UINT if is_bfloat else code.value
    view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    return Array(view, np.dtype("bfloat16") if is_bfloat else view.dtype)
