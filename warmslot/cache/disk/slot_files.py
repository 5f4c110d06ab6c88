"""Reads and writes the files of /slots/{id}?action=save and restore. docs/reference/formats.md has the layout."""

import hashlib
import os
import re
import secrets
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from warmslot.cache.disk.file_format import (
    CHECKSUM_BYTES,
    DamagedError,
    UnknownVersionError,
    check_preamble,
    checksum,
    create_private_file,
    open_plain_file,
    preamble,
    read_exactly,
)
from warmslot.cache.hashes import TOKEN_BYTES, Identity
from warmslot.errors import GenerationError, InvalidRequestError
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

VERSION = 3

_MAGIC = b"WSLOTSEQ"
_LLAMA_MAGICS = (b"qsgg", b"nsgg")
_SIZES = {1: struct.Struct("<5I"), 2: struct.Struct("<5IQ"), 3: struct.Struct("<5IQI")}
"""Each version's header holds as many of the fields of `_Sizes` as its struct has room for."""
_CHECKPOINT = struct.Struct("<IQ")  # position, bytes of the blob
_MAX_NAME_BYTES = 255
# No file name may hold "..", so those of tenants' folders and of temporary files cannot be asked for.
_BAD_NAME = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]|\.\.|^ |[ .]$')
_TEMPORARY_NAME = "..warmslot-{}.tmp"
_ABANDONED_S = 3600

Blobs = Iterable[bytes | memoryview]
Checkpoints = Iterable[tuple[int, Sequence[bytes | memoryview]]]
"""The position of each checkpoint, with the parts of its blob."""


class _Sizes(NamedTuple):
    weights_bytes: int  # the length of `Identity.weights`; `numerics_bytes` and `stored_bytes` are alike
    numerics_bytes: int
    tokens: int
    blob_tokens: int  # the leading tokens whose KV is in the file
    token_bytes: int  # the bytes of one token's KV
    checkpoints_bytes: int = 0
    stored_bytes: int = 0


def slot_file_path(folder: str | Path, tenant: bytes, filename: str) -> Path:
    if not filename or _BAD_NAME.search(filename) or len(filename.encode()) > _MAX_NAME_BYTES:
        raise InvalidRequestError(
            f"filename must have 1 to {_MAX_NAME_BYTES} bytes, without '..', control characters or any of"
            ' /\\:*?"<>|, and neither start with a space nor end with a space or a dot'
        )
    space = Path(folder).absolute()
    if tenant:
        space /= f"tenant..{hashlib.sha256(tenant).hexdigest()[:32]}"
    path = space / filename
    if os.path.islink(path) or (tenant and os.path.islink(space)):  # noqa: PTH114 (Path's raises without permission)
        raise InvalidRequestError(f"filename {filename!r} leads through a symbolic link")
    return path


