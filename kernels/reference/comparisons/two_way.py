"""Compares two-way attention over an image with its reference, and with itself in other steps."""

from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_codec import Floats
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, require_close, require_equal
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops, read_pages

_TEXT_TOKENS = 3  # after the image


def attention(backend: Backend, heads: Heads, kv_format: KvFormat, start: int, end: int) -> None:
    """The tokens from `start` to `end` are an image. A second operation on the same KV must stay causal.

    The KV before the image is the reference's. No token may read a KVarN group that is packed after that.
    """
    rng, length = np.random.default_rng(0), end + _TEXT_TOKENS
    (angles, store, attend), kv, qkv, causal = attention_ops(rng, heads)
    assert isinstance(angles, ops.RopeAngles) and isinstance(attend, ops.Attention)
    still = replace(angles, frequencies=0 * angles.frequencies, gain=1.0)  # so that no rounding changes a code
    op_list = [still, store, attend, replace(attend, out=(out := ops.Buffer(causal.width)), is_two_way=True)]
    kv, values = replace(kv, format=kv_format), floats(rng, length, qkv.width)
    other_page, *pages = rng.permutation(pages_for(length) + 1).tolist()

    def chunk(first: int, stop: int) -> SequenceChunk:
        return SequenceChunk([0] * (stop - first), first, pages, two_way_end=end * (start <= first < end))

    with backend.references(op_list, EngineLimits(length, 2, length, len(pages) + 1, 2 * kv.has_state), kv) as pair:

        def results(*batch: SequenceChunk) -> Floats:
            """Returns the rows of the last chunk."""
            rows = np.concatenate([values[each.position : each.end] for each in batch])
            pair.tested.write(qkv, rows)
            pair.tested.run(batch)
            return pair.tested.read(out, len(rows))[-len(batch[-1].tokens) :]

        pair.reference.write(qkv, values[:start])
        pair.reference.run([chunk(0, start)])
        for page, blob in zip(pages, read_pages(pair.reference, pages, start), strict=False):
            pair.tested.write_rows(page, 0, blob)
        if kv.has_state:
            pair.tested.write_state(0, start, state := pair.reference.read_state(0, start))
        pair.run([chunk(start, length)], {qkv: values[start:]})
        for buffer in causal, out:
            whole, expected = (each.read(buffer, length - start) for each in pair)
            require_close(whole, expected, 2 * F16_TOLERANCE)

        if kv.has_state:
            pair.tested.write_state(0, start, state)
        beside = SequenceChunk([0], 0, [other_page], state=int(kv.has_state))
        apart = results(beside, chunk(start, end)), results(chunk(end, length))
        require_equal(np.concatenate(apart).tobytes(), whole.tobytes(), "an image's results alone and in a batch")
        for first in () if kv.has_state else ((start + end) // 2, end - 2, end - 1):
            rest = results(chunk(first, end)).tobytes()
            require_equal(rest, whole[first - start : end - start].tobytes(), "a whole image's results and its rest's")
