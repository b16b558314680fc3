"""`zyxc.torch.save`: a module as files that need no PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch_checks import assert_close

import zyxc
import zyxc.torch

WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, zyxc
from safetensors.numpy import load_file
zyxc.compile("graph.json", budget=0).bind(load_file("weights.safetensors")).save("model.zyxc", weights=True)
np.savez("results.npz", **zyxc.load("model.zyxc")({"tokens": np.load("tokens.npy")}))
"""


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.head.weight = self.embedding.weight
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, tokens):
        hidden = self.layer(self.embedding(tokens) * self.scale) + torch.tensor([1.0, 2] * 4)
        return {"logits": self.head(hidden), "states": (hidden[:, 0], None)}


def test_a_saved_module_runs_at_other_sizes_without_pytorch(tmp_path):
    model, tokens = Tied().eval(), torch.randint(10, (2, 9))
    length = torch.export.Dim("length", min=2, max=64)
    zyxc.torch.save(model, (tokens[:, :5].clone(),), tmp_path, dynamic_shapes={"tokens": {1: length}})
    np.save(tmp_path / "tokens.npy", tokens)
    subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH], cwd=tmp_path, check=True)
    results, expected = np.load(tmp_path / "results.npz"), model(tokens)
    assert list(results) == ["logits", "states.0"]
    assert_close([*map(torch.from_numpy, results.values())], [expected["logits"], expected["states"][0]])


def test_weights_have_the_names_of_the_state_dict_and_stay_out_of_the_graph(tmp_path):
    zyxc.torch.save(nn.Linear(3, 2), (torch.ones(4, 3),), tmp_path / "new")
    assert set(load_file(tmp_path / "new" / "weights.safetensors")) == {"weight", "bias"}
    other, x = nn.Linear(3, 2), torch.randn(4, 3)
    program = zyxc.compile(tmp_path / "new" / "graph.json", budget=0).bind(other.state_dict())
    assert_close(torch.from_numpy(program({"input": x})["output"]), other(x))


class Quotients(nn.Module):
    def forward(self, x, places, divisors):
        return x.gather(0, places), x // divisors


def test_a_saved_graph_refuses_the_data_that_pytorch_does(tmp_path):
    good = {"x": torch.tensor([7, -7]), "places": torch.tensor([1, 1]), "divisors": torch.tensor([2, 3])}
    zyxc.torch.save(Quotients(), (), tmp_path, kwargs=good)
    program = zyxc.compile(tmp_path / "graph.json", budget=0)
    assert_close([*map(torch.from_numpy, program(good).values())], Quotients()(**good))
    with pytest.raises(IndexError, match="an index is negative"):
        program(good | {"places": [0, -1]})
    with pytest.raises(IndexError, match="divided by 0"):
        program(good | {"divisors": [0, 3]})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_is_saved_unless_its_values_depend_on_pytorch_s_kernel(mode, tmp_path):
    x, module = torch.randn(1, 2, 9), nn.Upsample(scale_factor=1.5, mode=mode)
    with pytest.raises(zyxc.Error, match="values of a resize"):
        zyxc.torch.save(nn.Upsample(scale_factor=1.05, mode=mode), (x,), tmp_path)
    zyxc.torch.save(module, (x,), tmp_path)
    [y] = zyxc.compile(tmp_path / "graph.json", budget=0)({"input": x}).values()
    assert_close(torch.from_numpy(y), module(x))


class Gamma(nn.Module):
    def forward(self, x):
        return x.lgamma()


class WritesThrough(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.view = view

    def forward(self, x):
        y = x * 2
        self.view(y).neg_()
        return y, self.view(y)


def test_a_write_through_a_dropout_that_drops_nothing_is_saved(tmp_path):
    zyxc.torch.save(WritesThrough(nn.Dropout()).eval(), (torch.ones(3),), tmp_path)
    results = zyxc.compile(tmp_path / "graph.json", budget=0)({"x": torch.ones(3)})
    assert [y.tolist() for y in results.values()] == [[-2, -2, -2]] * 2


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Gamma(), "lacks these ops: aten.lgamma"),
        (WritesThrough(lambda y: y.unfold(0, 1, 2)), "gaps"),
        (nn.Dropout(), "random"),
        (nn.BatchNorm1d(3), "writes to"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(module, message, tmp_path):
    with pytest.raises(zyxc.Error, match=message):
        zyxc.torch.save(module, (torch.ones(4, 3),), tmp_path)
    assert not list(tmp_path.iterdir())
