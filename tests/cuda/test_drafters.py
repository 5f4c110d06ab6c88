"""An MTP head on the GPU, and what a large model with one takes there."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.gpu_models import as_hybrid, llama, random_weights, with_head
from warmslot.errors import StartupError
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading.builder import gpu_memory, load_runner, plan_limits
from warmslot.loading.offload import Offload
from warmslot.models.architecture import build_ops, kv_shape, with_kv_format
from warmslot.models.image_layouts import GridLayout
from warmslot.models.vision import VisionModel, VisionTower
from warmslot.settings import Settings
from warmslot.speculative.building import drafting_runner

LAUNCH_LINE = """-c 262144 --parallel 4 --kv-unified --no-cache-idle-slots
    -ctk kvarn4 -ctv kvarn4 --kv-tail-tokens 1024 --kv-tail-type f16
    --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-type-k q4_0 --spec-draft-type-v q4_0
    -ngl all -fa on -b 2048 -ub 1024 --cache-reuse 256 --slot-prompt-similarity 0.5"""


def test_a_head_drafts_as_its_reference_does():
    weights = with_head(random_weights(as_hybrid(llama(2, 32, 32, 1, 1, 32, 32), 2, 1, 1, 32), "bf16"), "bf16")
    limits, found = EngineLimits(8, 1, 64, 1, 1, 1), []
    target = ReferenceRunner(build_ops(weights, hidden_states=True), kv_shape(weights.spec))
    reference = drafting_runner(target, weights, limits, lambda ops, kv, _: ReferenceRunner(ops, kv))
    for runner in (reference, load_runner(weights, limits, Settings.of(device="cuda"))):
        with closing(runner):
            runner.run([SequenceChunk([3, 9, 4], 0, [0], SamplerInput(), checks=[SamplerInput()])])
            [draft] = runner.propose([SequenceChunk([7], 2, [0], SamplerInput())], [2])
            found.append((draft, runner._carried(1)[0], np.frombuffer(runner.read_rows(0, 4), np.float16)))
    (expected_draft, *expected), (draft, *rows) = found
    assert draft == expected_draft
    for own, references in zip(rows, expected, strict=True):
        assert np.abs(own - references).max() < 0.1 * references.std()


def test_the_27b_with_its_head_and_projector_fits_32_gb_at_full_context():
    """In IQ4_NL, whose output matrix is Q6_K. The projector has 461 million weights."""
    parse_flags = pytest.importorskip("warmslot.flags.parsing").parse_flags  # the GPU checks run without msgspec
    settings = parse_flags([*LAUNCH_LINE.split(), "--device", "cuda"], {})[0]
    config = replace(as_hybrid(llama(64, 5120, 17408, 24, 4, 256, 248_320), 4, 16, 48, 128), trained_context=262_144)
    weights = random_weights(config, "iq4_nl")
    output = replace(weights.matrices["output.weight"], type="q6_k")
    weights = with_head(replace(weights, matrices=weights.matrices | {"output.weight": output}), "q8_0")
    tower, tensors = (
        VisionTower("", 27, 1152, 16, 16, 2, 0, (), ()),
        {"all": SimpleNamespace(shape=[461_000_000], type=SimpleNamespace(name="F16"))},
    )
    vision = VisionModel(tower, GridLayout(32, 0, 4096 * 32**2), tensors, 0, 0, b"")
    head = with_kv_format(weights.drafter, settings.draft.kv_format)
    weights = replace(with_kv_format(weights, settings.cache.kv_format), vision=vision, drafter=head)

    memory = gpu_memory(weights, settings, 31 * 10**9)  # the driver and a context take the rest
    limits, offload = plan_limits(weights, settings, memory), Offload.of(weights, settings)
    assert limits == EngineLimits(1024, 4, 262_144, 4096, states=20, draft_tokens=3, scored_tokens=32)
    assert memory.working_bytes(limits) > offload.pool_kv.states_bytes(limits) > 20 * 157e6
    assert offload.pool_kv.token_bytes - offload.device_kv.token_bytes == 4 * 2 * 256 // 32 * 18
    with pytest.raises(StartupError, match=r"not enough GPU memory: [23]\d\.\d GB needed"):
        plan_limits(weights, settings, memory._replace(available_bytes=24 * 10**9))
