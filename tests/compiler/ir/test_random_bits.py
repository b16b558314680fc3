"""The statistics of `random_bits`, along each of the three counters that users step through."""

import itertools

import numpy as np
import pytest
from network_cases import split_mix
from op_case import one_op

from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.reference import evaluate

SIGMAS = 5


def draw(keys, count):
    document, _ = one_op("random_bits", [np.zeros(2, "uint64")], {"shape": [count], "dtype": "uint64"})
    graph = read_graph(document).graph
    return np.concat([evaluate(graph, [np.array(key, "uint64")])[0] for key in keys])


@pytest.fixture(scope="module", params=["positions", "streams", "seeds"])
def words(request):
    if request.param == "positions":
        return draw([(0, 0)], 2**16)
    return draw([(0, n) if request.param == "streams" else (n, 0) for n in range(2**10)], 4)


def test_the_oracle_gives_the_known_outputs_of_split_mix():
    assert list(itertools.islice(split_mix(0), 2)) == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_no_word_repeats(words):
    assert len(np.unique(words)) == len(words)


def test_bytes_are_uniform(words):
    counts, expected = np.bincount(words.view("uint8"), minlength=256), words.nbytes / 256
    assert abs(np.sum((counts - expected) ** 2 / expected) - 255) < SIGMAS * np.sqrt(2 * 255)


@pytest.mark.parametrize("lag", [0, 1, 4])
def test_each_bit_is_fair_and_independent_of_each_nearby_bit(words, lag):
    signs = np.unpackbits(words.view("uint8")).reshape(-1, 64) * np.float32(2) - 1
    products = signs[lag:].T @ signs[: len(signs) - lag]
    if lag == 0:
        np.fill_diagonal(products, signs.sum(0))
    assert np.abs(products).max() < SIGMAS * np.sqrt(len(signs))
