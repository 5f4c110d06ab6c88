"""Layers that keep a state: against their references, and with the same bits however the state came about."""

import weakref
from contextlib import closing
from mmap import PAGESIZE

import numpy as np
import pytest

from tests.kernels.parts import floats
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import MIN_SHARED_COPY_BYTES, CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.reference.comparisons.operations import random_state
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.sampler_io import SamplerInput

SHAPES = {
    "wide": KvShape.uniform(0, 1, 256, 2, 70, RecurrentShape(2, 1, 128, 2, 128, 4)),
    "odd": KvShape.uniform(1, 2, 48, 2, 300, RecurrentShape(2, 2, 32, 3, 48, 2)),
    "sliding": KvShape.uniform(1, 1, 16, 2, 1),
    "recurrent": KvShape.uniform(1, 1, 16, recurrent=RecurrentShape(2, 1, 16, 1, 16, 1)),
}
LENGTH = 700


class Layers:
    """Some layers of a shape, and their inputs for a sequence of `LENGTH` tokens."""

    def __init__(self, kv):
        rng, shape, self.kv = np.random.default_rng(0), kv.recurrent, kv
        self.ops, sources, self.outputs = [], [], []
        if shape.layers:
            heads, width = shape.value_heads, shape.value_heads * shape.value_size
            x, out = ops.Buffer(shape.channels + width + 2 * heads), ops.Buffer(width)
            vectors = floats(rng, shape.taps, shape.channels), -rng.random(heads, np.float32) / 8, floats(rng, heads)
            key_heads = tuple(head % shape.key_heads for head in range(heads))
            self.ops.append(ops.LinearAttention(x, 1, *vectors, floats(rng, shape.value_size), 1e-6, key_heads, out))
            sources.append(x)
            self.outputs.append(out)
        if kv.sliding:
            (kv_heads, head_size), angles = kv.sliding[0], ops.Buffer(12)
            heads = 3 * kv_heads
            qkv, out = ops.Buffer((heads + 2 * kv_heads) * head_size), ops.Buffer(heads * head_size)
            self.ops.append(ops.RopeAngles(rng.random(6, np.float32), 1.0, angles))
            stored = ops.Buffer(qkv.width), qkv
            self.ops += [ops.RopeStore(each, angles, layer, heads, sliding=True) for layer, each in enumerate(stored)]
            self.ops.append(ops.Attention(qkv, 1, heads, out, kv.window, True, 2 * floats(rng, heads)))
            sources += stored
            self.outputs.append(out)
        self.inputs = {buffer: floats(rng, LENGTH, buffer.width) for buffer in sources}

    def on_cpu(self, batch_tokens=LENGTH, threads=1):
        limits = EngineLimits(batch_tokens, 3, LENGTH, 11, states=4, draft_tokens=20)
        return closing(CpuRunner(self.ops, self.kv, limits, threads))

    def run(self, runner, *parts):
        """Each part is (state, start, end). Returns the rows of each."""
        rows = np.concatenate([np.arange(start, end) for _, start, end in parts])
        for buffer, values in self.inputs.items():
            runner.write(buffer, values[rows])
        runner.run([SequenceChunk([0] * (end - start), start, range(11), state=state) for state, start, end in parts])
        results = np.concatenate([runner.read(out, len(rows)) for out in self.outputs], 1)
        return np.split(results, np.cumsum([end - start for _, start, end in parts])[:-1])

    def cold(self):
        with self.on_cpu() as runner:
            return self.run(runner, (0, 0, LENGTH))[0]


@pytest.fixture(params=SHAPES, scope="module")
def layers(request):
    return Layers(SHAPES[request.param])


def test_states_move_between_the_cpu_and_its_reference(layers):
    kv, reference = layers.kv, ReferenceRunner(layers.ops, layers.kv)
    with layers.on_cpu(threads=3) as cpu:
        for start, end in (0, 2), (2, 3), (3, 330), (330, 331), (331, 400):
            [expected], [found] = (layers.run(runner, (1, start, end)) for runner in (reference, cpu))
            np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)
            ours, theirs = cpu.read_state(1, end), reference.read_state(1, end)
            for kind, part in ("<f4", slice(kv.recurrent_bytes)), ("<f2", slice(kv.recurrent_bytes, None)):
                np.testing.assert_allclose(*(np.frombuffer(each[part], kind) for each in (ours, theirs)), 1e-3, 1e-5)
            cpu.write_state(1, end, theirs)
            reference.write_state(1, end, ours)


