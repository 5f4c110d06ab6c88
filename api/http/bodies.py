"""Decodes and encodes JSON bodies so that no one call holds the GIL for long."""

from typing import Any, TypeVar

import msgspec

from warmslot.api.http.errors import invalid_field
from warmslot.errors import InvalidRequestError
from warmslot.text import json_reader

SLICE_ITEMS = 2**15  # the items of a list, or characters of a string, that one call encodes

Body = TypeVar("Body")


def decode_body(data: bytes | bytearray, body_type: type[Body]) -> Body:
    """Decodes and validates a body. It may wait for a child process, so `body_type` must suit `msgspec.convert`."""
    try:
        body: Body = json_reader.read(data, body_type)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    except RecursionError:
        raise InvalidRequestError("the body's JSON is nested too deeply") from None
    return body


def has_long_field(answer: object) -> bool:
    return isinstance(answer, dict) and any(map(_is_long, answer.values()))


def encode_in_slices(answer: Any) -> bytes:
    """Gives what `msgspec.json.encode` gives for an answer that `has_long_field`."""
    encode = msgspec.json.encode
    parts: list[bytes] = []
    for name, value in answer.items():
        parts += [b"," if parts else b"{", encode(name), b":"]
        if not _is_long(value):
            parts.append(encode(value))
            continue
        opening, separator, closing = (b'"', b"", b'"') if isinstance(value, str) else (b"[", b",", b"]")
        for start in range(0, len(value), SLICE_ITEMS):
            parts += [separator if start else opening, encode(value[start : start + SLICE_ITEMS])[1:-1]]
        parts.append(closing)
    return b"".join([*parts, b"}"])  # a large join runs without the GIL


def _is_long(value: object) -> bool:
    return isinstance(value, str | list) and len(value) > SLICE_ITEMS
