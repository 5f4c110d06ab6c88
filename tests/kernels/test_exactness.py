"""A token's logits depend on the tokens before it, and on nothing else."""

from contextlib import closing

import numpy as np
import pytest

from tests.kernels.parts import random_model
from tests.logits import any_draw, logits_of
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.models.architecture import build_ops, kv_shape

LENGTH, SEQUENCES, PAGES_EACH = 600, 3, 10


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("q8_0", {"heads": 9, "kv_heads": 3, "head_size": 64}),
        ("q4_0", {"heads": 8, "kv_heads": 1, "window": 270}),
        ("q4_k", {"heads": 4, "kv_heads": 2, "head_size": 64}),
        ("f16", {"heads": 2, "kv_heads": 2, "head_size": 80, "window": 5}),
    ],
)
@pytest.mark.parametrize("threads", [1, 2, 5], ids="{}threads".format)
def test_logits_ignore_chunks_neighbours_pages_and_threads(kind, shape, threads):
    rng, weights = np.random.default_rng(threads), random_model(kind, **shape)
    *ops, sample = build_ops(weights)
    draw, limits = any_draw(8), EngineLimits(SEQUENCES * 300, SEQUENCES, LENGTH, SEQUENCES * PAGES_EACH, 0, 20)
    with closing(CpuRunner(ops, kv_shape(weights.spec), limits, threads)) as runner:
        for _ in range(2):  # the second round finds the first one's KV in its pages
            texts = rng.integers(weights.spec.vocab_size, size=(SEQUENCES, LENGTH)).tolist()
            expected = [logits_of(weights, text) for text in texts]
            pages, done = rng.permutation(limits.pages).reshape(SEQUENCES, -1).tolist(), [0] * SEQUENCES
            while live := [i for i in rng.permutation(SEQUENCES) if done[i] < LENGTH]:
                chunks = [texts[i][done[i] : done[i] + rng.choice([1, 1, 2, 7, 21, 33, 64, 300])] for i in live]
                checks = [[draw] * (len(chunk) - 1 if len(chunk) <= 21 else 0) for chunk in chunks]
                parts = list(zip(live, chunks, checks, strict=True))
                runner.run([SequenceChunk(chunk, done[i], pages[i], draw, checks=own) for i, chunk, own in parts])
                logits = runner.read(sample.logits, len(live) + sum(map(len, checks)))
                for i, chunk, own in parts:
                    done[i] += len(chunk)
                    found, logits = np.split(logits, [len(own) + 1])
                    assert found.tobytes() == expected[i][done[i] - len(found) : done[i]].tobytes()


def test_a_whole_model_matches_its_reference():
    weights, tokens = random_model("f32", window=20), list(range(70))
    ops = build_ops(weights)
    reference = ReferenceRunner(ops, kv_shape(weights.spec))
    [drawn] = reference.run([SequenceChunk(tokens, 0, [3, 1], any_draw(weights.spec.vocab_size))])
    logits = logits_of(weights, tokens)[-1]
    np.testing.assert_allclose(logits, reference.read(ops[-1].logits, 1)[0], atol=5e-3)
    assert drawn.token == logits.argmax()
