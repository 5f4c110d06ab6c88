"""An assistant on the GPU: attention over another runner's KV, and logits by clusters."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_models import llama, random_weights
from tests.cuda.parts import CUDA
from warmslot.errors import StartupError
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.reference.comparisons import assistant
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.loading.builder import gpu_memory, load_runner
from warmslot.models.spec import AssistantSpec, LayerSpec, MlpSpec
from warmslot.settings import Settings


def test_quick_clustered_logits():
    assistant.clustered_logits(CUDA, "f16", 3, 64, [1, 2])


@pytest.mark.slow
def test_borrowed_kv_where_a_page_leaves_the_tail():
    assistant.borrowed_kv(CUDA, KvFormat.of("q4_0", "q4_0", 64), 3, [128])


def assisted_model():
    """Its last two layers can lie on a device of their own."""
    base = llama(1, 32, 32, 1, 1, 32, 64)
    full, local = base.layers[0], LayerSpec(replace(base.attention[0], window=3, keeps_window_only=True), MlpSpec(32))
    target = replace(base, architecture="gemma4", layers=(full, local, full), embedding_scale=32**0.5)
    rope = replace(full.mixer.rope, axes=(0,) * 16)
    mixers = replace(local.mixer, rope=rope, window=2, kv_source=1), replace(full.mixer, rope=rope, kv_source=2)
    spec = replace(
        target, layers=tuple(LayerSpec(each, None) for each in mixers), assistant=AssistantSpec(target, 2, 1)
    )
    model, own = random_weights(target, "bf16"), random_weights(spec, "bf16")
    matrices = own.matrices | {"target_embd.weight": model.matrices["token_embd.weight"]}
    vectors = own.vectors | {"masked_embd_ordering.weight": np.arange(64, dtype=np.float32)[::-1]}
    return replace(model, drafter=replace(own, matrices=matrices, vectors=vectors))


@pytest.mark.slow
def test_it_drafts_as_on_the_cpu_also_beside_offloaded_layers_and_changes_no_answer():
    weights, limits, found = assisted_model(), EngineLimits(4, 1, 64, 1, 1, 2), []
    batch = [SequenceChunk([3, 9, 4, 20], 0, [0], SamplerInput(SamplerParams(top_logprobs=8)))]
    with closing(load_runner(replace(weights, drafter=None), limits, Settings.of(device="cuda"))) as plain:
        answers = plain.run(batch)
    for settings in {"device": "cpu", "threads": 1}, {"device": "cuda"}, {"device": "cuda", "gpu_layers": 2}:
        with closing(load_runner(weights, limits, Settings.of(**settings))) as runner:
            assert runner.run(batch) == answers or settings != {"device": "cuda"}
            found.append((runner.propose([SequenceChunk([7], 4, [0], SamplerInput())], [2]), runner._carried(1)[0]))
    (expected_draft, expected), *others = found
    for draft, carried in others:
        assert draft == expected_draft and np.abs(carried - expected).max() < 0.1 * expected.std()


def test_it_takes_no_kv_and_needs_its_layers_on_the_gpu():
    weights, settings = assisted_model(), Settings.of(device="cuda")
    few, many = (EngineLimits(4, 1, 64, pages, states) for pages, states in ((1, 1), (1000, 100)))

    def added_bytes(limits):
        own, plain = (gpu_memory(each, settings, 1 << 30) for each in (weights, replace(weights, drafter=None)))
        return own.working_bytes(limits) - plain.working_bytes(limits)

    assert added_bytes(few) == added_bytes(many) > 0
    with pytest.raises(StartupError, match="reads the KV of layer 1, and the last device starts at layer 2"):
        gpu_memory(weights, settings.updated(gpu_layers=1), 1 << 30).working_bytes(few)
