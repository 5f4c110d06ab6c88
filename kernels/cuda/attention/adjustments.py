"""Prepares what adjusted attention reads: each row's relative biases, and the tokens that it has chosen."""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.cuda.attention.tiles import Keys
from warmslot.kernels.cuda.matmul.activations import LOG2_E, ONE, ZERO, ZEROS, add_times
from warmslot.kernels.cuda.parts import add_dot
from warmslot.kernels.cuda.rows import NORM_THREADS, THREADS, block_sum, threads_for, warp_sum
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, Words, kernel
from warmslot.kernels.cuda.runtime.step_inputs import POSITION, ROW_COUNT, ROW_FIELDS, StepInputs
from warmslot.kernels.cuda.runtime.storage import Storage, stride_of
from warmslot.kernels.cuda.runtime.work_list import table_of_row
from warmslot.kernels.paging import PAGE_TOKENS, pages_for

BIASES, CHOSEN = "relative biases", "chosen tokens"
"""The names of their scratch."""

SCORED_ROWS = 256
"""This many rows at a time have scores for all their groups."""

_WORD_TOKENS, _SCORE_BITS, _SUM_BYTES = 32, 31, 4 * 32


@kernel(THREADS, lockstep=True)
def relative_biases(
    x: Floats, x_stride: int, heads: int, size: int, distances: Floats, extent: int, out: Floats
) -> None:
    """A block has one head of one row. `distances` is (size, extent)."""
    p.follow_previous_kernel()
    (row, head, _), first = p.block_index(), 0
    while first < extent:
        distance, total, channel = first + 4 * p.thread_index(), ZEROS, 0
        while channel < size:
            factor = p.load_float(x, row * x_stride + head * size + channel, True)
            total = add_times(total, p.load_4_floats(distances, channel * extent + distance, distance < extent), factor)
            channel += 1
        p.store_4_floats(out, (row * heads + head) * extent + distance, total, distance < extent)
        first += 4 * p.block_size()


class RelativeBiases:
    """Holds the table of one attention layer."""

    def __init__(self, op: ops.Attention, storage: Storage) -> None:
        assert op.relative and op.distances is not None
        table = np.pad(op.distances.T * LOG2_E, ((0, 0), (0, -len(op.distances) % 4)))
        self._storage, self._heads, self.extent = storage, op.heads, table.shape[1]
        self._where: dict[str, Any] = {"x": storage.rows(op.relative), "x_stride": stride_of(op.relative)}
        self._where |= {"heads": op.heads, "size": len(table), "distances": storage.vector(table.ravel())}
        storage.reserve(BIASES, storage.most_rows(op.qkv) * op.heads * self.extent)

    def launch(self, count: int) -> None:
        grid, out = (count, self._heads), self._storage.scratch[BIASES]
        relative_biases.launch(grid, threads_for(self.extent), extent=self.extent, out=out, **self._where)


class Choice(NamedTuple):
    """Describes the choice of the rows from `first_row` on."""

    work: Ints
    rows: Ints
    first_row: int
    group_size: int
    groups: int
    scores: Floats
    scores_stride: int


@device_function
def _complete_groups(choice: Any, row: Any) -> Any:
    return p.quotient(p.load_int(choice.rows, row * ROW_FIELDS + POSITION) + 1, choice.group_size)


