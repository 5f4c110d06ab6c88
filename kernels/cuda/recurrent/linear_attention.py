"""The gated delta net and Mamba-2 in three launches: the convolution, the recurrence, and the gate with any norm.

Only the recurrence goes token by token. It is the same loop for a prompt as for one token, with S in registers.

A state stays where a chunk's certain tokens leave it, and the drafts' input rows are kept beside it. Those that prove
right are *replayed*: they go through the first two launches again, ahead of the state's next tokens.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from warmslot.kernels.cuda.matmul.activations import (
    LOG2_E,
    ONE,
    ZERO,
    ZEROS,
    Source,
    Target,
    add_times,
    fetch,
    one_of,
    products,
    put_4,
    times,
)
from warmslot.kernels.cuda.matmul.fragments import WARP_COPY_BYTES
from warmslot.kernels.cuda.rows import (
    HEADS_PER_BLOCK,
    add_squares,
    by_heads,
    norm_factor,
    sigmoid,
    sigmoids,
    silu,
    warp_sum,
)
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function, registers, shared_start
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.cuda.runtime.storage import Storage
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import LinearAttention

MAX_HEAD_SIZE = 128
WARP_COLUMNS = 16  # Lane 4 * g + t has the four columns of S from 4 * t on, in the rows 32 * j + 4 * g + i.
LANE_ROWS = MAX_HEAD_SIZE // 8
BUFFERS, BUFFER_BYTES = 8, 3 * WARP_COPY_BYTES  # each holds a token's query, key, values, decay and rate

MIXED_COUNT, CHUNK_COUNT, ROW_COUNT, FIRST_CHUNK = range(4)
CHUNK_FIELDS = 8

_LENGTH_EPS, _LN_2 = np.float32(1e-6), np.float32(math.log(2))
_SMALL, _MINUS_HALF, _THIRD = np.float32(1 / 32), np.float32(-1 / 2), np.float32(1 / 3)
_await_oldest = p.copy_waiter(BUFFERS - 2)


class Advance(NamedTuple):
    """Describes what a launch does to one state."""

    state: int
    position: int  # the position of the first token that is not replayed
    length: int
    drafts: int
    replayed: int
    drafted_by: int  # the state whose kept rows are replayed


class RecurrentMemory:
    """Holds the states' recurrent part, each laid out as its blob, the drafts' kept rows, and a step's table.

    The table has three counts, each chunk's fields, the chunk of each row of `mixed`, and where each row is kept, or
    -1. With drafts there is one more state, which serves to read a state that must first replay some.
    """

    def __init__(self, kv: KvShape, limits: EngineLimits, allocate: device.Allocate) -> None:
        self.shape, self.draft_tokens = kv.recurrent, limits.draft_tokens
        kept_rows, width = limits.sequences * limits.draft_tokens, -(-self.shape.input_floats // 4) * 4
        size = FIRST_CHUNK + limits.sequences * CHUNK_FIELDS + 2 * limits.batch_tokens + kept_rows
        self.table = allocate(size, dtype=torch.int32)
        self.states = allocate(limits.states + bool(kept_rows), kv.recurrent_bytes // 4, dtype=torch.float32)
        self.kept = allocate(self.shape.layers, kept_rows, width, dtype=torch.float32)

    def load(self, advances: Sequence[Advance]) -> None:
        fields: list[int] = []
        owners: list[int] = []
        places: list[int] = []
        for index, (state, position, length, drafts, replayed, drafted_by) in enumerate(advances):
            kept = drafted_by * self.draft_tokens
            fields += len(places), len(owners), position, state, replayed, kept, length - drafts, length
            owners += [index] * (replayed + length)
            places += [-1] * (length - drafts) + list(range(kept, kept + drafts))
        words = [len(owners), len(advances), len(places), *fields, *owners, *places]
        device.upload(self.table, np.array(words, np.int32))


class Layer(NamedTuple):
    """A row of `mixed` has the convolution's results, then four floats for each value head: its decay and its rate."""

    chunks: Ints
    states: Floats  # points to this layer's part of state 0
    state_stride: int
    kept: Floats  # this layer's rows of drafts
    kept_stride: int
    mixed: Floats
    mixed_stride: int
    channels: int
    earlier: int  # the number of inputs that the convolution keeps
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    is_mamba: int


