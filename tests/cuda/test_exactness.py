"""A token's KV and logits depend on the tokens before it, and on nothing else."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.gpu_models import driving, llama, random_prompt, random_weights
from tests.cuda.parts import CUDA
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime import step_inputs
from warmslot.kernels.cuda.runtime.compiler import SIMULATED
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.reference.comparisons import decoder
from warmslot.kernels.reference.comparisons.backend import floats, require_close
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops
from warmslot.kernels.reference.runner import ReferenceRunner


def test_quick_fused_decoder_matches_its_reference():
    decoder.matches_reference(CUDA, Shape("q8_0", Heads(2, 1, 32, window=2), 64, 96), 3)


def test_logits_ignore_chunks_neighbours_pages_and_tiles():
    """Alone, the text meets the largest matmul tile and prefill attention. In a batch, it meets the others."""
    decoder.is_exact(CUDA, Shape("q4_0", Heads(2, 1, 16), 32, 32, layers=1), [65, 1], [(1, 2), (59, 0), (6, 1)])


@pytest.mark.skipif(SIMULATED, reason="too slow in the simulator")
@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_0"])
@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(8, 1, 128, 270), Heads(2, 2, 256, 5)], ids=str)
def test_long_texts(kind, heads):
    decoder.is_exact(CUDA, Shape(kind, heads, 1056, 2080), [1100, 1], [(1, 1), (7, 3), (33, 1), (300, 2), (64, 0)])


@pytest.mark.parametrize("window", [0, 300])
def test_splits_merge_alike_in_one_block_and_from_partials(window, monkeypatch):
    """Five tokens cross the border of a split, behind two more splits of KV and ahead of rows that are not finite."""
    rng, start = np.random.default_rng(0), 2 * step_inputs.SPLIT_TOKENS + 254
    op_list, kv, qkv, out = attention_ops(rng, Heads(2, 1, 16, window))
    pages, values = rng.permutation(13).tolist(), floats(rng, 5, qkv.width)
    blobs = floats(rng, len(pages), PAGE_TOKENS * kv.token_bytes // 2).astype(np.float16)
    blobs[-1] = np.nan

    def attended(backend, sizes):
        with closing(backend):
            for page, blob in zip(pages, blobs, strict=True):
                backend.write_rows(page, 0, blob.tobytes())
            rows = []
            for size in sizes:
                backend.write(qkv, values[len(rows) :])
                backend.run([SequenceChunk([0] * size, start + len(rows), pages)])
                rows += list(backend.read(out, size))
            return np.array(rows)

    limits = EngineLimits(5, 1, len(pages) * PAGE_TOKENS, len(pages))
    decoded = attended(CudaRunner(op_list, kv, limits), [1, 3, 1])
    require_close(decoded, attended(ReferenceRunner(op_list, kv), [5]), F16_TOLERANCE)
    monkeypatch.setattr(step_inputs, "SPARE_PARTIALS", 0)
    assert attended(CudaRunner(op_list, kv, limits), [5]).tobytes() == decoded.tobytes()


def test_quick_steps_in_flight_pass_their_tokens_on():
    decoder.passes_tokens_on(CUDA, Shape("f16", Heads(2, 1, 16), 32, 32, layers=1), 3)


def test_a_reply_is_the_same_from_a_copied_page_and_from_ram():
    config = llama(1, 32, 32, 1, 1, 32, 32)
    prompt, *others = (random_prompt(config, 3, seed) for seed in range(3))
    with driving(random_weights(config, "bf16"), EngineLimits(4, 1, 8, 2), ram_mb=1) as driver:

        def reply(tokens, cached, length=2):
            driver.begin(0, tokens, length, cached, logprobs=3)
            outputs = [output for output in driver.outputs() if output.token is not None]
            return [(output.token, output.logprob, output.top) for output in outputs], outputs[-1].cached_tokens

        cold, _ = reply(prompt, False)
        assert reply(prompt, True) == (cold, 2)
        for other in others:  # they fill the pool
            reply(other, False, 1)
        assert reply(prompt, True) == (cold, 2)
