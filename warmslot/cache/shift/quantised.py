"""Shifts quantised KV that has a tail. The host decodes it, rotates its keys, and encodes it again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.cache.blobs import target_of
from warmslot.cache.paged.region import Region
from warmslot.cache.shift.kv_shift import Stretch
from warmslot.kernels.drafted_kv import row_parts
from warmslot.kernels.kv_codec import KEYS, VALUES, Bytes, Floats, decode, encode, shift_keys, shifted, sides
from warmslot.kernels.kv_format import GROUP_TOKENS, KvFormat, is_grouped, is_quantised
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.split import join_layers

CACHED_FLOATS = 1 << 18
"""Packing makes many passes, so it takes about this many floats at a time."""

Layers = list[Floats]
"""The keys or the values of some tokens: an array of (layer, head, token, channel) for each `KvGroup`."""


class Rope(NamedTuple):
    """The RoPE frequencies of each paged layer's keys."""

    target: Sequence[NDArray[np.float32]]
    drafter: Sequence[NDArray[np.float32]] = ()


def splits_group(kv_format: KvFormat, position: int) -> bool:
    """Tells whether just one of a group's two pages is written there. Device and host must not write one each."""
    return kv_format.has_groups and position >= 2 * GROUP_TOKENS and position % GROUP_TOKENS < PAGE_TOKENS


def rewind_point(kv_format: KvFormat, position: int) -> int:
    """Returns the last page boundary up to `position` from which a rebuilt tail may go on."""
    start = position - position % PAGE_TOKENS
    return start - PAGE_TOKENS * splits_group(kv_format, start)


