"""A batch's output, which is also its only record of what is done."""

import fcntl
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from warmslot.batch.requests import ID_PREFIX, Line
from warmslot.errors import StartupError

_LINE_START = f'{{"id":"{ID_PREFIX}'.encode()


class _Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    error: dict[str, Any] | None

    @property
    def status(self) -> int:
        return self.response.status_code if self.response else 400


class Results:
    """Opening it locks the file, and takes out what this run is to do again: a line cut short, and some failures."""

    def __init__(self, path: Path, lines: Sequence[Line]) -> None:
        self.done: set[str] = set()  # the ids of the input's lines that have a result
        self.failures = 0
        self._file = _locked(path)
        try:
            if dropped := self._read(path, lines):
                self._rewrite(path, dropped)
        except BaseException:
            self._file.close()
            raise

    def add(self, line: Line, status: int, body: bytes) -> None:
        """`body` is JSON on one line."""
        error = None if status == 200 else _error(line, "request_failed", msgspec.json.decode(body)["error"]["message"])
        response = _Response(status, line.id.replace("batch_req", "req"), msgspec.Raw(body))
        self._write(_Result(line.id, line.custom_id, response, error))

    def add_fault(self, line: Line) -> None:
        self._write(_Result(line.id, line.custom_id, None, _error(line, "invalid_line", line.fault)))

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _write(self, result: _Result) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._count(result)

    def _count(self, result: _Result) -> None:
        self.done.add(result.id)
        self.failures += result.status != 200

    def _read(self, path: Path, lines: Sequence[Line]) -> set[int]:
        """Answers with the numbers of the lines to drop."""
        ids, dropped = {line.id for line in lines if not line.fault}, set()
        numbers = {line.custom_id: line.number for line in lines if not line.fault}
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            try:
                result = msgspec.json.decode(data.decode("utf-8-sig"), type=_Result) if data.strip() else None
            except ValueError:
                if data.endswith(b"\n") or not _LINE_START.startswith(data[: len(_LINE_START)]):
                    raise StartupError(f"line {number} of {path} is no result of a batch; name another file") from None
                dropped.add(number)
                continue
            if not data.endswith(b"\n"):
                self._file.write(b"\n")
                self._file.flush()
            if result is None:
                continue
            if not result.id.startswith(ID_PREFIX):
                raise StartupError(f"line {number} of {path} was not written by this command; name another file")
            if result.status != 200 and (result.id not in ids or not result.response or result.status >= 429):
                dropped.add(number)  # its line has been mended, may have moved, or was not at fault
            elif result.id in ids:
                self._count(result)
            elif result.custom_id in numbers:
                raise StartupError(
                    f"line {numbers[result.custom_id]} of the input has changed since it got the result in line "
                    f"{number} of {path}; delete that line, or name another file"
                )
        return dropped

    def _rewrite(self, path: Path, dropped: set[int]) -> None:
        path = path.resolve()
        old, partial = self._file, path.with_name(f".{path.name}.partial")
        with old:
            self._file = _locked(partial)
            self._file.truncate(0)
            shutil.copymode(path, partial)
            old.seek(0)
            self._file.writelines(data for number, data in enumerate(old, 1) if number not in dropped)
            self._file.flush()
            os.fsync(self._file.fileno())
            partial.replace(path)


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
