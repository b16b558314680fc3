"""Whatever has happened to a plan file, reading it gives a Program or a `zyxc.Error`. No kernel is loaded."""

import json
import random
from contextlib import suppress

import pytest
from saved_files import VERSION_1, join_plan, sealed, split_plan

import zyxc
from zyxc._api.load import _as_written
from zyxc._api.program import program_of
from zyxc.compiler.plan import CONVENTION
from zyxc.compiler.plan.file import Recipe, decode_saved

DATA = (VERSION_1 / "x86_64.zyxc").read_bytes()
ROUNDS = 300
ODD_VALUES = (
    *(None, True, -1, 0, 1, 2**31, 2**64, 10**400, 0.5, float("nan"), float("inf"), "", "cuda", "\ud800"),
    *([], {}, [[]], [0, 0], [-1], [1] * 70, ["//", 1, 0], ["*", -1, 2**63]),
    {"name": "n", "min": 3, "max": 1, "typical": 2},
)


def slots(value):
    """Each container in a JSON value, with each of its keys. Reports are free in form."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        if key != "report":
            yield from slots(value[key])


def alter(document, rng):
    places = list(slots(document))
    (container, key), (donor, donors_key) = rng.choices(places, k=2)
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = json.loads(json.dumps(rng.choice([donor[donors_key], rng.choice(ODD_VALUES)])))


def with_raw_damage(rng):
    data = bytearray(DATA)
    start = rng.randrange(rng.choice([64, 4096, len(data)]))
    data[start : start + rng.choice([0, 1, 1, 1, 8, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 8]))
    return bytes(data)


def with_sealed_damage(rng):
    data = bytearray(DATA)
    data[rng.randrange(48, rng.choice([64, 4096, len(data)]))] = rng.choice(b'09-e.,"[{\0\xff')
    return sealed(bytes(data))


def with_an_altered_header(rng):
    header, blobs = split_plan(DATA)
    header["plan"]["convention"] = CONVENTION + (rng.random() < 0.2)
    for _ in range(rng.choice([1, 1, 2])):
        alter(header, rng)
    return join_plan(header, blobs)


def with_an_altered_graph(rng):
    header, blobs = split_plan(DATA)
    start, length = header["plan"]["graph"]
    alter(graph := json.loads(blobs[start : start + length]), rng)
    text = json.dumps(graph).encode()
    header["plan"] |= {"graph": [len(blobs), len(text)], "convention": CONVENTION + rng.randrange(2)}
    return join_plan(header, blobs + text)


def read(data):
    """All that `zyxc.load` does with a file before it loads or compiles a kernel."""
    plan, attachment = decode_saved(data)
    if attachment is None:
        return
    if not isinstance(plan, Recipe):
        program = program_of(plan, attachment)
        repr((program, program.inputs, program.outputs, program.sizes))
        plan = Recipe.of(plan)
    _as_written(plan, attachment)


@pytest.mark.parametrize(
    "damaged", [with_raw_damage, with_sealed_damage, with_an_altered_header, with_an_altered_graph]
)
def test_only_a_zyxc_error_comes_out_of_a_damaged_plan(damaged):
    read(DATA)
    survivors = 0
    for seed in range(ROUNDS):
        data = damaged(random.Random(seed))
        with suppress(zyxc.Error):
            read(data)
            survivors += data != DATA
    assert survivors == 0 if damaged is with_raw_damage else 0 < survivors < ROUNDS
