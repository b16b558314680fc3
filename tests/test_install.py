"""The project as a user installs it: outside the checkout, with no extras and no C compiler."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's source, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for folder in project["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(ROOT / folder, copy / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    # The user's own git settings may ask for hooks or signatures, and a hook's point at the checkout.
    git = {"cwd": copy, "env": {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}}
    run("git", "init", **git)
    run("git", "add", ".", **git)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Copy", **git)
    return copy


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The bin folder of an empty environment. Both installs use it, so that dependencies are fetched once."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    (folder / "bin" / "git").symlink_to(shutil.which("git"))
    return folder / "bin"


def wheel(repository, folder):
    """Built by way of the source distribution, which must so be whole as well."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    [file] = folder.glob("*.whl")
    return file


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_compiles_and_runs_a_sample(source, repository, scripts, tmp_path):
    environment = os.environ | {"PATH": str(scripts), "ZYXC_HOME": str(tmp_path / "home")}
    for name in ("CC", "CXX", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "ZYXC_SERVER"):
        environment.pop(name, None)
    user = {"cwd": tmp_path, "env": environment}
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")

    graph = shutil.copy(ROOT / "bench" / "graphs" / "mlp.json", tmp_path)
    rng = np.random.default_rng(0)
    shapes = {entry["name"]: entry["shape"] for entry in json.loads(Path(graph).read_text())["inputs"]}
    inputs = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    np.savez(tmp_path / "in.npz", **inputs)

    run(*pip, "install", "--no-compile", source(repository, tmp_path), **user)
    try:
        location = run("python", "-c", "import zyxc; print(zyxc.__file__)", **user)
        run("zyxc", "run", graph, "--budget", "0.2", "--inputs", "in.npz", "-o", "out.npz", **user)
        daemon = run("zyxc", "daemon", "status", **user)
    finally:
        run("zyxc", "daemon", "stop", **user)
        run(*pip, "uninstall", "--yes", "zyxc", **user)

    assert Path(location.strip()).is_relative_to(scripts.parent)
    assert "is running" in daemon
    x, w1, b1, w2, b2 = (inputs[name].astype(np.float64) for name in ("x", "w1", "b1", "w2", "b2"))
    scores = np.exp(np.maximum(x @ w1 + b1, 0) @ w2 + b2)
    expected = scores / scores.sum(-1, keepdims=True)
    with np.load(tmp_path / "out.npz") as outputs:
        assert np.linalg.norm(outputs["y"] - expected) <= 1e-5 * np.linalg.norm(expected)
