"""Gives each test a PyTorch that has compiled nothing, and the same random numbers."""

import pytest
import torch

from zyxc.torch._settings import Settings


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def programs(monkeypatch):
    """Every Program that the test compiles."""
    made, compile = [], Settings.compile
    monkeypatch.setattr(Settings, "compile", lambda *args: made.append(compile(*args)) or made[-1])
    return made
