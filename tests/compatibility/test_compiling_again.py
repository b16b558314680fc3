"""A saved plan that cannot run here is compiled again from its graph."""

import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from saved_files import VERSION_1, WEIGHTS, assert_computes, expected, join_plan, split_plan
from typer.testing import CliRunner

import zyxc
from zyxc._cli.app import app
from zyxc.compiler.plan import CONVENTION
from zyxc.compiler.plan.file import decode_plan
from zyxc.compiler.target import Target
from zyxc.runtime.host import targets
from zyxc.runtime.host.cpu_models import FEATURES


def on_another_architecture(header):
    architecture = "aarch64" if targets.host_architecture() == "x86_64" else "x86_64"
    header["plan"]["target"] = asdict(Target("cpu", architecture, sys.platform))


def with_a_missing_feature(header):
    here = targets.host_target()
    header["plan"]["target"] = asdict(replace(here, features=(*FEATURES[here.architecture], "future")))


def of_another_convention(header):
    """Nothing is left of it but the lasting part."""
    lasting = {key: header["plan"][key] for key in ("hash", "graph", "target", "options")}
    header["plan"] = {**lasting, "convention": CONVENTION + 1, "kernels": "something new"}


def for_cuda(header):
    header["plan"]["target"] = asdict(Target("cuda", "sm_90"))


@pytest.fixture
def saved(tmp_path):
    def save(*changes):
        header, blobs = split_plan((VERSION_1 / "x86_64.zyxc").read_bytes())
        for change in changes:
            change(header)
        (tmp_path / "old.zyxc").write_bytes(join_plan(header, blobs))
        return tmp_path / "old.zyxc"

    return save


@pytest.mark.parametrize("change", [on_another_architecture, with_a_missing_feature, of_another_convention])
def test_a_plan_is_compiled_again_with_one_warning_until_it_is_saved_here(change, saved, tmp_path, caplog):
    path = saved(change)
    zyxc.load(path)
    zyxc.load(path).save(tmp_path / "new.zyxc", weights=True)
    program = zyxc.load(tmp_path / "new.zyxc")
    assert_computes(lambda tokens: program({"tokens": tokens}))
    assert (program.report["numerics"], program.report["target"]) == ("strict", str(targets.host_target()))
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith(f"{path} was made for ")


def test_a_plan_without_names_is_compiled_again_under_numbered_ones(saved):
    program = zyxc.load(saved(of_another_convention, lambda header: header.update(attachment=None)))
    weights = {"input0": WEIGHTS["table"], "input2": WEIGHTS["weight"], "input3": WEIGHTS["bias"]}
    assert list(program.sizes) == ["s0"]
    assert_computes(lambda tokens: program({**weights, "input1": tokens}))


def test_no_cache_or_server_takes_kernels_of_another_convention(saved):
    with pytest.raises(zyxc.Error, match="another release"):
        decode_plan(saved(of_another_convention).read_bytes())


@pytest.mark.parametrize("changes", [(for_cuda,), (for_cuda, of_another_convention)], ids=["this", "another"])
def test_a_cuda_plan_of_any_convention_needs_a_gpu(changes, saved, monkeypatch):
    monkeypatch.setattr(targets, "driver_gpu", lambda: None)
    with pytest.raises(zyxc.Error, match="no CUDA GPU was found"):
        zyxc.load(saved(*changes))({"tokens": [0]})


def test_a_missing_dependency_of_the_compiler_is_named(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "empty"))
    monkeypatch.setitem(sys.modules, "egglog", None)
    monkeypatch.setattr("zyxc.server.jobs.search.search", lambda *args: __import__("egglog"))
    with pytest.raises(zyxc.Error, match="cannot be compiled again: the compiler needs egglog"):
        zyxc.load(saved(on_another_architecture))


def test_run_compiles_again_and_explain_shows_the_plan_that_was_saved(saved, tmp_path):
    path, tokens = str(saved(on_another_architecture)), np.array([4, 0, 2])
    np.savez(tmp_path / "in.npz", tokens=tokens)
    flags = ["--inputs", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    CliRunner().invoke(app, ["run", path, *flags], catch_exceptions=False)
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_array_equal(outputs["hidden"], expected(tokens)["hidden"])
    assert "x86-64-v2" in CliRunner().invoke(app, ["explain", path], catch_exceptions=False).stdout
