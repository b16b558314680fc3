"""The files that `zyxc run` reads and writes."""

import json
import zipfile
from itertools import cycle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from command_line import RefusedError, command
from compiling import document
from safetensors.numpy import load_file, save_file

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
WANTED = {"x": X}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(arguments, wanted, output="out.safetensors", names=None):
    """Runs a graph that gives back its inputs, which are like the arrays of `wanted`."""
    names = names or [f"{name} again" for name in wanted]
    nodes = [(name, "asarray", [source]) for name, source in zip(names, cycle(wanted))]
    Path("graph.json").write_text(json.dumps(document(wanted, nodes, names)))
    command("run", "graph.json", "--budget=0", *(f"--inputs={each}" for each in arguments), "-o", output)


def read_inputs(arguments, wanted):
    run(arguments, wanted)
    return {name.removesuffix(" again"): array for name, array in load_file("out.safetensors").items()}


def save_npz(arrays, path):
    np.savez_compressed(path, **arrays)


FORMATS = [(save_file, "in.safetensors"), (save_npz, "in.npz")]


@pytest.mark.parametrize(("save", "path"), FORMATS)
def test_every_dtype_is_read(save, path):
    arrays = {name: X.astype(name) for name in NAMES.split()}
    save(arrays, path)
    read = read_inputs([path], arrays)
    assert {name: (array.dtype, array.tolist()) for name, array in read.items()} == {
        name: (array.dtype, array.tolist()) for name, array in arrays.items()
    }


@pytest.mark.parametrize(
    ("save", "path", "odd", "cause"),
    [
        (*FORMATS[0], X.astype(ml_dtypes.float8_e4m3fn), "F8_E4M3"),
        (*FORMATS[1], np.array([{}]), "never unpickled"),
    ],
)
def test_an_unreadable_entry_matters_only_if_it_names_an_input(save, path, odd, cause):
    save({"x": X, "odd": odd}, path)
    assert list(read_inputs([path], WANTED)) == ["x"]
    with pytest.raises(RefusedError, match=f"{path}.*'odd'.*{cause}"):
        read_inputs([path], {"odd": X})


def test_names_and_paths_may_hold_equals_signs_and_the_later_entry_stands():
    np.savez("lr=1.npz", **{"x": X, "a=b": X})
    np.save("n=2.npy", X + 1)
    read = read_inputs(["lr=1.npz", "a=b=n=2.npy"], {**WANTED, "a=b": X})
    assert {name: array.tolist() for name, array in read.items()} == {
        "x": X.tolist(),
        "a=b": (X + 1).tolist(),
    }


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("absent.npz", "No such file"),
        ("x.npy", "NAME=x.npy"),
        ("x=x.npz", "takes an .npy"),
        ("x.csv", "not an .npy"),
        ("model.bin", "PyTorch"),
        ("pointer.safetensors", "git lfs pull"),
    ],
)
def test_a_file_of_the_wrong_kind_is_refused_with_advice(argument, cause, tmp_path):
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    np.savetxt("x.csv", X)
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with zipfile.ZipFile("model.bin", "w") as archive:
        archive.writestr("model/data.pkl", "")
    with pytest.raises(RefusedError, match=cause):
        read_inputs([argument], WANTED)


def test_outputs_keep_any_name_and_bfloat16_becomes_float32():
    names = ["file", "allow_pickle", "../a/b", "é 🙂"]
    save_file(arrays := {"x": X.astype(ml_dtypes.bfloat16)}, "in.safetensors")
    run(["in.safetensors"], arrays, "out", names)
    with np.load("out") as read:
        assert list(read) == names
        for name in names:
            np.testing.assert_array_equal(read[name], X, strict=True)


def test_an_output_whose_folder_takes_no_new_file_is_refused_before_any_work(tmp_path, monkeypatch):
    (path := tmp_path / "out.npz").touch()
    monkeypatch.setattr("os.access", lambda file, mode: file == path)  # Permissions do not bind root.
    with pytest.raises(RefusedError, match="permission denied for a new file"):
        run(["absent.npz"], WANTED, path)
