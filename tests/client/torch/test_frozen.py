"""With `frozen`, weights are packed once, and again when they change."""

import pytest
import torch
from torch import nn
from torch_checks import assert_close, compiled

import zyxc


def step(**options):
    def change(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.Adam(model.parameters(), lr=0.1, **options).step()

    return change


def assert_follows(model, x, *changes):
    fast = compiled(model.eval(), frozen=True)
    with torch.no_grad():
        fast(x)
        for change in changes:
            change(model)
            assert_close(fast(x), model(x))


def test_frozen_weights_are_packed_again_after_a_recorded_change():
    assert_follows(
        nn.Linear(80, 80),
        torch.randn(2, 80),
        lambda model: model.weight[3, 4].add_(1),
        lambda model: model.load_state_dict(nn.Linear(80, 80).state_dict()),
        lambda model: model.load_state_dict(nn.Linear(80, 80).state_dict(), assign=True),
        lambda model: setattr(model.weight, "data", torch.randn(80, 80)),
        lambda model: model.half().float(),
        lambda model: model.share_memory(),
        step(foreach=False),
        step(foreach=True),
        step(fused=True),
    )


@pytest.mark.parametrize(
    ("model", "shape"),
    [(nn.BatchNorm1d(5000), (4, 5000)), (nn.InstanceNorm1d(3, track_running_stats=True), (2, 3, 4))],
)
def test_a_frozen_norm_follows_the_statistics_of_an_eager_training_call(model, shape):
    def train(model):
        model.train()(torch.randn(shape) * 3 + 5)
        model.eval()

    assert_follows(model, torch.randn(shape), train, train)


def test_any_write_to_a_small_frozen_weight_is_seen():
    assert_follows(
        nn.Linear(64, 64),
        torch.randn(2, 64),
        lambda model: model.weight.data[3, 4].add_(1),
        lambda model: model.weight.detach().numpy()[5, 6:7].fill(2),
        lambda model: model.bias.untyped_storage().fill_(0),
    )


@pytest.mark.parametrize(
    ("model", "shape"), [(nn.Linear(300, 70), (2, 300)), (nn.Conv2d(24, 24, 3), (1, 24, 3, 3))]
)
def test_a_write_to_all_or_half_of_a_large_frozen_weight_is_seen(model, shape):
    assert_follows(
        model,
        torch.randn(shape),
        lambda model: model.weight.data.mul_(2),
        lambda model: model.weight.detach().numpy()[len(model.weight) // 2 :].fill(0),
    )


def test_a_write_to_one_row_of_a_frozen_table_of_embeddings_is_seen():
    assert_follows(nn.Embedding(1000, 64), torch.tensor([7]), lambda model: model.weight.data[7].zero_())


@torch.inference_mode()
def test_frozen_weights_that_were_made_in_inference_mode_are_read_afresh():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(model, frozen=True)
    fast(x)
    model.weight.mul_(2)
    assert_close(fast(x), model(x))


@torch.no_grad()
def test_frozen_weights_that_stay_as_they_are_are_packed_once(monkeypatch):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    model.bias[0] = torch.nan
    fast = compiled(model, frozen=True)
    fast(x)
    monkeypatch.delattr(zyxc.Program, "bind")
    torch.testing.assert_close(fast(x), model(x), equal_nan=True)
