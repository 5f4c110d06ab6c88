"""The file format of a page or a checkpoint, whose preamble slot files share. docs/reference/formats.md has it."""

import os
import stat
import struct
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_128

from warmslot.cache.checkpoints.keys import is_checkpoint
from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, PageKey, page_key

VERSION = 1
CHECKSUM_BYTES = 16

_MAGIC, _CHECKPOINT_MAGIC = b"WSLOTPAG", b"WSLOTCHK"
_PREAMBLE = struct.Struct("<8sIi")  # magic, version, and its complement: damage must not pass for a later version
_FIELDS = struct.Struct(f"<32sIIQ{FULL_PAGE}s16s")  # parent, depth, token count, blob bytes, tokens, blob checksum
HEADER_BYTES = _PREAMBLE.size + _FIELDS.size + CHECKSUM_BYTES


class DamagedError(Exception):
    """A file is truncated, corrupt or not what its name says. The message completes a sentence about the file."""


class UnknownVersionError(Exception):
    """Another release wrote the file. The argument is the format's version."""


class PageHeader(NamedTuple):
    key: PageKey
    depth: int  # how many pages come before it
    blob_bytes: int
    blob_checksum: bytes

    def encode(self) -> bytes:
        _, parent, tokens = self.key
        count = len(tokens) // TOKEN_BYTES
        fields = _FIELDS.pack(parent, self.depth, count, self.blob_bytes, tokens, self.blob_checksum)
        return preamble(_CHECKPOINT_MAGIC if is_checkpoint(tokens) else _MAGIC, VERSION) + fields + checksum(fields)


def preamble(magic: bytes, version: int) -> bytes:
    return _PREAMBLE.pack(magic, version, ~version)


def check_preamble(file: BinaryIO, magics: Container[bytes], versions: Container[int]) -> int:
    """Reads and checks a file's preamble, and returns its version."""
    found_magic, found_version, complement = _PREAMBLE.unpack(read_exactly(file, _PREAMBLE.size))
    if found_magic not in magics or complement != ~found_version:
        raise DamagedError("its header is damaged")
    if found_version not in versions:
        raise UnknownVersionError(found_version)
    return int(found_version)


def checksum(*parts: bytes | memoryview) -> bytes:
    digest = xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.digest()


def read_exactly(file: BinaryIO, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise DamagedError("it is truncated")
    return data


def open_plain_file(path: Path) -> BinaryIO:
    """Opens a regular file for reading, without following a symbolic link or hanging on a pipe."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise DamagedError("it is not a plain file")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))


def create_private_file(path: Path) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def read_header(file: BinaryIO, page_hash: bytes) -> PageHeader:
    check_preamble(file, (_MAGIC, _CHECKPOINT_MAGIC), [VERSION])
    fields = read_exactly(file, _FIELDS.size)
    if read_exactly(file, CHECKSUM_BYTES) != checksum(fields):
        raise DamagedError("its header is damaged")
    parent, depth, count, blob_bytes, tokens, blob_checksum = _FIELDS.unpack(fields)
    key = page_key(parent, tokens[: count * TOKEN_BYTES])
    if key.hash != page_hash:
        raise DamagedError("it holds another page")
    if os.fstat(file.fileno()).st_size != HEADER_BYTES + blob_bytes:
        raise DamagedError("it has the wrong length")
    return PageHeader(key, depth, blob_bytes, blob_checksum)


def read_page(path: Path, page_hash: bytes, into: memoryview) -> int:
    """Reads a page's blob into the start of `into`, and returns its length."""
    with open_plain_file(path) as file:
        header = read_header(file, page_hash)
        with into[: header.blob_bytes] as blob:  # released, as a view that a traceback holds would pin shared memory
            file.readinto(blob)  # type: ignore[attr-defined]
            if checksum(blob) != header.blob_checksum:
                raise DamagedError("its checksum is wrong")
    return header.blob_bytes
