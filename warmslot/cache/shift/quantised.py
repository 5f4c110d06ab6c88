"""Carrying KV that has a tail to other positions. The host decodes it, turns its keys, and encodes it again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.cache.blobs import target_of
from warmslot.cache.paged.region import Region
from warmslot.cache.shift.kv_shift import Stretch
from warmslot.kernels.drafted_kv import row_parts
from warmslot.kernels.kv_codec import Bytes, Floats, decode, encode, shifted, sides, turn_keys
from warmslot.kernels.kv_format import GROUP_TOKENS, KvFormat, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.split import join_layers

KEYS, VALUES = range(2)

CACHED_FLOATS = 1 << 18
"""Packing makes many passes, so it takes about this many at a time."""


class Rope(NamedTuple):
    """The RoPE frequencies of each paged layer's keys."""

    target: Sequence[NDArray[np.float32]]
    drafter: Sequence[NDArray[np.float32]] = ()


def splits_group(kv_format: KvFormat, position: int) -> bool:
    """Whether just one of a group's two pages is written there. The device and the host must not write one each."""
    return kv_format.has_groups and position >= 2 * GROUP_TOKENS and position % GROUP_TOKENS < PAGE_TOKENS


def rewind_point(kv_format: KvFormat, position: int) -> int:
    """The last page's end from which a rebuilt tail may go on."""
    start = position - position % PAGE_TOKENS
    return start - PAGE_TOKENS * splits_group(kv_format, start)