@pytest.mark.parametrize("threads", [1, 2, 5], ids="{}threads".format)
def test_rows_ignore_chunks_neighbours_threads_and_what_a_state_held(layers, threads):
    rng, expected = np.random.default_rng(threads), layers.cold()
    with layers.on_cpu(3 * 70, threads) as runner:
        for state in range(4):
            for position in range(0, LENGTH, 23):  # NaN all round the rings
                runner.write_state(state, position, b"\xff" * layers.kv.state_blob_bytes(position))
        done = {3: 0, 0: 0, 2: 0}
        while live := [state for state in rng.permutation(list(done)).tolist() if done[state] < LENGTH]:
            parts = [(s, done[s], min(LENGTH, done[s] + int(rng.choice([1, 1, 1, 2, 3, 17, 70])))) for s in live]
            for (state, start, end), rows in zip(parts, layers.run(runner, *parts), strict=True):
                assert rows.tobytes() == expected[start:end].tobytes()
                done[state] = end


def test_chunks_may_continue_each_other_within_a_step(layers):
    with layers.on_cpu(threads=2) as runner:
        rows = np.concatenate(layers.run(runner, (2, 0, 1), (2, 1, 40), (2, 40, 41)))
    assert rows.tobytes() == layers.cold()[:41].tobytes()


@pytest.mark.parametrize("position", [1, 63, 64, 69, 70, 71, 300, 513, 640])
def test_a_copied_or_moved_state_goes_on_with_the_same_bits(layers, position):
    with layers.on_cpu() as runner, layers.on_cpu(batch_tokens=50) as other:
        layers.run(runner, (1, 0, position))
        runner.copy_state(1, 3, position)
        other.write_state(2, position, memoryview(blob := runner.read_state(1, position)))
        [expected] = layers.run(runner, (1, position, position + 50))
        assert runner.read_state(3, position) == other.read_state(2, position) == blob
        for target, state in (runner, 3), (other, 2):
            assert layers.run(target, (state, position, position + 50))[0].tobytes() == expected.tobytes()


@pytest.mark.parametrize("threads", [1, 3], ids="{}threads".format)
def test_rejected_drafts_leave_no_trace(layers, threads):
    rng, expected, done = np.random.default_rng(threads), layers.cold(), [0, 0]
    with layers.on_cpu(threads=threads) as runner, layers.on_cpu() as plain:
        while max(done) < LENGTH - 70:
            batch, sources, ends = [], [], []
            for state, start in enumerate(done):
                certain, drafts = int(rng.choice([1, 1, 1, 2, 40])), int(rng.choice([0, 1, 3, 20]))
                ends.append(end := start + certain + int(rng.integers(drafts + 1)))
                sources.append([*range(start, end), *rng.integers(LENGTH, size=start + certain + drafts - end)])
                batch.append(
                    SequenceChunk(
                        [0] * (certain + drafts),
                        start,
                        range(11),
                        SamplerInput(),
                        state,
                        checks=[SamplerInput()] * drafts,
                    )
                )
            for buffer, values in layers.inputs.items():
                runner.write(buffer, values[np.concatenate(sources)])
            runner.run(batch)
            rows = np.concatenate([runner.read(out, sum(map(len, sources))) for out in layers.outputs], 1)
            for own, start, end in zip(np.split(rows, [len(sources[0])]), done, ends, strict=True):
                assert own[: end - start].tobytes() == expected[start:end].tobytes()
            runner.read_state(0, done[0] + len(sources[0]))  # which must not accept them all
            runner.copy_state(0, 3, ends[0])
            layers.run(plain, (0, done[0], ends[0]))
            assert runner.read_state(3, ends[0]) == runner.read_state(0, ends[0]) == plain.read_state(0, ends[0])
            done = ends


def test_unknown_states_and_blobs_of_another_size_are_refused(layers):
    with layers.on_cpu() as runner:
        with pytest.raises(ValueError, match="no state 4"):
            layers.run(runner, (4, 0, 1))
        with pytest.raises(ValueError, match="takes 0 drafts"):
            runner.run([SequenceChunk([0, 0], 0, [0], SamplerInput(), 3, checks=[SamplerInput()])])
        with pytest.raises(ValueError, match="no state -1"):
            runner.copy_state(0, -1, 0)
        with pytest.raises(ValueError, match="after 5 tokens"):
            runner.write_state(0, 5, bytes(layers.kv.state_blob_bytes(5) + 2))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_state_that_the_threads_copy_together_is_whole(threads):
    layers = Layers(KvShape.uniform(1, 2, 48, 2, 300, RecurrentShape(3, 1, 112, 3, 112, 4)))
    recurrent_bytes = 4 * 3 * layers.kv.recurrent.layer_floats
    assert recurrent_bytes > MIN_SHARED_COPY_BYTES and recurrent_bytes % PAGESIZE
    first, second = (random_state(np.random.default_rng(seed), layers.kv, 400) for seed in range(2))
    with layers.on_cpu(threads=threads) as runner:
        runner.write_state(0, 400, first)
        runner.write_state(2, 400, second)
        runner.copy_state(0, 1, 400)
        assert [runner.read_state(state, 400) for state in range(3)] == [first, first, second]


def test_a_closed_runner_is_freed_at_once():
    with Layers(SHAPES["wide"]).on_cpu() as runner:
        runner.copy_state(0, 1, 0)
    reference = weakref.ref(runner)
    del runner
    assert reference() is None
