"""Derives the JSON Schema of graph.json from the table of ops. Run it to write docs/graph.schema.json."""

import inspect
import json
from pathlib import Path
from types import NoneType
from typing import Literal, get_args, get_origin

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.dtypes import DType, Number
from zyxc.compiler.ir.graph_json.control_ops import CONTROL_OPS
from zyxc.compiler.ir.graph_json.reader import VERSION
from zyxc.compiler.ir.graph_json.spellings import DEVICE_WORDS
from zyxc.compiler.ir.ops import OPS, find_op
from zyxc.compiler.ir.primitives.attributes import Violation
from zyxc.compiler.ir.sizes import Shape, Size
from zyxc.compiler.ir.typecheck import attributes
from zyxc.compiler.ir.typecheck.attributes import NON_FINITE, SIZE_OPERATORS, alternatives
from zyxc.compiler.ir.typecheck.extents import MAX_RANK

PUBLISHED = Path(__file__).parents[2] / "docs/graph.schema.json"
BOOLEAN, INTEGER, NUMBER, STRING, NULL = (
    {"type": name} for name in ("boolean", "integer", "number", "string", "null")
)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def either(*choices):
    return {"anyOf": list(choices)}


def optional(schema):
    return either(schema, NULL)


def list_of(items, **more):
    return {"type": "array", "items": items, **more}


def tuple_of(*items):
    return {"type": "array", "prefixItems": list(items), "minItems": len(items), "items": False}


def closed(properties, required=()):
    needs = {"required": list(required)} if required else {}
    return {"type": "object", "properties": properties, **needs, "additionalProperties": False}


def record(required, others=None):
    """An object of the format itself, in which null stands for an absent key."""
    return closed(required | {key: optional(value) for key, value in (others or {}).items()}, required)


SIZE, NAME = ref("size"), ref("name")
SLICE = tuple_of({"const": "slice"}, optional(SIZE), optional(SIZE), optional(INTEGER))
BY_ANNOTATION = {
    alternatives(bool): BOOLEAN,
    alternatives(int): INTEGER,
    alternatives(float): ref("number"),
    alternatives(str): STRING,
    alternatives(DType): ref("dtype"),
    alternatives(attributes.Integers): ref("integers"),
    alternatives(attributes.Contracted): either(INTEGER, tuple_of(ref("integers"), ref("integers"))),
    alternatives(attributes.Padding): either(ref("integers"), {"enum": ["same", "valid"]}),
    alternatives(attributes.Key): list_of(either(SIZE, {"enum": [None, "...", "array"]}, SLICE)),
    **dict.fromkeys(
        map(alternatives, (attributes.Operand, Value, Number)), either(ref("number"), ref("complex"))
    ),
    alternatives(Size): SIZE,
    alternatives(Size) | {float}: either(SIZE, NUMBER),
    alternatives(Shape): either(SIZE, list_of(SIZE)),
    alternatives(attributes.Widths): list_of(tuple_of(SIZE, SIZE)),
    alternatives(object): ref("elements"),
}
CONTROL_ATTRIBUTES = {
    **dict.fromkeys(("index", "size"), NAME),
    **dict.fromkeys(("trips", "max"), SIZE),
    **dict.fromkeys(("body", "then", "else"), ref("body")),
    "carried": INTEGER,
    **dict.fromkeys(("conditional", "stateful"), BOOLEAN),
    "function": NAME,
    "settings": list_of(either(ref("integers"), STRING)),
    "results": list_of(record({"dtype": ref("dtype"), "shape": list_of(SIZE)})),
    "microseconds": NUMBER,
    "problem": {"enum": list(map(str, Violation))},
    "start": list_of(SIZE),
    "step": ref("integers"),
}


def attribute(annotation):
    if get_origin(annotation) is Literal:
        return {"enum": list(get_args(annotation))}
    members = alternatives(annotation)
    schema = BY_ANNOTATION[members - {NoneType}]
    return optional(schema) if NoneType in members else schema


