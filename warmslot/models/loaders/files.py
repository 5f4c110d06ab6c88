"""Reads a model's small files, with errors that name the file and the field."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from warmslot.errors import StartupError

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
SmallCount = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_MAX_MESSAGE_LENGTH = 1000
_BARE_INFINITY = re.compile(r"Infinity\s*[,\]}]")  # Python writes it into JSON, as in the limits of a Mamba layer


@contextmanager
def failing_as(summary: str) -> Iterator[None]:
    """Reports a failure as one printable line of bounded length, whatever a file or a library put into it."""
    try:
        yield
    except (StartupError, OSError) as error:
        cause = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) and error.filename else error
        line = " ".join(f"{summary[: _MAX_MESSAGE_LENGTH // 2]}: {cause}".split())[:_MAX_MESSAGE_LENGTH]
        raise StartupError("".join(char if char.isprintable() else "?" for char in line)) from error


def refuse_placeholder(path: Path) -> None:
    with path.open("rb") as file:
        refuse_placeholder_bytes(path.name, file.read(64))


def refuse_placeholder_bytes(name: str, start: bytes) -> None:
    """Names the two things that a failed download or clone leaves in a file's place."""
    if not start:
        raise StartupError(f"{name} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise StartupError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    refuse_placeholder(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"{path.name} is not UTF-8 text: {error}") from error


def read_json(path: Path, shape: type[T]) -> T:
    text = read_text(path)
    try:
        if _BARE_INFINITY.search(text):
            return msgspec.convert(json.loads(text), shape)
        return msgspec.json.decode(text, type=shape)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path.name}: {error}") from error


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path, dict[str, Any]) if path.exists() else {}


def typed(values: Mapping[str, Any], shape: type[T], origin: str) -> T:
    try:
        return msgspec.convert(values, shape)
    except msgspec.ValidationError as error:
        raise StartupError(f"{origin}: {error}") from error
