"""A module finds its state, keeps tied weights tied, and exchanges its state with PyTorch."""

import numpy as np
import pytest
import safetensors.torch
import torch

import zyxc
from zyxc import nn


def network(library):
    return library.Sequential(
        library.Linear(3, 4), library.BatchNorm1d(4), library.ReLU(), library.Linear(4, 2)
    )


def assert_same_state(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name].numpy(), theirs[name].numpy(), strict=True)


class Tied(nn.Module):
    def __init__(self):
        self.embedding, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embedding.weight


def test_state_is_found_in_attributes_lists_and_dicts():
    model = nn.Module()
    model.scale, model.counts = zyxc.asarray(np.ones(2)), zyxc.asarray(np.arange(2))
    model.blocks = [nn.Linear(1, 1, bias=False), {"gain": zyxc.asarray(np.ones(3))}]
    model.register_buffer("table", np.ones(4), persistent=False)
    model.blocks[0].parent = model

    assert [name for name, _ in model.named_parameters()] == ["scale", "blocks.1.gain", "blocks.0.weight"]
    assert [name for name, _ in model.named_buffers()] == ["counts", "table"]
    assert set(model.state_dict()) == {"scale", "counts", "blocks.1.gain", "blocks.0.weight"}
    assert "scale: float64[2]" in repr(model)


def test_eval_and_train_reach_every_submodule():
    model = nn.Sequential(network(nn), nn.ModuleList([nn.Dropout()]))
    assert [module.training for module in model.eval().modules()] == [False] * 8
    assert [module.training for module in model.train().modules()] == [True] * 8


def test_a_sequential_is_indexed_as_a_list_is():
    model = network(nn)
    assert [type(module) for module in model[1:3]] == [nn.BatchNorm1d, nn.ReLU]
    model[-1] = nn.Identity()
    assert isinstance(model[3], nn.Identity)
    with pytest.raises(IndexError, match="no item 4 among 4"):
        model[4]


def test_safetensors_files_pass_to_and_from_pytorch(tmp_path):
    theirs = network(torch.nn)
    theirs(torch.randn(5, 3))
    safetensors.torch.save_model(theirs, tmp_path / "theirs.safetensors")
    network(nn).load(tmp_path / "theirs.safetensors").save(tmp_path / "ours.safetensors")
    assert_same_state(safetensors.torch.load_file(tmp_path / "ours.safetensors"), theirs.state_dict())


def test_a_half_precision_checkpoint_loads_in_the_modules_dtype(tmp_path):
    theirs = torch.nn.Linear(3, 4).bfloat16()
    safetensors.torch.save_model(theirs, tmp_path / "half.safetensors")
    ours = nn.Linear(3, 4).load(tmp_path / "half.safetensors")
    assert_same_state(ours.state_dict(), theirs.float().state_dict())


@pytest.mark.parametrize("names", [["head.weight"], ["embedding.weight", "head.weight"]])
def test_tied_weights_are_one_parameter_and_stay_so_when_loaded(names):
    model = Tied()
    model.load_state_dict({name: np.ones((5, 3)) for name in names})
    assert len(model.parameters()) == 1
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.numpy().sum() == 15


def test_loading_one_tensor_twice_ties_nothing():
    model, ones = nn.LayerNorm(3), zyxc.asarray(np.ones(3, np.float32))
    model.load_state_dict({"weight": ones, "bias": ones})
    assert len(model.parameters()) == 2


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": np.ones((2, 3))}, "Linear: the state lacks 'bias'$"),
        ({"weight": np.ones((2, 3)), "bais": np.ones(2)}, "lacks 'bias', and has the unexpected 'bais'"),
        ({"weight": np.ones((2, 3)), "bias": np.ones(3)}, r"'bias' in the state: .* \(2,\), not \(3,\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(state, message):
    model = nn.Linear(3, 2)
    weight = model.weight
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert model.weight is weight


def test_a_loose_load_takes_what_it_knows():
    model = nn.Linear(3, 2)
    model.load_state_dict({"bias": np.array([1, 2]), "other": np.ones(1)}, strict=False)
    np.testing.assert_array_equal(model.bias.numpy(), np.float32([1, 2]), strict=True)


def test_a_bad_file_is_named_in_the_error(tmp_path):
    (tmp_path / "notes.txt").write_text("not tensors")
    model = nn.Linear(3, 2)
    for act, name in [(model.load, "notes.txt"), (model.load, "absent"), (model.save, "absent/file")]:
        with pytest.raises(zyxc.Error, match=name):
            act(tmp_path / name)


def test_the_seed_decides_the_initial_weights_and_making_them_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    weights = []
    for seed in (1, 1, 2):
        zyxc.random.seed(seed)
        weights += [nn.Linear(7, 11).weight.numpy().tobytes() for _ in range(2)]
    assert weights[:2] == weights[2:4]
    assert len(set(weights)) == 4
    assert not list(tmp_path.iterdir())


def test_value_and_grad_differentiates_for_the_parameters_and_leaves_them_as_they_were():
    model, x = nn.Linear(3, 2), np.float32([[1, 2, 3]])
    weight = model.weight
    value, gradients = nn.value_and_grad(model, lambda scale: zyxc.sum(model(x)) * scale)(2)
    assert float(value) == pytest.approx(2 * np.sum(x @ weight.numpy().T + model.bias.numpy()), abs=1e-5)
    assert [gradient.numpy().tolist() for gradient in gradients] == [[[2, 4, 6]] * 2, [2, 2]]
    with pytest.raises(ZeroDivisionError):
        nn.value_and_grad(model, lambda: 1 / 0)()
    assert model.weight is weight
