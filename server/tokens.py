"""The bearer tokens of a team's server: their file, and what each may do."""

import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self, TypeAlias

from zyxc.compiler.ir.errors import BadValueError

Right: TypeAlias = Literal["read", "write"]

_COMMENT = re.compile(r"(^|\s)#.*")
# A token with one of these is most likely a quoted one, or a row of a spreadsheet that ends in `read`.
_MISTAKEN = re.compile(r"[^!-~]|[\"',;]")


class Tokens:
    """Keeps only digests, so that no traceback or log can show a token."""

    def __init__(self, rights: Mapping[str, Right]) -> None:
        self._rights = [(_digest(token.encode()), right) for token, right in rights.items()]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise BadValueError(f"cannot read the token file {path}: {error.strerror}") from None
        rights: dict[str, Right] = {}
        # Tokens are ASCII, so a byte that cannot be decoded is either in a comment or refused below.
        for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").splitlines(), 1):
            if words := _COMMENT.sub("", line).split():
                right: Right = "read" if words[1:] else "write"
                if fault := _find_fault(words, rights.setdefault(words[0], right) != right):
                    raise BadValueError(f"{path}, line {number}: {fault}")
        if not rights:
            raise BadValueError(f"{path} holds no token; give each a line `TOKEN` or `TOKEN read`")
        return cls(rights)

    def right_of(self, token: bytes) -> Right | None:
        """Compares with every token, and by digest, so that the time tells of no token's text or length."""
        digest = _digest(token)
        matches = [right for known, right in self._rights if hmac.compare_digest(known, digest)]
        return matches[0] if matches else None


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