class _Chunk(NamedTuple):
    """A chunk as a kernel sees it. Its tokens count from the first replayed one."""

    row: Any  # the row of the first token that is not replayed
    mixed_row: Any
    has_past: Any
    state: Any  # the offset of its state
    replayed: Any
    kept_row: Any
    certain: Any
    length: Any


@device_function
def _chunk(layer: Any, index: Any) -> Any:
    table, at = layer.chunks, FIRST_CHUNK + index * CHUNK_FIELDS
    row, mixed_row, position = p.load_int(table, at), p.load_int(table, at + 1), p.load_int(table, at + 2)
    state, replayed, kept_row = p.load_int(table, at + 3), p.load_int(table, at + 4), p.load_int(table, at + 5)
    certain, length = replayed + p.load_int(table, at + 6), replayed + p.load_int(table, at + 7)
    return _Chunk(row, mixed_row, position > 0, state * layer.state_stride, replayed, kept_row, certain, length)


@device_function
def _input(x: Any, layer: Any, chunk: Any, token: Any, column: Any, live: Any) -> Any:
    """Returns four of a token's inputs. Those of tokens before the first come from the state."""
    if token >= chunk.replayed:
        return fetch(x, chunk.row + token - chunk.replayed, column, live)
    if token >= 0:
        return p.load_4_floats(layer.kept, (chunk.kept_row + token) * layer.kept_stride + column, live)
    at = chunk.state + (layer.earlier + token) * layer.channels + column
    return p.load_4_floats(layer.states, at, live & chunk.has_past)


@device_function
def _one_input(x: Any, layer: Any, chunk: Any, token: Any, column: Any) -> Any:
    return one_of(_input(x, layer, chunk, token, column & -4, True), column)


@device_function
def _softplus(value: Any) -> Any:
    """Takes a series for small values, as the hardware's logarithm is too coarse for a head with a long memory."""
    t = p.exp2(p.mul(p.minimum(value, -value), LOG2_E))
    series = p.mul(t, p.fma(t, p.fma(t, _THIRD, _MINUS_HALF), ONE))
    return p.maximum(value, ZERO) + p.choose(t < _SMALL, series, p.mul(p.log2(ONE + t), _LN_2))


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def convolve(
    x: Source, layer: Layer, taps: Floats, bias: Floats, has_bias: int, decay: Floats, time_bias: Floats
) -> None:
    """A warp has one head of one row of `mixed`."""
    p.follow_previous_kernel()
    (row, part, _), lane = p.block_index(), p.thread_index() & 31
    head, chunks = part * HEADS_PER_BLOCK + p.warp_index(), p.load_int(layer.chunks, CHUNK_COUNT)
    value_head = head - 2 * layer.key_heads
    if row >= p.load_int(layer.chunks, MIXED_COUNT) or value_head >= layer.value_heads:
        return
    chunk = _chunk(layer, p.load_int(layer.chunks, FIRST_CHUNK + chunks * CHUNK_FIELDS + row))
    token = row - chunk.mixed_row
    column = min(head, 2 * layer.key_heads) * layer.key_size + max(value_head, 0) * layer.value_size + 4 * lane
    live, tap = 4 * lane < (layer.key_size if value_head < 0 else layer.value_size), 0
    sums = p.load_4_floats(bias, column, live & (has_bias != 0))
    while tap <= layer.earlier:
        w, y = p.load_4_floats(taps, tap * layer.channels + column, live), sums
        v = _input(x, layer, chunk, token - layer.earlier + tap, column, live)
        sums = p.fma(v[0], w[0], y[0]), p.fma(v[1], w[1], y[1]), p.fma(v[2], w[2], y[2]), p.fma(v[3], w[3], y[3])
        tap += 1
    four, at = silu(sums), row * layer.mixed_stride
    factor = p.inverse_root(warp_sum(add_squares(ZERO, four)) + _LENGTH_EPS)
    if head < layer.key_heads:
        factor = p.mul(factor, p.inverse_root(np.float32(layer.key_size)))
    p.store_4_floats(
        layer.mixed, at + column, times(four, factor if value_head < 0 and not layer.is_mamba else ONE), live
    )
    if value_head >= 0:
        b = layer.channels + layer.value_heads * layer.value_size + value_head
        a = _one_input(x, layer, chunk, token, b if layer.is_mamba else b + layer.value_heads)
        time = _softplus(a + p.load_float(time_bias, value_head, True))
        kept = p.exp2(p.mul(p.mul(p.load_float(decay, value_head, True), time), LOG2_E))
        gates = kept, time if layer.is_mamba else sigmoid(_one_input(x, layer, chunk, token, b)), ZERO, ZERO
        p.store_4_floats(layer.mixed, at + layer.channels + 4 * value_head, gates, lane == 0)