def readable_tokens(kv_format: KvFormat, paged_tokens: int, tail_position: int) -> int:
    """Of a sequence, from its pages and its tail at some position. Only a tail has the first and the newest groups."""
    if not kv_format.has_groups:
        return paged_tokens
    if tail_position < kv_format.first_tokens:
        return min(paged_tokens, tail_position)
    packed = max(kv_format.first_tokens, (paged_tokens - PAGE_TOKENS) // GROUP_TOKENS * GROUP_TOKENS)
    return min(paged_tokens, max(packed, tail_position) if kv_format.tail_start(tail_position) <= packed else packed)


class Snapshot:
    """A sequence's KV on the host. Floats are (layer, head, token, channel), and come from the tail if it has them."""

    def __init__(self, kv: KvShape, tail: bytes, position: int) -> None:
        self.kv, self.position = kv, position
        self._target = target_of(kv)
        self._ring = self._target.tail_ring
        tail_tokens = sum(map(len, self._ring.kept(position)))
        self._tail = np.frombuffer(tail, np.uint8).reshape(tail_tokens, self._ring.pages.token_bytes)
        self._pages: dict[int, Bytes] = {}
        self._last_group: dict[int, tuple[int, Floats]] = {}  # by side

    def fetch(self, tokens: range, page_at: Callable[[int], bytes], paged_tokens: int) -> None:
        """Copies the pages that they lie in."""
        if not tokens:
            return
        grain, late = self.kv.format.grain, PAGE_TOKENS * self.kv.format.has_groups
        start, end = tokens.start // grain * grain, min(paged_tokens, -(-tokens.stop // grain) * grain + late)
        for index in range(start // PAGE_TOKENS, pages_for(end)):
            if index not in self._pages:
                self._pages[index] = np.frombuffer(page_at(index), np.uint8).reshape(-1, self.kv.token_bytes)

    def rows(self, tokens: range) -> Bytes:
        """As they lie in the pages, a drafter's included."""
        return np.concatenate(
            [self._pages[part.start // PAGE_TOKENS][part.start % PAGE_TOKENS :][: len(part)] for part in _paged(tokens)]
        )

    def floats(self, side: int, tokens: range) -> Floats:
        return np.concatenate([self._floats(side, part) for part in _paged(tokens, self.position)], 2)

    def tail_rows(self, tokens: range) -> bytes:
        """As a tail holds them."""
        return b"".join(
            _as_tail(self._target, [self._floats(side, part) for side in (KEYS, VALUES)])
            if (rows := self._in_tail(part)) is None
            else rows.data
            for part in _paged(tokens, self.position)
        )

    def _in_tail(self, tokens: range) -> Bytes | None:
        first, newest = self._ring.kept(self.position)
        if tokens.start in first:
            return self._tail[tokens.start :][: len(tokens)]
        return self._tail[len(first) + tokens.start - newest.start :][: len(tokens)] if tokens.start in newest else None

    def _floats(self, side: int, tokens: range) -> Floats:
        kind = self.kv.format.types[side]
        if (rows := self._in_tail(tokens)) is not None:
            return _decoded(self._ring.pages, rows, side)
        if not is_grouped(kind):
            return self._from_pages(side, tokens)
        group, offset = divmod(tokens.start, GROUP_TOKENS)
        if side not in self._last_group or self._last_group[side][0] != group:
            start = group * GROUP_TOKENS + PAGE_TOKENS
            self._last_group[side] = group, self._from_pages(side, range(start, start + GROUP_TOKENS))
        return self._last_group[side][1][:, :, offset : offset + len(tokens)]

    def _from_pages(self, side: int, tokens: range) -> Floats:
        return _decoded(self._target, self.rows(tokens)[:, : self._target.token_bytes], side)


class QuantisedKvShift:
    """Stretches of a snapshot that follow each other in a region. It stores them as a step would, a group at a time.

    The new tail grows on the host, and the device's stays as it was until the end.
    """

    def __init__(self, source: Snapshot, stretches: Sequence[Stretch], rope: Rope, tokens: range) -> None:
        self.position, self.end = tokens.start, tokens.stop
        self.has_begun = False
        self._source, self._stretches, self._rope = source, stretches, rope
        self._kv, self._target = source.kv, target_of(source.kv)
        self._kept = self._target.tail_ring.kept(self.end)
        self._tail: list[bytes] = []
        self._unpacked: dict[int, Floats] = {}  # the newest tokens of each grouped side

    @property
    def next_position(self) -> int:
        return min(self.end, (self.position + PAGE_TOKENS) // GROUP_TOKENS * GROUP_TOKENS + PAGE_TOKENS)

    @property
    def tail(self) -> bytes:
        """The state's blob, at the end."""
        return b"".join(self._tail)

    def begin(self, tail: bytes) -> None:
        """Given the state's blob at its first position."""
        before, self.has_begun = Snapshot(self._kv, tail, self.position), True
        self._tail = [before.tail_rows(_overlap(tokens, range(self.position))) for tokens in self._kept]
        newest = range(max(0, self.position - GROUP_TOKENS), self.position)
        for side, kind in enumerate(self._kv.format.types):
            if is_grouped(kind) and newest:
                self._unpacked[side] = before.floats(side, newest)

    def advance(self, region: Region) -> None:
        """Up to `next_position`, in pages that are reserved. A group takes whole pages, so it rewrites a begun one."""
        target, tokens = self._target, range(self.position, self.next_position)
        index, offset = divmod(tokens.start, PAGE_TOKENS)
        pieces = list(self._pieces(tokens))
        blob = b"".join([region.blob(index) if offset else b"", *(self._rows(*piece) for piece in pieces)])
        rows = np.frombuffer(blob, np.uint8).reshape(-1, self._kv.token_bytes)
        own = rows[:, : target.token_bytes].copy()
        floats = [np.concatenate([self._floats(side, *piece) for piece in pieces], 2) for side in (KEYS, VALUES)]
        for side, (kind, encoded) in enumerate(zip(target.format.types, sides(target, own), strict=True)):
            if is_grouped(kind):
                encoded[:] = self._pack(side, floats[side], tokens.stop)
            elif side == KEYS:
                encoded[:, :, offset:] = encode(kind, floats[side], True)
        for kept in self._kept:
            if part := _overlap(kept, tokens):
                among = slice(part.start - tokens.start, part.stop - tokens.start)
                self._tail.append(_as_tail(target, [each[:, :, among] for each in floats]))
        region.length = index * PAGE_TOKENS
        region.write(np.concatenate([own, rows[:, target.token_bytes :]], 1).tobytes())
        self.position = tokens.stop

    def _pieces(self, tokens: range) -> Iterator[tuple[range, int]]:
        """Where they lie in the source, and how far each piece is shifted."""
        for source, target, count in self._stretches:
            if part := _overlap(tokens, range(target, target + count)):
                yield range(part.start - target + source, part.stop - target + source), target - source

    def _rows(self, tokens: range, shift: int) -> bytes:
        """With a drafter's keys turned."""
        target, *drafters = row_parts(self._kv, self._source.rows(tokens).tobytes())
        turned = [shifted(kv, blob, self._rope.drafter, shift) for kv, blob in drafters]
        return join_layers([target.blob, *turned], len(tokens))

    def _floats(self, side: int, tokens: range, shift: int) -> Floats:
        floats = self._source.floats(side, tokens)
        if side == VALUES or not shift:
            return floats
        channels = np.eye(self._kv.head_size, dtype=np.float32)[None]
        return floats @ turn_keys(channels, self._rope.target[:1], shift, is_quantised(self._kv.format.keys))[0]

    def _pack(self, side: int, floats: Floats, end: int) -> Bytes | int:
        """The rows of the two pages that end there, if they hold a group."""
        newest = np.concatenate([self._unpacked[side], floats], 2) if side in self._unpacked else floats
        self._unpacked[side] = newest[:, :, -PAGE_TOKENS:]
        if end % GROUP_TOKENS != PAGE_TOKENS or end < 2 * GROUP_TOKENS:
            return 0
        group = newest[:, :, -PAGE_TOKENS - GROUP_TOKENS : -PAGE_TOKENS]
        parts = np.array_split(group, min(len(group), -(-group.size // CACHED_FLOATS)))
        return np.concatenate([encode(self._kv.format.types[side], part, side == KEYS) for part in parts])


def spliced(kv_format: KvFormat, stretches: Iterable[Stretch]) -> Iterator[tuple[list[Stretch], range]]:
    """Joins those that follow each other, and says which tokens they can fill. The few at their ends are computed."""
    chains: list[list[Stretch]] = []
    for stretch in stretches:
        if chains and chains[-1][-1].target + chains[-1][-1].tokens == stretch.target:
            chains[-1].append(stretch)
        else:
            chains.append([stretch])
    for chain in chains:
        start, end = chain[0].target, chain[-1].target + chain[-1].tokens
        if splits_group(kv_format, start):
            start += PAGE_TOKENS - start % PAGE_TOKENS
        if splits_group(kv_format, end):
            end -= end % PAGE_TOKENS + 1
        if start < end:
            yield chain, range(start, end)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _paged(tokens: range, cut: int = 0) -> list[range]:
    """In parts that end with a page, or at the cut."""
    ends = {tokens.start, cut, *range(tokens.start - tokens.start % PAGE_TOKENS, tokens.stop, PAGE_TOKENS)}
    starts = sorted(at for at in ends if at in tokens)
    return [range(*pair) for pair in pairwise([*starts, tokens.stop])]


def _decoded(kv: KvShape, rows: Bytes, side: int) -> Floats:
    return decode(kv.format.types[side], sides(kv, np.ascontiguousarray(rows))[side], kv.head_size, side == KEYS)


def _as_tail(kv: KvShape, floats: Sequence[Floats]) -> bytes:
    pages = kv.tail_ring.pages
    blob = np.empty((floats[KEYS].shape[2], pages.token_bytes), np.uint8)
    for side, rows in enumerate(sides(pages, blob)):
        rows[:] = encode(kv.format.tail_type, floats[side], side == KEYS)
    return blob.tobytes()
