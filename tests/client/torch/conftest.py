"""Gives each test a PyTorch that has compiled nothing, and the same random numbers."""

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.compiler.reset()
    torch.manual_seed(0)