@device_function
def _keep_last_inputs(x: Any, layer: Any, chunk: Any, first: Any, warps: Any) -> None:
    """Stores the convolution's last inputs, the oldest first, because after a short chunk some of them only move."""
    while first < layer.channels:
        column, index = first + 4 * p.thread_index(), 0
        while index < layer.earlier:
            four = _input(x, layer, chunk, chunk.certain - layer.earlier + index, column, column < layer.channels)
            at = chunk.state + index * layer.channels + column
            p.store_4_floats(layer.states, at, four, column < layer.channels)
            index += 1
        first += 128 * warps


@device_function
def _copy_token(buffer: Any, layer: Any, row: Any, query: Any, last: Any, is_there: Any) -> None:
    lane, at = p.thread_index(), row * layer.mixed_stride
    if is_there:
        address, key, live = buffer + 16 * lane, query + layer.key_heads * layer.key_size, 4 * lane < layer.key_size
        p.copy_async(address, layer.mixed, at + query, live)
        p.copy_async(address + WARP_COPY_BYTES, layer.mixed, at + key, live)
        p.copy_async(address + 2 * WARP_COPY_BYTES, layer.mixed, at + last, lane <= 4)
    p.commit_copies()


@device_function
def _lane_rows(values: Any, address: Any) -> None:
    for j in range(0, LANE_ROWS, 4):
        four = p.shared_4_floats(address + 32 * j + 4 * (p.thread_index() & 28))
        for i in range(4):
            values[j + i] = four[i]


@device_function
def _times_memory(vector: Any, memory: Any) -> Any:
    sums = ZEROS
    for i in range(LANE_ROWS):
        sums = add_times(sums, memory[i], vector[i])
    a, b, c, d = sums
    for bit in range(2, 5):
        a, b = a + p.shuffle_xor(a, 1 << bit), b + p.shuffle_xor(b, 1 << bit)
        c, d = c + p.shuffle_xor(c, 1 << bit), d + p.shuffle_xor(d, 1 << bit)
    return a, b, c, d


@device_function
def _advance(memory: Any, buffer: Any, is_mamba: Any, skip: Any) -> Any:
    query, key, rest = registers(LANE_ROWS, ZERO), registers(LANE_ROWS, ZERO), buffer + 2 * WARP_COPY_BYTES
    _lane_rows(key, buffer + WARP_COPY_BYTES)
    _lane_rows(query, buffer)
    values, gates = p.shared_4_floats(rest + 16 * (p.thread_index() & 3)), p.shared_4_floats(rest + 4 * WARP_COLUMNS)
    for i in range(LANE_ROWS):
        memory[i] = times(memory[i], gates[0])
    change = times(values if is_mamba else add_times(values, _times_memory(key, memory), -ONE), gates[1])
    for i in range(LANE_ROWS):
        memory[i] = add_times(memory[i], change, key[i])
    result = _times_memory(query, memory)
    return add_times(result, values, skip) if is_mamba else result


