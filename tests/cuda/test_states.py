"""Recurrent and sliding-window layers, and their states."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.gpu_models import as_hybrid, driving, llama, random_weights
from tests.cuda.parts import CUDA, FAST
from warmslot.kernels.cuda import fast_prefill
from warmslot.kernels.cuda.runner import CudaRunner, device_bytes
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.reference.comparisons import decoder, operations, states
from warmslot.kernels.reference.comparisons.backend import floats, require_close
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.moe import Mixture
from warmslot.kernels.reference.comparisons.operations import F16_TOLERANCE, Heads, attention_ops, random_state
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.kernels.states.rings import Ring

NET, SLIDING = RecurrentShape(1, 1, 16, 1, 32, 4), Heads(2, 1, 16, 3, sliding=True, has_sinks=True)
HYBRID = Shape("f16", SLIDING, 32, 32, 2, NET, Mixture(("f16", "f16", "f16"), 2, 1, 32, 32))


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        (RecurrentShape(2, 2, 48, 3, 32, 4), [(2, 1), (1, 4)]),
        (RecurrentShape(1, 1, 128, 1, 16, 1), [(10,), (1,)]),
    ],
)
def test_quick_delta_net(shape, steps):
    states.linear_attention(CUDA, shape, steps)


def test_quick_moving_states():
    states.moving_states(CUDA, SLIDING._replace(window=70), NET, [0, 64, 1030])


def test_quick_sliding_window_attention_reuses_its_pages():
    operations.attention(CUDA, Heads(1, 1, 16, 20, sliding=True, has_sinks=True), [(65,)] * 3 + [(2,)])


def test_a_window_across_two_splits_gives_the_same_bits_in_both_kernels(monkeypatch):
    """Of the five tokens, the first three still see the earlier split."""
    rng, start = np.random.default_rng(0), 3 * step_inputs.SPLIT_TOKENS + 6
    op_list, kv, qkv, out = attention_ops(rng, SLIDING._replace(window=10))
    blob, values, limits = random_state(rng, kv, start), floats(rng, 5, qkv.width), EngineLimits(5, 1, 1024, 1, 1)

    def attended(backend):
        with closing(backend):
            backend.write_state(0, start, blob)
            backend.write(qkv, values)
            backend.run([SequenceChunk([0] * 5, start, [0] * 16)])
            return backend.read(out, 5)

    decoded = attended(CudaRunner(op_list, kv, limits))
    require_close(decoded, attended(ReferenceRunner(op_list, kv)), F16_TOLERANCE)
    monkeypatch.setattr(step_inputs, "SPARE_PARTIALS", 0)
    assert attended(CudaRunner(op_list, kv, limits)).tobytes() == decoded.tobytes()


def test_the_work_of_a_sliding_window_does_not_grow_with_the_context():
    kv, limits = KvShape.uniform(1, 1, 16, 1, 128), EngineLimits(8, 1, 1 << 17, 1, 1)
    inputs = step_inputs.StepInputs(limits, 8, device.zeros, Ring(kv.window_ring, limits, print), kv.window)
    step = inputs.load([SequenceChunk([0], 100_100, [])])
    changed_pages = inputs.work[step_inputs.FIRST_CHUNK + 5]
    assert (step.decode_items, changed_pages) == (2, 3)


def test_a_hybrid_with_experts_ignores_chunks_and_neighbours():
    decoder.is_exact(CUDA, HYBRID, [4], [(1, 1), (3, 0)])


def test_a_hybrid_with_experts_matches_its_reference_under_fast_prefill(monkeypatch):
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 3)
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 2)
    decoder.matches_reference(FAST, HYBRID._replace(kind="q5_1"), 3)
    operations.attention(FAST, Heads(2, 1, 16, has_sinks=True), [(3,)])


def test_device_bytes_counts_the_states():
    op_list, kv, _ = decoder.decoder_ops(HYBRID)
    few, more = (EngineLimits(8, 2, 64, 1, states, 3) for states in (2, 5))
    added = device_bytes(op_list, kv, more) - device_bytes(op_list, kv, few)
    assert added == kv.states_bytes(more) - kv.states_bytes(few) > 0


def test_a_state_that_is_not_there_or_a_blob_of_the_wrong_size_is_refused():
    op_list, kv, _ = decoder.decoder_ops(HYBRID)
    with closing(CudaRunner(op_list, kv, EngineLimits(1, 1, 64, 1, 2))) as tested:
        with pytest.raises(ValueError, match="no state 2: the runner was built for 2"):
            tested.run([SequenceChunk([0], 0, [0], state=2)])
        with pytest.raises(ValueError, match=r"after 5 tokens has \d+ bytes, not 4"):
            tested.write_state(0, 5, bytes(4))


def test_shapes_that_no_kernel_takes_are_refused():
    for shape, message in [
        (HYBRID._replace(recurrent=RecurrentShape(1, 1, 144, 1, 32, 4)), "recurrent heads of at most 128 values"),
        (HYBRID._replace(heads=SLIDING._replace(rotated=4)), "a multiple of 8 channels of a head, not 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            device_bytes(*decoder.decoder_ops(shape)[:2], EngineLimits(1, 1, 1, 1, 1))


def test_an_engine_with_no_state_to_spare_takes_no_copies(monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *_, **__: None)
    spec = as_hybrid(llama(2, 32, 32, 1, 1, 32, 32), 2, 1, 1, 32)
    with driving(random_weights(spec, "q4_0"), EngineLimits(64, 1, 256, 4, 1)) as driver:
        assert not driver.engine.checkpoints.settings.per_sequence
        driver.begin(0, [1] * 100, 50)
        assert sum(output.token is not None for output in driver.outputs()) == 50
