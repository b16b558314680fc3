"""Decodes JSON as editors and shells save it, and says where broken text goes wrong."""

import json
import re
from collections.abc import Iterator
from typing import Any

from zyxc.compiler.ir.errors import BadValueError, TooLargeError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.ir.typecheck.messages import describe

_BRACE_OR_STRING = re.compile(r'[{}]|("(?:[^"\\]|\\.)*+")(\s*:)?')
_NAME_KEY = re.compile(r'"name"\s*:')
_TRAILING_COMMA = re.compile(r",\s*[\]}]")


class _RepeatedKeyError(Exception):
    pass


@without_cycle_collection()
def decode_json(data: bytes) -> object:
    """The document in `data`: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    text = _decode_text(data)
    if not text.strip():
        raise BadValueError("the file is empty")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        position, cause = _trailing_comma(error) or (error.pos, _cause(error))
        raise _broken(text, position, f"this is not valid JSON: {cause}") from None
    except _RepeatedKeyError:
        raise _first_repeated_key(text) from None
    except RecursionError:
        raise TooLargeError("the JSON is nested too deeply") from None
    except ValueError:
        # Python refuses an integer of thousands of digits, and does not say where it is.
        longest = max(re.finditer(r"\d+", text), key=lambda digits: len(digits[0]))
        raise _broken(text, longest.start(), "this number is too long") from None


def lines_of_names(data: bytes, document: object) -> dict[int, int]:
    """The line of the key "name" in each object of `document` that has one, by the object's identity.

    It is empty if the text has tricks that hide or mimic such a key, such as escaped letters.
    """
    text, lines, line, position = _decode_text(data), [], 1, 0
    for key in _NAME_KEY.finditer(text):
        lines.append(line := line + text.count("\n", position, position := key.start()))
    objects = list(_named_objects(document))
    return dict(zip(map(id, objects), lines, strict=True)) if len(objects) == len(lines) else {}


def _named_objects(document: object) -> Iterator[object]:
    """In the order of their keys "name" in the text."""
    waiting: list[Any] = [document]
    while waiting:
        if type(value := waiting.pop()) is dict:
            waiting += [(value,) if key == "name" else x for key, x in reversed(value.items())]
        elif type(value) is list:
            waiting += reversed(value)
        elif type(value) is tuple:  # No JSON value is one.
            yield value[0]


def _decode_text(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        name = encoding.removesuffix("-sig").upper()
        raise _broken(before, len(before), f"this is not {name} text; save the file as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _RepeatedKeyError
    return members


def _first_repeated_key(text: str) -> BadValueError:
    """Finds the place, which the decoder does not tell its hooks."""
    open_objects: list[set[str]] = []
    for token in _BRACE_OR_STRING.finditer(text):
        if token[0] == "{":
            open_objects.append(set())
        elif token[0] == "}":
            open_objects.pop()
        elif token[2]:
            key = json.loads(token[1])
            if key in open_objects[-1]:
                return _broken(text, token.start(), f"the key {describe(key)} is repeated")
            open_objects[-1].add(key)
    raise AssertionError("the decoder saw a repeated key")


def _trailing_comma(error: json.JSONDecodeError) -> tuple[int, str] | None:
    """Python stops at the comma from 3.13 on, and before that at the bracket, which may be lines below."""
    comma = error.pos if "trailing comma" in error.msg else len(error.doc[: error.pos].rstrip()) - 1
    if _TRAILING_COMMA.match(error.doc, comma):
        return comma, "a trailing comma is not allowed"
    return None


def _cause(error: json.JSONDecodeError) -> str:
    after = error.doc[error.pos :].strip()
    if after.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if after.startswith("```"):
        return "remove the Markdown fence around it"
    if after.startswith("\N{BYTE ORDER MARK}"):
        return "a byte-order mark may stand only at the very start"
    if after.startswith(("True", "False", "None", "nan", "inf", "-inf")):
        return "JSON's words are true, false, null, NaN, Infinity and -Infinity"
    if after.startswith(("'", "\N{LEFT DOUBLE QUOTATION MARK}")):
        return 'strings take straight double quotes (")'
    if not after:
        return "the text ends too early"
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


def _broken(text: str, position: int, problem: str) -> BadValueError:
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    return BadValueError(f"line {line}, column {column}: {problem}")
