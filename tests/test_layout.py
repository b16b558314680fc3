"""The shape of the source: who may import whom, what stays light, and what is packaged."""

import ast
import fnmatch
import subprocess
import sys
import tomllib
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]

GROUND_FLOOR = tuple(f"zyxc.compiler.{name}" for name in ("ir", "options", "plan", "profiler", "target"))
MAY_IMPORT = {
    "zyxc.rules": (),
    "zyxc.compiler": ("zyxc.rules",),
    "zyxc.runtime": GROUND_FLOOR,
    "zyxc.server": ("zyxc.rules", "zyxc.compiler", "zyxc.runtime"),
}
LIGHT = (
    "zyxc.runtime",
    "zyxc.compiler.backends.cpu",
    "zyxc.compiler.backends.cuda",
    "zyxc.compiler.kernel",
    "zyxc.server.store.cache_key",
    "zyxc.server.store.plan_cache",
    "zyxc.server.protocol",
)
HEAVY = {"egglog", "fastapi", "pydantic", "torch"}
IMPORTERS = ("import_module", "__import__")


def source_files():
    """Each module's name, and its file."""
    files = {}
    for package, folder in SETUPTOOLS["package-dir"].items():
        for file in sorted((ROOT / folder).rglob("*.py")):
            parts = file.relative_to(ROOT / folder).with_suffix("").parts
            files[".".join((package, *parts)).removesuffix(".__init__")] = file
    return files


FILES = source_files()


def within(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def named_by(argument, tree):
    """The modules that an argument of `import_module` may name. A variable may hold any string of the file."""
    match argument:
        case ast.Constant(value=name):
            return {name}
        case ast.JoinedStr(values=parts):
            pattern = "".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)
            return set(fnmatch.filter(FILES, pattern))
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node.value in FILES}


def imports_of(source):
    """The project's modules that some code imports: inside functions, for type checking, or by a string."""
    names, tree = set(), ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                assert node.level == 0, f"{ast.unparse(node)} is relative"
                # Even for a subpackage, `from zyxc import` first asks the facade, which loads its parts to answer.
                members = (f"{node.module}.{alias.name}" for alias in node.names if node.module != "zyxc")
                names.update([member if member in FILES else node.module for member in members] or ["zyxc"])
            case ast.Call(args=[first, *_]) if ast.unparse(node.func).endswith(IMPORTERS):
                names |= named_by(first, tree)
            case (
                ast.Subscript(value=table, slice=ast.Constant(value=name))
                | ast.Call(func=ast.Attribute(value=table, attr="get"), args=[ast.Constant(value=name), *_])
            ) if ast.unparse(table).endswith("sys.modules"):
                names.add(name)
    return {name for name in names if within(name, "zyxc")}


@pytest.fixture(scope="module")
def imports():
    sources = {module: file.read_text() for module, file in FILES.items()}
    # The array API standard has an array hand its namespace to the caller. Tensor itself makes no use of it.
    tensor = "zyxc._tensor.tensor"
    sources[tensor] = sources[tensor].replace('return sys.modules["zyxc"]', "pass", 1)
    return {module: imports_of(source) for module, source in sources.items()}


def imports_leaving(imports, sources, allowed):
    edges = [(module, other) for module in imports if within(module, *sources) for other in imports[module]]
    return [f"{module} imports {other}" for module, other in edges if not within(other, *sources, *allowed)]


def loaded_by(modules, cwd):
    """The top-level packages in a new process that has imported the modules."""
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=cwd, text=True).split()
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(imports, layer):
    assert imports_leaving(imports, [layer], MAY_IMPORT[layer]) == []


def test_the_ground_floor_imports_nothing_above_it(imports):
    assert imports_leaving(imports, GROUND_FLOOR, []) == []


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from zyxc.nn import Module",
        'importlib.import_module("zyxc.nn")',
        'import_module(f"zyxc.{name}")',
        'LAZY = {"Module": "zyxc.nn"}\n_import_module(LAZY[name])',
        '__import__("zyxc.nn")',
        'sys.modules["zyxc.nn"]',
        'sys.modules.get("zyxc.nn")',
    ],
)
def test_an_import_is_seen_however_it_is_written(source):
    assert "zyxc.nn" in imports_of(source)


def test_no_part_imports_the_facade(imports):
    assert [module for module, others in imports.items() if "zyxc" in others] == []


def test_files_form_no_import_cycle(imports):
    assert set(TopologicalSorter(imports).static_order()) == set(FILES)


def test_running_code_generation_and_the_cache_load_no_heavy_library(tmp_path):
    assert set(LIGHT) <= set(FILES)
    assert not HEAVY & loaded_by([module for module in FILES if within(module, *LIGHT)], tmp_path)


def test_importing_zyxc_loads_no_heavy_library(tmp_path):
    assert not {*HEAVY, "llvmlite"} & loaded_by(["zyxc"], tmp_path)


def test_every_source_folder_is_a_listed_package():
    packages = {
        module if file.name == "__init__.py" else module.rpartition(".")[0] for module, file in FILES.items()
    }
    assert packages == set(SETUPTOOLS["packages"])
    assert packages <= set(FILES), "a folder lacks its __init__.py"


def test_every_data_file_among_the_source_is_packaged():
    present, packaged = set(), set()
    for package in SETUPTOOLS["packages"]:
        folder = FILES[package].parent
        present.update(file for file in folder.glob("[!.]*") if file.is_file() and file.suffix != ".py")
        for pattern in SETUPTOOLS["package-data"].get(package, ()):
            packaged.update(folder.glob(pattern))
    assert present <= packaged


def test_no_folder_holds_more_than_twenty_modules():
    counts = Counter(file.parent for file in FILES.values() if file.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > 20] == []


def test_no_class_name_means_two_things():
    """The two back ends may have twins."""
    homes = defaultdict(set)
    for module, file in FILES.items():
        place = "a back end" if within(module, "zyxc.compiler.backends") else module
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].add(place)
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}