@kernel(THREADS, lockstep=True)
def score_groups(choice: Choice, qkv: Floats, stride: int, heads: int, keys: Keys, workers: int) -> None:
    """The grid is rows, and workers that share a row's groups. A warp has one group at a time."""
    p.follow_previous_kernel()
    (index, worker, _), own, warps = p.block_index(), 4 * (p.thread_index() & 31), p.block_size() >> 5
    row = choice.first_row + index
    if row >= p.load_int(choice.work, ROW_COUNT):
        return
    table, complete, group = (
        table_of_row(choice.work, row),
        _complete_groups(choice, row),
        worker * warps + p.warp_index(),
    )
    while choice.groups < complete and group < complete:
        token, total, head = (group + 1) * choice.group_size - 1, ZERO, 0
        at = (
            p.load_int(choice.work, table + token // PAGE_TOKENS) * keys.page_stride
            + token % PAGE_TOKENS * keys.head_size
        )
        while head < heads:
            product, first = ZERO, 0
            while first < keys.head_size:
                column, live, first = first + own, first + own < keys.head_size, first + 128
                a, b = p.unpack_f16(p.load_word(keys.layer_kv, at + column, live))
                c, d = p.unpack_f16(p.load_word(keys.layer_kv, at + column + 2, live))
                query = p.load_4_floats(qkv, row * stride + head * keys.head_size + column, live)
                product = add_dot(product, query, (a, b, c, d))
            total, head = total + p.maximum(warp_sum(product), ZERO), head + 1
        p.store_float(choice.scores, index * choice.scores_stride + group, total, own == 0)
        group += workers * warps


@device_function
def _is_ahead(choice: Any, group: Any, live: Any, bits: Any, end: Any) -> Any:
    """Tells whether a group's score is above these bits, or has them and lies before `end`."""
    own = np.int64(p.float_bits(p.load_float(choice.scores, p.block_index()[0] * choice.scores_stride + group, live)))
    return live & ((own > bits) | (own == bits) & (group < end))


@device_function
def _count_ahead(choice: Any, complete: Any, bits: Any, end: Any, shared: Any) -> Any:
    count, first = ZERO, 0
    while first < complete:
        group, first = first + p.thread_index(), first + p.block_size()
        count = count + p.choose(_is_ahead(choice, group, group < complete, bits, end), ONE, ZERO)
    count = block_sum(count, shared)
    p.sync_block()
    return count


@kernel(NORM_THREADS, lockstep=True, shared_bytes=_SUM_BYTES)
def choose_groups(choice: Choice, chosen: Words, chosen_stride: int) -> None:
    """A block has one row. It finds the last chosen score bit by bit, and then where the groups with that score end."""
    p.follow_previous_kernel()
    row, shared, wanted = choice.first_row + p.block_index()[0], shared_start(), np.float32(choice.groups)
    if row >= p.load_int(choice.work, ROW_COUNT):
        return
    complete, bits, end = _complete_groups(choice, row), np.int64(0), np.int64(0)
    scored = complete * (complete > choice.groups)
    step = (1 << _SCORE_BITS - 1) * (scored > 0)
    while step:
        bits, step = bits + step * (_count_ahead(choice, scored, bits + step, scored, shared) >= wanted), step >> 1
    step = 1
    while step <= scored:
        step <<= 1
    while step > 1:
        step >>= 1
        end = end + step * (_count_ahead(choice, scored, bits, end + step, shared) <= wanted)
    words, first = p.load_int(choice.rows, row * ROW_FIELDS + POSITION) // _WORD_TOKENS + 1, 0
    while first < words:
        index, word, token, first = first + p.thread_index(), np.int64(0), 0, first + p.block_size()
        while token < _WORD_TOKENS:
            group = p.quotient(index * _WORD_TOKENS + token, choice.group_size)
            is_seen = (group >= scored) | _is_ahead(choice, group, group < scored, bits, end)
            word, token = word | is_seen * ((1 << choice.group_size) - 1 << token), token + choice.group_size
        p.store_word(chosen, row * chosen_stride + index, word, index < words)


def chosen_words(context_tokens: int) -> int:
    return pages_for(context_tokens) * PAGE_TOKENS // _WORD_TOKENS


class Selection:
    """Launches the kernels of one `SelectTokens`."""

    KERNELS = score_groups, choose_groups

    def __init__(self, op: ops.SelectTokens, storage: Storage, keys: Keys, inputs: StepInputs, context: int) -> None:
        self._op, self._storage, self._keys, self._words = op, storage, keys, chosen_words(context)
        self._choice = Choice(inputs.work, inputs.rows, 0, op.group_size, op.groups, None, context // op.group_size + 1)
        self._qkv = storage.rows(op.qkv)
        storage.reserve(CHOSEN, len(self._qkv) * self._words)
        storage.reserve("partials", min(len(self._qkv), SCORED_ROWS) * self._choice.scores_stride)

    def launch(self, count: int) -> None:
        scratch, qkv, most = self._storage.scratch, self._qkv, self._choice.scores_stride
        for first in range(0, count, SCORED_ROWS):
            choice, rows = (
                self._choice._replace(first_row=first, scores=scratch["partials"]),
                min(count - first, SCORED_ROWS),
            )
            workers = min(-(-4 * device.multiprocessors() // rows), -(-most // 64))
            where: dict[str, Any] = {
                "qkv": qkv,
                "stride": qkv.shape[1],
                "heads": self._op.heads,
                "keys": self._keys,
                "workers": workers,
            }
            score_groups.launch((rows, workers), threads_for(4 * most), choice=choice, **where)
            choose_groups.launch(
                (rows,),
                threads_for(most, NORM_THREADS),
                choice=choice,
                chosen=scratch[CHOSEN],
                chosen_stride=self._words,
            )