@kernel(32, lockstep=True, shared_bytes=BUFFERS * BUFFER_BYTES)
def recur(x: Source, layer: Layer, key_head_of: Floats, skips: Floats, out: Floats) -> None:
    """The grid is slices of a value, value heads, and chunks. It also moves the convolution's inputs on."""
    p.follow_previous_kernel()
    (part, head, index), lane, shared = p.block_index(), p.thread_index(), shared_start()
    if index >= p.load_int(layer.chunks, CHUNK_COUNT):
        return
    chunk = _chunk(layer, index)
    row, length, has_past, state = chunk.mixed_row, chunk.length, chunk.has_past, chunk.state
    width, own = layer.value_heads * layer.value_size, part * WARP_COLUMNS + 4 * (lane & 3)
    at = state + layer.earlier * layer.channels + (head * layer.key_size + (lane & 28)) * layer.value_size + own
    memory, rows_left = registers(LANE_ROWS, ZEROS), layer.key_size - (lane & 28)
    for i in range(LANE_ROWS):
        below = 32 * (i >> 2) + (i & 3)
        memory[i] = p.load_4_floats(layer.states, at + below * layer.value_size, has_past & (below < rows_left))

    column = head * layer.value_size + own
    query = np.int64(p.load_float(key_head_of, head, True)) * layer.key_size + 4 * lane
    last = layer.channels + (lane < 4) * (column - width) + (lane == 4) * 4 * head
    for ahead in range(BUFFERS - 1):
        _copy_token(shared + ahead * BUFFER_BYTES, layer, row + ahead, query, last, ahead < length)
    parts = layer.value_size >> 4
    _keep_last_inputs(x, layer, chunk, 128 * (head * parts + part), layer.value_heads * parts)

    token, skip = 0, p.load_float(skips, head, layer.is_mamba)
    while token < length:
        _await_oldest()
        p.sync_block()
        ahead = token + BUFFERS - 1
        _copy_token(shared + (ahead & BUFFERS - 1) * BUFFER_BYTES, layer, row + ahead, query, last, ahead < length)
        result = _advance(memory, shared + (token & BUFFERS - 1) * BUFFER_BYTES, layer.is_mamba, skip)
        is_new, new_row = token >= chunk.replayed, chunk.row + token - chunk.replayed
        p.store_4_floats(out, new_row * width + column, result, is_new & (lane < 4))
        token += 1
        if token == chunk.certain:
            first = p.opaque(at)
            for i in range(LANE_ROWS):
                below = 32 * (i >> 2) + (i & 3)
                p.store_4_floats(layer.states, first + below * layer.value_size, memory[i], below < rows_left)


