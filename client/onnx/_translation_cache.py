"""Remembers what a file's translation gave, so that a warm start needs neither the onnx package nor the graph.

A translation follows from the file's outline, and from the few large tensors whose values it looked at. So a record
is found by the outline, wherever the file lies and whatever its date, and it holds the fingerprints of those tensors.

A record has the model's names and small weights, which no other file of the cache has. It is therefore enciphered
with a key that follows from the outline, and says nothing to whoever lacks the model.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from zyxc._api.arrays import fingerprint
from zyxc._api.program import Program
from zyxc.compiler.ir.dtypes import Array, DType
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.sizes import Symbol
from zyxc.compiler.plan.file import Attachment, NamedInput
from zyxc.compiler.plan.serialization import from_json, to_json
from zyxc.onnx._outline import ByteRange, Held, ModelFile, extents_of, hold_external
from zyxc.server.store.digest import compiler_digest, library_version, source_digest
from zyxc.server.store.folder_cache import MODELS, BlobCache
from zyxc.server.system.home import find_home

MOST_RECORDED_BYTES = 4 << 20
"""Of weights that the file does not hold as they are bound. A model with more is translated at each start."""

_FRONT_END = ("zyxc.onnx", "zyxc._api", "zyxc._privacy", "zyxc._shapes")
_SALT_BYTES = 32


class _Weight(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    extent: ByteRange | None
    data: bytes
    """If it has no extent."""

    def array(self, held: Held) -> Array:
        data = self.data if self.extent is None else held[self.extent]
        return np.frombuffer(data, self.dtype.numpy).reshape(self.shape)


@dataclass(frozen=True)
class Record:
    hash: str
    inputs: tuple[NamedInput, ...]
    output_names: tuple[str, ...]
    places: tuple[tuple[int, str], ...]
    sizes: tuple[Symbol, ...]
    built_in: tuple[tuple[str, str], ...]
    weights: tuple[_Weight, ...]
    fingerprints: tuple[tuple[ByteRange, str], ...]

    def attachment(self, report: dict[str, Any]) -> Attachment:
        """With the private constants for its weights."""
        names = {x.name for x in self.inputs if x.private}
        private = {weight.name: weight.array({}) for weight in self.weights if weight.name in names}
        places, built_in = dict(self.places), dict(self.built_in)
        return Attachment(self.inputs, self.output_names, places, report, private, self.sizes, built_in)

    def completed(self, file: ModelFile) -> ModelFile | None:
        """With its external data. None if the record does not hold for its tensors, or a translation must say why."""
        extents = [x for x in (*(weight.extent for weight in self.weights), *dict(self.fingerprints)) if x]
        with suppress(OSError, BadInputError):
            held = {
                **file.held,
                **hold_external(file.path, (x for x in extents if x.location and x not in file.held)),
            }
            if all(x in held and fingerprint(held[x]) == known for x, known in self.fingerprints):
                return replace(file, held=held)
        return None

    def constants(self, held: Held) -> dict[str, Array]:
        private = {x.name for x in self.inputs if x.private}
        return {weight.name: weight.array(held) for weight in self.weights if weight.name not in private}


class TranslationCache:
    def __init__(self, outline: bytes, settings: object) -> None:
        """The `repr` of `settings` is all else that the translation depends on."""
        code = compiler_digest(), *map(source_digest, _FRONT_END), library_version("onnx")
        self._key = hashlib.sha256(repr((code, settings)).encode() + outline).digest()
        self._blobs = BlobCache(find_home(), MODELS)

    def recall(self) -> Record | None:
        if (data := self._blobs.get(self._key)) is None:
            return None
        text = self._cipher(data[_SALT_BYTES:], data[:_SALT_BYTES])
        return from_json(Record, json.loads(text), lambda digits: memoryview(bytes.fromhex(digits)))

    def remember(
        self, program: Program, constants: Mapping[str, Array], held: Held, read: Collection[str]
    ) -> None:
        """`read` are the constants whose values the translation looked at."""
        attachment, extents = program._attachment, extents_of(constants, held)
        bound = {name: constants.get(name, array) for name, array in attachment.weights.items()}
        if sum(array.nbytes for name, array in bound.items() if name not in extents) > MOST_RECORDED_BYTES:
            return
        weights = (
            _Weight(
                name, DType.of(x.dtype), x.shape, extents.get(name), b"" if name in extents else x.tobytes()
            )
            for name, x in bound.items()
        )
        # A tensor that is no weight has become a constant.
        unread = {*extents.values()}.difference(extents[name] for name in read if name in extents)
        record = Record(
            program._plan.hash,
            attachment.inputs,
            attachment.output_names,
            tuple(attachment.places.items()),
            attachment.sizes,
            tuple(attachment.built_in.items()),
            tuple(weights),
            tuple((extent, fingerprint(copy)) for extent, copy in held.items() if extent not in unread),
        )
        text, salt = json.dumps(to_json(record, bytes.hex)).encode(), os.urandom(_SALT_BYTES)
        self._blobs.put(self._key, salt + self._cipher(text, salt))

    def _cipher(self, data: bytes, salt: bytes) -> bytes:
        """Its own inverse."""
        stream = hashlib.shake_256(self._key + salt).digest(len(data))
        return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()
