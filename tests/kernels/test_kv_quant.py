"""Each format of KV: against its reference, and with the same bits however a sequence came about."""

from contextlib import closing

import numpy as np
import pytest

from tests.kernels.parts import floats
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_codec import decode, sides
from warmslot.kernels.kv_format import KvFormat, is_grouped
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.sampler_io import SamplerInput

LENGTH, PAGES = 704, 11
CASES = {  # the format, the head size, the heads for each KV head, and the window
    "blocks": (KvFormat.of("q8_0", "q4_0"), 96, 3, 0),
    "groups": (KvFormat.of("kvarn4", "kvarn4"), 64, 3, 0),
    "odd-groups": (KvFormat.of("kvarn3", "kvarn5", 256, "bf16"), 80, 2, 410),
    "more-blocks": (KvFormat.of("q4_0", "q8_0", 64), 32, 7, 150),
    "more-floats": (KvFormat.of("bf16", "f16"), 48, 1, 0),
    "more-wide": (KvFormat.of("kvarn7", "kvarn2"), 256, 4, 0),
    "more-grouped-keys": (KvFormat.of("kvarn8", "q4_0"), 128, 1, 300),
    "more-grouped-values": (KvFormat.of("f16", "kvarn6", 0, "bf16"), 160, 2, 0),
}
"""The other instruction sets are spared those named "more"."""


class Layer:
    """The second of two, with sinks, and inputs whose tokens and channels differ in size."""

    def __init__(self, kv_format, head_size, group, window):
        rng, heads, self.kv = np.random.default_rng(0), 2 * group, KvShape.uniform(2, 2, head_size, format=kv_format)
        self.qkv, self.out, angles = ops.Buffer((heads + 4) * head_size), ops.Buffer(heads * head_size), ops.Buffer(24)
        self.ops = [
            ops.RopeAngles(rng.random(12, np.float32), 1.0, angles),
            ops.RopeStore(self.qkv, angles, 1, heads),
            ops.Attention(self.qkv, 1, heads, self.out, window, sinks=floats(rng, heads)),
        ]
        sizes = np.exp((floats(rng, LENGTH, 1) + floats(rng, self.qkv.width)) / 3)
        self.inputs = floats(rng, LENGTH, self.qkv.width) * sizes + floats(rng, self.qkv.width) / 2

    def on_cpu(self, threads=1):
        return closing(CpuRunner(self.ops, self.kv, EngineLimits(LENGTH, 2, LENGTH, 2 * PAGES, 3, 20), threads))

    def run(self, runner, start, end, state=0):
        runner.write(self.qkv, self.inputs[start:end])
        runner.run([SequenceChunk([0] * (end - start), start, range(PAGES), state=state)])
        return runner.read(self.out, end - start)

    def move(self, source, target, position):
        for page in range(pages_for(position)):
            target.write_rows(page, 0, source.read_rows(page, min(PAGE_TOKENS, position - page * PAGE_TOKENS)))
        target.write_state(0, position, source.read_state(0, position))

    def stored(self, runner, side):
        """What the finished pages decode to."""
        kind, blob = self.kv.format.types[side], b"".join(runner.read_rows(page, 64) for page in range(PAGES))
        rows = sides(self.kv, blob)[side][1]
        if is_grouped(kind):
            assert not rows[:, : 3 * PAGE_TOKENS].any()
            rows = rows[:, 3 * PAGE_TOKENS :].reshape(2, -1, 128, rows.shape[-1])
        return decode(kind, rows, self.kv.paged[1].head_size, side == 0)


@pytest.fixture(params=CASES, scope="module")
def layer(request):
    return Layer(*CASES[request.param])


def test_pages_and_attention_match_the_reference(layer):
    reference, reader = (ReferenceRunner(layer.ops, layer.kv) for _ in range(2))
    with layer.on_cpu(threads=3) as cpu:
        layer.run(reference, 0, LENGTH)
        for start, end in (0, 1), (1, 130), (130, 131), (131, 510), (510, 515), (515, 700), (700, 701), (701, LENGTH):
            if end - start < 10:  # on the same pages, in which no code can have rounded the other way
                layer.move(cpu, reader, start)
            found = layer.run(cpu, start, end)
            if end - start < 10:
                np.testing.assert_allclose(found, layer.run(reader, start, end), rtol=2e-3, atol=2e-3)
        for side in range(2):
            ours, theirs = layer.stored(cpu, side), layer.stored(reference, side)
            assert np.isclose(ours, theirs, rtol=2e-3, atol=8e-3).mean() > 0.998


