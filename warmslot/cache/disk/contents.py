"""Sums up what a disk tier's folder holds. It may run beside any number of servers."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from warmslot.cache.checkpoints.keys import is_checkpoint
from warmslot.cache.disk.index import PageEntry, PageIndex
from warmslot.cache.hashes import TOKEN_BYTES


class Contents(NamedTuple):
    """What is stored of one model, over all its tenants and adapters."""

    model: str  # empty if the release that saved it did not record that
    is_outdated: bool  # an upgrade has changed the arithmetic, so no server will use it
    sequences: int
    tokens: int  # those that sequences share count once
    checkpoints: int
    size_bytes: int
    namespaces: list[bytes]


def contents_of(index: PageIndex) -> list[Contents]:
    with index.large_cache(), index.transaction(writes=False):
        entries, labels = index.entries(), index.labels()
    groups: dict[tuple[str, bool], dict[bytes, list[PageEntry]]] = {}
    for namespace, entry in _with_namespaces(entries):
        groups.setdefault(labels.get(namespace, ("", False)), {}).setdefault(namespace, []).append(entry)
    found = []
    for label, by_namespace in sorted(groups.items()):
        own = [entry for each in by_namespace.values() for entry in each]
        pages = [entry for entry in own if not is_checkpoint(entry.tokens)]
        children = Counter(page.parent for page in pages)
        sequences, tokens = sum(not children[page.hash] for page in pages), sum(len(page.tokens) for page in pages)
        sizes = tokens // TOKEN_BYTES, len(own) - len(pages), sum(entry.size for entry in own)
        found.append(Contents(*label, sequences, *sizes, list(by_namespace)))
    return found


def _with_namespaces(entries: list[PageEntry]) -> Iterator[tuple[bytes, PageEntry]]:
    namespaces: dict[bytes, bytes] = {}
    for entry in sorted(entries, key=lambda each: each.depth):
        namespace = namespaces[entry.hash] = namespaces.get(entry.parent, entry.parent)
        yield namespace, entry
