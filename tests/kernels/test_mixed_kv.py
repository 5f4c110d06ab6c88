"""Layers of one model that differ in their KV heads, or share KV."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from tests.kernels.parts import floats
from warmslot.cache.blobs import are_rows_finite, is_state_finite
from warmslot.cache.shift.kv_shift import Stretch
from warmslot.cache.shift.quantised import QuantisedKvShift, Rope, Snapshot
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.drafted_kv import DraftedKv, row_parts
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_codec import KEYS, VALUES, layer_rows
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvHeads, KvShape
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.reference.comparisons import MIXED_FORMATS, MIXED_LAYERS, mixed_kv
from warmslot.kernels.reference.comparisons.backend import Backend
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.split import SplitPart, SplitRunner

SMALL, LARGE = KvHeads(2, 64), KvHeads(1, 128)
LENGTH, PAGES = 448, range(7)
BUILDS = {"cpu": partial(CpuRunner, threads=2), "reference": lambda op_list, kv, limits: ReferenceRunner(op_list, kv)}


@pytest.mark.parametrize("kv_format", MIXED_FORMATS, ids=str)
@pytest.mark.parametrize("backend", BUILDS)
def test_mixed_and_shared_layers_give_the_bits_of_single_ones(backend, kv_format):
    mixed_kv.matches_single_layers(Backend(BUILDS[backend], "cpu"), MIXED_LAYERS, kv_format, [70, 1, 330, 2, 1])


def test_a_blob_holds_the_layers_in_order_and_only_neighbours_are_grouped():
    kv = KvShape((SMALL, SMALL, KvHeads(3, 16), SMALL))
    assert [(group.first_layer, group.layers, group.offset) for group in kv.groups] == [
        (0, 2, 0),
        (2, 1, 1024),
        (3, 1, 1216),
    ]
    blob = np.arange(kv.token_bytes, dtype="<u2").view(np.uint8).reshape(2, -1)
    parts = [layer_rows(kv, blob, layer, side)[:, 1].ravel() for layer in range(4) for side in (KEYS, VALUES)]
    assert np.concatenate(parts).tobytes() == blob[1].tobytes()


class Layers:
    """Layers that only store KV, so a token's KV depends on nothing but its input and its position."""

    def __init__(self, kv, seeds):
        self.kv, self.ops, self.inputs = kv, [], {}
        places = [(layer, False) for layer in range(len(kv.paged))] + [(n, True) for n in range(len(kv.sliding))]
        for (layer, sliding), seed in zip(places, seeds, strict=True):
            rng, (kv_heads, head_size) = np.random.default_rng(seed), kv.heads(layer, sliding)
            qkv, angles = ops.Buffer(3 * kv_heads * head_size), ops.Buffer(head_size - 16 * (seed % 2))
            self.inputs[qkv] = floats(rng, LENGTH, qkv.width)
            self.ops.append(ops.RopeAngles(rng.random(angles.width // 2, np.float32), 1.0, angles))
            self.ops.append(ops.RopeStore(qkv, angles, layer, kv_heads, sliding=sliding))

    def computed(self, tokens):
        runner = CpuRunner(self.ops, self.kv, EngineLimits(LENGTH, 1, LENGTH, len(PAGES), 2), 1)
        for qkv, values in self.inputs.items():
            runner.write(qkv, values[tokens])
        runner.run([SequenceChunk([0] * len(tokens), 0, PAGES)])
        return closing(runner)


def test_a_split_runner_has_the_blobs_of_the_whole():
    def shape(paged, sliding):
        return KvShape(paged, sliding, 30, format=KvFormat.of("q8_0", "q4_0", 64))

    whole = Layers(shape((SMALL, LARGE, LARGE, SMALL), (LARGE, SMALL)), range(6))
    first, second = (
        Layers(shape((SMALL, LARGE), (LARGE,)), [0, 1, 4]),
        Layers(shape((LARGE, SMALL), (SMALL,)), [2, 3, 5]),
    )
    with whole.computed(range(200)) as runner, first.computed(range(200)) as a, second.computed(range(200)) as b:
        split = SplitRunner(SplitPart(a, first.kv), ops.Buffer(16), SplitPart(b, second.kv))
        rows, state = runner.read_rows(1, 50), runner.read_state(0, 200)
        assert (split.read_rows(1, 50), split.read_state(0, 200)) == (rows, state)
        split.write_rows(6, 0, rows)
        split.write_state(1, 200, state)
        assert (split.read_rows(6, 50), split.read_state(1, 200)) == (rows, state)


class Pages:
    """The part of a region that a shift writes to."""

    def __init__(self, kv):
        self.data, self.length, self._kv = b"", 0, kv

    def blob(self, index):
        return self.data[index * self._kv.page_bytes :][: self._kv.page_bytes]

    def write(self, blob):
        self.data = self.data[: self.length * self._kv.token_bytes] + blob


@pytest.mark.parametrize("kv_format", [KvFormat.of("q8_0", "q8_0", 64), KvFormat.of("kvarn8", "kvarn8")], ids=str)
def test_a_shift_on_the_host_rotates_each_layer_by_its_own_frequencies(kv_format):
    layers, kept = Layers(KvShape((SMALL, SMALL, LARGE), format=kv_format), range(3)), range(64, LENGTH)

    def snapshot(tail, page_at, length):
        (result := Snapshot(layers.kv, tail, length)).fetch(range(length), page_at, length)
        return result

    def computed(tokens):
        with layers.computed(tokens) as runner:
            return snapshot(runner.read_state(0, len(tokens)), lambda page: runner.read_rows(page, 64), len(tokens))

    rope, pages = Rope(ops.key_frequencies(layers.ops, 3)), Pages(layers.kv)
    shift = QuantisedKvShift(computed(range(LENGTH)), [Stretch(kept.start, 0, len(kept))], rope, range(len(kept)))
    shift.begin(b"")
    while shift.position < shift.end:
        shift.advance(pages)
    found, expected = snapshot(shift.tail, pages.blob, len(kept)), computed(kept)
    for side in KEYS, VALUES:
        for ours, theirs in zip(*(each.floats(side, range(len(kept))) for each in (found, expected)), strict=True):
            assert np.abs(ours - theirs).max() < 0.08


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_float_that_is_not_finite_is_found_in_any_layer(kind):
    kv = KvShape((SMALL, LARGE, SMALL), (LARGE, SMALL), 9, format=KvFormat.of(kind, kind))
    drafted, window = DraftedKv.of(KvShape((LARGE, SMALL)), kv, 0), kv.window_ring.pages
    assert [part.kv for part in row_parts(drafted, bytes(drafted.token_bytes))] == [KvShape((LARGE, SMALL)), kv]
    assert are_rows_finite(drafted, bytes(drafted.page_bytes)) and is_state_finite(
        kv, bytes(8 * window.token_bytes), 20
    )
    for layer in range(3):
        blob = np.zeros((PAGE_TOKENS, kv.token_bytes), np.uint8)
        layer_rows(kv, blob, layer, VALUES)[-1, 5, :2] = 0xFF
        beside_target = np.pad(blob, [(0, 0), (drafted.target.token_bytes, 0)])
        assert not are_rows_finite(kv, blob.tobytes()) and not are_rows_finite(drafted, beside_target.tobytes())
    assert not is_state_finite(kv, bytes(8 * window.token_bytes - 2) + b"\xff\xff", 20)