def write_slot_file(
    path: Path, identity: Identity, packed: bytes, token_bytes: int, blobs: Blobs, checkpoints: Checkpoints = ()
) -> int:
    """Writes the file atomically, and returns its size. `blobs` come page by page, and may stop at any token."""
    temporary = path.with_name(_TEMPORARY_NAME.format(secrets.token_hex(8)))
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _refuse_to_replace_other_file(path)
        _remove_abandoned_files(path.parent)
        with create_private_file(temporary) as file:
            size = _write(file, identity, packed, token_bytes, blobs, checkpoints)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise GenerationError(f"cannot write slot file {path.name!r}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    return size


class SlotFile:
    """Reads a slot file. A bad header raises InvalidRequestError at once, and a bad blob does when it is reached."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            version = self._check_kind(file)
            self.size = os.fstat(file.fileno()).st_size
            fields = read_exactly(file, _SIZES[version].size)
            sizes = _Sizes(*_SIZES[version].unpack(fields))
            self.blob_tokens, self.token_bytes = sizes.blob_tokens, sizes.token_bytes
            lengths = (sizes.weights_bytes, sizes.numerics_bytes, sizes.stored_bytes, sizes.tokens * TOKEN_BYTES)
            pages_bytes = self.blob_tokens * self.token_bytes + pages_for(self.blob_tokens) * CHECKSUM_BYTES
            if file.tell() + sum(lengths) + CHECKSUM_BYTES + pages_bytes + sizes.checkpoints_bytes != self.size:
                raise DamagedError("it is truncated or damaged")
            weights, numerics, stored, self.tokens = (read_exactly(file, length) for length in lengths)
            self.identity = Identity(weights, numerics, stored)
            if read_exactly(file, CHECKSUM_BYTES) != checksum(fields + weights + numerics + stored + self.tokens):
                raise DamagedError("its header is damaged")
            self._pages_start, self._checkpoints_start = file.tell(), self.size - sizes.checkpoints_bytes

    def blobs(self) -> Iterator[bytes]:
        previous = _first_link(self.identity, self.tokens)
        with self._open() as file:
            file.seek(self._pages_start)
            for start in range(0, self.blob_tokens, PAGE_TOKENS):
                blob = read_exactly(file, min(PAGE_TOKENS, self.blob_tokens - start) * self.token_bytes)
                previous = checksum(previous, blob)
                if read_exactly(file, CHECKSUM_BYTES) != previous:
                    raise DamagedError(f"it is damaged after token {start}")
                yield blob

    def checkpoints(self) -> Iterator[tuple[int, bytes]]:
        """Yields each checkpoint's position and blob. The blobs have the disk tier's layout."""
        previous = _first_link(self.identity, self.tokens)
        with self._open() as file:
            file.seek(self._checkpoints_start)
            while file.tell() < self.size:
                position, blob_bytes = _CHECKPOINT.unpack(fields := read_exactly(file, _CHECKPOINT.size))
                blob = read_exactly(file, min(blob_bytes, self.size))
                previous = checksum(previous, fields, blob)
                if read_exactly(file, CHECKSUM_BYTES) != previous:
                    raise DamagedError("one of its checkpoints is damaged")
                yield position, blob

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        summary = f"cannot restore slot file {self._path.name!r}"
        try:
            with open_plain_file(self._path) as file:
                yield file
        except UnknownVersionError as error:
            raise InvalidRequestError(f"{summary}: its format is version {error}; this reads 1 to {VERSION}") from error
        except DamagedError as error:
            raise InvalidRequestError(f"{summary}: {error}") from error
        except OSError as error:
            raise InvalidRequestError(f"{summary}: {error.strerror}") from error

    @staticmethod
    def _check_kind(file: BinaryIO) -> int:
        """Checks that this is a Warmslot slot file, and returns its version."""
        magic = file.read(len(_MAGIC))
        if magic.startswith(_LLAMA_MAGICS):
            raise DamagedError("llama-server wrote it, and its KV is not Warmslot's; send the prompt and save again")
        if magic != _MAGIC:
            raise DamagedError("it is not a Warmslot slot file")
        file.seek(0)
        return check_preamble(file, [_MAGIC], _SIZES)


def _write(
    file: BinaryIO, identity: Identity, packed: bytes, token_bytes: int, blobs: Blobs, checkpoints: Checkpoints
) -> int:
    count = len(packed) // TOKEN_BYTES

    def header(blob_tokens: int, checkpoints_bytes: int) -> bytes:
        weights, numerics, stored = identity.weights, identity.numerics, identity.stored
        sizes = _Sizes(len(weights), len(numerics), count, blob_tokens, token_bytes, checkpoints_bytes, len(stored))
        fields = _SIZES[VERSION].pack(*sizes) + weights + numerics + stored + packed
        return preamble(_MAGIC, VERSION) + fields + checksum(fields)

    file.write(header(0, 0))
    written, previous = 0, _first_link(identity, packed)
    for blob in blobs:
        tokens, remainder = divmod(len(blob), token_bytes)
        if remainder or written % PAGE_TOKENS or not 0 < tokens <= min(PAGE_TOKENS, count - written):
            raise ValueError(f"a blob of {len(blob)} bytes cannot follow token {written} of {count}")
        previous = checksum(previous, blob)
        file.write(blob)
        file.write(previous)
        written += tokens
    pages_end, previous = file.tell(), _first_link(identity, packed)
    for position, parts in checkpoints:
        fields = _CHECKPOINT.pack(position, sum(map(len, parts)))
        previous = checksum(previous, fields, *parts)
        file.writelines([fields, *parts, previous])
    size = file.tell()
    file.seek(0)
    file.write(header(written, size - pages_end))
    return size


def _first_link(identity: Identity, packed: bytes) -> bytes:
    """Starts a chain of checksums, which catches a page in another's position or a file replaced during a read."""
    return checksum(identity.weights + identity.numerics + packed)


def _refuse_to_replace_other_file(path: Path) -> None:
    """Protects the user's own files in the folder, whose names any client may ask for."""
    with suppress(FileNotFoundError):
        with suppress(DamagedError), open_plain_file(path) as file:
            magic = file.read(len(_MAGIC))
            if _MAGIC.startswith(magic) or magic.startswith(_LLAMA_MAGICS):
                return
        raise InvalidRequestError(f"filename {path.name!r} is taken by something that is not a slot file")


def _remove_abandoned_files(folder: Path) -> None:
    for path in folder.glob(_TEMPORARY_NAME.format("*")):
        with suppress(FileNotFoundError):
            if time.time() - path.lstat().st_mtime > _ABANDONED_S:
                path.unlink()
