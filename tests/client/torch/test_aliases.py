"""Writes reach the memory that they reach in eager mode, however inputs, views and results share it."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from torch_checks import assert_close, compiled

pytestmark = pytest.mark.filterwarnings("error:zyxc")


def in_eager_mode():
    return pytest.warns(UserWarning, match="zyxc runs this graph in PyTorch")


def assert_writes_alike(fast, function, arguments):
    """`arguments` takes its tensors from one block of memory."""
    ours, theirs = torch.arange(1.0, 25), torch.arange(1.0, 25)
    assert_close(fast(*arguments(ours)), function(*arguments(theirs)))
    assert torch.equal(ours, theirs)


def add_and_multiply(a, b):
    a.add_(10)
    return a * b


PAIRS = {
    "apart": lambda t: (t[:4], t[8:12]),
    "overlapping": lambda t: (t[:4], t[2:6]),
    "overlapping more": lambda t: (t[:4], t[1:5]),
    "overlapping further on": lambda t: (t[3:7], t[5:9]),
    "equal": lambda t: (t[:4], t[:4]),
    "through NumPy": lambda t: (torch.from_numpy(t.numpy()[:4]), torch.from_numpy(t.numpy()[2:6])),
    "detached": lambda t: (t[:4].detach(), t[2:6].detach()),
}


@pytest.mark.parametrize("first", ["apart", "overlapping", "through NumPy", "detached"])
def test_inputs_may_overlap_in_another_way_in_each_call(first):
    fast = compiled(add_and_multiply)
    compiles = {"overlapping": ["overlapping"], "detached": []}.get(first, ["apart"])
    for name in (first, *PAIRS):
        with nullcontext() if name in compiles else in_eager_mode():
            assert_writes_alike(fast, add_and_multiply, PAIRS[name])


def test_inputs_that_only_interleave_or_are_only_read_stay_compiled():
    def function(a, b, c):
        return add_and_multiply(a, b) + c

    fast = compiled(function)
    assert_writes_alike(fast, function, lambda t: [t.clone()[:8:2] for _ in range(3)])
    assert_writes_alike(fast, function, lambda t: (t[:8:2], t[1:9:2], t[3:11:2]))


def test_an_argument_may_come_to_overlap_a_buffer():
    norm = torch.nn.BatchNorm1d(4)
    fast = compiled(lambda x, y: norm(x).sum() + y)
    fast(torch.randn(3, 4), torch.zeros(4))
    with in_eager_mode():
        assert_close(fast(torch.zeros(3, 4), norm.running_mean.view(4)), norm.running_mean)


def test_inputs_of_two_dtypes_may_share_memory():
    with in_eager_mode():
        fast = compiled(add_and_multiply)
        assert_writes_alike(fast, add_and_multiply, lambda t: (t[:4], t[2:6].view(torch.int32)))


def on_a_result(x):
    y = x * 2
    y.unfold(0, 1, 2).neg_()
    return y


def assign(x):
    x.unfold(0, 2, 3)[:, 0] = 0


IRREGULAR_WRITES = {
    "gaps": lambda x: x.unfold(0, 1, 2).neg_(),
    "a tail": lambda x: x.unfold(0, 3, 3).neg_(),
    "overlapping windows": lambda x: x.unfold(0, 2, 1)[0].neg_(),
    "windows of a result": on_a_result,
    "an assignment": assign,
    "inplace": lambda x: functional.leaky_relu(x.sub_(9).unfold(0, 1, 2), 0.5, True),
    "a broadcast": lambda x: x.expand(2, 8)[0].mul_(1e-9),
    "past the input's end": lambda x: x.as_strided((2,), (9,)).neg_(),
}


@pytest.mark.parametrize("function", IRREGULAR_WRITES.values(), ids=IRREGULAR_WRITES)
def test_a_write_through_a_view_with_gaps_or_repeats_changes_nothing_else(function):
    with in_eager_mode():
        assert_writes_alike(compiled(function), function, lambda t: [t[:8]])


def test_a_write_to_an_input_that_repeats_its_elements_reaches_every_copy():
    def function(x):
        x[0].neg_()
        return x * 2

    with in_eager_mode():
        assert_writes_alike(compiled(function), function, lambda t: [t[:8].unfold(0, 2, 1)])


def test_views_that_tile_their_base_or_are_only_read_stay_compiled():
    def function(x):
        x.fill_diagonal_(0)
        x.unfold(0, 2, 2)[:, 0].neg_()
        return x.unfold(0, 3, 1) * x.expand(2, 4, 6).float().sum()

    assert_writes_alike(compiled(function), function, lambda t: [t.view(4, 6)])


IDLE_DROPOUTS = {
    "not training": lambda x: functional.dropout(x, training=False),
    "no chance": lambda x: torch.dropout(x, 0.0, True),
    "a module": torch.nn.Dropout().eval(),
    "of channels": lambda x: functional.dropout1d(x, training=False),
    "alpha": lambda x: functional.alpha_dropout(x, training=False),
}


@pytest.mark.parametrize("dropout", IDLE_DROPOUTS.values(), ids=IDLE_DROPOUTS)
def test_a_dropout_that_drops_nothing_gives_its_input_itself(dropout):
    def function(x):
        dropout(x).add_(1)
        return dropout(x)

    x = torch.ones(2, 3)
    compiled(function)(x).mul_(5)
    assert torch.equal(x, torch.full((2, 3), 10.0))


def test_an_op_that_copies_in_eager_mode_gives_no_view_of_its_input():
    x = torch.ones(1, 4, 4)
    compiled(lambda x: functional.channel_shuffle(x, 1))(x).zero_()
    assert x.all()
