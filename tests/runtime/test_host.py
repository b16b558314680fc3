"""Targets: this machine's, those that users name, and those that arrive over the wire."""

import ctypes
import os
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
from hand_plans import sum_plan

from zyxc.compiler.ir.errors import BadValueError, DeviceError
from zyxc.compiler.target import Target
from zyxc.runtime.executable import Executable
from zyxc.runtime.host import limits, targets
from zyxc.runtime.host.cpu_models import FEATURES, MODELS, X86_LEVELS, safe_model
from zyxc.runtime.host.target_validation import validate_target
from zyxc.runtime.host.targets import can_run, check_runnable, host_target, resolve_target

NAMES = ["cpu", "cpu:x86-64", "cpu:x86-64-v2", "cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:aarch64", "cuda:sm_90"]


@pytest.fixture
def old_cpu(monkeypatch):
    target = resolve_target("cpu:x86-64-v2")
    monkeypatch.setattr(targets, "_host_cpu", lambda: target)


def test_the_host_can_run_its_own_target():
    assert resolve_target("cpu") == host_target()
    assert can_run(host_target())


@pytest.mark.parametrize("name", NAMES)
def test_a_named_target_is_valid_and_of_its_device(name):
    target = resolve_target(name)
    validate_target(target)
    assert target.device == name.partition(":")[0]


def test_levels_hold_the_features_that_define_them():
    assert "avx" not in resolve_target("cpu:x86-64-v2").features
    assert {"avx2", "fma", "f16c"} <= set(resolve_target("cpu:x86-64-v3").features)
    assert "avx512f" not in resolve_target("cpu:x86-64-v3").features
    assert {"avx512f", "avx512vl", "avx512bw", "avx512dq"} <= set(resolve_target("cpu:x86-64-v4").features)


@pytest.mark.parametrize("name", ["", "gpu", "cpu:", "cpu:x86-64-v5", "cuda:90", "cuda:sm_90\n", "cpu:sm_90"])
def test_an_unknown_target_lists_the_choices(name):
    with pytest.raises(BadValueError, match=r"unknown target .*cpu:x86-64-v3.*cuda:sm_90"):
        resolve_target(name)


def test_bare_cuda_without_a_driver_suggests_an_architecture(monkeypatch):
    def no_library(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", no_library)
    with pytest.raises(DeviceError, match="cuda:sm_90"):
        resolve_target("cuda")


@pytest.mark.parametrize(
    ("name", "cause"), [("cpu:x86-64-v3", "avx2"), ("cpu:aarch64", "aarch64"), ("cuda:sm_90", "CUDA")]
)
def test_a_plan_that_this_machine_cannot_run_is_never_loaded(old_cpu, name, cause):
    target = resolve_target(name)
    assert not can_run(target)
    with pytest.raises(DeviceError, match=cause):
        Executable(replace(sum_plan(1, 1), target=target))


def test_features_that_a_model_implies_are_needed_too(old_cpu):
    with pytest.raises(DeviceError, match="avx512f"):
        check_runnable(replace(resolve_target("cpu:x86-64"), model="znver4"))


def test_a_core_with_hidden_features_gets_a_general_model():
    assert safe_model("x86_64", "znver4", FEATURES["x86_64"]) == "znver4"
    assert safe_model("x86_64", "znver4", X86_LEVELS["x86-64-v3"]) == "x86-64-v3"
    assert safe_model("x86_64", "a-future-core", FEATURES["x86_64"]) == "x86-64-v4"
    assert safe_model("aarch64", "neoverse-v2", FEATURES["aarch64"]) == "generic"


@pytest.mark.parametrize("architecture", MODELS)
def test_llvm_knows_every_model_and_feature(architecture, capfd):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in FEATURES[architecture])
    for model in MODELS[architecture]:
        machine = llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(
            model, features
        )
        machine.emit_object(llvm.parse_assembly("define void @f() { ret void }"))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "change",
    [
        {"device": "tpu"},
        {"device": "cuda"},
        {"architecture": "riscv64"},
        {"architecture": ["x86_64"]},
        {"system": "windows"},
        {"features": ("sse", "sse2", "x,-64bit")},
        {"features": ("sse2", "sse")},
        {"features": ("neon",)},
        {"features": ([],)},
        {"features": ()},
        {"model": "i386"},
        {"model": "znver4"},
        {"threads": 0},
        {"threads": True},
        {"threads": 10**9},
    ],
    ids=str,
)
def test_a_nonsensical_description_is_refused(change):
    with pytest.raises(BadValueError, match=r"^target: "):
        validate_target(replace(resolve_target("cpu:x86-64"), **change))


def test_a_cuda_description_holds_only_an_architecture():
    with pytest.raises(BadValueError, match="no system"):
        validate_target(Target("cuda", "sm_90", model="anything"))


def test_the_environment_sets_the_threads(monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", "7")
    assert host_target().threads == resolve_target("cpu:aarch64").threads == 7


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_number_of_threads_is_refused(monkeypatch, text):
    monkeypatch.setenv("ZYXC_THREADS", text)
    with pytest.raises(BadValueError, match="ZYXC_THREADS"):
        host_target()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    assert limits.usable_cores() == cores
