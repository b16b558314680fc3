"""On another library's arrays on the emulated GPU, a jitted function gives what it gives uncompiled."""

import gpu_library as library
import numpy as np
import pytest
import torch
from emulated_gpu import EmulatedGpu
from emulated_machine import machine_with

import zyxc

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def gpu():
    with machine_with(EmulatedGpu()):
        yield


class Reshapeable(library.Array):
    def reshape(self, shape):
        return type(self)(self._view.reshape(shape), self.dtype)


@pytest.mark.parametrize("view", [lambda x: x[1:, ::-2], lambda x: x.T[2], lambda x: x.reshape(2, 6)[1]])
def test_a_returned_view_of_an_argument_shares_its_memory(view):
    x, expected = library.asarray(X, Reshapeable), X.copy()
    zyxc.jit(view, budget=0, fallback=False)(x).fill(-1)
    view(expected).fill(-1)
    np.testing.assert_array_equal(x.get(), expected)


def test_a_result_and_a_view_of_it_share_their_memory():
    whole, row = zyxc.jit(lambda x: (y := x * 2, y[1]), budget=0, fallback=False)(library.asarray(X))
    np.testing.assert_array_equal(row.get(), 2 * X[1])
    row.fill(0)
    np.testing.assert_array_equal(whole.get(), X * [[2], [0], [2]])


class CudaTensor(torch.Tensor):
    """PyTorch computes on it as on the CPU, and DLPack finds it in the emulated GPU's memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def of(cls, array):
        held = library.asarray(array)
        tensor = torch.from_numpy(held._view).as_subclass(cls)
        tensor.held = held
        return tensor

    def resolve_neg(self):
        return self.held

    def __dlpack_device__(self):
        return self.held.__dlpack_device__()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.std(),
        lambda x, n: (x * 2).var(0),
        lambda x, n: x.max(1)[0],
        lambda x, n: x.transpose(0, 1) * 1,
        lambda x, n: x[0].repeat(2),
        lambda x, n: n / 3,
        lambda x, n: x * n,
    ],
)
def test_what_means_another_thing_to_pytorch_is_left_to_it(function):
    args = CudaTensor.of(X), CudaTensor.of(np.arange(4))
    with pytest.warns(RuntimeWarning, match="PyTorch"):
        result = zyxc.jit(function, budget=0)(*args)
    torch.testing.assert_close(result, function(*args), rtol=0, atol=0)


def test_what_only_numpy_takes_still_compiles_for_pytorchs_tensors(monkeypatch):
    monkeypatch.setattr(torch, "from_dlpack", library.from_dlpack)

    def function(x):
        return (x - x.max(axis=1, keepdims=True)) / np.std(x) + x.sum(0) * x.min()

    result = zyxc.jit(function, budget=0, fallback=False)(CudaTensor.of(X))
    np.testing.assert_allclose(result.get(), function(X), rtol=1e-6)
