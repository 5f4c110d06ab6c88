"""Compares quantised KV with its reference: what is written to pages and tails, and attention over them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np

from warmslot.kernels import kv_codec, ops
from warmslot.kernels.interface import EngineLimits, ModelRunner, SequenceChunk
from warmslot.kernels.kv_codec import Floats
from warmslot.kernels.kv_format import GROUP_TOKENS, KvFormat, is_grouped
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer, Op
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, RunnerPair, floats, require_close, require_equal
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops, read_pages

MOST_EXCESS_ERROR = 1.03
"""Bounds a packed group's error over the reference's. Balancing amplifies rounding, so their codes may differ."""


def _quantised_ops(
    heads: Heads, kv_format: KvFormat, rotates: bool = False
) -> tuple[list[Op], KvShape, Buffer, Buffer]:
    """Unless `rotates` is set, RoPE leaves keys as they are, so that no rounding of an angle can change a code."""
    op_list, kv, qkv, out = attention_ops(np.random.default_rng(0), heads)
    if not rotates and isinstance(angles := op_list[0], ops.RopeAngles):
        op_list[0] = replace(angles, frequencies=0 * angles.frequencies, gain=1.0)
    return op_list, replace(kv, format=kv_format), qkv, out


def _uneven(rng: np.random.Generator, tokens: int, width: int) -> Floats:
    """Returns floats whose tokens and channels differ in size and mean, so that a misplaced factor shows."""
    sizes = np.exp(floats(rng, tokens, 1, deviation=0.3) + floats(rng, width, deviation=0.3))
    return floats(rng, tokens, width) * sizes + floats(rng, width, deviation=0.3)


def _random_kv(rng: np.random.Generator, kv: KvShape, tokens: int) -> Floats:
    """Returns floats of (side, layer, head, token, channel)."""
    layers, (kv_heads, head_size) = len(kv.paged), kv.paged[0]
    return _uneven(rng, 2 * layers * kv_heads * tokens, head_size).reshape(2, layers, kv_heads, tokens, head_size)


def _blob(kv: KvShape, entries: Floats) -> kv_codec.Bytes:
    """Encodes whole groups of tokens, given as (side, layer, head, token, channel)."""
    blob = np.zeros((entries.shape[3], kv.token_bytes), np.uint8)
    for side, (kind, rows) in enumerate(zip(kv.format.types, kv_codec.sides(kv, blob), strict=True)):
        groups = entries[side].reshape(*entries.shape[1:3], -1, GROUP_TOKENS, entries.shape[-1])
        rows[:] = kv_codec.encode(kind, groups, not side).reshape(rows.shape)
    return blob


def _fill(runners: Sequence[ModelRunner], kv: KvShape, pages: Sequence[int], position: int) -> None:
    """Gives state 0 and the pages a random past. All else in the pages and in the tail is not finite."""
    rng, count = np.random.default_rng(1), -(-len(pages) // 2) * GROUP_TOKENS
    entries = _random_kv(rng, kv, count)
    blob, tail = _blob(kv, entries), kv.tail_ring
    for kind, rows in zip(kv.format.types, kv_codec.sides(kv, blob), strict=True):
        if is_grouped(kind):
            rows[:] = np.roll(rows, PAGE_TOKENS, 2)
        rows[:, :, position - position % PAGE_TOKENS * is_grouped(kind) :] = 0xFF
    for runner in runners:
        for page, rows in zip(pages, np.split(blob, count // PAGE_TOKENS), strict=False):
            runner.write_rows(page, 0, rows.tobytes())
        if kv.has_state:  # this tail differs from the pages, so a token that is read from the wrong place shows
            kept, longest = [at for each in tail.kept(position) for at in each], tail.state_pages() * PAGE_TOKENS - 1
            runner.write_state(0, longest, b"\xff" * kv.state_blob_bytes(longest))
            runner.write_state(0, position, _blob(tail.pages, entries[:, ::-1])[kept].tobytes())


def _decoded(kv: KvShape, blob: bytes, side: int) -> Floats:
    return kv_codec.decode(kv.format.types[side], kv_codec.sides(kv, blob)[side][1], kv.paged[1].head_size, not side)


def _compare_page(pair: RunnerPair, kv: KvShape, pages: Sequence[int], index: int, count: int) -> None:
    found, expected = (each.read_rows(pages[index], count) for each in pair)
    for side, kind in enumerate(kv.format.types):
        if not is_grouped(kind):
            require_close(_decoded(kv, found, side), _decoded(kv, expected, side), F16_TOLERANCE)
        elif (count < PAGE_TOKENS or index < 3) and kv_codec.sides(kv, found)[side][1].any():
            raise AssertionError(f"page {index} has no part of a group, but is not zeros")


def attention(backend: Backend, heads: Heads, kv_format: KvFormat, start: int, sizes: Sequence[int]) -> None:
    """Continues a sequence from `start` in steps of these sizes. The reference takes over each packed page."""
    rng, length = np.random.default_rng(0), start + sum(sizes)
    op_list, kv, qkv, out = _quantised_ops(heads, kv_format)
    pages = rng.permutation(pages_for(length)).tolist()
    with backend.references(op_list, EngineLimits(max(sizes), 1, length, len(pages), int(kv.has_state)), kv) as pair:
        _fill(pair, kv, pages, start)
        for size in sizes:
            values, end = _uneven(rng, size, qkv.width), start + size
            pair.tested.write(qkv, values)
            pair.tested.run([SequenceChunk([0] * size, start, pages)])
            found, borders = pair.tested.read(out, size), range(start // PAGE_TOKENS + 1, pages_for(end))
            for first, last in pairwise([start, *(index * PAGE_TOKENS for index in borders), end]):
                index, rows = first // PAGE_TOKENS, slice(first - start, last - start)
                pair.reference.write(qkv, values[rows])
                pair.reference.run([SequenceChunk([0] * (last - first), first, pages)])
                require_close(found[rows], pair.reference.read(out, last - first), 2 * F16_TOLERANCE)
                _compare_page(pair, kv, pages, index, count := last - index * PAGE_TOKENS)
                pair.reference.write_rows(pages[index], 0, pair.tested.read_rows(pages[index], count))
            start = end
        if kv.has_state:
            found_tail, expected_tail = (each.read_state(0, length) for each in pair)
            for side in range(2):
                tails = (_decoded(kv.tail_ring.pages, each, side) for each in (found_tail, expected_tail))
                require_close(next(tails), next(tails), F16_TOLERANCE)


def packing(backend: Backend, heads: Heads, kv_format: KvFormat) -> None:
    """Group 1 is packed from a given tail into pages 3 and 4. Its error may hardly exceed the reference's."""
    rng, (op_list, kv, qkv, _) = np.random.default_rng(0), _quantised_ops(heads, kv_format)
    tail, pages, ends = kv.tail_ring.pages, [4, 0, 3, 1, 2], (4 * PAGE_TOKENS - 1, 5 * PAGE_TOKENS - 1)
    blob = _blob(tail, _random_kv(rng, kv, 3 * GROUP_TOKENS))
    with backend.references(op_list[:2], EngineLimits(1, 1, 5 * PAGE_TOKENS, 5, 1), kv) as pair:
        for end in ends:
            for each in pair:
                each.write_state(0, end, blob[:end].tobytes())
            pair.run([SequenceChunk([0], end, pages)], {qkv: _uneven(rng, 1, qkv.width)})
            blob[end] = np.frombuffer(pair.reference.read_state(0, end + 1), np.uint8)[-tail.token_bytes :]
        packed = [b"".join(each.read_rows(page, PAGE_TOKENS) for page in pages[3:]) for each in pair]
    for side, kind in enumerate(kv.format.types):
        if is_grouped(kind):
            exact = _decoded(tail, blob[GROUP_TOKENS : 2 * GROUP_TOKENS].tobytes(), side)
            found, expected = (np.sqrt(np.mean((_decoded(kv, each, side) - exact) ** 2, (1, 2))) for each in packed)
            if not (found <= MOST_EXCESS_ERROR * expected).all():
                raise AssertionError(f"a group in {kind} is off by {found.max():.4g}, not by {expected.max():.4g}")


