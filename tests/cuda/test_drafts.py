"""Steps that check drafts, and a drafter's program beside its model's."""

from contextlib import closing

import numpy as np
import pytest

from tests.cuda.parts import CUDA
from warmslot.kernels import ops
from warmslot.kernels.cuda.runner import CudaProgram, device_bytes
from warmslot.kernels.cuda.runtime import device, step_inputs
from warmslot.kernels.interface import Capacity, KvShape, RecurrentShape, Segment
from warmslot.kernels.reference.comparisons import decoder, drafts, states
from warmslot.kernels.reference.comparisons.backend import floats, require_close
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.sampler_io import Draw, Recipe

NET = RecurrentShape(1, 1, 16, 1, 32, 4)
SMALL = Shape("f16", Heads(2, 1, 16), 32, 32, layers=1)


def test_quick_drafts_leave_no_trace_in_a_hybrid():
    shape = SMALL._replace(heads=Heads(2, 1, 16, 2, in_ring=True), layers=2, recurrent=NET)
    drafts.leave_no_trace(CUDA, shape, 0, [(1, 1), (0, 1)])


def test_quick_several_states_replay_their_own_drafts():
    """Each is the certain tokens, the drafts, and how many of those are accepted. The second sits a step out."""
    steps = [(2, 3, 3), (1, 2, 1)], [(1, 3, 0), None], [(1, 1, 1), (3, 0, 0)], [(1, 0, 0), (1, 0, 0)]
    rng, kv, positions = np.random.default_rng(0), KvShape(1, 1, 16, recurrent=NET), [0, 0]
    op = states.delta_net_op(rng, NET, 0)
    with CUDA.twins([op], Capacity(8, 2, 64, 1, 2, 3), kv) as twins:
        for step in steps:
            batch = []
            for state, (certain, count, accepted) in enumerate(filter(None, step)):
                batch += [
                    Segment([0] * (certain + count), positions[state], [0], Draw(), state, checks=[Draw()] * count)
                ]
                positions[state] += certain + accepted
            twins.compare(batch, {op.x: floats(rng, sum(len(each.tokens) for each in batch), op.x.width)}, op.out, 1e-3)
            require_close(*(np.frombuffer(each.read_state(1, positions[1]), np.float32) for each in twins), 1e-4)
        with pytest.raises(ValueError, match="state 0 has no room for 4 drafts"):
            twins.tested.run([Segment([0] * 5, 0, [0], Draw(), checks=[Draw()] * 4)])


def test_a_token_in_flight_counts_every_draw_of_the_step_before():
    (program, kv, logits), draw = decoder.decoder_ops(SMALL), Draw(Recipe(top_logprobs=1))
    with closing(CudaProgram([*program, ops.Sample(logits)], kv, Capacity(4, 2, 64, 2, 0, 2))) as tested:
        tested.submit([Segment([1, 2, 3], 0, [0], draw, checks=[draw] * 2), Segment([4], 0, [1], draw)])
        tested.submit([Segment([~3], 1, [1], draw)])
        tokens = [drawn.token for drawn in tested.collect()]
        assert tokens[3] != tokens[1] and tested.collect() == tested.run([Segment(tokens[3:], 1, [1], draw)])


@pytest.mark.parametrize(("sequences", "count", "context"), [(4, 3, 1 << 18), (1, 64, 1 << 15), (32, 2, 4096)])
def test_a_step_that_checks_drafts_replays_a_graph(sequences, count, context):
    inputs = step_inputs.StepInputs(Capacity(1024, sequences, context, 1, 0, count), 6, device.zeros)
    segment = Segment([0] * (1 + count), context - 1 - count, [0] * (context // 64), Draw(), checks=[Draw()] * count)
    step = inputs.load([segment] * sequences)
    assert step in inputs.graph_steps and step.sampled_rows == sequences * (1 + count)


def test_a_program_beside_another_shares_its_weights_and_outlives_it():
    (program, kv, _), capacity = decoder.decoder_ops(SMALL), Capacity(1, 1, 64, 1)
    embed, out = program[0], ops.Buffer(program[-1].out.width)
    drafter, batch = [embed, ops.Matmul(embed.out, program[-1].weights, out)], [Segment([5], 0, [0])]
    saved = device_bytes(drafter, kv, capacity) - device_bytes(drafter, kv, capacity, beside=program)
    assert saved == 2 * 80 * 32 * 2  # two matrices of five tiles
    with closing(CudaProgram(program, kv, capacity)) as model:
        beside = CudaProgram(drafter, kv, capacity, beside=model)
        assert all(
            beside._lowering.storage.weights[key] is each for key, each in model._lowering.storage.weights.items()
        )
    with closing(beside), closing(CudaProgram(drafter, kv, capacity)) as alone:
        beside.run(batch), alone.run(batch)
        assert beside.read(out, 1).any() and np.array_equal(beside.read(out, 1), alone.read(out, 1))
