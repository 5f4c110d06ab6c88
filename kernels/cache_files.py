"""The files in which both backends keep compiled kernels. Each holds a SHA-256 and then the content that it covers."""

import errno
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_home() -> Path:
    """Returns the folder of Warmslot's caches. Raises OSError if the user has no home folder."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "warmslot")
    except RuntimeError:
        raise FileNotFoundError(errno.ENOENT, "this user has no home folder") from None


def read_checked(path: Path, salt: bytes = b"") -> bytes | None:
    """Returns None if the file is damaged, or was written with another salt."""
    stored = path.read_bytes()
    content = stored[_CHECKSUM_BYTES:]
    return content if stored[:_CHECKSUM_BYTES] == hashlib.sha256(salt + content).digest() else None


def write_checked(path: Path, content: bytes, salt: bytes = b"") -> None:
    """Replaces the file in one step. The checksum also covers the salt, which is not stored."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # a temporary file would be private to its owner
        (entry := Path(scratch, "entry")).write_bytes(hashlib.sha256(salt + content).digest() + content)
        entry.replace(path)