def moving_pages(backend: Backend, heads: Heads, kv_format: KvFormat) -> None:
    """A page that was written in two parts and copied keeps its bits, and shifted keys match the reference's."""
    rng, (op_list, kv, qkv, _) = np.random.default_rng(0), _quantised_ops(heads, kv_format, rotates=True)
    op_list += [replace(op, qkv=Buffer(qkv.width), layer=0) for op in op_list if isinstance(op, ops.RopeStore)]
    blob = _blob(kv, floats(rng, 2, len(kv.paged), heads.keys, GROUP_TOKENS, heads.size))[:PAGE_TOKENS]
    with backend.references(op_list, EngineLimits(1, 1, PAGE_TOKENS, 3, int(kv.has_state)), kv) as pair:
        for each in pair:
            each.write_rows(2, 0, blob[:5].tobytes())
            each.write_rows(2, 5, memoryview(blob[5:].tobytes()))
            each.copy_page(2, 0)
        require_equal(pair.tested.read_rows(0, PAGE_TOKENS), blob.tobytes(), "a page and its blob")
        require_equal(pair.tested.read_rows(0, 7), pair.reference.read_rows(0, 7), "the first rows of a page")
        if not kv.has_state:
            for each in pair:
                each.write_rows(1, 0, blob[:9].tobytes(), 1003)
            _compare_page(pair, kv, [1], 0, 9)


def is_exact(backend: Backend, heads: Heads, kv_format: KvFormat, start: int, *chunkings: Sequence[int]) -> None:
    """Checks that each way of cutting the tokens after `start` into steps gives the same results, pages and tail."""
    rng, (op_list, kv, qkv, out) = np.random.default_rng(0), _quantised_ops(heads, kv_format, rotates=True)
    values, outcomes = _uneven(rng, sum(chunkings[0]), qkv.width), set()
    length = start + len(values)
    limits = EngineLimits(max(map(max, chunkings)), 1, length, pages_for(length), int(kv.has_state))
    with closing(backend.build(op_list, kv, limits)) as tested:
        for sizes in chunkings:
            pages, rows = rng.permutation(limits.pages).tolist(), list[Floats]()
            _fill([tested], kv, pages, start)
            for size in sizes:
                tested.write(qkv, values[len(rows) :][:size])
                tested.run([SequenceChunk([0] * size, start + len(rows), pages)])
                rows += list(tested.read(out, size))
            if not np.isfinite(rows).all():
                raise AssertionError("attention's results are not finite")
            blobs = [(kv, blob) for blob in read_pages(tested, pages, length)]
            blobs += [(kv.tail_ring.pages, tested.read_state(0, length))] if kv.has_state else []
            written = (side[1].tobytes() for each in blobs for side in kv_codec.sides(*each))
            outcomes.add((np.array(rows).tobytes(), *written))
    require_equal(len(outcomes), 1, "the results or the KV of differently chunked sequences")