def readable_tokens(kv_format: KvFormat, paged_tokens: int, tail_position: int) -> int:
    """Returns how many tokens the pages and a tail can give. Only a tail has the first and the newest groups."""
    if not kv_format.has_groups:
        return paged_tokens
    if tail_position < kv_format.first_tokens:
        return min(paged_tokens, tail_position)
    packed = max(kv_format.first_tokens, (paged_tokens - PAGE_TOKENS) // GROUP_TOKENS * GROUP_TOKENS)
    return min(paged_tokens, max(packed, tail_position) if kv_format.tail_start(tail_position) <= packed else packed)


class Snapshot:
    """A sequence's KV on the host. It decodes a token from the exact tail if that holds it, and else from pages."""

    def __init__(self, kv: KvShape, tail: bytes, position: int) -> None:
        self.kv, self.position = kv, position
        self._target = target_of(kv)
        self._ring = self._target.tail_ring
        shape = self._ring.kept_tokens(position), self._ring.pages.token_bytes
        self._tail = np.frombuffer(tail, np.uint8).reshape(shape)
        self._pages: dict[int, Bytes] = {}
        self._last_group: dict[int, tuple[int, Layers]] = {}  # the KVarN group last decoded, by side

    def fetch(self, tokens: range, page_at: Callable[[int], bytes], paged_tokens: int) -> None:
        """Copies the pages that hold these tokens."""
        if not tokens:
            return
        grain, late = self.kv.format.grain, PAGE_TOKENS * self.kv.format.has_groups
        start, end = tokens.start // grain * grain, min(paged_tokens, -(-tokens.stop // grain) * grain + late)
        for index in range(start // PAGE_TOKENS, pages_for(end)):
            if index not in self._pages:
                self._pages[index] = np.frombuffer(page_at(index), np.uint8).reshape(-1, self.kv.token_bytes)

    def rows(self, tokens: range) -> Bytes:
        """Returns the tokens' rows as they lie in the pages, a drafter's included."""
        return np.concatenate(
            [self._pages[part.start // PAGE_TOKENS][part.start % PAGE_TOKENS :][: len(part)] for part in _paged(tokens)]
        )

    def floats(self, side: int, tokens: range) -> Layers:
        return _joined(self._floats(side, part) for part in _paged(tokens, self.position))

    def tail_rows(self, tokens: range) -> bytes:
        """Returns the tokens' rows in the format of the tail."""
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

    def _floats(self, side: int, tokens: range) -> Layers:
        kind = self.kv.format.types[side]
        if (rows := self._in_tail(tokens)) is not None:
            return _decoded(self._ring.pages, rows, side)
        if not is_grouped(kind):
            return self._from_pages(side, tokens)
        group, offset = divmod(tokens.start, GROUP_TOKENS)
        if side not in self._last_group or self._last_group[side][0] != group:
            start = group * GROUP_TOKENS + PAGE_TOKENS
            self._last_group[side] = group, self._from_pages(side, range(start, start + GROUP_TOKENS))
        return _sliced(self._last_group[side][1], slice(offset, offset + len(tokens)))

    def _from_pages(self, side: int, tokens: range) -> Layers:
        return _decoded(self._target, self.rows(tokens)[:, : self._target.token_bytes], side)


class QuantisedKvShift:
    """Writes stretches of a snapshot one after another to a region, as steps would, a group at a time.

    The new tail grows on the host, and the device's stays as it was until the end.
    """

    def __init__(self, source: Snapshot, stretches: Sequence[Stretch], rope: Rope, tokens: range) -> None:
        self.position, self.end = tokens.start, tokens.stop
        self.has_begun = False
        self._source, self._stretches, self._rope = source, stretches, rope
        self._kv, self._target = source.kv, target_of(source.kv)
        self._kept = self._target.tail_ring.kept(self.end)
        self._tail: list[bytes] = []
        self._unpacked: dict[int, Layers] = {}  # the newest tokens of each grouped side

    @property
    def next_position(self) -> int:
        return min(self.end, (self.position + PAGE_TOKENS) // GROUP_TOKENS * GROUP_TOKENS + PAGE_TOKENS)

    @property
    def tail(self) -> bytes:
        """The state's blob, once the shift is complete."""
        return b"".join(self._tail)

    def begin(self, tail: bytes) -> None:
        """Starts from the state's blob at the shift's first position."""
        before, self.has_begun = Snapshot(self._kv, tail, self.position), True
        self._tail = [before.tail_rows(_overlap(tokens, range(self.position))) for tokens in self._kept]
        newest = range(max(0, self.position - GROUP_TOKENS), self.position)
        for side, kind in enumerate(self._kv.format.types):
            if is_grouped(kind) and newest:
                self._unpacked[side] = before.floats(side, newest)

    def advance(self, region: Region) -> None:
        """Writes up to `next_position`, in reserved pages. A group takes whole pages, so a begun page is rewritten."""
        target, tokens = self._target, range(self.position, self.next_position)
        index, offset = divmod(tokens.start, PAGE_TOKENS)
        pieces = list(self._pieces(tokens))
        blob = b"".join([region.blob(index) if offset else b"", *(self._rows(*piece) for piece in pieces)])
        rows = np.frombuffer(blob, np.uint8).reshape(-1, self._kv.token_bytes)
        own = rows[:, : target.token_bytes].copy()
        floats = [_joined(self._floats(side, *piece) for piece in pieces) for side in (KEYS, VALUES)]
        for side, kind in enumerate(target.format.types):
            if is_grouped(kind):
                self._pack(own, side, floats[side], tokens.stop)
            elif side == KEYS:
                _encode_into(target, own[offset:], KEYS, floats[KEYS])
        for kept in self._kept:
            if part := _overlap(kept, tokens):
                among = slice(part.start - tokens.start, part.stop - tokens.start)
                self._tail.append(_as_tail(target, [_sliced(each, among) for each in floats]))
        region.length = index * PAGE_TOKENS
        region.write(np.concatenate([own, rows[:, target.token_bytes :]], 1).tobytes())
        self.position = tokens.stop

    def _pieces(self, tokens: range) -> Iterator[tuple[range, int]]:
        """Yields where the tokens lie in the source, and how far each piece is shifted."""
        for source, target, count in self._stretches:
            if part := _overlap(tokens, range(target, target + count)):
                yield range(part.start - target + source, part.stop - target + source), target - source

    def _rows(self, tokens: range, shift: int) -> bytes:
        """Returns the source's rows, with only a drafter's keys shifted."""
        target, *drafters = row_parts(self._kv, self._source.rows(tokens).tobytes())
        drafted = [shifted(kv, blob, self._rope.drafter, shift) for kv, blob in drafters]
        return join_layers([target.blob, *drafted], len(tokens))

    def _floats(self, side: int, tokens: range, shift: int) -> Layers:
        floats = self._source.floats(side, tokens)
        if side == VALUES or not shift:
            return floats
        has_hadamard = is_quantised(self._kv.format.keys)
        for group, keys in zip(self._target.groups, floats, strict=True):
            for layer, own in zip(keys, self._rope.target[group.layer_slice], strict=True):
                layer[:] = layer @ _shift_matrix(tuple(own.tolist()), group.head_size, shift, has_hadamard)
        return floats

    def _pack(self, blob: Bytes, side: int, floats: Layers, end: int) -> None:
        """Fills a KVarN side of the pages up to `end`: with a group if two pages end there, and otherwise zeros."""
        newest = _joined([self._unpacked[side], floats]) if side in self._unpacked else floats
        self._unpacked[side] = _sliced(newest, slice(-PAGE_TOKENS, None))
        if end % GROUP_TOKENS == PAGE_TOKENS and end >= 2 * GROUP_TOKENS:
            _encode_into(self._target, blob, side, _sliced(newest, slice(-PAGE_TOKENS - GROUP_TOKENS, -PAGE_TOKENS)))
        else:
            for group in self._target.groups:
                sides(self._target, blob, group)[side][:] = 0


def chained(kv_format: KvFormat, stretches: Iterable[Stretch]) -> Iterator[tuple[list[Stretch], range]]:
    """Joins adjacent stretches, and yields each chain with the tokens that it can fill. The rest are computed."""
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
    """Cuts the tokens at every page boundary, and at `cut`."""
    ends = {tokens.start, cut, *range(tokens.start - tokens.start % PAGE_TOKENS, tokens.stop, PAGE_TOKENS)}
    starts = sorted(at for at in ends if at in tokens)
    return [range(*pair) for pair in pairwise([*starts, tokens.stop])]


@lru_cache(16)
def _shift_matrix(frequencies: tuple[float, ...], head_size: int, shift: int, has_hadamard: bool) -> Floats:
    """Returns the matrix that shifts a key. One product with it is faster than the two Hadamard rotations in it."""
    return shift_keys(np.eye(head_size, dtype=np.float32)[None], [np.array(frequencies)], shift, has_hadamard)[0]


def _joined(parts: Iterable[Layers]) -> Layers:
    return [np.concatenate(each, 2) for each in zip(*parts, strict=True)]


def _sliced(floats: Layers, tokens: slice) -> Layers:
    return [each[:, :, tokens] for each in floats]


def _decoded(kv: KvShape, rows: Bytes, side: int) -> Layers:
    kind, blob = kv.format.types[side], np.ascontiguousarray(rows)
    return [decode(kind, sides(kv, blob, group)[side], group.head_size, side == KEYS) for group in kv.groups]


def _encode_into(kv: KvShape, blob: Bytes, side: int, floats: Layers) -> None:
    for group, own in zip(kv.groups, floats, strict=True):
        rows, at_once = sides(kv, blob, group)[side], max(1, CACHED_FLOATS // own[0].size)
        for first in range(0, len(own), at_once):
            rows[first : first + at_once] = encode(kv.format.types[side], own[first : first + at_once], side == KEYS)


def _as_tail(kv: KvShape, floats: Sequence[Layers]) -> bytes:
    blob = np.empty((floats[KEYS][0].shape[2], kv.tail_ring.pages.token_bytes), np.uint8)
    for side in KEYS, VALUES:
        _encode_into(kv.tail_ring.pages, blob, side, floats[side])
    return blob.tobytes()
