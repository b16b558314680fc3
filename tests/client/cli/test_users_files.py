"""Names that match nothing, the suffixes of outputs, and files that are pipes, endless or huge."""

import json
import os
import re
import struct
import sys
from pathlib import Path
from pipes import pipes

import ml_dtypes
import numpy as np
import pytest
from command_line import RefusedError, command
from safetensors.numpy import load_file, save, save_file
from service_harness import Shell, assert_refused, small_graph

import zyxc
from zyxc import nn

A, B = np.arange(30, dtype=np.float32).reshape(2, 3, 5) ** 2
Y = (A - B) * 2


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("graph.json").write_text(json.dumps(small_graph()))
    zyxc.compile("graph.json", target="cpu", budget=0).save("plan.zyxc")
    np.save("a.npy", A)
    np.savez("in.npz", a=A, b=B)


@pytest.fixture
def pipe():
    with pipes() as pipe:
        yield pipe


def output_of(source, *inputs):
    command("run", source, *(f"--inputs={each}" for each in inputs), "--budget=0", "-o", "out.npy")
    return np.load("out.npy")


@pytest.mark.parametrize(
    ("make", "argument", "cause"),
    [
        (lambda: None, "A=a.npy", "no input 'A'; the inputs are 'a', 'b'"),
        (lambda: np.savez("x.npz", A), "x.npz", "x.npz holds 'arr_0'.*NAME=array"),
        (lambda: np.savez("x.npz", A, b=B), "x.npz", "x.npz holds 'arr_0'"),
        (lambda: np.savez("x.npz", A=A, b=B), "x.npz", "x.npz holds 'A'"),
        (lambda: np.savez("x.npz"), "x.npz", "holds no array"),
        (lambda: save_file({"model.a": A}, "x.safetensors"), "x.safetensors", "holds 'model.a'"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--random"]])
def test_an_array_that_was_meant_for_an_input_is_never_dropped(make, argument, cause, flags):
    make()
    with pytest.raises(RefusedError, match=cause):
        command("run", "plan.zyxc", "--inputs", argument, *flags)


def test_spare_entries_are_ignored_and_named_if_an_input_is_made_up():
    np.savez("x.npz", a=A, labels=B)
    assert re.search(
        "makes up 'b'.*'labels'", command("run", "plan.zyxc", "--inputs=x.npz", "--random").stderr
    )
    np.testing.assert_array_equal(output_of("plan.zyxc", "x.npz", "in.npz"), Y)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--numerics", "strict"], "default numerics"),
        (["--numerics", "exact"], "exact"),
        (["--target", "gpu"], "unknown target"),
        (["--target", "cuda:sm_90"], "is for cpu"),
        (["--size", "n=3"], "no named sizes"),
    ],
)
def test_a_flag_that_a_saved_plan_does_not_meet_is_an_error(flags, cause):
    with pytest.raises(RefusedError, match=cause):
        command("run", "plan.zyxc", "--random", *flags)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.npy", np.load),
        ("OUT.NPY", np.load),
        ("out.npz", lambda path: dict(np.load(path))["y"]),
        ("out.2", lambda path: dict(np.load(path))["y"]),
        ("out.safetensors", lambda path: load_file(path)["y"]),
    ],
)
def test_an_output_has_the_format_of_its_suffix(name, read):
    command("run", "plan.zyxc", "--inputs=in.npz", "--target=cpu", "-o", name)
    np.testing.assert_array_equal(read(name), Y, strict=True)


def test_safetensors_keeps_bfloat16_and_scalars():
    Path("graph.json").write_text(json.dumps(small_graph("bfloat16", ())))
    np.savez("in.npz", a=np.float32(5), b=np.float32(2))
    command("run", "graph.json", "--budget=0", "--inputs=in.npz", "-o", "out.safetensors")
    np.testing.assert_array_equal(
        load_file("out.safetensors")["y"], np.array(6, ml_dtypes.bfloat16), strict=True
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("run two.json --random -o out.npy", "holds one array"),
        ("run graph.json --random -o out.csv", "not .csv"),
        ("run plan.zyxc --random -o plan.zyxc", "not .zyxc"),
        ("compile graph.json -o graph.json", "not .json"),
        ("compile graph.json -o model.onnx", "not .onnx"),
        ("compile two -o two", "being read"),
        ("explain graph.json --html graph.json", "not .json"),
    ],
)
def test_an_output_that_would_belie_its_name_or_replace_its_source_is_refused(args, cause):
    for name in ("two.json", "two"):
        Path(name).write_text(json.dumps(small_graph() | {"outputs": ["y", "difference"]}))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(RefusedError, match=cause):
        command(*args.split(), "--budget=0")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_graphs_plans_and_arrays_come_through_pipes(pipe):
    graph, plan, a, both = (
        Path(name).read_bytes() for name in ("graph.json", "plan.zyxc", "a.npy", "in.npz")
    )
    for result in (
        output_of(pipe(graph), pipe(both)),
        output_of(pipe(plan), f"a={pipe(a)}", pipe(save({"b": B}))),
        zyxc.compile(pipe(graph), budget=0)({"a": A, "b": B})["y"],
        zyxc.load(pipe(plan))(nn.load_state(pipe(save({"a": A, "b": B}))))["y"],
    ):
        np.testing.assert_array_equal(result, Y)


def test_a_plan_is_read_no_further_than_its_length(pipe):
    plan = Path("plan.zyxc").read_bytes()
    with pytest.raises(ValueError, match="goes on past"):
        zyxc.load(pipe(plan, then=b"\0"))
    with pytest.raises(ValueError, match="limit"):
        zyxc.load(pipe(plan[:48] + struct.pack("<QQ", 1 << 60, 0), then=b"\0"))
    os.truncate("plan.zyxc", 8 << 30)
    with pytest.raises(ValueError, match="goes on past"):
        zyxc.load("plan.zyxc")


def test_endless_standard_input_is_refused_with_the_limit(tmp_path):
    shell = Shell(tmp_path)
    process = shell.start(command=["sh", "-c", f'"{sys.executable}" -P -m zyxc compile - < /dev/zero'])
    assert_refused(shell.finish(process), "standard input", "limit of 256 MiB")
