"""Draws have their distributions, differ from each other, and repeat under a seed in every mode."""

import numpy as np
import pytest
from scipy import stats

import zyxc
from zyxc.random import Generator

COUNT = 20_000
UNLIKELY = 1e-3


def two_draws():
    return zyxc.random.uniform(8), zyxc.random.uniform(8)


def in_a_tape():
    with zyxc.Tape(budget=0):
        return two_draws()


def sequence(draw, seed):
    zyxc.random.seed(seed)
    return [x.numpy().tobytes() for _ in range(3) for x in draw()]


@pytest.mark.parametrize("mode", ["eager", "tape", "jit"])
def test_draws_differ_within_and_between_calls_and_repeat_under_a_seed(mode):
    draw = {"eager": two_draws, "tape": in_a_tape}.get(mode) or zyxc.jit(two_draws, budget=0, fallback=False)
    assert sequence(draw, 1) == sequence(draw, 1) == sequence(two_draws, 1)
    assert len({*sequence(draw, 1), *sequence(draw, 2)}) == 12


def test_a_jitted_function_advances_a_generator_that_it_is_given():
    draw = zyxc.jit(lambda generator: generator.integers(0, 2**40, 4), budget=0, fallback=False)
    jitted, plain = Generator(7), Generator(7)
    for _ in range(3):
        np.testing.assert_array_equal(draw(jitted), plain.integers(0, 2**40, 4))
    assert len(draw.programs) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_have_their_distributions(dtype):
    generator = Generator(0)
    uniform = generator.uniform(COUNT, low=-1, high=3, dtype=dtype).numpy()
    normal = generator.normal(COUNT, mean=2, std=3, dtype=dtype).numpy()
    assert uniform.dtype == normal.dtype == dtype
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > UNLIKELY
    assert stats.kstest(normal, stats.norm(2, 3).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_fraction_never_rounds_up_to_one(dtype):
    assert 0.99 < Generator(0).uniform(COUNT, dtype=dtype).numpy().astype(np.float32).max() < 1


@pytest.mark.parametrize(("low", "high", "dtype"), [(-3, 4, "int64"), (-128, 128, "int8")])
def test_integers_cover_their_range_evenly(low, high, dtype):
    draws = Generator(0).integers(low, high, COUNT, dtype=dtype).numpy()
    values, counts = np.unique(draws, return_counts=True)
    np.testing.assert_array_equal(values, np.arange(low, high).astype(dtype), strict=True)
    assert stats.chisquare(counts).pvalue > UNLIKELY


def test_bernoulli_takes_a_probability_for_each_element():
    shares = Generator(0).bernoulli(np.array([0, 0.3, 1]), (COUNT, 3)).numpy().mean(0)
    assert shares.tolist() == [0, pytest.approx(0.3, abs=0.01), 1]


def test_categorical_follows_the_softmax_and_never_picks_a_masked_class():
    logits = np.tile(np.float32([-np.inf, *np.log([0.2, 0.5, 0.3]) + 5]), (COUNT, 1))
    counts = np.bincount(Generator(0).categorical(logits).numpy())
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], np.array([0.2, 0.5, 0.3]) * COUNT).pvalue > UNLIKELY


def test_a_permutation_moves_whole_columns_and_loses_none():
    x = np.arange(200).reshape(2, 100)
    order = Generator(0).permutation(100).numpy()
    assert sorted(order) == list(range(100)) != list(order)
    np.testing.assert_array_equal(Generator(0).permutation(x, axis=1).numpy(), x[:, order])


@pytest.mark.parametrize(
    ("act", "kind"),
    [
        (lambda generator: generator.seed(-1), ValueError),
        (lambda generator: generator.seed(1.5), TypeError),
        (lambda generator: generator.uniform(-1), ValueError),
        (lambda generator: generator.uniform(3, dtype="int32"), TypeError),
        (lambda generator: generator.normal(3, std=-1), ValueError),
        (lambda generator: generator.integers(3, 3), ValueError),
        (lambda generator: generator.integers(0, 300, dtype="uint8"), ValueError),
        (lambda generator: generator.integers(0, 3, dtype="float32"), TypeError),
        (lambda generator: generator.bernoulli(2), ValueError),
    ],
)
def test_bad_input_is_refused_and_draws_nothing(act, kind):
    generator = Generator(5)
    with pytest.raises(kind) as caught:
        act(generator)
    assert isinstance(caught.value, zyxc.Error)
    assert generator.key.numpy().tolist() == [5, 0]
