"""Encrypts a reply for its client to hold, so that one which may not be stored can be replayed after a restart."""

import base64
import hmac
import logging
import os
import secrets
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

log = logging.getLogger("warmslot.replies")

VERSION = 1
_PREFIX = f"sealed{VERSION}."
_SECRET_BYTES = 32


def is_encrypted(text: str | None) -> bool:
    return bool(text and text.startswith(_PREFIX))


class ReplyCipher:
    """Encrypts and decrypts replies with a secret that all servers of one disk cache share through its folder."""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder) / f"warmslot-replies-v{VERSION}.key"
        self._secret = b""
        self._loading = threading.Lock()

    def load(self) -> bytes:
        """Returns the secret. Only the first call uses the disk; if that fails, the secret ends with this server."""
        with self._loading:
            if not self._secret:
                self._secret = secrets.token_bytes(_SECRET_BYTES)
                try:
                    self._secret = self._shared(self._secret)
                except OSError as error:
                    log.warning("cannot use %s: %s", self.path, error)
            return self._secret

    def encrypt(self, data: bytes, owner: bytes) -> str:
        return _PREFIX + self._fernet(owner).encrypt(data).decode()

    def decrypt(self, text: str, owner: bytes) -> bytes | None:
        """Returns None unless the text was encrypted for this owner with this secret. Ignores a suffix after a dot."""
        try:
            return self._fernet(owner).decrypt(text.removeprefix(_PREFIX).partition(".")[0].encode())
        except InvalidToken:
            return None

    def _fernet(self, owner: bytes) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(hmac.digest(self.load(), owner, "sha256")))

    def _shared(self, fresh: bytes) -> bytes:
        """Returns the folder's secret, which becomes `fresh` if it is missing or damaged."""
        with suppress(FileNotFoundError):
            if len(found := self.path.read_bytes()) == _SECRET_BYTES:
                return found
            self.path.unlink()
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.path.parent, buffering=0) as draft:  # its mode is 0600
            draft.write(fresh)
            try:
                os.link(draft.name, self.path)
            except FileExistsError:  # another server was quicker
                found = self.path.read_bytes()
                return found if len(found) == _SECRET_BYTES else fresh
        return fresh