def test_rows_keep_every_bit_of_a_blob(layer):
    rng, size = np.random.default_rng(0), layer.kv.token_bytes
    reference = ReferenceRunner(layer.ops, layer.kv)
    with layer.on_cpu() as cpu:
        for page, offset, count in (0, 0, 64), (2, 0, 64), (1, 0, 64), (1, 63, 1), (1, 5, 37), (1, 9, 0):
            blob = rng.bytes(count * size)
            for runner in cpu, reference:
                runner.write_rows(page, offset, blob)
                runner.copy_page(page, 3)
        for page, count in (1, 17), (3, 64), (0, 64), (2, 64):
            assert cpu.read_rows(page, count) == reference.read_rows(page, count)


@pytest.mark.parametrize("threads", [1, 2, 5], ids="{}threads".format)
def test_bits_ignore_chunks_neighbours_drafts_and_stale_bytes(layer, threads):
    rng, kv = np.random.default_rng(threads), layer.kv
    with layer.on_cpu() as cold, layer.on_cpu(threads) as runner:
        expected, done = layer.run(cold, 0, LENGTH), [0, 0]
        pages = rng.permutation(2 * PAGES).reshape(2, PAGES).tolist()
        for page in range(2 * PAGES):
            runner.write_rows(page, 0, b"\xff" * kv.page_bytes)
        for state in range(3):
            runner.write_state(state, 639, b"\xff" * kv.state_blob_bytes(639))
        while live := [state for state in rng.permutation(2).tolist() if done[state] < LENGTH]:
            batch, sources, ends = [], [], []
            for state in live:
                start = done[state]
                certain = min(LENGTH - start, int(rng.choice([1, 1, 1, 2, 17, 140])))
                drafts = min(LENGTH - start - certain, int(rng.choice([0, 0, 3, 20])))
                ends.append(end := start + certain + int(rng.integers(drafts + 1)))
                sources.append([*range(start, end), *rng.integers(LENGTH, size=start + certain + drafts - end)])
                batch.append(
                    SequenceChunk(
                        [0] * len(sources[-1]),
                        start,
                        pages[state],
                        SamplerInput(),
                        state,
                        checks=[SamplerInput()] * drafts,
                    )
                )
            runner.write(layer.qkv, layer.inputs[np.concatenate(sources)])
            runner.run(batch)
            rows = np.split(runner.read(layer.out, sum(map(len, sources))), [len(sources[0])])
            for state, own, end in zip(live, rows, ends, strict=False):
                assert own[: end - done[state]].tobytes() == expected[done[state] : end].tobytes()
                done[state] = end
        for index, page in enumerate(pages[1]):
            for ours, theirs in zip(
                sides(kv, runner.read_rows(page, 64)), sides(kv, cold.read_rows(index, 64)), strict=True
            ):
                assert ours[1].tobytes() == theirs[1].tobytes()


@pytest.mark.parametrize("position", [100, 319, 384, 450])
def test_a_copied_or_moved_sequence_goes_on_with_the_same_bits(layer, position):
    with layer.on_cpu() as runner, layer.on_cpu() as other:
        layer.run(runner, 0, position)
        runner.copy_state(0, 2, position)
        layer.move(runner, other, position)
        expected = layer.run(runner, position, LENGTH).tobytes()
        assert layer.run(other, position, LENGTH).tobytes() == expected
        assert layer.run(runner, position, LENGTH, state=2).tobytes() == expected


@pytest.mark.parametrize("types", [("q8_0", "q4_0"), ("bf16", "f16"), ("f16", "q4_0")], ids="more-{0[0]}".format)
def test_shifted_keys_match_the_reference(types):
    layer = Layer(KvFormat.of(*types), 64, 1, 0)
    reference = ReferenceRunner(layer.ops, layer.kv)
    with layer.on_cpu() as cpu:
        layer.run(cpu, 0, 40)
        blob = cpu.read_rows(0, 40)
        for runner in cpu, reference:
            runner.write_rows(0, 0, blob)
            runner.write_rows(1, 9, blob, shift=73)
        for side in range(2):
            np.testing.assert_allclose(layer.stored(cpu, side), layer.stored(reference, side), rtol=2e-3, atol=1e-3)
