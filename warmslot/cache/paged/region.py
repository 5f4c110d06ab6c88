"""A slot's region: the block table of its sequence."""

import sys
from array import array
from collections.abc import Iterable

from warmslot.cache.hashes import HashedTokens, PageKey, page_key, shared_tokens
from warmslot.cache.paged.prefix_tree import Match, PageNode
from warmslot.cache.paged.tiers import PageCache
from warmslot.cache.scores import Scores, better_scores
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

ALL_EXACT = sys.maxsize


class Region:
    """The KV of `tokens[i]` lies in `pages[i // PAGE_TOKENS]`, for each i below `length`.

    The first pages are sealed, and may be shared. The others are private, and only they are ever written, so writing
    behind a sealed page is copy-on-write.
    """

    def __init__(self, cache: PageCache, prompt: HashedTokens = HashedTokens()) -> None:  # noqa: B008 (it is frozen)
        self.cache = cache
        self.namespace = prompt.namespace
        self.tokens = array("i", prompt.packed)
        self._parents = [prompt.namespace, *prompt.page_hashes()]  # as far as the pages have been hashed
        self.length = 0
        self.pages: list[int] = []
        self.sealed: list[PageNode] = []
        self.exact_limit = ALL_EXACT  # shifted KV begins here, and nothing from here on is ever sealed
        self.last_step = 0  # the last step that was submitted with its pages
        self.scores: Scores | None = None  # those of its leading tokens, which go to the cache with their pages

    @property
    def is_in_flight(self) -> bool:
        return self.last_step > self.cache.pool.finished_step

    @property
    def is_approximate(self) -> bool:
        return self.exact_limit != ALL_EXACT

    @property
    def exact_tokens(self) -> int:
        return min(self.length, self.exact_limit)

    @property
    def sealed_tokens(self) -> int:
        return len(self.sealed) * PAGE_TOKENS

    @property
    def tip(self) -> bytes:
        """The hash that its next sealed page will have as its parent."""
        return self.sealed[-1].key.hash if self.sealed else self.namespace

    def parents(self, position: int) -> list[bytes]:
        """Returns the namespace and the page hashes, at least up to `position`. It hashes only a reply's pages."""
        parents = self._parents
        for start in range((len(parents) - 1) * PAGE_TOKENS, position - PAGE_TOKENS + 1, PAGE_TOKENS):
            parents.append(page_key(parents[-1], self.tokens[start : start + PAGE_TOKENS].tobytes()).hash)
        return parents

    def cached(self) -> Match:
        """Returns what the cache has of its exact tokens."""
        return self.cache.tree.match(self.namespace, self.tokens[: self.exact_limit].tobytes())

    def touch_cached_prefix(self) -> int:
        """Returns how many tokens before its last are cached, and marks their pages as just used."""
        nodes, tokens = self.cache.tree.match(self.namespace, self.tokens[:-1].tobytes())
        self.cache.touch(nodes)  # so that bringing the first of them back from RAM does not push the last ones out
        return tokens

    def continued_as(self, new: "Region", length: int) -> "Region":
        """Keeps the KV of its first `length` tokens, and takes over the tokens of a new region that starts alike."""
        self.truncate(length)
        self.tokens, self._parents, self.scores = new.tokens, new._parents, None
        return self

    def drop_tokens(self, start: int, end: int) -> None:
        del self.tokens[start:end], self._parents[start // PAGE_TOKENS + 1 :]
        self.scores = None if self.scores is None else self.scores[:start]

    def next_page_tokens(self, limit: int) -> bytes:
        """Returns the packed tokens of its first page that is not sealed, up to `limit`."""
        start = self.sealed_tokens
        return self.tokens[start : min(limit, start + PAGE_TOKENS)].tobytes()

    def unsealed_match(self, tip: bytes, packed: bytes) -> int:
        """Returns how many of the tokens that follow the page `tip` it has exactly, in its first private page."""
        if tip != self.tip or self.exact_tokens <= self.sealed_tokens:
            return 0
        return shared_tokens(self.next_page_tokens(self.exact_tokens), packed)

    def missing_pages(self, length: int) -> int:
        return 0 if length <= len(self.pages) * PAGE_TOKENS else pages_for(length) - len(self.pages)

    def reserve(self, length: int) -> None:
        self.pages += self.cache.pool.take(self.missing_pages(length))

    def unreserve(self, length: int) -> None:
        """Gives back the pages that were reserved beyond a length, which is at least its own."""
        self.cache.pool.give_back(self.pages[pages_for(length) :], self.last_step)
        del self.pages[pages_for(length) :]

    def blob(self, index: int) -> bytes:
        return self.cache.runner.read_rows(self.pages[index], min(PAGE_TOKENS, self.length - index * PAGE_TOKENS))

    def write(self, blob: KvBlob, shift: int = 0) -> None:
        """Appends tokens' KV, to pages that are reserved."""
        rest, token_bytes = memoryview(blob), self.cache.token_bytes
        while rest:
            index, offset = divmod(self.length, PAGE_TOKENS)
            part = rest[: (PAGE_TOKENS - offset) * token_bytes]
            self.cache.runner.write_rows(self.pages[index], offset, part, shift)
            self.length += len(part) // token_bytes
            rest = rest[len(part) :]

    def adopt(self, node: PageNode) -> None:
        """Takes a full page on the device as its next sealed one, in place of its private ones."""
        self.truncate(self.sealed_tokens)
        node.hits += 1
        self.pages.append(self._hold(node))
        self.length = self.sealed_tokens

    def seal(self) -> None:
        """Publishes its full pages. A page that is cached already is exchanged for the cached one."""
        while (end := ((index := len(self.sealed)) + 1) * PAGE_TOKENS) <= self.length and end <= self.exact_limit:
            self.pages[index] = self._hold(self._seal_next_page())

    def truncate(self, length: int) -> None:
        """Gives up the KV past `length`. A sealed page is given up whole, so up to a page less may be left."""
        length = min(length, self.length)
        if length < self.sealed_tokens:
            length -= length % PAGE_TOKENS
        kept = pages_for(length)
        self.cache.pool.give_back(self.pages[max(kept, len(self.sealed)) :], self.last_step)
        del self.pages[kept:]
        while len(self.sealed) > kept:
            self.cache.release_hold(self.sealed.pop(), self.last_step)
        self.length = length

    def rewind(self, length: int) -> None:
        """Forgets the later tokens, and takes them out of the cache too unless another sequence has used them."""
        while self.sealed_tokens > length and self.cache.unseal(self.sealed[-1]):
            self.last_step = max(self.last_step, self.sealed.pop().last_step)
        self.truncate(length)
        self.drop_tokens(length, len(self.tokens))
        if length <= self.exact_limit:
            self.exact_limit = ALL_EXACT

    def give_up_page(self) -> None:
        """Gives up its last page. What is exact in it goes to the cache."""
        self.seal()
        if len(self.pages) == len(self.sealed) + 1 and self.exact_tokens > self.sealed_tokens:
            self._seal_next_page()
            self.pages.pop()
            self.length = self.sealed_tokens
        else:
            self.truncate((len(self.pages) - 1) * PAGE_TOKENS)

    def release(self) -> None:
        """Leaves all that is exact to the cache."""
        self.truncate(self.exact_tokens)
        self.seal()
        if self.length > self.sealed_tokens:
            self.give_up_page()
        self.truncate(0)

    def _seal_next_page(self) -> PageNode:
        tokens, end = self.next_page_tokens(self.exact_tokens), self.sealed_tokens + PAGE_TOKENS
        if end <= self.exact_tokens:
            key = PageKey(self.parents(end)[end // PAGE_TOKENS], self.tip, tokens)
        else:
            key = page_key(self.tip, tokens)
        parent = self.sealed[-1] if self.sealed else None
        node = self.cache.seal(key, parent, self.pages[len(self.sealed)], self.last_step)
        if self.scores is not None:
            node.scores = better_scores(node.scores, self.scores[self.sealed_tokens : min(end, self.exact_tokens)])
        return node

    def _hold(self, node: PageNode) -> int:
        assert node.page is not None
        self.cache.hold(node)
        self.sealed.append(node)
        return node.page


def give_up_idle_page(idle: Iterable[Region]) -> bool:
    """Takes a page from the first region that has any. Returns False if none has."""
    if region := next((region for region in idle if region.pages), None):
        region.give_up_page()
    return region is not None
