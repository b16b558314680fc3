"""Every reader of a file that a user names, on pipes and, under a lower limit, on endless and huge files."""

import json
import ssl
import tracemalloc
from pathlib import Path
from pipes import pipes

import numpy as np
import pytest
import trustme
from command_line import RefusedError, command
from service_harness import small_graph

import zyxc
from zyxc import nn
from zyxc._plans.connection import Connection
from zyxc.server.auth.tokens import Tokens
from zyxc.server.http.listening import load_tls
from zyxc.server.system import limited_file

A, B = np.arange(30, dtype=np.float32).reshape(2, 3, 5) ** 2


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("graph.json").write_text(json.dumps(small_graph()))
    zyxc.compile("graph.json", target="cpu", budget=0).save("plan.zyxc")
    np.save("a.npy", A)
    np.savez("in.npz", a=A, b=B)


@pytest.fixture
def pipe():
    with pipes() as pipe:
        yield pipe


def trusting(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZYXC_CA_FILE", path)
        with Connection.to_url("https://localhost"):  # It connects only when it is asked something.
            pass


def test_tokens_and_certificates_come_through_pipes(pipe):
    assert Tokens(Path(pipe(b"ada read\n"))).right_of(b"ada") == "read"
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    chain, key = (Path(pipe(pem.bytes())) for pem in (issued.cert_chain_pems[0], issued.private_key_pem))
    assert isinstance(load_tls(chain, key), ssl.SSLContext)
    trusting(pipe(authority.cert_pem.bytes()))


def as_onnx(path):
    Path("model.onnx").symlink_to(path)
    return "model.onnx"


READERS = {
    "graph": zyxc.compile,
    "graph of compile": lambda path: command("compile", path),
    "graph of run": lambda path: command("run", path),
    "onnx": lambda path: zyxc.compile(as_onnx(path)),
    "onnx of explain": lambda path: command("explain", as_onnx(path)),
    "plan": zyxc.load,
    "arrays": lambda path: command("run", "plan.zyxc", "--inputs", path),
    "array": lambda path: command("run", "plan.zyxc", "--inputs", f"a={path}"),
    "checkpoint": nn.load_state,
    "tokens": lambda path: Tokens(Path(path)),
    "certificate": lambda path: load_tls(Path(path), None),
    "authorities": trusting,
}


@pytest.mark.parametrize("kind", ["device", "pipe", "huge"])
@pytest.mark.parametrize("reader", READERS)
def test_an_endless_or_huge_file_is_refused_before_it_fills_memory(reader, kind, pipe, monkeypatch):
    monkeypatch.setattr(limited_file, "MAX_STREAM_BYTES", 1 << 20)
    with Path("huge").open("wb") as file:
        file.truncate(8 << 30)
    path = {"device": "/dev/zero", "pipe": pipe(b"", then=b" \n"), "huge": "huge"}[kind]
    tracemalloc.start()
    try:
        with pytest.raises(
            (zyxc.Error, RefusedError), match=r"limit of [\d,]+ MiB|not a zyxc plan|\.npy|safetensors file"
        ):
            READERS[reader](path)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
