"""The parts of `_api` and `_cli` that take in graphs and arrays."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import zyxc
from zyxc._api.arrays import sharing_memory
from zyxc._cli.array_files import Expected, read_inputs
from zyxc.compiler.ir.dtypes import DType


def test_the_arrays_that_share_memory_are_those_that_numpy_finds_pair_by_pair():
    memory, rng = np.zeros(200), np.random.default_rng(0)
    for _ in range(200):
        arrays = {n: memory[start:][: rng.integers(30)] for n, start in enumerate(rng.integers(200, size=10))}
        chosen = range(rng.integers(11))
        expected = {n for n in chosen for m in arrays if m != n and np.shares_memory(arrays[n], arrays[m])}
        assert sharing_memory(chosen, arrays) == expected


@pytest.mark.parametrize(
    ("save", "path"),
    [(save_file, "in.safetensors"), (lambda x, path: np.savez_compressed(path, **x), "in.npz")],
)
def test_a_file_cut_short_anywhere_is_refused_by_name(save, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save({"x": np.ones((2, 3), np.float32)}, path)
    data = (tmp_path / path).read_bytes()
    for length in range(len(data)):
        (tmp_path / path).write_bytes(data[:length])
        with pytest.raises(zyxc.Error, match=path):
            read_inputs([path], {"x": Expected(DType.FLOAT32)})
