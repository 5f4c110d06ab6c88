"""The families' own lists of operations, and the engine on top of them."""

from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_models import as_hybrid, driving, llama, random_weights, with_experts
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.reference.comparisons import features_of
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams
from warmslot.kernels.split import SplitRunner, with_rows
from warmslot.loading.builder import load_runner
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import LayerSpec, MlpSpec, MoeSpec, RopeSpec, attention_layers
from warmslot.settings import Settings

BASE = llama(2, 32, 32, 1, 1, 32, 32)
HYBRID = as_hybrid(BASE, 2, 1, 1, 32)
HYBRID_MOE = with_experts(HYBRID, MoeSpec(3, 2, 32, shared_size=32), "qwen35moe")
NEXT = replace(HYBRID_MOE, architecture="qwen3next").with_attention(rope=RopeSpec((0.5,) * 8))
SLIDING = replace(BASE.attention[0], keeps_window_only=True)
GPT_OSS = replace(
    BASE, architecture="gpt-oss", layers=tuple(attention_layers(SLIDING, MoeSpec(3, 1, 32, limit=7.0), (2, 0)))
)
LOCAL = LayerSpec(replace(SLIDING, window=2, rope=RopeSpec((0.5,) * 16)), MlpSpec(32))
ALL_LOCAL = replace(BASE, layers=(LOCAL, LOCAL))
GEMMA3 = replace(BASE, architecture="gemma3", layers=(LOCAL, BASE.layers[0]), embedding_scale=32**0.5, logit_cap=2.0)


@pytest.mark.parametrize("spec", [HYBRID_MOE, NEXT, GPT_OSS, GEMMA3], ids=lambda spec: spec.architecture)
def test_hidden_states_match_the_reference(spec):
    ops, kv, found = build_ops(random_weights(spec, "bf16"), hidden_states=True), kv_shape(spec), []
    for runner in CudaRunner(ops, kv, EngineLimits(3, 1, 64, 1, 1)), ReferenceRunner(ops, kv):
        with closing(runner):
            runner.submit([SequenceChunk([7, 30, 2], 0, [0])])
            read = runner.fetch_states()
            runner.collect()
            found.append(read())
    assert np.abs(found[0] - found[1]).max() < 0.05 * found[1].std()


def test_gemma3s_logits_match_the_reference_as_its_window_slides():
    (*ops, sample), kv, found = build_ops(random_weights(GEMMA3, "bf16")), kv_shape(GEMMA3), []
    for runner in CudaRunner(ops, kv, EngineLimits(3, 1, 64, 1, 1)), ReferenceRunner(ops, kv):
        with closing(runner):
            for tokens, position in ([7, 30, 2], 0), ([9], 3):
                runner.run([SequenceChunk(tokens, position, [0], SamplerInput())])
                found.append(runner.read(sample.logits, 1))
    assert np.abs(np.subtract(found[:2], found[2:])).max() < 0.05 * np.std(found[2:])


@pytest.mark.parametrize("spec", [HYBRID, ALL_LOCAL, GEMMA3], ids=lambda spec: spec.architecture)
def test_the_next_turn_resumes_from_a_checkpoint_and_equals_a_cold_one(spec):
    with driving(random_weights(spec, "bf16"), EngineLimits(4, 1, 8, 3, 4)) as driver:

        def reply(prompt, cached):
            driver.begin(0, prompt, 1, cached, logprobs=3)
            *_, last = driver.outputs()
            return (last.token, last.logprob, last.top), last.cached_tokens

        (token, *_), _ = reply([5, 9], True)
        resumed, cached_tokens = reply([5, 9, token, 20], True)
        assert cached_tokens == 2 and reply([5, 9, token, 20], False) == (resumed, 0)


def test_a_model_compiles_and_checks_only_its_own_kernels_and_fuses_its_partials(monkeypatch):
    prepared, launched, ops = set(), [], build_ops(random_weights(HYBRID_MOE, "iq4_nl"))
    monkeypatch.setattr(Kernel, "prepare", lambda kernel: prepared.add(kernel))
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *_, **__: launched.append(kernel))
    monkeypatch.setattr(device, "capture", lambda launches: launches)
    with closing(CudaRunner(ops, kv_shape(HYBRID_MOE), EngineLimits(70, 1, 128, 2, 1))) as runner:
        runner.run([SequenceChunk([1], 0, [0], SamplerInput())])
        copies = Counter(kernel.name for kernel in launched)["copy_rows"]
        runner.run([SequenceChunk([1] * 70, 0, [0, 1], SamplerInput())])
    assert copies == 2 + len(HYBRID_MOE.layers)  # the sampled rows, the logits, and each shared expert's result
    assert set(launched) <= prepared
    assert {kernel.name.split()[1] for kernel in prepared if "matmul" in kernel.name} == {"iq4_nl"}
    assert features_of(ops) == {"core", "iq4_nl", "experts in iq4_nl", "states"}


@pytest.mark.parametrize("spec", [BASE, with_experts(BASE, MoeSpec(3, 2, 32)), ALL_LOCAL, GEMMA3])
def test_two_stages_give_the_bits_of_the_whole(spec):
    weights, limits = random_weights(spec, "bf16"), EngineLimits(3, 1, 64, 1, int(kv_shape(spec).has_state))
    batch = [SequenceChunk([7, 30], 0, [0])]
    drawing = [batch[0]._replace(draw=SamplerInput(SamplerParams(top_logprobs=4)))]
    with ExitStack() as stack:
        stages = []
        for layers in range(2), range(1), range(1, 2):
            ops = build_ops(weights, layers=layers)
            stages.append((stack.enter_context(closing(CudaRunner(ops, kv_shape(spec, layers), limits))), ops))
        (whole, _), (first, first_ops), (second, _) = stages
        first.run(batch)
        assert second.run(with_rows(drawing, first.read(first_ops[0].out, 2))) == whole.run(drawing)


def test_gemma3_with_its_first_layers_offloaded_matches_the_reference():
    spec = replace(GEMMA3, layers=GEMMA3.layers * 2)
    weights, draw, found = random_weights(spec, "bf16"), SamplerInput(SamplerParams(top_logprobs=spec.vocab_size)), []
    split = load_runner(weights, EngineLimits(3, 1, 64, 1, 1), Settings.of(device="cuda", gpu_layers=2))
    for runner in split, ReferenceRunner(build_ops(weights), kv_shape(spec)):
        with closing(runner):
            [drawn] = runner.run([SequenceChunk([7, 30, 2], 0, [0], draw)])
            found.append([logprob for _, logprob in sorted(drawn.top)])
    assert isinstance(split, SplitRunner) and np.abs(np.subtract(*found)).max() < 0.05 * np.std(found[1])
