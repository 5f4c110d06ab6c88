"""One tenant's sealed pages as a few branches, for an image. It is drawn between steps, so its work is bounded."""

import heapq
from typing import NamedTuple

from warmslot.cache.messages import Tier
from warmslot.cache.paged.prefix_tree import PageNode, PrefixTree
from warmslot.kernels.paging import PAGE_TOKENS

MAX_BRANCHES = 48
MAX_FORKS = 8  # of one branch
MAX_PAGES = 8192


class Branch(NamedTuple):
    """Consecutive pages that fare alike. It follows its parent in the list."""

    parent: int  # its place in the list, or -1
    start: int
    tokens: int
    tier: Tier
    is_stored: bool  # on the disk too
    holders: int


class Outline(NamedTuple):
    branches: list[Branch]
    is_whole: bool


def outline(tree: PrefixTree, root: bytes) -> Outline:
    """Where a sequence forks, the most recently used way comes first."""
    branches: list[Branch] = []
    room_pages, is_whole = MAX_PAGES, len(tree.children(root)) <= MAX_FORKS
    pending = [(-1, node) for node in _recent_last(tree.children(root))]
    while pending and room_pages and len(branches) < MAX_BRANCHES:
        parent, last = pending.pop()
        start, fare, room_pages = (last.depth - 1) * PAGE_TOKENS, _fare(last), room_pages - 1
        while len(children := tree.children(last.key.hash)) == 1 and _fare(children[0]) == fare and room_pages:
            last, room_pages = children[0], room_pages - 1
        pending += [(len(branches), child) for child in _recent_last(children)]
        branches.append(Branch(parent, start, (last.depth - 1) * PAGE_TOKENS + last.count - start, *fare))
        is_whole &= len(children) <= MAX_FORKS
    return Outline(branches, is_whole and not pending)


def _fare(node: PageNode) -> tuple[Tier, bool, int]:
    return "ram" if node.page is None else "device", node.is_stored, node.holders


def _recent_last(nodes: list[PageNode]) -> list[PageNode]:
    return heapq.nlargest(MAX_FORKS, nodes, key=lambda node: node.used_at)[::-1]
