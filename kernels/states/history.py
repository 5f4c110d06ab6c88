"""Keeps the *history* of each state: the inputs of its last few tokens, which convolutions and n-grams look back at.

The row of the token at a position lies in the slot `position % capacity`. There is a slot for each draft too, so
rejecting drafts takes no work.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import HistoryShape
from warmslot.kernels.ops import LookUpNgrams

ReadNgrams = Callable[[Sequence[SequenceChunk]], NDArray[np.float32]]

PLACE_FIELDS = 4
STATE, POSITION, BEFORE, AFTER = range(PLACE_FIELDS)
"""A row's *place* has its state, its position, and how many rows of that state the step has before it and after it."""


class History:
    """`rows` is the backend's array of (state, slot, column). The tokens stay on the host, which looks n-grams up."""

    def __init__(self, shape: HistoryShape, limits: EngineLimits, rows: Any) -> None:
        self.shape, self.rows, self.capacity = shape, rows, shape.capacity(limits)
        self._tokens = np.zeros((len(rows), self.capacity), np.int64)

    def copy(self, source: int, target: int, position: int) -> None:
        self._tokens[target] = self._tokens[source]
        for slot in self._slots(position):
            self.rows[target, slot] = self.rows[source, slot]

    def blob(self, state: int, position: int, rows: NDArray[np.float32]) -> bytes:
        """`rows` are the state's, on the host."""
        blob, slots = np.zeros((self.shape.tokens, self.shape.row_floats), np.float32), self._slots(position)
        filled = blob[len(blob) - len(slots) :]
        filled[:, : self.shape.has_tokens] = self._tokens[state, slots, None]
        filled[:, self.shape.has_tokens :] = rows[slots]
        return blob.tobytes()

    def take_blob(self, state: int, position: int, blob: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Keeps the blob's tokens, and returns the state's new rows."""
        rows, slots = np.zeros((self.capacity, self.shape.width), np.float32), self._slots(position)
        filled = blob.view(np.float32).reshape(self.shape.tokens, -1)[self.shape.tokens - len(slots) :]
        rows[slots] = filled[:, self.shape.has_tokens :]
        if self.shape.has_tokens:
            self._tokens[state, slots] = filled[:, 0]
        return rows

    def ngram_reader(self, op: LookUpNgrams) -> ReadNgrams:
        """Returns a function that gives the operation's result for a batch, and adds its tokens to the history."""
        pick = op.table.row_picker()
        return lambda batch: pick(self._table_rows(op, batch).ravel()).reshape(-1, op.out.width)

    def _table_rows(self, op: LookUpNgrams, batch: Sequence[SequenceChunk]) -> NDArray[np.int64]:
        hashing = op.hashing
        ngrams = np.concatenate([self._ngrams(op, chunk) for chunk in batch])
        is_cut = np.logical_or.accumulate(ngrams[:, 1:] == hashing.separator, axis=1)
        ngrams[:, 1:][is_cut] = hashing.separator
        hashes = np.bitwise_xor.accumulate(ngrams * hashing.multipliers, axis=1)[:, 1:]
        sizes, offsets = np.array([hashing.sizes, hashing.offsets], np.int64)
        return hashes.repeat(len(sizes) // hashes.shape[1], axis=1) % sizes + offsets

    def _ngrams(self, op: LookUpNgrams, chunk: SequenceChunk) -> NDArray[np.int64]:
        """Returns a row for each of the chunk's tokens, with that token first and then those before it."""
        own, kept, earlier = np.array(chunk.tokens), self._tokens[chunk.state], len(op.hashing.multipliers) - 1
        if chunk.inserted:
            own[chunk.inserted.indexes] = op.hashing.stand_in
        before = np.arange(chunk.position - earlier, chunk.position)
        tokens = np.concatenate([np.where(before < 0, op.hashing.separator, kept[before % self.capacity]), own])
        kept[np.arange(chunk.position, chunk.end)[-self.capacity :] % self.capacity] = own[-self.capacity :]
        return tokens[np.arange(earlier, len(tokens))[:, None] - np.arange(earlier + 1)]

    def _slots(self, position: int) -> list[int]:
        return [at % self.capacity for at in range(max(0, position - self.shape.tokens), position)]


def row_places(batch: Sequence[SequenceChunk]) -> NDArray[np.int32]:
    states, positions, lengths = np.array(list(_runs(batch)), np.int32).reshape(-1, 3).T
    before = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    fields = states.repeat(lengths), positions.repeat(lengths) + before, before, lengths.repeat(lengths) - 1 - before
    return np.stack(fields, axis=1, dtype=np.int32)


def _runs(batch: Sequence[SequenceChunk]) -> Iterator[tuple[int, int, int]]:
    """Yields each chunk's state, position and length. A chunk that continues the one before it is joined to that."""
    state = position = length = 0
    for chunk in batch:
        if (chunk.state, chunk.position) != (state, position + length):
            yield state, position, length
            state, position, length = chunk.state, chunk.position, 0
        length += len(chunk.tokens)
    yield state, position, length
