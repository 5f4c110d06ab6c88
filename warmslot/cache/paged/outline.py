"""Sums up one tenant's sealed pages as a few branches, for the web page. It runs between steps, so it is bounded."""

import heapq
from typing import NamedTuple

from warmslot.cache.messages import Tier
from warmslot.cache.paged.prefix_tree import PageNode, PrefixTree
from warmslot.kernels.paging import PAGE_TOKENS

MAX_BRANCHES = 48
MAX_FORKS = 8  # the most children that are shown of one branch
MAX_PAGES = 8192


class Branch(NamedTuple):
    """Consecutive pages with the same tier, disk copy and holders. A branch follows its parent in the list."""

    parent: int  # the parent's index in the list, or -1
    start: int
    tokens: int
    tier: Tier
    is_stored: bool  # on the disk too
    holders: int


class Outline(NamedTuple):
    branches: list[Branch]
    is_whole: bool


def outline(tree: PrefixTree, namespace: bytes) -> Outline:
    """Where a sequence forks, the most recently used branch comes first."""
    branches: list[Branch] = []
    room_pages, is_whole = MAX_PAGES, len(tree.children(namespace)) <= MAX_FORKS
    pending = [(-1, node) for node in _recent_last(tree.children(namespace))]
    while pending and room_pages and len(branches) < MAX_BRANCHES:
        parent, last = pending.pop()
        start, status, room_pages = (last.depth - 1) * PAGE_TOKENS, _status(last), room_pages - 1
        while len(children := tree.children(last.key.hash)) == 1 and _status(children[0]) == status and room_pages:
            last, room_pages = children[0], room_pages - 1
        pending += [(len(branches), child) for child in _recent_last(children)]
        branches.append(Branch(parent, start, (last.depth - 1) * PAGE_TOKENS + last.count - start, *status))
        is_whole &= len(children) <= MAX_FORKS
    return Outline(branches, is_whole and not pending)


def _status(node: PageNode) -> tuple[Tier, bool, int]:
    return "ram" if node.page is None else "device", node.is_stored, node.holders


def _recent_last(nodes: list[PageNode]) -> list[PageNode]:
    return heapq.nlargest(MAX_FORKS, nodes, key=lambda node: node.used_at)[::-1]