def signature(op):
    """What a node of this op must have."""
    schema, parameters = find_op(op), inspect.signature(OPS[op]).parameters
    most = len(schema.arguments)
    least = max(most - 1, 1) if schema.variadic else sum(not one.optional for one in schema.arguments)
    required = [name for name in schema.attributes if name in schema.required or name == "index"]
    attrs = closed({name: attribute(parameters[name].annotation) for name in schema.attributes}, required)
    args = {"minItems": least} | ({} if schema.variadic else {"maxItems": most})
    return {
        "properties": {"args": args, "attrs": attrs if required else optional(attrs)},
        "required": [key for key, needed in (("args", least), ("attrs", required)) if needed],
    }


def control_signature(op):
    arity, defaults = CONTROL_OPS[op]
    required = [name for name, default in defaults.items() if default is ...]
    types = CONTROL_ATTRIBUTES | ({"index": INTEGER} if op == "result" else {})
    attrs = closed({name: types[name] for name in defaults}, required)
    args = {"minItems": int(op == "cond")} if arity is None else {"minItems": arity, "maxItems": arity}
    return {"properties": {"args": args, "attrs": attrs}, "required": ["attrs"] * bool(required)}


def node():
    alike = {}
    for op in sorted(OPS):
        alike.setdefault(json.dumps(signature(op)), []).append(op)
    for op in CONTROL_OPS:
        alike[json.dumps(control_signature(op))] = [op]
    keys = {
        "args": list_of(either({"type": ["string", "number", "boolean", "null"]}, ref("complex"))),
        "attrs": {"type": "object"},
        "device": ref("device"),
        "source": STRING,
    }
    rules = [
        {"if": {"properties": {"op": {"enum": ops}}, "required": ["op"]}, "then": json.loads(text)}
        for text, ops in alike.items()
    ]
    return record({"name": NAME, "op": {"enum": sorted([*OPS, *CONTROL_OPS])}}, keys) | {"allOf": rules}


def graph_schema():
    size_range = record(dict.fromkeys(("min", "max", "typical"), INTEGER | {"minimum": 0}))
    top = record(
        {
            "version": {"enum": list(range(1, VERSION + 1))},
            "outputs": list_of(NAME, minItems=1, uniqueItems=True),
        },
        {
            "sizes": {"type": "object", "additionalProperties": size_range},
            "inputs": list_of(ref("input")),
            "nodes": list_of(ref("node")),
            "rules": list_of(ref("rule")),
            "meta": {},
            "$schema": STRING,
        },
    )
    definitions = {
        "name": STRING | {"minLength": 1},
        "dtype": {"enum": [dtype.value for dtype in DType]},
        "device": {"enum": list(DEVICE_WORDS.words)},
        "number": either(NUMBER, BOOLEAN, {"enum": list(NON_FINITE)}),
        "integers": either(INTEGER, list_of(INTEGER)),
        "complex": record(dict.fromkeys(("real", "imag"), ref("number"))),
        "elements": either(
            ref("number"), ref("complex"), STRING | {"pattern": "^0x[0-9a-fA-F]+$"}, list_of(ref("elements"))
        ),
        "size": either(INTEGER, NAME, tuple_of({"enum": list(SIZE_OPERATORS)}, SIZE, SIZE)),
        "input": record(
            {"name": NAME, "dtype": ref("dtype"), "shape": list_of(SIZE, maxItems=MAX_RANK)},
            {"frozen": BOOLEAN, "device": ref("device"), "donate": NAME},
        ),
        "body": record(
            {}, {"inputs": list_of(NAME), "nodes": list_of(ref("node")), "outputs": list_of(NAME)}
        ),
        "rule": record(
            {"name": NAME, "left": {"$ref": "#"}, "right": {"$ref": "#"}},
            {"widest": INTEGER, "timings": {"type": "object", "additionalProperties": NUMBER}},
        ),
        "node": node(),
    }
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": f"zyxc graph.json, version {VERSION}", **top, "$defs": definitions}


def layout(value, indent=""):
    """JSON in which whatever is short, or is a list of words, takes one line."""
    flat, inner = json.dumps(value), indent + "  "
    if len(flat) <= 90 or "{" not in flat:
        return flat
    if isinstance(value, dict):
        brackets, lines = "{}", [f"{json.dumps(key)}: {layout(item, inner)}" for key, item in value.items()]
    else:
        brackets, lines = "[]", [layout(item, inner) for item in value]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{brackets[1]}"


if __name__ == "__main__":
    PUBLISHED.write_text(layout(graph_schema()) + "\n")
