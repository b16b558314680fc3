"""The published JSON Schema of graph.json agrees with the reader."""

import json
from pathlib import Path

import jsonschema_rs
import pytest
from graph_schema import PUBLISHED, graph_schema
from op_cases import op_cases
from service_harness import small_graph

from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph_json import read_graph, write_graph
from zyxc.compiler.ir.ops import OPS

ROOT = Path(__file__).parents[3]
SAMPLES = sorted([*ROOT.glob("bench/**/graphs/*.json"), *ROOT.glob("examples/*.json")])
SCHEMA = json.loads(PUBLISHED.read_text())
VALIDATOR = jsonschema_rs.validator_for(SCHEMA)


def test_schema_is_in_step_with_the_table_of_ops():
    assert graph_schema() == SCHEMA, "run `python tests/support/graph_schema.py`"
    assert jsonschema_rs.meta.is_valid(SCHEMA)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_sample_is_valid(path):
    assert VALIDATOR.is_valid(json.loads(path.read_text()))


def test_every_op_is_valid_as_given_and_as_zyxc_writes_it():
    cases = {(case.op, *case.document["nodes"][0]["attrs"]): case for case in op_cases()}.values()
    assert {case.op for case in cases} == set(OPS)
    for case in cases:
        # The schema is of strict JSON, which has no bare NaN.
        given = json.loads(json.dumps(case.document), parse_constant=lambda word: str(float(word)))
        if given["nodes"][0]["args"] == case.document["nodes"][0]["args"]:
            VALIDATOR.validate(given)
        VALIDATOR.validate(write_graph(read_graph(case.document).graph))


def test_a_graph_may_name_its_schema():
    document = {"$schema": "docs/graph.schema.json"} | small_graph()
    assert VALIDATOR.is_valid(document)
    assert read_graph(document) == read_graph(small_graph())


@pytest.mark.parametrize(
    "node",
    [
        {"op": "summ", "args": ["a"]},
        {"op": "sum"},
        {"op": "sum", "args": ["a", "b"]},
        {"op": "sum", "args": ["a"], "attrs": {"axes": 0}},
        {"op": "sum", "args": ["a"], "attrs": {"axis": 0.5}},
        {"op": "sum", "args": ["a"], "attr": {}},
        {"op": "reshape", "args": ["a"]},
        {"op": "unstack", "args": ["a"], "attrs": {"axis": 0}},
        {"op": "gelu", "args": ["a"], "attrs": {"approximate": "fast"}},
        {"op": "zeros", "attrs": {"shape": [["%", 4, 2]]}},
    ],
)
def test_schema_and_reader_refuse_the_same_mistake(node):
    document = small_graph() | {"nodes": [{"name": "y"} | node]}
    assert not VALIDATOR.is_valid(document)
    with pytest.raises(BadInputError):
        read_graph(document)
