"""A row's candidates, their order, and sums over them. One block works on one row.

A *rank* packs a key and a token into one integer, which is greater for a greater key and, among equals, for a lower
token. A *mass* is exp(logit - peak) in fixed point. Threads fill a list in whatever order they arrive, which no result
shows, since ranks are distinct and every sum is of integers.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.sampling.block import block_max, block_sum, thread_count
from warmslot.kernels.sampler_io import LOGIT_LIMIT

CHUNK = 32
TOKEN_BITS = 22
TOKEN_MASK = (1 << TOKEN_BITS) - 1
RANK_BITS = 55
BELOW_ALL, ABOVE_ALL = np.int64(0), np.int64(1 << RANK_BITS)
UNLISTED = -1
BY_LOGIT, BY_NEARNESS, BY_TOKEN = range(3)

ZERO, ONE, OUT = np.float32(0), np.float32(1), np.float32(-np.inf)
LIMIT = np.float32(LOGIT_LIMIT)
_UNIT = np.float32(2.0**40)


class Row(NamedTuple):
    """A row's scratch. `room` is the vocabulary's size in whole groups of four chunks."""

    logits: Any  # from `logits_at`: the logit of each token, OUT if banned or padding; then the peak of each chunk
    logits_at: int
    lists: Any  # from `lists_at`: two lists of tokens
    lists_at: int
    room: int


class Candidates(NamedTuple):
    """Some tokens of a row, or its chunks with their peaks for logits. Those that are OUT do not count."""

    logits_at: int
    list_at: Any  # UNLISTED: they are 0, 1, 2 and so on
    size: Any


class Order(NamedTuple):
    kind: Any
    centre: Any  # the logit that BY_NEARNESS ranks first


@device_function
def order_of(kind: int) -> Order:
    return Order(np.int64(kind), ZERO)


@device_function
def all_tokens(row: Row) -> Candidates:
    return Candidates(row.logits_at, np.int64(UNLISTED), row.room)


@device_function
def all_chunks(row: Row) -> Candidates:
    return Candidates(row.logits_at + row.room, np.int64(UNLISTED), row.room // CHUNK)


@device_function
def limited(logit: Any) -> Any:
    return p.minimum(p.maximum(logit, -LIMIT), LIMIT)  # NaN counts as the lowest


@device_function
def highest(four: Any) -> Any:
    return p.maximum(p.maximum(four[0], four[1]), p.maximum(four[2], four[3]))


@device_function
def my_quads(candidates: Candidates) -> range:
    return range(4 * p.thread_index(), candidates.size, 4 * thread_count())


@device_function
def _listed(row: Row, candidates: Candidates, index: int, word: Any) -> tuple[Any, Any]:
    token = np.int64(word)
    return token, row.logits[candidates.logits_at + token] if index < candidates.size else OUT


@device_function
def quad(row: Row, candidates: Candidates, start: Any) -> tuple[tuple[Any, Any], ...]:
    """Returns four candidates as pairs of token and logit."""
    if candidates.list_at == UNLISTED:
        logits = p.load_4_floats(row.logits, candidates.logits_at + start, True)
        return (start, logits[0]), (start + 1, logits[1]), (start + 2, logits[2]), (start + 3, logits[3])
    tokens = p.load_4_words(row.lists, candidates.list_at + start, True)
    return (
        _listed(row, candidates, start, tokens[0]),
        _listed(row, candidates, start + 1, tokens[1]),
        _listed(row, candidates, start + 2, tokens[2]),
        _listed(row, candidates, start + 3, tokens[3]),
    )


@device_function
def key_rank(key: Any) -> Any:
    """Returns the lowest rank that has this key."""
    bits = np.int64(p.float_bits(key + ZERO))  # adding zero turns -0 into 0
    return (bits ^ (0xFFFFFFFF if bits >> 31 else 0x80000000)) << RANK_BITS - 32


@device_function
def rank_of(order: Order, token: Any, logit: Any) -> Any:
    if order.kind == BY_TOKEN:
        return TOKEN_MASK - token
    return key_rank(-abs(logit - order.centre) if order.kind == BY_NEARNESS else logit) | TOKEN_MASK - token


@device_function
def token_of(rank: Any) -> Any:
    return TOKEN_MASK - (rank & TOKEN_MASK)


@device_function
def rank_from(peak: Any, offset: Any) -> Any:
    """Returns the lowest rank of a logit that is at least `peak + offset`, however that sum rounds."""
    floor = p.maximum(peak + offset, -LIMIT)
    return key_rank(floor) + (1 << RANK_BITS - 32 if floor - peak < offset else 0)


@device_function
def top_rank(row: Row, candidates: Candidates, order: Order) -> Any:
    rank = BELOW_ALL
    for start in my_quads(candidates):
        for token, logit in quad(row, candidates, start):
            if logit > OUT:
                rank = max(rank, rank_of(order, token, logit))
    return block_max(rank)


@device_function
def peak_of(row: Row, candidates: Candidates) -> Any:
    searched = all_chunks(row) if candidates.list_at == UNLISTED else candidates
    rank = top_rank(row, searched, order_of(BY_LOGIT))
    return row.logits[searched.logits_at + token_of(rank)] if rank else OUT


@device_function
def count_from(row: Row, candidates: Candidates, floor: Any) -> Any:
    """Counts the candidates that rank at least this high by logit."""
    count = np.int64(0)
    for start in my_quads(candidates):
        for _, logit in quad(row, candidates, start):
            if logit > OUT and key_rank(logit) >= floor:
                count += 1
    return block_sum(count)


@device_function
def to_fixed(value: Any) -> Any:
    """Turns a value from 0 to 1 into an integer, of which a vocabulary's worth can be summed."""
    return np.int64(value * _UNIT)


@device_function
def from_fixed(value: Any) -> Any:
    return np.float32(value) / _UNIT


@device_function
def mass_of(logit: Any, peak: Any) -> Any:
    return to_fixed(p.exp(logit - peak))


@device_function
def total_mass(row: Row, candidates: Candidates, peak: Any) -> Any:
    mass = np.int64(0)
    for start in my_quads(candidates):
        for _, logit in quad(row, candidates, start):
            if logit > OUT:
                mass += mass_of(logit, peak)
    return block_sum(mass)


@device_function
def log_of(mass: Any) -> Any:
    return p.log(from_fixed(mass))


@device_function
def mean_gap(row: Row, candidates: Candidates, peak: Any, mass: Any) -> Any:
    """Returns how far below the peak a sampled logit is expected to be."""
    total = np.int64(0)
    for start in my_quads(candidates):
        for _, logit in quad(row, candidates, start):
            if logit > OUT:
                total += to_fixed((peak - logit) * p.exp(logit - peak))
    return np.float32(block_sum(total)) / np.float32(mass)
