"""The bearer tokens of a team's server: their file, and what each may do."""

import asyncio
import hashlib
import hmac
import json
import os
import re
import time
from pathlib import Path
from typing import Literal, TypeAlias

from zyxc.compiler.ir.errors import BadValueError, TooLargeError
from zyxc.server.protocol import UnavailableError
from zyxc.server.system.limited_file import MAX_CREDENTIAL_BYTES, read_limited
from zyxc.server.system.log import log

Right: TypeAlias = Literal["read", "write"]

MENDING_SECONDS = 1.0
"""How long a file may be missing, empty or half-written while it is being saved."""

_COMMENT = re.compile(r"(^|\s)#.*")
# A token with one of these is most likely a quoted one, or a row of a spreadsheet that ends in `read`.
_MISTAKEN = re.compile(r"[^!-~]|[\"',;]")


class Tokens:
    """The tokens that a file holds now. Keeps only digests, so that no traceback or log can show a token.

    The file is read for each question, since its times and its inode need not change when its content does.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._is_stream = path, not path.is_file()
        self._rights: dict[bytes, Right] = {}
        self._last_good: dict[bytes, Right] = {}
        self._file_digest: bytes | None = None
        """None while the file cannot be read."""
        self._fault: str | None = None
        self._faulty_since = 0.0
        self._load()
        if self._fault:
            raise BadValueError(self._fault)

    @property
    def is_snapshot(self) -> bool:
        """Whether no edit can arrive: a pipe is read once, and systemd copies a credential as a unit starts."""
        credentials = os.environ.get("CREDENTIALS_DIRECTORY")
        return self._is_stream or bool(credentials and self._path.is_relative_to(credentials))

    async def refresh(self) -> None:
        """Waits a moment for a faulty file to be mended. Raises if it cannot be read at all."""
        if self._is_stream:
            return
        before = self._file_digest, self._fault
        self._load()
        if (self._file_digest, self._fault) != before:
            if self._fault:
                log.error(
                    "%s. Until that is mended, only the known tokens that are still in it work", self._fault
                )
            else:
                log.info("the token file has changed; the number of tokens is now %d", len(self._rights))
        if self._fault and (rest := self._faulty_since + MENDING_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(rest)
            await self.refresh()
        elif self._file_digest is None:
            raise UnavailableError("the server cannot read its token file; its log says why")

    def right_of(self, token: bytes) -> Right | None:
        """Compares with every token, and by digest, so that the time tells of no token's text or length."""
        digest = _digest(token)
        matches = [right for known, right in self._rights.items() if hmac.compare_digest(known, digest)]
        return matches[0] if matches else None

    def _load(self) -> None:
        try:
            # Should it have become a pipe, to open it would stop the whole server.
            if not self._is_stream and self._path.exists() and not self._path.is_file():
                raise OSError("it is no longer a regular file")
            with self._path.open("rb") as file:
                data = read_limited(file, MAX_CREDENTIAL_BYTES)
        except (OSError, TooLargeError) as error:
            cause = getattr(error, "strerror", None) or error
            self._take(None, {}, f"cannot read the token file {self._path}: {cause}")
            return
        if (digest := _digest(data)) != self._file_digest:
            self._take(digest, *_parse(data, self._path))

    def _take(self, file_digest: bytes | None, rights: dict[bytes, Right], fault: str | None) -> None:
        if fault is None:
            self._rights = self._last_good = rights
        else:
            # It may be no token file at all, as when an error page was saved in its place. So it grants nothing new.
            self._rights = {
                token: right if right == self._last_good[token] else "read"
                for token, right in rights.items()
                if token in self._last_good
            }
            if self._fault is None:
                self._faulty_since = time.monotonic()
        self._file_digest, self._fault = file_digest, fault


def _parse(data: bytes, path: Path) -> tuple[dict[bytes, Right], str | None]:
    """The rights that the good lines give, by the token's digest, and the file's first fault."""
    rights: dict[bytes, Right] = {}
    faults = []
    # Tokens are ASCII, so a byte that cannot be decoded is either in a comment or refused below.
    for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").splitlines(), 1):
        if words := _COMMENT.sub("", line).split():
            token = _digest(words[0].encode())
            right: Right = "read" if words[1:] else "write"
            if fault := _find_fault(words, rights.get(token, right) != right):
                faults.append(f"{path}, line {number}: {fault}")
                if token in rights:
                    rights[token] = "read"
            else:
                rights[token] = right
    if not rights:
        faults.append(f"{path} holds no token; give each a line `TOKEN` or `TOKEN read`")
    return rights, faults[0] if faults else None


def _find_fault(words: list[str], is_contradicted: bool) -> str | None:
    """Quotes no word, since any of them may be a token."""
    token, *rest = (word.lower() for word in words)
    if rest not in ([], ["read"]):
        return "only the word `read`, or a comment that starts with #, may follow a token"
    if token == "read":
        return "the word `read` needs a token before it"
    if _MISTAKEN.search(token):
        return "a token must be printable ASCII, without quotes, commas or semicolons"
    return "an earlier line gives this token another right" if is_contradicted else None


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()
