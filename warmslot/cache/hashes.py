"""What a sealed page is called, in every tier. Slot actors import this, so it stays light."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from warmslot.cache.prefix import common_prefix_length
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import FIRST_IMAGE_TOKEN

TOKEN_BYTES = 4
FULL_PAGE = PAGE_TOKENS * TOKEN_BYTES  # the length of its packed tokens

_IMAGE_BYTE = re.compile(b"[%c-\x7f]" % (FIRST_IMAGE_TOKEN >> 24))  # the last of such a token's


@dataclass(frozen=True)
class Identity:
    """All that determines a page's bytes, beside its tenant and the tokens up to its end.

    The last two fields only tell whether a slot file is of this model. They count in no name and in no comparison.
    """

    weights: bytes = b""  # a digest of them as loaded; left empty by a server whose pages never leave its one device
    numerics: bytes = b""  # a digest of the arithmetic and the KV type
    stored: bytes = field(default=b"", compare=False)  # a digest of the tensors as the model's files hold them
    old_weights: frozenset[bytes] = field(default=frozenset(), compare=False)  # `weights` in files that lack `stored`

    def root(self, tenant: bytes) -> bytes:
        """The parent of a tenant's first pages."""
        parts = self.weights, self.numerics, tenant
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()

    def is_model_of(self, saved: "Identity") -> bool:
        """Tells whether a slot file was saved by this model, even if it was converted or computed in another way."""
        if saved.stored:
            return saved.stored == self.stored
        return saved.weights == self.weights or saved.weights in self.old_weights


class PageKey(NamedTuple):
    hash: bytes
    parent: bytes  # the hash of the page before it, or a root
    tokens: bytes  # packed; only the last page of a sequence is short


def pack(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


def page_key(parent: bytes, tokens: bytes) -> PageKey:
    return PageKey(hashlib.sha256(parent + tokens).digest(), parent, tokens)


def chain(root: bytes, packed: bytes) -> Iterator[PageKey]:
    """The pages of a sequence."""
    parent = root
    for start in range(0, len(packed), FULL_PAGE):
        key = page_key(parent, packed[start : start + FULL_PAGE])
        parent = key.hash
        yield key


def shared_tokens(a: bytes, b: bytes) -> int:
    return common_prefix_length(a, b) // TOKEN_BYTES


def before_images(packed: bytes) -> bytes:
    found = _IMAGE_BYTE.search(packed[TOKEN_BYTES - 1 :: TOKEN_BYTES])
    return packed[: found.start() * TOKEN_BYTES] if found else packed
