"""jit follows the settings that trusted libraries keep, and compiles their plain queries."""

import argparse
import configparser
import logging
import os
import subprocess
import sys
from pathlib import PurePath

import numpy as np
import pytest

X = np.arange(1, 4, dtype=np.float32)
PARENT, CHILD = logging.getLogger("settings"), logging.getLogger("settings.child")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * PARENT.level,
        lambda x: x * CHILD.getEffectiveLevel(),
        lambda x: x * CHILD.parent.level,
        lambda x: x * logging.getLogger("settings").level,
        lambda x: x * logging.root.level,
        lambda x: x * CHILD.disabled,
        lambda x: x * CHILD.gain,
    ],
)
def test_a_loggers_settings_are_followed(function, jit, alike, monkeypatch):
    jitted = jit(function)
    for level in (10, 20, 10):
        monkeypatch.setattr(PARENT, "level", level)
        monkeypatch.setattr(logging.root, "level", level)
        monkeypatch.setattr(CHILD, "disabled", level == 20)
        monkeypatch.setattr(CHILD, "gain", level, raising=False)
        alike(jitted(X), function(X))


def within_its_own_settings(x):
    with np.errstate(divide="ignore"):
        return x * len(np.geterr()["under"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.get_printoptions()["precision"],
        lambda x: x * len(str(np.array([1 / 3]))),
        lambda x: x * len(np.geterr()["under"]),
        within_its_own_settings,
    ],
)
def test_numpys_settings_are_followed(function, jit, alike):
    jitted = jit(function)
    for precision, mode in [(2, "ignore"), (5, "warn"), (2, "ignore")]:
        with np.printoptions(precision=precision), np.errstate(under=mode):
            alike(jitted(X), function(X))


def test_a_new_subclass_is_seen(lenient_jit, alike):
    class Base:
        pass

    jitted, subclasses = lenient_jit(lambda x: x * len(Base.__subclasses__())), []
    with pytest.warns(RuntimeWarning, match="__subclasses__"):
        for count in range(3):
            alike(jitted(X), X * count)
            subclasses.append(type("Derived", (Base,), {}))


def test_parsed_options_are_followed(jit, alike):
    parser, options = configparser.ConfigParser(), argparse.Namespace()
    jitted = jit(lambda x: x * parser.getfloat("model", "gain") + ("bias" in options))
    parser.read_string("[model]\ngain = 2")
    alike(jitted(X), X * 2)
    parser["model"]["gain"] = "3"
    alike(jitted(X), X * 3)
    options.bias = None
    alike(jitted(X), X * 3 + 1)


def test_a_path_that_is_only_text_compiles(jit, agrees):
    agrees(jit(lambda x: x * len(os.path.basename("a/bc") + PurePath("a/b.c").suffix)), X)  # noqa: PTH119


def test_the_limits_of_pytorchs_dtypes_compile_and_follow_its_default(jit, alike):
    import torch

    jitted = jit(lambda x: x * torch.finfo(torch.float16).bits + torch.finfo().bits)
    alike(jitted(X), X * 16 + 32)
    torch.set_default_dtype(torch.float64)
    try:
        alike(jitted(X), X * 16 + 64)
    finally:
        torch.set_default_dtype(torch.float32)


TREES = """
import numpy as np, zyxc
from jax.tree_util import tree_map

jitted, x = zyxc.jit(lambda tree: tree_map(lambda x: x * 2, tree), budget=0, fallback=False), np.ones(1)
print(jitted({"a": x})["a"], jitted([x, (x + 1,)])[1][0])
"""


def test_jaxs_tree_functions_compile():
    """In a process of its own, since JAX hooks into the collector and into forks."""
    assert subprocess.check_output([sys.executable, "-c", TREES], text=True, timeout=120) == "[2.] [4.]\n"
