"""Steps that check drafts, and a drafter's runner beside its model's."""

from contextlib import closing

import numpy as np
import pytest

from tests.cuda.parts import CUDA
from warmslot.kernels import ops
from warmslot.kernels.cuda.runner import CudaRunner, device_bytes
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.reference.comparisons import decoder, drafts, states
from warmslot.kernels.reference.comparisons.backend import floats, require_close
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.sampler_io import SamplerInput, SamplerParams

NET = RecurrentShape(1, 1, 16, 1, 32, 4)
SMALL = Shape("f16", Heads(2, 1, 16), 32, 32, layers=1)


def test_quick_drafts_leave_no_trace_in_a_hybrid():
    shape = SMALL._replace(heads=Heads(2, 1, 16, 2, sliding=True), layers=2, recurrent=NET)
    drafts.leave_no_trace(CUDA, shape, 0, [(1, 1), (0, 1)])


def test_quick_several_states_replay_their_own_drafts():
    """Each triple counts certain tokens, drafts and accepted drafts. The second state sits a step out."""
    steps = [(2, 3, 3), (1, 2, 1)], [(1, 3, 0), None], [(1, 1, 1), (3, 0, 0)], [(1, 0, 0), (1, 0, 0)]
    rng, kv, positions = np.random.default_rng(0), KvShape.uniform(1, 1, 16, recurrent=NET), [0, 0]
    op = states.linear_attention_op(rng, NET, 0)
    with CUDA.references([op], EngineLimits(8, 2, 64, 1, 2, 3), kv) as references:
        for step in steps:
            batch = []
            for state, (certain, count, accepted) in enumerate(filter(None, step)):
                batch += [
                    SequenceChunk(
                        [0] * (certain + count),
                        positions[state],
                        [0],
                        SamplerInput(),
                        state,
                        checks=[SamplerInput()] * count,
                    )
                ]
                positions[state] += certain + accepted
            references.compare(
                batch, {op.x: floats(rng, sum(len(each.tokens) for each in batch), op.x.width)}, op.out, 1e-3
            )
            require_close(*(np.frombuffer(each.read_state(1, positions[1]), np.float32) for each in references), 1e-4)
        with pytest.raises(ValueError, match="state 0 takes 3 drafts, not 4"):
            references.tested.run([SequenceChunk([0] * 5, 0, [0], SamplerInput(), checks=[SamplerInput()] * 4)])


def test_a_token_in_flight_counts_every_draw_of_the_step_before():
    (op_list, kv, logits), draw = decoder.decoder_ops(SMALL), SamplerInput(SamplerParams(top_logprobs=1))
    with closing(CudaRunner([*op_list, ops.Sample(logits)], kv, EngineLimits(4, 2, 64, 2, 0, 2))) as tested:
        tested.submit([SequenceChunk([1, 2, 3], 0, [0], draw, checks=[draw] * 2), SequenceChunk([4], 0, [1], draw)])
        tested.submit([SequenceChunk([~3], 1, [1], draw)])
        tokens = [drawn.token for drawn in tested.collect()]
        assert tokens[3] != tokens[1] and tested.collect() == tested.run([SequenceChunk(tokens[3:], 1, [1], draw)])


@pytest.mark.parametrize(("sequences", "count", "context"), [(4, 3, 1 << 18), (1, 64, 1 << 15), (32, 2, 4096)])
def test_a_step_that_checks_drafts_replays_a_graph(sequences, count, context):
    inputs = step_inputs.StepInputs(EngineLimits(1024, sequences, context, 1, 0, count), 6, device.zeros)
    chunk = SequenceChunk(
        [0] * (1 + count), context - 1 - count, [0] * (context // 64), SamplerInput(), checks=[SamplerInput()] * count
    )
    step = inputs.load([chunk] * sequences)
    assert not step.prefill_items and inputs.padded(step).sampled_rows == sequences * (1 + count)


def test_a_runner_beside_another_shares_its_weights_and_outlives_it():
    (op_list, kv, _), limits = decoder.decoder_ops(SMALL), EngineLimits(1, 1, 64, 1)
    embed, out = op_list[0], ops.Buffer(op_list[-1].out.width)
    drafter, batch = [embed, ops.Matmul(embed.out, op_list[-1].weights, out)], [SequenceChunk([5], 0, [0])]
    saved = device_bytes(drafter, kv, limits) - device_bytes(drafter, kv, limits, beside=op_list)
    assert saved == 2 * 80 * 32 * 2  # two matrices of five tiles
    with closing(CudaRunner(op_list, kv, limits)) as model:
        beside = CudaRunner(drafter, kv, limits, beside=model)
        assert all(
            beside._lowering.storage.weights[key] is each for key, each in model._lowering.storage.weights.items()
        )
    with closing(beside), closing(CudaRunner(drafter, kv, limits)) as alone:
        beside.run(batch), alone.run(batch)
        assert beside.read(out, 1).any() and np.array_equal(beside.read(out, 1), alone.read(out, 1))