@device_function
def _keep_draft(x: Any, layer: Any, row: Any, part: Any) -> None:
    table = layer.chunks
    places = FIRST_CHUNK + p.load_int(table, CHUNK_COUNT) * CHUNK_FIELDS + p.load_int(table, MIXED_COUNT)
    if row >= p.load_int(table, ROW_COUNT):
        return
    place, first, width = p.load_int(table, places + row), 4 * part * p.block_size(), layer.kept_stride
    while place >= 0 and first < width:
        column = first + 4 * p.thread_index()
        p.store_4_floats(layer.kept, place * width + column, fetch(x, row, column, column < width), column < width)
        first += 4 * p.block_size() * ((layer.value_heads + HEADS_PER_BLOCK - 1) // HEADS_PER_BLOCK)


@kernel(32 * HEADS_PER_BLOCK, lockstep=True)
def gated_norm(
    x: Source, layer: Layer, heads: Floats, weight: Floats, eps: float, has_sigmoid: int, out: Target
) -> None:
    """Norms and gates the heads. It also keeps the drafts' rows, now that the earlier ones have been replayed."""
    p.follow_previous_kernel()
    (row, part, _), channel = p.block_index(), 4 * (p.thread_index() & 31)
    head = part * HEADS_PER_BLOCK + p.warp_index()
    column, live = head * layer.value_size + channel, (channel < layer.value_size) & (head < layer.value_heads)
    four = p.load_4_floats(heads, row * layer.value_heads * layer.value_size + column, live)
    gates = fetch(x, row, layer.channels + column, live)
    if not layer.is_mamba:
        factor = norm_factor(warp_sum(add_squares(ZERO, four)), layer.value_size, eps)
        four = products(times(four, factor), p.load_4_floats(weight, channel, live))
    put_4(out, row, column, products(four, sigmoids(gates) if has_sigmoid else silu(gates)), live)
    if layer.kept_stride:
        _keep_draft(x, layer, row, part)


KERNELS = convolve, recur, gated_norm


class Recurrence:
    """Holds the weights of one `LinearAttention` operation and launches its kernels."""

    def __init__(self, op: LinearAttention, storage: Storage, memory: RecurrentMemory) -> None:
        shape, states, kept, self._draft_tokens = memory.shape, memory.states, memory.kept, memory.draft_tokens
        if (size := max(shape.key_size, shape.value_size)) > MAX_HEAD_SIZE:
            raise ValueError(f"the GPU kernels take recurrent heads of at most {MAX_HEAD_SIZE} values, not {size}")
        norm, self._skips, bias = (
            None if each is None else storage.vector(each) for each in (op.norm, op.skip, op.bias)
        )
        self._storage = storage
        self._gating: dict[str, Any] = {"weight": norm, "eps": op.eps, "has_sigmoid": int(op.has_sigmoid_gate)}
        self._key_head_of = storage.vector(np.array(op.key_head_of, np.float32))
        vectors = {"taps": op.convolution.reshape(-1), "decay": op.decay, "time_bias": op.time_bias}
        self._vectors: dict[str, Any] = {name: storage.vector(values) for name, values in vectors.items()}
        self._vectors |= {"bias": bias, "has_bias": int(bias is not None)}
        mixed_stride, own = shape.channels + 4 * shape.value_heads, states.view(-1)[op.layer * shape.layer_floats :]
        sizes = shape.channels, shape.taps - 1, shape.key_heads, shape.key_size, shape.value_heads, shape.value_size
        drafts, draft_stride = (kept[op.layer], kept.shape[2]) if memory.draft_tokens else (None, 0)
        self._layer = Layer(
            memory.table, own, states.shape[1], drafts, draft_stride, None, mixed_stride, *sizes, int(shape.is_mamba)
        )
        storage.reserve("convolved", (storage.most_rows(op.x) + kept.shape[1]) * mixed_stride)
        storage.reserve("recalled", storage.most_rows(op.x) * op.out.width)

    def launch(self, count: int, chunks: int, x: Source, out: Target) -> None:
        self.advance(count, chunks, x)
        grid, heads = by_heads(count, self._layer.value_heads), self._storage.scratch["recalled"]
        gated_norm.launch(grid, x=x, layer=self._layer, heads=heads, out=out, **self._gating)

    def advance(self, count: int, chunks: int, x: Source) -> None:
        layer, heads = self._layer._replace(mixed=self._storage.scratch["convolved"]), self._storage.scratch["recalled"]
        grid = by_heads(count + chunks * self._draft_tokens, 2 * layer.key_heads + layer.value_heads)
        convolve.launch(grid, x=x, layer=layer, **self._vectors)
        slices = layer.value_size // WARP_COLUMNS, layer.value_heads, chunks
        recur.launch(slices, x=x, layer=layer, key_head_of=self._key_head_of, skips=self._skips, out=heads)
