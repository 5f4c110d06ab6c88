"""A batch's output, which is also its only record of what is done."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from warmslot.batch.provenance import Kind, MadeBy
from warmslot.batch.requests import Line
from warmslot.errors import StartupError

log = logging.getLogger("warmslot.batch")

FORMAT_VERSION = 2  # version 1 has no `made_by`

_ID = re.compile(r"batch_req_v([0-9]{1,9})_(.*)")
_LINE_START = b'{"id":"batch_req_v'
_ENDED_BY_LENGTH = {"length", "incomplete", "max_tokens", "model_context_window_exceeded"}


class _Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    error: dict[str, Any] | None
    made_by: MadeBy | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Answer(msgspec.Struct):
    """Holds the parts of any route's answer that tell which model gave it and how it ended."""

    model: str = ""
    choices: list[_Choice] = []
    status: str | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] = {}

    def fills(self, context_tokens: int) -> bool:
        ends = {self.status, self.stop_reason, *(choice.finish_reason for choice in self.choices)}
        parts = ("input_tokens", "cache_read_input_tokens", "output_tokens")
        tokens = self.usage.get("total_tokens") or sum(self.usage.get(part, 0) for part in parts)
        return bool(ends & _ENDED_BY_LENGTH) and tokens >= context_tokens


class CutReply(NamedTuple):
    """Points to a result whose reply stopped because the context was full."""

    number: int  # its line in the output
    line_id: str
    context_tokens: int


class Results:
    """The output file. Opening it locks and reads it, and nothing in it changes before `resume`."""

    def __init__(self, path: Path, lines: Sequence[Line]) -> None:
        self.done: set[str] = set()  # the ids of the input's lines that have a result
        self.failures = 0
        self.cut_replies: list[CutReply] = []
        self.is_resumed = False
        self._path = path
        self._made_by: dict[Kind, MadeBy] = {}
        self._dropped: set[int] = set()  # the numbers of the output's lines that `resume` takes out
        self._makers: dict[bytes, tuple[int, MadeBy]] = {}  # each distinct `made_by`, with the first line that has it
        self._old_models: dict[str, int] = {}  # the first line of each model name in version 1; "" is unknown
        self._file = _locked(path)
        try:
            self._read(lines)
        except BaseException:
            self._file.close()
            raise

    def require_same_maker(self, made_by: Mapping[Kind, MadeBy], aliases: Sequence[str]) -> None:
        """Raises StartupError if this run would make other results than the file has."""
        for number, old in self._makers.values():
            if differences := old.differences(made_by[old.kind]):
                raise StartupError(
                    f"line {number} of {self._path} was made with {', '.join(differences)}; "
                    "give the same model and flags, or name another file"
                )
        for name, number in self._old_models.items():
            if name not in ("", made_by["chat"].model, *aliases):
                raise StartupError(
                    f"line {number} of {self._path} was made with another model ({name}); "
                    "name another file, or give that name as --alias if it is the same model"
                )
        if self._old_models:
            log.warning("%s has results of version 1, whose weights and flags cannot be checked", self._path)
        self._made_by = dict(made_by)

    def resume(self, context_tokens: int = 0, device: str = "") -> None:
        """Takes out what this run does again: a torn line, the failures, and replies that a smaller context ended."""
        for made_by in self._made_by.values():
            made_by.context_tokens, made_by.device = context_tokens, device
        for reply in self.cut_replies:
            if reply.context_tokens < context_tokens:
                self._dropped.add(reply.number)
                self.done.discard(reply.line_id)
        if self._dropped:
            self._rewrite()
        if self._file.seek(0, os.SEEK_END) and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n":
            self._file.write(b"\n")
        self.is_resumed = True

    def add(self, line: Line, status: int, body: bytes) -> None:
        """Appends the server's answer to a line. `body` is JSON without line breaks."""
        error = None if status == 200 else _error(line, "request_failed", msgspec.json.decode(body)["error"]["message"])
        response = _Response(status, f"req_v{FORMAT_VERSION}_{line.id}", msgspec.Raw(body))
        self._write(line, response, error)

    def add_fault(self, line: Line) -> None:
        self._write(line, None, _error(line, "invalid_line", line.fault))

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _write(self, line: Line, response: _Response | None, error: dict[str, Any] | None) -> None:
        made_by = self._made_by[line.kind] if response else None
        result = _Result(f"batch_req_v{FORMAT_VERSION}_{line.id}", line.custom_id, response, error, made_by)
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self.done.add(line.id)
        self.failures += error is not None

    def _read(self, lines: Sequence[Line]) -> None:
        by_id = {line.id: line for line in lines if not line.fault}
        numbers = {line.custom_id: line.number for line in by_id.values()}
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            place = f"line {number} of {self._path}"
            try:
                if not (text := data.decode("utf-8-sig").strip()):
                    continue
                result = msgspec.json.decode(text, type=_Result)
                good = result.response if result.response and result.response.status_code == 200 else None
                answer = good and msgspec.json.decode(good.body, type=_Answer)
            except ValueError:
                if data.endswith(b"\n") or not _LINE_START.startswith(data[: len(_LINE_START)]):
                    raise StartupError(f"{place} is no result of a batch; name another file") from None
                self._dropped.add(number)
                continue
            if not (match := _ID.fullmatch(result.id)):
                raise StartupError(f"{place} was not written by this command; name another file")
            if int(match[1]) > FORMAT_VERSION:
                raise StartupError(f"{place} was written by a newer Warmslot; upgrade, or name another file")
            line = by_id.get(match[2])
            if not answer:
                self._dropped.add(number)  # more context, another flag or a mended line may be all that it lacked
            elif not line and result.custom_id in numbers:
                raise StartupError(
                    f"line {numbers[result.custom_id]} of the input has changed since it got the result in {place}; "
                    "delete that line, or name another file"
                )
            else:
                self._keep(number, line, result.made_by, answer)

    def _keep(self, number: int, line: Line | None, made_by: MadeBy | None, answer: _Answer) -> None:
        """Notes a good result, whose `line` is None if the input no longer has it."""
        if line:
            self.done.add(line.id)
        if made_by:
            self._makers.setdefault(msgspec.json.encode([made_by.kind, made_by.recipe]), (number, made_by))
            if line and answer.fills(made_by.context_tokens):
                self.cut_replies.append(CutReply(number, line.id, made_by.context_tokens))
        else:
            is_embedding = not (answer.choices or answer.status or answer.stop_reason)
            may_echo_request = is_embedding and (not line or line.names_model)
            self._old_models.setdefault("" if may_echo_request else answer.model, number)

    def _rewrite(self) -> None:
        """Replaces the output in one step, so that a kill or a full disk leaves the old one whole."""
        path = self._path.resolve()
        copy = _locked(partial := path.with_name(f".{path.name}.partial"))
        try:
            copy.truncate(0)
            shutil.copymode(path, partial)
            self._file.seek(0)
            copy.writelines(data for number, data in enumerate(self._file, 1) if number not in self._dropped)
            copy.flush()
            os.fsync(copy.fileno())
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            copy.close()
            raise
        self._file.close()
        self._file = copy


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartupError(f"another batch is writing {path}") from None
    return file


def _error(line: Line, code: str, message: str) -> dict[str, Any]:
    return {"code": code, "message": f"line {line.number}: {message}", "line": line.number}
