"""Expands the chunks that the host has sent into a step's rows and attention's work items."""

from typing import Any, NamedTuple

from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Ints, kernel
from warmslot.kernels.cuda.runtime.step_inputs import (
    CHUNK_COUNT,
    CHUNK_FIELDS,
    DECODE,
    FIRST_CHUNK,
    ITEM_FIELDS,
    ITEM_QUERIES,
    ITEMS_AT,
    PREFILL,
    ROW_COUNT,
    ROW_FIELDS,
    SPLIT_TOKENS,
)
from warmslot.kernels.paging import PAGE_TOKENS

_NONE = 0xFFFFFFFF  # -1 as a word
_DECODE_QUERIES, _PREFILL_QUERIES = ITEM_QUERIES[DECODE], ITEM_QUERIES[PREFILL]


class _Chunk(NamedTuple):
    row: Any
    position: Any
    length: Any
    table: Any  # where its sequence's first page is listed, or would be
    sent_at: Any  # where its changed pages lie, which its tokens follow
    changed: Any  # the number of those pages
    changed_at: Any  # where they belong
    first_item: Any  # among those of its kind
    first_split: Any
    splits: Any  # 0 if it gets prefill items
    first_partial: Any  # for prefill items, its `two_way_end`


@device_function
def _chunk(work: Any, index: Any) -> Any:
    at = FIRST_CHUNK + index * CHUNK_FIELDS
    a, b, c, d = p.load_int(work, at), p.load_int(work, at + 1), p.load_int(work, at + 2), p.load_int(work, at + 3)
    e, f, g, h = p.load_int(work, at + 4), p.load_int(work, at + 5), p.load_int(work, at + 6), p.load_int(work, at + 7)
    return _Chunk(a, b, c, d, e, f, g, h, p.load_int(work, at + 8), p.load_int(work, at + 9), p.load_int(work, at + 10))


@device_function
def table_of_row(work: Any, row: Any) -> Any:
    """Returns where the page table of a row's sequence starts. The row must be no padding."""
    at = FIRST_CHUNK
    while p.load_int(work, at) + p.load_int(work, at + 2) <= row:
        at += CHUNK_FIELDS
    return p.load_int(work, at + 3)


@device_function
def _store_row(rows: Any, row: Any, token: Any, position: Any, page: Any, last_partial: Any, live: Any) -> None:
    p.store_2_words(rows, row * ROW_FIELDS, (token, position), live)
    p.store_2_words(rows, row * ROW_FIELDS + 2, (page, last_partial), live)


@device_function
def _list_rows(work: Any, rows: Any, chunk: Any) -> None:
    first = 0
    while first < chunk.length:
        own, first = first + p.thread_index(), first + 32
        position, live = chunk.position + own, own < chunk.length
        token = p.load_word(work, chunk.sent_at + chunk.changed + own, live)
        page = p.load_word(work, chunk.table + position // PAGE_TOKENS, live)
        partial = chunk.first_partial + own * chunk.splits + position // SPLIT_TOKENS - chunk.first_split
        _store_row(rows, chunk.row + own, token, position, page, partial | _NONE * (chunk.splits == 0), live)


@device_function
def _list_items(work: Any, chunk: Any, group: Any) -> None:
    """A query is one head of one token. The last queries go first, as they have the most work."""
    is_prefill, splits, queries = chunk.splits == 0, max(chunk.splits, 1), chunk.length * group
    item_queries = _PREFILL_QUERIES if is_prefill else _DECODE_QUERIES
    runs, first = p.quotient(queries + item_queries - 1, item_queries), 0
    items_at = p.load_int(work, ITEMS_AT) + (chunk.first_item + is_prefill * p.load_int(work, DECODE)) * ITEM_FIELDS
    while first < runs * splits:
        own, first = first + p.thread_index(), first + 32
        run = p.quotient(own, splits)
        at, split, live = items_at + own * ITEM_FIELDS, own - run * splits, run < runs
        p.store_word(work, at, chunk.row, live)
        p.store_word(work, at + 1, chunk.position, live)
        p.store_word(work, at + 2, chunk.table & _NONE, live)
        p.store_word(work, at + 3, (runs - 1 - run) * item_queries, live)
        p.store_word(work, at + 4, queries, live)
        p.store_word(work, at + 5, chunk.first_split + split, live)
        p.store_word(work, at + 6, chunk.first_partial + split, live)
        p.store_word(work, at + 7, splits, live)


@kernel(32, lockstep=True)
def list_work(work: Ints, rows: Ints, group: int, padded_rows: int) -> None:
    """A block has one chunk. The first also makes the padding rows, which write no KV."""
    p.follow_previous_kernel()
    index, first = p.block_index()[0], p.load_int(work, ROW_COUNT)
    while index == 0 and first < padded_rows:
        own, first = first + p.thread_index(), first + 32
        _store_row(rows, own, 0, 0, _NONE, _NONE, own < padded_rows)
    if index >= p.load_int(work, CHUNK_COUNT):
        return
    chunk, first = _chunk(work, index), 0
    while first < chunk.changed:
        own, first = first + p.thread_index(), first + 32
        live = own < chunk.changed
        p.store_word(work, chunk.changed_at + own, p.load_word(work, chunk.sent_at + own, live), live)
    p.sync_block()
    _list_rows(work, rows, chunk)
    _list_items(work, chunk, group)
