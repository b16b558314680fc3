"""A real model on its published weights: all-MiniLM-L6-v2, by sentence-transformers, from Hugging Face."""

import os
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from bench.runners import with_numpy
from bench.workloads.catalogue import GRAPHS
from bench.workloads.graph import Graph

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def weights():
    return hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")


def error_of(embedding):
    with np.load(GRAPHS / "minilm_expected.npz") as file:
        expected = file["embedding"].astype(np.float64)
    assert embedding.shape == expected.shape
    return np.linalg.norm(embedding - expected) / np.linalg.norm(expected)


def test_the_command_line_gives_minilms_embedding_through_the_daemon(weights, tmp_path):
    environment = os.environ | {"ZYXC_HOME": str(tmp_path / "home")}
    del environment["ZYXC_SERVER"]

    def zyxc(*args):
        command = [sys.executable, "-m", "zyxc", *args]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    inputs = ("--inputs", weights, "--inputs", GRAPHS / "minilm_tokens.npz")
    try:
        zyxc("run", GRAPHS / "minilm.json", *inputs, "-o", "out.npz")
        daemon = zyxc("daemon", "status")
    finally:
        zyxc("daemon", "stop")

    assert "compiles 1," in daemon
    with np.load(tmp_path / "out.npz") as outputs:
        assert outputs["embedding"].dtype == np.float32
        assert error_of(outputs["embedding"]) <= 1e-5


def test_the_benchmarks_oracle_gives_minilms_embedding(weights):
    with np.load(GRAPHS / "minilm_tokens.npz") as tokens:
        inputs = load_file(weights) | dict(tokens)
    [embedding] = with_numpy.in_float64(Graph.load(GRAPHS / "minilm.json"), inputs)()
    assert error_of(embedding) <= 1e-5
