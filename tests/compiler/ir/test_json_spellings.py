"""A graph as people spell and save it is the clean graph, by whichever way it comes in."""

import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from service_harness import small_graph

import zyxc
from zyxc._api.compile import read_source
from zyxc._cli.arguments import read_graph_argument
from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.graph_json.spellings import DTYPE_WORDS, OP_WORDS
from zyxc.compiler.ir.ops import OPS
from zyxc.server.jobs.admission import admit
from zyxc.server.protocol.limits import RequestLimits

CLEAN = """{
"version": 1,
"sizes": {"rows": {"min": 1, "max": 9, "typical": 4}},
"inputs": [{"name": "x", "dtype": "float32", "shape": ["rows", 128], "device": "cpu"}],
"nodes": [
{"name": "twice", "op": "multiply", "args": ["x", 2]},
{"name": "bent", "op": "leaky_relu", "args": ["twice"]},
{"name": "wide", "op": "pad", "args": ["bent"], "attrs": {"pad_width": [[0, 0], [0, 128]], "value": "nan"}},
{"name": "low", "op": "clip", "args": ["wide"], "attrs": {"min": "-inf", "max": 6}},
{"name": "y", "op": "astype", "args": ["low"], "attrs": {"dtype": "float64"}}
],
"outputs": ["y"]
}"""
SPELLINGS = {
    "clean": {},
    "crlf": {"\n": "\r\n"},
    "bare numbers": {'"nan"': "NaN", '"-inf"': "-Infinity"},
    "whole floats": {"128": "128.0", '"max": 9': '"max": 9.0'},
    "capitals": {"multiply": "MULTIPLY", "leaky_relu": "LeakyRelu", "float": "Float", "cpu": "CPU"},
    "full width": {'pad"': '\N{FULLWIDTH LATIN SMALL LETTER P}ad"'},
    "aliases": {"multiply": "Mul", "clip": "clamp", "astype": "cast", "float32": "f32", "float64": "double"},
    "scripts": {"twice": "двойной", "bent": "曲げ 🙂", "rows": "行\u3000\u0645\u06cc\u200c\u0634"},
}


def spelt(changes):
    text = CLEAN
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def hash_of(named):
    return structural_hash(canonicalize(named.graph).graph)


@pytest.fixture(params=["path", "standard input", "server"])
def read(request, tmp_path, monkeypatch):
    """Gives the hash of a text that comes in by one way."""

    def from_path(text, encoding="utf-8"):
        (tmp_path / "graph.json").write_bytes(text.encode(encoding))
        return hash_of(read_source(tmp_path / "graph.json")._named)

    def from_standard_input(text, encoding="utf-8"):
        (tmp_path / "typed").write_bytes(text.encode(encoding))
        with (tmp_path / "typed").open() as redirected:
            monkeypatch.setattr(sys, "stdin", redirected)
            return hash_of(read_graph_argument("-", {})._named)

    def from_request(text, encoding="utf-8"):
        return admit(f'{{"targets": ["cpu"], "graph": {text}}}'.encode(encoding), RequestLimits()).key.graph

    return {"path": from_path, "standard input": from_standard_input, "server": from_request}[request.param]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_has_the_clean_hash_in_any_encoding_and_as_a_dict(spelling, read):
    text = spelt(SPELLINGS[spelling])
    hashes = {read(text, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")}
    hashes.add(hash_of(read_source(json.loads(text))._named))
    assert hashes == {hash_of(read_graph(json.loads(CLEAN)))}


def test_all_spellings_together_give_what_numpy_does():
    text = spelt(
        SPELLINGS["bare numbers"] | SPELLINGS["whole floats"] | SPELLINGS["aliases"] | SPELLINGS["scripts"]
    )
    x = np.arange(256).reshape(2, 128)
    expected = np.pad(np.minimum(x * 2.0, 6), [(0, 0), (0, 128)], constant_values=math.nan)
    program = zyxc.compile(json.loads(text), target="cpu", budget=0)
    np.testing.assert_array_equal(program({"x": np.asfortranarray(x, ">i8")})["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"nodes": [', '"nodes": [ // five', "line 5, column 12: .*comments are not allowed"),
        ('"float64"}}', '"float64"}},', "line 10, .*a trailing comma"),
        ('"op": "pad"', '"op": "pad", "op": "exp"', "line 8, .*the key 'op' is repeated"),
        ("multiply", "Multipy", "node 'twice': unknown op 'Multipy'; did you mean 'multiply'"),
        ("multiply", "Div", "node 'twice': the op 'Div' is ambiguous: .*'divide' or 'floor_divide'"),
        ("float32", "float", "input 'x': 'dtype': the dtype 'float' is ambiguous: .*'float32'.*'float64'"),
        ("float64", "i8", r"node 'y' \(astype\): attribute 'dtype': the dtype 'i8' is ambiguous"),
        ('"multiply", "args": ["x", 2]', '"mul"', r"node 'twice' \(multiply\): it takes 2 arguments"),
    ],
)
def test_mistake_is_told_by_place_and_cause_whichever_way_it_comes(old, new, message, read):
    with pytest.raises(zyxc.Error, match=message):
        read(spelt({old: new}))


def test_names_that_differ_only_in_how_accents_are_encoded_are_told_apart():
    graph = small_graph() | {"outputs": ["e\u0301"]}
    graph["nodes"][1]["name"] = "\u00e9"
    with pytest.raises(zyxc.Error, match="looks the same"):
        read_graph(graph)


@pytest.mark.parametrize(("vocabulary", "words"), [(OP_WORDS, OPS), (DTYPE_WORDS, DType)])
def test_each_spelling_has_one_meaning_and_is_in_the_manual(vocabulary, words):
    manual = (Path(__file__).parents[3] / "docs/reference/graph-format.md").read_text()
    section = manual.partition("## Other spellings")[2].partition("\n## ")[0]
    assert set(vocabulary.aliases) <= set(words)
    for word in words:
        for spelling in (word, *vocabulary.aliases.get(word, ())):
            assert vocabulary.read(spelling.upper()) == word
    assert not any(map(vocabulary.find, vocabulary.ambiguous))
    others = {alias for aliases in vocabulary.aliases.values() for alias in aliases}
    assert others | set(vocabulary.ambiguous) <= set(re.findall(r"`(\w+)`", section))
