"""What earlier releases wrote opens whole. Never rewrite one of these files: add the new format beside it."""

import hashlib
import shutil
from contextlib import closing

import numpy as np
import pytest
from saved_files import VERSION_1, WEIGHTS, assert_computes, ramp

import zyxc
from zyxc import nn, optim
from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.team import TeamStore

DIGESTS = {
    2: "3a1548725406bfe98917db46c1ec4e066eb6defeee25ba8d5f30bf6558c5fe06",
    1: "9a75d5377ec7b3837bfeb036f7b1d8552256480e14550bc4f4c097c28ee8072c",
}


def compiled_graph():
    return zyxc.compile(VERSION_1 / "graph.json", target="cpu", numerics="strict", budget=0).bind(WEIGHTS)


@pytest.mark.parametrize("name", ["graph.json", "x86_64.zyxc", "aarch64.zyxc"])
def test_a_graph_or_a_saved_plan_keeps_its_names_sizes_and_numbers(name):
    """One plan runs as it is, which pins the calling convention, and the other is compiled again."""
    program = compiled_graph() if name == "graph.json" else zyxc.load(VERSION_1 / name)
    assert [(x.name, str(x.dtype), x.shape, x.frozen) for x in program.inputs] == [
        ("bias", "float32", (4,), True),
        ("unused", "int8", ("spare",), False),
        ("tokens", "int64", ("länge",), False),
        ("weight", "float32", (6, 4), True),
        ("table", "float32", (5, 6), True),
    ]
    assert [(x.name, x.shape) for x in program.outputs] == [("total", (4,)), ("hidden", ("länge", 4))]
    ranges = {name: (size.min, size.typical, size.max) for name, size in program.sizes.items()}
    assert ranges == {"länge": (1, 8, 64), "spare": (0, 2, 9)}
    assert program.report["numerics"] == "strict"
    assert_computes(lambda tokens: program({"tokens": tokens}))
    with pytest.raises(IndexError, match=r"node 'rows' \(take\) at the lookup: index 5"):
        program({"tokens": [5]})


def test_a_checkpoint_restores_a_module_and_its_optimizer():
    """It was saved after one step of Adam at the rate 0.25, with gradients of 1."""
    model = nn.Sequential(nn.Linear(3, 2)).load(VERSION_1 / "module.safetensors")
    adam = optim.Adam(model)
    adam.load_state_dict(nn.load_state(VERSION_1 / "optimizer.safetensors"))
    right = {"step": 1, "lr": 0.25, "0.weight": ramp(2, 3) - 0.25, "0.bias": ramp(2) - 0.25}
    for name in ("0.weight", "0.bias"):
        right |= {f"{name}.exp_avg": 1 - 0.9, f"{name}.exp_avg_sq": 1 - 0.999}
    state = model.state_dict() | adam.state_dict()
    assert state.keys() == right.keys()
    for name, tensor in state.items():
        np.testing.assert_allclose(tensor.numpy(), right[name], rtol=1e-6)


def test_a_checkpoint_keeps_its_quantised_arrays():
    """The scales of `narrow` are float16, and those of `wide` float32. The last block of each row is short."""
    state = nn.load_state(VERSION_1 / "quantized.safetensors")
    narrow = np.array([[-8, 7, 1, -8, 2], [4, -3.5, 0, 16, -6]], np.float32)
    wide = np.array([[[127, -3, -127]], [[5, -127, 0]]], np.float32) / 2**30
    assert [(state[x].scheme, state[x].block) for x in ("narrow", "wide")] == [("int4", 3), ("int8", 2)]
    for name, right in {"narrow": narrow, "wide": wide.transpose(2, 0, 1), "plain": ramp(2)}.items():
        np.testing.assert_array_equal(state.pop(name), right, strict=True)
    assert not state


def test_a_checkpoint_keeps_its_nesting_and_its_python_values():
    state = nn.load_state(VERSION_1 / "nested.safetensors")
    np.testing.assert_array_equal(state["model"].pop("0.weight"), ramp(2, 3), strict=True)
    np.testing.assert_array_equal(state.pop("phases"), np.array([1j, 2 - 3j]), strict=True)
    assert repr(state) == repr(
        {"model": {}, "step": 120, "notes": {1: ("a/b", None, [0.5, 2.0], [True, 2**70])}}
    )


def test_a_team_store_keeps_its_pin_its_uses_and_both_versions(tmp_path):
    (tmp_path / "store").mkdir(mode=0o700)
    shutil.copy(VERSION_1 / "store.sqlite", tmp_path / "store" / "zyxc.sqlite")
    with closing(TeamStore(SqliteEngine(tmp_path))) as store:
        [listing] = store.plans(9)
        assert (listing.version, listing.pinned, listing.uses, store.counts()["hits"]) == (2, True, 3, 3)
        assert (listing.outline.inputs.types, listing.outline.frozen.count) == ({"int64[s0]": 1}, 3)
        id = listing.key.id
        files = {version.version: version.file.data for version in store.versions(id)}
        assert {number: hashlib.sha256(data).hexdigest() for number, data in files.items()} == DIGESTS
        assert store.find(listing.key, budget=60).data == files[2]
        store.roll_back(id)
        (tmp_path / "plan.zyxc").write_bytes(store.read(id).data)
    assert (tmp_path / "plan.zyxc").read_bytes() == files[1]
    weights = {"input0": WEIGHTS["table"], "input2": WEIGHTS["weight"], "input3": WEIGHTS["bias"]}
    program = zyxc.load(tmp_path / "plan.zyxc").bind(weights)
    assert_computes(lambda tokens: program({"input1": tokens}))
