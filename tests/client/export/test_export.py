"""An exported plan, linked by a C compiler, gives the bits of its Program, and a status where that raises."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from command_line import RefusedError
from compiling import ARM, compile_document, document
from emulated import ROOT
from exporting import Linked, StatusError, cc, export, joined, run_example

import zyxc
from tests.compiler.test_accuracy_guard import CHAIN, chain_inputs, has_tripped
from tests.compiler.test_control_flow import graph, halving, lookup, node, substitution
from zyxc._api.program import program_of
from zyxc._export.cpu_check import FEATURE_BITS
from zyxc.compiler.backends.cpu.object_code import emit_object
from zyxc.runtime.host.cpu_models import FEATURES
from zyxc.runtime.host.targets import host_architecture

HERE = Path(__file__).parent
rng = np.random.default_rng(0)
WEIGHTS = {"table": rng.standard_normal((50, 64), np.float32), "w": rng.standard_normal((64, 96), np.float32)}


def embedding(target="cpu"):
    nodes = [("e", "take", ["table", "tokens"], {"axis": 0}), ("p", "matmul", ["e", "w"])]
    nodes += [("s", "multiply", ["p", 0.37]), ("y", "softmax", ["s"], {"axis": 1})]
    source = document({"tokens": tokens(1), **WEIGHTS}, nodes, frozen=WEIGHTS)
    source["sizes"], source["inputs"][0]["shape"] = {"n": {"min": 0, "typical": 200, "max": 500}}, ["n"]
    return compile_document(source, target)


def tokens(count):
    return rng.integers(-50, 50, count)


def refused(status):
    return pytest.raises(StatusError, match=f"^MODEL_{status}$")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    linked = Linked(embedding().bind(WEIGHTS), tmp_path_factory.mktemp("model"))
    cc(linked.folder, "-std=c99", "example.c", "model.o")
    return linked


@pytest.mark.parametrize("threads", [0, 1, 5])
def test_each_size_gives_the_programs_bits_on_any_number_of_threads(model, threads):
    model.open(model.folder / "model.weights", threads)
    for n in (7, 500, 0, 1):
        model.assert_same_bits({"tokens": tokens(n)}, n=n)


def test_the_example_runs_with_no_python(model):
    given = tokens(33)
    assert run_example(model.folder, [33], [given]).stdout == model.program({"tokens": given})["y"].tobytes()
    assert run_example(model.folder, [501], [given]).stderr == b"error: a size is out of range\n"
    assert run_example(model.folder, ["33x"], [given]).stderr == b"error: a size must be an integer\n"


def test_the_weights_are_stored_prepared_and_once(model):
    assert model.program._plan.prepare.steps
    assert (model.folder / "model.weights").stat().st_size < 1.4 * len(joined(WEIGHTS.values()))


def test_threads_may_call_at_once(model):
    inputs = [tokens(n) for n in rng.integers(1, 500, 200)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda x: model.assert_same_bits({"tokens": x}, n=len(x)), inputs))


def test_a_forked_child_starts_its_own_workers(model):
    program = cc(model.folder, "-I.", HERE / "forking.c", "model.o", output="forking")
    subprocess.run([program], cwd=model.folder, check=True, timeout=60)


def test_bad_sizes_buffers_and_indices_each_have_a_status(model):
    given, y = tokens(4), np.empty((4, 96), np.float32)
    for n in (-1, 501, 2**62):
        with refused("BAD_SIZE"):
            model.run({"n": n}, [given, y])
    for arrays in ([given[:3], y], [tokens(5), y], [given, y[:3]], [y.view(np.int64)[3, :4], y]):
        with refused("BAD_BUFFER"):
            model.run({"n": 4}, arrays)
    for index in (50, -51, 2**63 - 1, -(2**63)):
        with refused("BAD_INDEX"):
            model({"tokens": np.array([0, index])}, n=2)
    with refused("BAD_ARGUMENT"):
        model.shape({"n": 4}, 2)
    with refused("BAD_ARGUMENT"):
        model.check(model.library.model_run(model.handle, None, y.ctypes, None))
    model.assert_same_bits({"tokens": given}, n=4)


def test_only_its_own_weights_are_opened(tmp_path):
    program = embedding()
    export(program.bind(WEIGHTS | {"w": -WEIGHTS["w"]}), tmp_path)
    (tmp_path / "model.weights").rename(tmp_path / "other")
    linked = Linked(program.bind(WEIGHTS), tmp_path)
    (tmp_path / "short").write_bytes((tmp_path / "model.weights").read_bytes()[:-1])
    words = np.fromfile(tmp_path / "model.weights", np.uint64)
    damage = {"first": [8], "last": [-1], "signs": [800, 816]}
    for name, places in damage.items():
        (words ^ np.isin(range(len(words)), np.mod(places, len(words))) * np.uint64(2**63)).tofile(
            tmp_path / name
        )
    np.concatenate([words[:8], words[16:24], words[8:16], words[24:]]).tofile(tmp_path / "swapped")
    for name in ("other", "short", "absent", ".", "swapped", *damage):
        with refused("BAD_WEIGHTS"):
            linked.open(tmp_path / name, 1)
    for threads in (-1, 1025):
        with refused("BAD_ARGUMENT"):
            linked.open(tmp_path / "model.weights", threads)


def test_a_cpu_without_the_features_gets_a_status(model):
    architecture = host_architecture()
    emulator = (
        f"/usr/bin/qemu-{architecture}",
        "-cpu",
        {"x86_64": "Nehalem", "aarch64": "cortex-a53"}[architecture],
    )
    assert b"this CPU lacks" in run_example(model.folder, [1], [tokens(1)], emulator).stderr


@pytest.mark.parametrize("architecture", FEATURES)
def test_every_feature_can_be_asked_for(architecture):
    assert set().union(*FEATURE_BITS[architecture].values()) == FEATURES[architecture]


def test_a_plan_for_another_cpu_prepares_its_weights_when_opened(tmp_path):
    program, given = embedding(ARM).bind(WEIGHTS), tokens(100)
    expected, target = program({"tokens": given})["y"], program._plan.target
    assert program._plan.prepare.steps
    export(program, tmp_path)
    main = emit_object((HERE / "aarch64_main.ll").read_text(), target, in_written_order=False)
    (tmp_path / "main.o").write_bytes(main)
    libraries = [ROOT / "lib" / name for name in ("libc.so.6", "libm.so.6", "ld-linux-aarch64.so.1")]
    subprocess.run(["aarch64-linux-gnu-ld", "main.o", "model.o", *libraries], cwd=tmp_path, check=True)
    head = joined([np.array([100, given.nbytes, expected.nbytes]), given])
    (tmp_path / "data").write_bytes(head + bytes(expected.nbytes))
    with (tmp_path / "data").open("r+b") as data:
        emulated = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", ROOT, "a.out"]
        subprocess.run(emulated, stdin=data, cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "data").read_bytes() == head + expected.tobytes()


@pytest.mark.parametrize("frozen", ["", "b"])
def test_a_call_whose_guard_trips_runs_as_written(tmp_path, frozen):
    inputs = chain_inputs("offset", "float32")
    program = compile_document(document(inputs, CHAIN, frozen=frozen)).bind({x: inputs[x] for x in frozen})
    linked = Linked(program, tmp_path)
    linked.assert_same_bits(inputs)
    assert has_tripped(program)
    linked.assert_same_bits(inputs | {"a": chain_inputs("ordinary", "float32")["a"]})


def test_loops_with_named_sizes_run(tmp_path):
    linked = Linked(compile_document(substitution()), tmp_path)
    for n in (1, 37):
        linked.assert_same_bits({"a": rng.standard_normal((n, n)), "b": rng.standard_normal(n)}, n=n)


def test_a_loop_calls_other_kernels(tmp_path):
    linked = Linked(compile_document(halving()), tmp_path)
    assert len(linked.program._plan.kernels) > 1
    linked.assert_same_bits({"x": rng.uniform(1, 99, (40, 40)), "m": rng.uniform(0, 0.03, (40, 40))})


def test_a_fault_in_a_loop_has_its_status(tmp_path):
    linked = Linked(compile_document(lookup()), tmp_path)
    inputs = {x.name: np.zeros(x.shape, x.dtype) for x in linked.program.inputs}
    linked.assert_same_bits(inputs)
    with refused("BAD_INDEX"):
        linked(inputs | {"at": np.array(5)})


def test_empty_axes_negative_powers_and_the_shapes_of_weights_are_checked(tmp_path):
    inputs = {"x": ("int64", ["n"]), "w": ("int64", ["m"]), "unused": ("bool", ["s0"])}
    nodes = (
        node("p", "pow", "x", "x"),
        node("a", "max", "p"),
        node("b", "sum", "w"),
        node("y", "add", "a", "b"),
    )
    source = graph(inputs, *nodes, **{name: {"min": 0, "typical": 4, "max": 9} for name in ("n", "m", "s0")})
    source["inputs"][1]["frozen"] = True
    linked = Linked(compile_document(source).bind({"w": np.arange(3)}), tmp_path)
    unused = {"unused": np.ones(2, bool)}
    linked.assert_same_bits({"x": np.arange(4), **unused}, n=4, m=3, s0=2)
    for status, x, m in (("BAD_SIZE", [], 3), ("BAD_SIZE", [1], 4), ("BAD_VALUE", [-1], 3)):
        with refused(status):
            linked({"x": np.array(x, np.int64), **unused}, n=len(x), m=m, s0=2)


def test_a_donated_input_is_left_as_it_was(tmp_path):
    x = np.arange(5.0)
    source = document({"x": x}, [("y", "negative", ["x"])])
    source["inputs"][0]["donate"] = "y"
    assert (
        Linked(compile_document(source), tmp_path)({"x": x})["y"].tolist()
        == (-x).tolist()
        == [0, -1, -2, -3, -4]
    )


def test_names_stay_text_and_two_models_share_a_program(model, tmp_path):
    names = ["a.b", "a_b", "a-b", '*/ "\\\n#error ??/', "é$name", "1"]
    inputs = dict.fromkeys(names, np.ones((), np.float32))
    export(compile_document(document(inputs, [("a b", "add", names[:2])])), tmp_path, "--name", "odd")
    (tmp_path / "names.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n#include "odd.h"\n'
        'int main(void) { for (int n = 0; n < ODD_ARRAYS; n++) printf("%s|", odd_arrays[n].name);\n'
        "return ODD_INPUT_a_b != 1; }\n"
    )
    program = cc(tmp_path, "-std=c99", f"-I{model.folder}", "names.c", "odd.o", model.folder / "model.o")
    assert subprocess.check_output([program]).decode().split("|") == [*names, "a b", ""]
    cc(tmp_path, "-std=c99", "example.c", "odd.o")
    subprocess.run(["g++", "-Wall", "-Werror", "-fsyntax-only", "-xc++", tmp_path / "odd.h"], check=True)
    defined = subprocess.check_output(["nm", "-g", "--defined-only", tmp_path / "odd.o"], text=True)
    assert re.findall(r"\S+$", defined, re.MULTILINE) == ["odd_close", "odd_open", "odd_run", "odd_shape"]


def test_what_cannot_be_exported_is_refused_by_name(model, tmp_path):
    solving = zyxc.compile(document({"a": np.eye(40)}, [("y", "cholesky", ["a"])]), budget=0)
    plan = model.program._plan
    for_macos = program_of(
        replace(plan, target=replace(plan.target, system="darwin")), model.program._attachment
    )
    for program, words in (
        (solving, "calls '.*potrf"),
        (embedding(), "frozen 'table'.* 'w'"),
        (embedding("cuda:sm_90"), "cuda:sm_90"),
        (for_macos, "darwin"),
    ):
        with pytest.raises(RefusedError, match=words):
            export(program, tmp_path)
    with pytest.raises(RefusedError, match="C identifier"):
        export(model.program, tmp_path, "--name", "../x")
    assert [file.name for file in tmp_path.iterdir()] == ["plan.zyxc"]


def test_a_folder_keeps_what_zyxc_did_not_write(model, tmp_path):
    export(model.program, tmp_path)
    (tmp_path / "example.c").write_text(edited := (tmp_path / "example.c").read_text() + "/* Mine. */")
    (tmp_path / "model.o").write_bytes((tmp_path / "model.o").read_bytes()[:99])
    export(model.program, tmp_path)
    assert (tmp_path / "example.c").read_text() == edited
    assert (tmp_path / "model.o").read_bytes() == (model.folder / "model.o").read_bytes()

    (tmp_path / "own.h").write_text("int own(void);")
    with pytest.raises(RefusedError, match=r"did not write .*own\.h"):
        export(model.program, tmp_path, "--name", "own")
    assert [(x.name, x.read_text()) for x in tmp_path.glob("own*")] == [("own.h", "int own(void);")]
