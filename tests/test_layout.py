"""The shape of the source: who may import whom, what stays light, and what is packaged."""

import ast
import subprocess
import sys
import tomllib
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


def imports_of(file):
    """The project's modules that a file imports, inside functions and for type checking too."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(member if member in FILES else node.module for member in members)
    return {name for name in names if within(name, "zyxc")}


@pytest.fixture(scope="module")
def imports():
    return {module: imports_of(file) for module, file in FILES.items()}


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
