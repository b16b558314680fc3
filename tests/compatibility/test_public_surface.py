"""What programs may rely on is the list in public.txt. Run this file to print today's."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import typer

import zyxc
from zyxc._api.program import ArraySpec
from zyxc._cli.app import app
from zyxc.compiler.plan import SizeRange
from zyxc.onnx._backend import PreparedModel
from zyxc.onnx._session.metadata import ModelMetadata, NodeArg
from zyxc.server.serve import make_team_app

ROOT = Path(__file__).parents[2]
MODULES = (
    "zyxc",
    "zyxc.fft",
    "zyxc.linalg",
    "zyxc.nn",
    "zyxc.onnx",
    "zyxc.optim",
    "zyxc.random",
    "zyxc.torch",
)
INTERNAL = re.compile(
    r"\.__(init_subclass|repr|new)__\(|(Graph|Profile|Program|Tensor|\.at|\[]|\(\))\.__init__"
)
"""Constructors of what only zyxc makes, and the like: they can be reached, but are not promised."""


def signature(function):
    """Without annotations, which no call depends on."""
    whole = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(bare)))


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("zyxc")


def describe(name, value, listed):
    """A class shows what it inherits too, but for the members of bases that are `listed` themselves."""
    if not inspect.isclass(value) or not is_ours(value):
        yield name + signature(value) if callable(value) and is_ours(value) else name
        return
    bases = ", ".join(base.__name__ for base in value.__mro__[1:] if base in listed)
    yield f"class {name}({bases})" if bases else f"class {name}"
    members = {}
    for base in reversed(value.__mro__):
        if is_ours(base) and (base is value or base not in listed):
            members |= vars(base)
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        members = [*fields, "__init__", *(key for key in members if not key.startswith("_"))]
    for key in members:
        member = getattr(value, key, None)
        if inspect.isroutine(member) and is_ours(member) and re.fullmatch("[^_].*|__.*__", key):
            yield f"{name}.{key}{signature(member)}"
        elif not key.startswith("_"):
            yield f"{name}.{key}"


def python_names():
    values = {
        f"{module}.{name}": getattr(import_module(module), name)
        for module in MODULES
        for name in import_module(module).__all__
    }
    jitted, tape = zyxc.jit(lambda x: x), zyxc.Tape()
    with tape:
        x = zyxc.asarray([1.0])
        frozen = tape.freeze([x], [x + 1])
    results = {
        "Program.inputs[]": ArraySpec,
        "Program.sizes[]": SizeRange,
        "Tape.freeze()": type(frozen),
        "Tensor.at": type(x.at),
        "__array_namespace_info__()": type(zyxc.__array_namespace_info__()),
        "finfo()": type(zyxc.finfo("float32")),
        "iinfo()": type(zyxc.iinfo("int8")),
        "jit()": type(jitted),
        "onnx.Backend.prepare()": PreparedModel,
        "onnx.InferenceSession.get_inputs()[]": NodeArg,
        "onnx.InferenceSession.get_modelmeta()": ModelMetadata,
    }
    values |= {f"zyxc.{name}": kind for name, kind in results.items()}
    listed = {value for value in values.values() if inspect.isclass(value)}
    for name, value in values.items():
        yield from (line for line in describe(name, value, listed) if not INTERNAL.search(line))


def commands(name, command):
    yield f"$ {name}"
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        for spelling in parameter.opts + parameter.secondary_opts if is_option else [parameter.name.upper()]:
            takes_value = is_option and not parameter.is_flag
            yield f"$ {name} {spelling}{' VALUE' * takes_value}{' (required)' * parameter.required}"
    for word, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from commands(f"{name} {word}", inner)


def settings():
    for folder in ("client", "compiler", "runtime", "server"):
        for file in (ROOT / folder).rglob("*.py"):
            yield from re.findall(r'"(ZYXC_[A-Z_]+)"', file.read_text())


def routes():
    server = make_team_app(Mock(), Mock(), None)
    described = server.openapi()["paths"]
    for route in server.routes:
        for method in () if route.path.startswith("/assets/") else route.methods - {"HEAD"}:
            yield f"{method} {route.path}"
            parameters = described.get(route.path, {}).get(method.lower(), {}).get("parameters", ())
            yield from (f"{method} {route.path}?{x['name']}" for x in parameters if x["in"] == "query")


def surface():
    parts = (python_names(), commands("zyxc", typer.main.get_command(app)), settings(), routes())
    return [line for part in parts for line in sorted(set(part))]


def test_nothing_public_goes_changes_or_comes_unnoticed():
    promised, present = set(Path(__file__).with_name("public.txt").read_text().splitlines()), set(surface())
    assert sorted(promised - present) == [], "programs rely on these: see docs/reference/compatibility.md"
    assert sorted(present - promised) == [], "make these private, or add them to public.txt for ever"


if __name__ == "__main__":
    print(*surface(), sep="\n")
