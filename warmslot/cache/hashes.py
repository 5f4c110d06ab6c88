"""Page hashes, which identify a sealed page in every tier. Slot actors import this, so it stays light."""

import hashlib
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import FIRST_IMAGE_TOKEN, EngineRequest

TOKEN_BYTES = 4
FULL_PAGE = PAGE_TOKENS * TOKEN_BYTES  # the bytes of a full page's packed tokens
HASH_BYTES = 32

_IMAGE_BYTE = re.compile(b"[%c-\x7f]" % (FIRST_IMAGE_TOKEN >> 24))  # matches the last byte of a packed image token


@dataclass(frozen=True)
class Identity:
    """Everything that determines a page's bytes, beside its tenant and the tokens up to its end.

    Only the first two fields count in hashes and comparisons. The next two tell whether a slot file is of this model.
    """

    weights: bytes = b""  # a digest of the loaded weights; empty on a server whose pages never leave its one device
    numerics: bytes = b""  # a digest of the arithmetic and the KV type
    stored: bytes = field(default=b"", compare=False)  # a digest of the tensors as the model's files hold them
    old_weights: frozenset[bytes] = field(default=frozenset(), compare=False)  # `weights` in files that lack `stored`
    runner_numerics: str = field(default="", compare=False)  # tells the disk tier which pages an upgrade has outdated

    def namespace(self, tenant: bytes) -> bytes:
        """Returns a tenant's cache namespace: the hash that stands as the parent of all its first pages."""
        parts = self.weights, self.numerics, tenant
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()

    def under(self, adapters: bytes) -> "Identity":
        """Returns the identity of a slot file whose KV was computed under the adapters with this digest."""
        return replace(self, numerics=adapted(self.numerics, adapters))

    def is_model_of(self, saved: "Identity") -> bool:
        """Tells whether a slot file was saved by this model, even if it was converted or computed in another way."""
        if saved.stored:
            return saved.stored == self.stored
        return saved.weights == self.weights or saved.weights in self.old_weights


def adapted(digest: bytes, adapters: bytes) -> bytes:
    """Adds the digest of some adapters to another. Without adapters, that stays as it is."""
    return hashlib.sha256(digest + adapters).digest() if adapters else digest


class PageKey(NamedTuple):
    hash: bytes
    parent: bytes  # the hash of the page before it, or a namespace
    tokens: bytes  # packed; only the last page of a sequence is short


@dataclass(frozen=True)
class HashedTokens:
    """A sequence's tokens in a cache namespace, with the hashes of its full pages.

    The front end hashes a prompt once, and every actor uses those hashes. Tokens and hashes are one string each, so a
    long prompt is quick to pickle and takes a ninth of a list's memory.
    """

    namespace: bytes = b""
    packed: bytes = b""
    hashes: bytes = b""
    adapters: bytes = b""  # the digest of the adapters that `namespace` covers beside a tenant

    @classmethod
    def of(cls, request: EngineRequest, identity: Identity) -> "HashedTokens":
        namespace = adapted(identity.namespace(request.tenant), adapters := request.adapters.digest)
        return cls(namespace, adapters=adapters).extended(request.prompt)

    def __len__(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    @property
    def full_pages(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def page_hash(self, page: int) -> bytes:
        """Returns the namespace for page -1, and nothing for a page that is not full."""
        return self.hashes[page * HASH_BYTES : (page + 1) * HASH_BYTES] if page >= 0 else self.namespace

    def page_hashes(self) -> list[bytes]:
        return [self.hashes[start : start + HASH_BYTES] for start in range(0, len(self.hashes), HASH_BYTES)]

    def page_keys(self, first_page: int) -> list[PageKey]:
        """Returns the keys of the full pages from `first_page` on, without hashing again."""
        pages = range(first_page, self.full_pages)
        tokens = {page: self.packed[page * FULL_PAGE : (page + 1) * FULL_PAGE] for page in pages}
        return [PageKey(self.page_hash(page), self.page_hash(page - 1), tokens[page]) for page in pages]

    def first(self, tokens: int) -> "HashedTokens":
        hashes = self.hashes[: tokens // PAGE_TOKENS * HASH_BYTES]
        return HashedTokens(self.namespace, self.packed[: tokens * TOKEN_BYTES], hashes, self.adapters)

    def extended(self, tokens: Iterable[int]) -> "HashedTokens":
        """Returns a copy with more tokens. Only the pages that they fill are hashed."""
        packed = self.packed + pack(tokens)
        keys = chain(self.page_hash(self.full_pages - 1), packed[self.full_pages * FULL_PAGE :])
        hashes = b"".join(key.hash for key in keys if len(key.tokens) == FULL_PAGE)
        return HashedTokens(self.namespace, packed, self.hashes + hashes, self.adapters)

    def shared_tokens(self, other: "HashedTokens") -> int:
        """Returns the length of the common prefix. A hash stands for all tokens up to its page's end, so it bisects."""
        if self.namespace != other.namespace:
            return 0
        both = range(min(self.full_pages, other.full_pages))
        pages = bisect_left(both, True, key=lambda page: self.page_hash(page) != other.page_hash(page))
        rest = slice(pages * FULL_PAGE, (pages + 1) * FULL_PAGE)
        return pages * PAGE_TOKENS + shared_tokens(self.packed[rest], other.packed[rest])


def pack(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


def page_key(parent: bytes, tokens: bytes) -> PageKey:
    return PageKey(hashlib.sha256(parent + tokens).digest(), parent, tokens)


def chain(parent: bytes, packed: bytes) -> Iterator[PageKey]:
    """Yields the key of each page of the tokens, which follow the page or the namespace `parent`."""
    for start in range(0, len(packed), FULL_PAGE):
        key = page_key(parent, packed[start : start + FULL_PAGE])
        parent = key.hash
        yield key


def shared_tokens(a: bytes, b: bytes) -> int:
    return common_prefix_length(a, b) // TOKEN_BYTES


def before_images(packed: bytes) -> bytes:
    found = _IMAGE_BYTE.search(packed[TOKEN_BYTES - 1 :: TOKEN_BYTES])
    return packed[: found.start() * TOKEN_BYTES] if found else packed


def common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Both must be of one type. It bisects on slices, which compare far faster than a Python loop."""
    equal, limit = 0, min(len(a), len(b))
    while equal < limit:
        middle = (equal + limit + 1) // 2
        if a[equal:middle] == b[equal:middle]:
            equal = middle
        else:
            limit = middle - 1
    return equal
