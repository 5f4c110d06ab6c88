"""Identifies the caller. An API key and a `cache_salt` together make a tenant, which shares nothing with any other."""

import hashlib
import hmac
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from warmslot.api.http.errors import ApiError

MAX_SALT_CHARS = 1024

Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARS)]


def accepted_key(headers: Mapping[str, str], keys: Sequence[str]) -> str:
    """Returns the key that the request holds, or raises a 401. A server without keys ignores any that is sent."""
    if not keys:
        return ""
    authorization = headers.get("Authorization", "")
    scheme, _, bearer = authorization.partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else authorization, headers.get("X-Api-Key", ""))
    matches = [key for offer in offered for key in keys if hmac.compare_digest(_bytes(offer), _bytes(key))]
    if not matches:
        raise ApiError(401, "Invalid API Key", {"WWW-Authenticate": "Bearer"})
    return matches[0]


def only_salt(given: Iterable[str | None]) -> str:
    """Returns the request's one salt. Ignoring a second would give the request a tenant that it did not ask for."""
    salt, *others = set(filter(None, given)) or {""}
    if others:
        raise ApiError(400, "invalid cache_salt: the request has two different ones")
    if len(salt) > MAX_SALT_CHARS:
        raise ApiError(400, f"invalid cache_salt: it has {len(salt)} characters; the limit is {MAX_SALT_CHARS}")
    return salt


def tenant_of(api_key: str, salt: str) -> bytes:
    """Returns the tenant's digest. Stored pages and slot files are found by it, so it must never change.

    The parts are hashed apart: no salt can make one key pass for another.
    """
    if not api_key and not salt:
        return b""
    return hashlib.sha256(b"".join(hashlib.sha256(_bytes(part)).digest() for part in (api_key, salt))).digest()


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
