"""The radix tree of the sealed pages in memory, with one page in each node."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from warmslot.cache.hashes import FULL_PAGE, TOKEN_BYTES, PageKey, shared_tokens
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.requests import Source

if TYPE_CHECKING:  # they import numpy, which the scheduler does without
    from warmslot.cache.scores import Scores
    from warmslot.kernels.interface import QueuedBlob

_tokens_of = attrgetter("key.tokens")


@dataclass(eq=False, slots=True)
class PageNode:
    """A sealed page. Its KV is in the pool or in a blob, and in neither once it has been dropped."""

    key: PageKey
    parent: "PageNode | None"
    depth: int  # its number among a sequence's pages, from 1
    page: int | None = None
    blob: "bytes | QueuedBlob | None" = None
    holders: int = 0  # regions that list it
    children_on_device: int = 0
    last_step: int = 0  # the last step that may read it
    hits: int = 0
    used_at: int = 0
    savers: int = 0  # unfinished saves that list it
    is_offered: bool = False  # a save has offered it to the disk tier
    is_stored: bool = False  # the disk tier has it
    origin: Source | None = None  # where it was loaded from, until a sequence takes it
    scores: "Scores | None" = None  # the prompt logprobs of its leading tokens, if a request has asked for them

    @property
    def count(self) -> int:
        return len(self.key.tokens) // TOKEN_BYTES

    @property
    def is_full(self) -> bool:
        return len(self.key.tokens) == FULL_PAGE

    def lineage(self) -> list["PageNode"]:
        """Returns the pages from the sequence's first to this one."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]


class Match(NamedTuple):
    nodes: list[PageNode]  # the last may match only in part
    tokens: int


class PrefixTree:
    """Siblings are sorted by their tokens, and none begins with all of another's."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, PageNode] = {}
        self._children: dict[bytes, list[PageNode]] = {}  # by their parent's hash, or their namespace

    def __iter__(self) -> Iterator[PageNode]:
        return iter(self._nodes.values())

    def __contains__(self, node: PageNode) -> bool:
        return self._nodes.get(node.key.hash) is node

    def get(self, page_hash: bytes) -> PageNode | None:
        return self._nodes.get(page_hash)

    def children(self, page_hash: bytes) -> list[PageNode]:
        return self._children.get(page_hash, [])

    def is_leaf(self, node: PageNode) -> bool:
        return node.key.hash not in self._children

    def add(self, node: PageNode) -> None:
        self._nodes[node.key.hash] = node
        insort(self._children.setdefault(node.key.parent, []), node, key=_tokens_of)

    def remove(self, node: PageNode) -> None:
        del self._nodes[node.key.hash]
        siblings = self._children[node.key.parent]
        del siblings[bisect_left(siblings, node.key.tokens, key=_tokens_of)]
        if not siblings:
            del self._children[node.key.parent]

    def closest(self, parent: bytes, tokens: bytes) -> tuple[PageNode | None, int]:
        """Returns the child that shares the most leading tokens, and how many. It is a neighbour in sorted order."""
        siblings = self.children(parent)
        index = bisect_left(siblings, tokens, key=_tokens_of)
        if index < len(siblings) and siblings[index].key.tokens.startswith(tokens):
            return siblings[index], len(tokens) // TOKEN_BYTES
        best, most = None, 0
        for node in siblings[max(0, index - 1) : index + 1]:
            if (count := shared_tokens(node.key.tokens, tokens)) > most:
                best, most = node, count
        return best, most

    def covering(self, key: PageKey) -> PageNode | None:
        """Returns that page, or a longer one that begins with it."""
        node, _ = self.closest(key.parent, key.tokens)
        return node if node and node.key.tokens.startswith(key.tokens) else None

    def outgrown_by(self, key: PageKey) -> PageNode | None:
        """Returns the short sibling that a page about to be added begins with."""
        siblings = self.children(key.parent)
        index = bisect_left(siblings, key.tokens, key=_tokens_of)
        return siblings[index - 1] if index and key.tokens.startswith(siblings[index - 1].key.tokens) else None

    def match(self, namespace: bytes, packed: bytes) -> Match:
        nodes, tokens, parent = [], 0, namespace
        for start in range(0, len(packed), FULL_PAGE):
            node, count = self.closest(parent, packed[start : start + FULL_PAGE])
            if node is None:
                break
            nodes.append(node)
            tokens, parent = tokens + count, node.key.hash
            if count < PAGE_TOKENS:
                break
        return Match(nodes, tokens)
