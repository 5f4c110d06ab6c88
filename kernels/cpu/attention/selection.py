"""Chooses the tokens of sparse attention. A row's choice has a bit for each token, from the lowest bit on."""

import numpy as np

from warmslot.kernels.cpu.attention.kv_readers import SPLIT_PAGES, SPLIT_TOKENS, TILE_ROWS
from warmslot.kernels.cpu.isa.simd import at, head_at, helper, row_at
from warmslot.kernels.cpu.runtime.kernel import Heads, Ints, Kernel, Rows, Work
from warmslot.kernels.cpu.runtime.native import call_address

WORD_TOKENS = 32
_DIGITS = 256


def choice_words(context_tokens: int) -> int:
    return -(-context_tokens // SPLIT_TOKENS) * SPLIT_TOKENS // WORD_TOKENS


def scratch_floats(context_tokens: int, group_size: int) -> int:
    """Returns one thread's need: a tile's products, a count for each digit, and the groups' scores."""
    return TILE_ROWS * SPLIT_TOKENS + _DIGITS + context_tokens // group_size + 1


@helper
def _threshold(scores: Ints, count: int, wanted: int, counts: Ints) -> tuple[int, int]:
    """Returns the lowest of the `wanted` highest scores, and how many of those equal it. It goes byte by byte."""
    found = 0
    for shift in range(24, -1, -8):
        for digit in range(_DIGITS):
            counts[digit] = 0
        for index in range(count):
            counts[scores[index] >> shift & 255] += scores[index] >> shift + 8 == found
        digit = _DIGITS - 1
        while digit > 0 and counts[digit] < wanted:
            wanted, digit = wanted - counts[digit], digit - 1
        found = found << 8 | digit
    return found, wanted


@Kernel
def select_tokens(
    work: Work,
    qkv: Rows,
    heads: int,
    head_size: int,
    positions: Ints,
    row_tables: Ints,
    page_table: Ints,
    score: int,
    keys: Heads,
    group_size: int,
    groups: int,
    scratch: Rows,
    scratch_words: Ints,
    chosen: Ints,
    chosen_stride: int,
) -> None:
    """Work units are rows. `scratch_words` is the scratch again, since scores of 0 or more compare as their bits do."""
    products, first_keys = row_at(scratch, work.thread), head_at(keys, 0, 0)
    scores, counts = (
        at(products, TILE_ROWS * SPLIT_TOKENS + _DIGITS),
        at(scratch_words, work.thread * scratch[1] + TILE_ROWS * SPLIT_TOKENS),
    )
    for row in range(work.first, work.last):
        complete, words = (positions[row] + 1) // group_size, at(chosen, row * chosen_stride)
        for word in range(positions[row] // WORD_TOKENS + 1):
            words[word] = -1
        if complete <= groups:
            continue
        for start in range(0, complete * group_size, SPLIT_TOKENS):
            length, own = min(SPLIT_TOKENS, complete * group_size - start), at(scores, start // group_size)
            source = (
                first_keys,
                first_keys,
                keys[1],
                at(page_table, row_tables[row] + start // SPLIT_TOKENS * SPLIT_PAGES),
                0,
                length,
            )
            for group in range(length // group_size):
                own[group] = 0
            for head in range(0, heads, TILE_ROWS):
                rows, queries = min(TILE_ROWS, heads - head), at(row_at(qkv, row), head * head_size)
                call_address(score, (*source, rows, head_size, queries, products, 0, products))
                for r in range(rows):
                    for group in range(length // group_size):
                        product = products[r * SPLIT_TOKENS + (group + 1) * group_size - 1]
                        own[group] += product if product > 0 else np.float32(0)
        bits = at(counts, _DIGITS)
        lowest, equal = _threshold(bits, complete, groups, counts)
        for group in range(complete):
            equal -= bits[group] == lowest
            if bits[group] < lowest or (bits[group] == lowest and equal < 0):
                token = group * group_size
                words[token // WORD_TOKENS] &= ~((1 << group_size) - 1 << token % WORD_TOKENS)
