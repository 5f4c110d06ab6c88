"""Reads a batch's input. Only each line's offset is kept, so the file may be larger than memory."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

from warmslot.batch.provenance import Kind
from warmslot.errors import WarmslotError
from warmslot.text import json_reader

MAX_LINE_BYTES = 64 << 20

_KINDS: dict[str, Kind] = {"/v1/completions": "completion", "/v1/embeddings": "embedding"}
_CHUNK_BYTES, _CHUNK_DIGEST_BYTES = 256, 4
_PROMPT_FIELDS = ("cache_salt", "tools", "system", "instructions", "messages", "input", "prompt")  # in prompt order


class Request(msgspec.Struct):
    custom_id: str
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"]
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class _Named(msgspec.Struct):
    custom_id: str


class Line(NamedTuple):
    """What is kept in memory of one line of the input."""

    number: int
    offset: int
    digest: bytes
    id: str  # a digest of its text, by which a later run knows the line wherever it has moved
    custom_id: str | None
    fault: str = ""
    order: bytes = b""  # lines whose prompts start alike sort next to each other
    kind: Kind = "chat"
    names_model: bool = False


def read_lines(file: BinaryIO) -> list[Line]:
    lines, first_uses, repeats = [], dict[str, int](), Counter[bytes]()
    for number, (offset, data) in enumerate(_raw_lines(file), 1):
        if not (data := _bare(data)):
            continue
        repeats[digest := hashlib.sha256(data).digest()] += 1
        line_id = hashlib.sha256(b"%b%d" % (digest, repeats[digest])).hexdigest()[:24]
        line = Line(number, offset, digest, line_id, None)
        try:
            if len(data) > MAX_LINE_BYTES:
                raise ValueError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB")
            text = data.decode()
            line = line._replace(custom_id=json_reader.decode(text, _Named).custom_id)
            request = json_reader.decode(text, Request)
            if (first := first_uses.setdefault(request.custom_id, number)) != number:
                raise ValueError(f"line {first} has the same custom_id")
            kind, names_model = _KINDS.get(request.url, "chat"), bool(request.body.get("model"))
            lines.append(line._replace(order=_order(request), kind=kind, names_model=names_model))
        except (ValueError, RecursionError) as error:
            lines.append(line._replace(fault=str(error)))
    return lines


def request_at(file: BinaryIO, line: Line) -> Request:
    file.seek(line.offset)
    if hashlib.sha256(data := _bare(file.readline())).digest() != line.digest:
        raise WarmslotError(f"line {line.number} of the input has changed during the run")
    request: Request = json_reader.decode(data.decode(), Request)
    return request


def _raw_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yields each line with its offset. A line that is too long is cut just past the limit."""
    while True:
        offset = file.tell()
        if not (data := (rest := file.readline(MAX_LINE_BYTES + 8))):
            return
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(MAX_LINE_BYTES)
        yield offset, data


def _bare(data: bytes) -> bytes:
    return data.removeprefix(b"\xef\xbb\xbf").strip()


def _order(request: Request) -> bytes:
    text = msgspec.json.encode([request.url, *map(request.body.get, _PROMPT_FIELDS)], order="sorted")
    chunks = (text[start : start + _CHUNK_BYTES] for start in range(0, len(text), _CHUNK_BYTES))
    return b"".join(hashlib.blake2b(chunk, digest_size=_CHUNK_DIGEST_BYTES).digest() for chunk in chunks)
