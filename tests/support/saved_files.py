"""The files in `compatibility/version_1`: what they must compute, and how to alter a plan among them."""

import hashlib
import json
import math
import struct
from pathlib import Path

import numpy as np

VERSION_1 = Path(__file__).parents[1] / "compatibility" / "version_1"


def ramp(*shape):
    """Small whole numbers, so that every CPU gets the same bits from them."""
    return (np.arange(math.prod(shape), dtype=np.float32) % 7 - 3).reshape(shape)


WEIGHTS = {"bias": ramp(4), "weight": ramp(6, 4), "table": ramp(5, 6)}


def expected(tokens):
    hidden = np.maximum((WEIGHTS["table"][tokens] @ WEIGHTS["weight"] + WEIGHTS["bias"]) * 0.5, 0)
    return {"total": hidden.sum(0), "hidden": hidden}


def assert_computes(call):
    """`call` takes tokens, and gives the outputs of graph.json."""
    for length in (1, 8, 64):
        tokens = np.arange(length) * 3 % 5
        outputs = call(tokens)
        for ours, right in zip(outputs.values(), expected(tokens).values(), strict=True):
            np.testing.assert_array_equal(ours, right, strict=True)


def split_plan(data):
    """Its header and its blobs."""
    [length] = struct.unpack_from("<Q", data, 56)
    return json.loads(data[64 : 64 + length]), data[64 + length + -length % 64 :]


def join_plan(header, blobs):
    text = json.dumps(header).encode()
    body = text + bytes(-len(text) % 64) + blobs
    return sealed(b"\x89zyxc\r\n\x1a" + struct.pack("<Q32xQQ", 1, 64 + len(body), len(text)) + body)


def sealed(data):
    """With the checksum made good."""
    return data[:16] + hashlib.sha256(data[48:]).digest() + data[48:]
