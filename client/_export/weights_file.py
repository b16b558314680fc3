"""Lays out a file of weights: a stamp, and then arrays, each aligned as kernels need."""

import hashlib
from collections.abc import Iterable

import numpy as np

from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.plan import ALIGNMENT
from zyxc.runtime.memory import as_bytes

_MAGIC = b"zyxc prepared weights, format 1\n"
_LINE_BYTES = 64
_PIECE_BYTES = 1 << 20


class WeightsFile:
    def __init__(self) -> None:
        self.nbytes = len(_MAGIC) + hashlib.sha256().digest_size
        self.parts: list[bytes | memoryview] = []
        """What follows the stamp."""
        self._offsets: dict[bytes, int] = {}
        self._sums, self._totals = np.zeros((2, _LINE_BYTES // 8), np.uint64)

    def add(self, array: Array) -> int:
        """The offset of a contiguous array that is only read. Arrays of the same bytes are stored once."""
        data = as_bytes(array).data
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[digest] = self._append(data)
        return self._offsets[digest]

    def reserve(self, nbytes: int) -> int:
        """The offset of zeros that the model may overwrite in its own copy."""
        return self._append(bytes(nbytes))

    def stamp(self, code: Iterable[bytes]) -> bytes:
        """The file's first bytes. The object has them too, so that it takes no other export's weights."""
        digest = hashlib.sha256(repr((self._offsets, self.nbytes)).encode())
        for binary in code:
            digest.update(binary)
        return _MAGIC + digest.digest()

    @property
    def checksum(self) -> list[int]:
        """Fletcher's two sums for each word of a line, which are as quick to check as memory is to read.

        They find damage, not forgery. A word's high half is folded into its low one, or two flipped signs could cancel.
        """
        return [*self._sums.tolist(), *self._totals.tolist()]

    def _append(self, data: bytes | memoryview) -> int:
        offset, padding = self.nbytes, bytes(-len(data) % ALIGNMENT)
        self.parts += data, padding
        self.nbytes += len(data) + len(padding)
        for start in range(0, len(data), _PIECE_BYTES):
            piece = bytes(data[start : start + _PIECE_BYTES])
            self._add_to_checksum(piece + bytes(-len(piece) % ALIGNMENT))
        return offset

    def _add_to_checksum(self, lines: bytes) -> None:
        words = np.frombuffer(lines, "<u8").reshape(-1, _LINE_BYTES // 8)
        running = self._sums + np.cumsum(words ^ (words >> 32), axis=0)
        self._sums, self._totals = running[-1], self._totals + running.sum(axis=0)
