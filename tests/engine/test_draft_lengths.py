import random

import pytest

from tests.engine.rig import SteadyCosts
from warmslot.engine.speculation.draft_lengths import DraftCandidate, choose_lengths, draft_limits
from warmslot.engine.step_budget import STEP_TARGET_S, DecodeCosts
from warmslot.settings import DraftSettings

COSTS = SteadyCosts(row_s=0.001, round_s=0.003)


def lengths(chance, seqs=1, is_of_model=False, room=64):
    return choose_lengths([DraftCandidate([chance] * 48, is_of_model)] * seqs, seqs, room, COSTS).lengths


@pytest.mark.parametrize("is_of_model", [False, True])
@pytest.mark.parametrize("chance", [0.05, 0.3, 0.6, 0.9, 0.99])
def test_a_lone_sequence_gets_the_length_that_makes_it_fastest(chance, is_of_model):
    def speed(length):
        seconds = COSTS.step_s(1 + length) + is_of_model * length * COSTS.round_s
        return sum(chance**n for n in range(length + 1)) / seconds

    assert lengths(chance, is_of_model=is_of_model) == [max(range(49), key=speed)]


def test_drafts_shorten_with_the_load_and_share_the_room():
    assert [lengths(0.6, seqs)[0] for seqs in (1, 4, 10, 32)] == [3, 2, 1, 0]
    assert lengths(0.99, 4, room=12) == [3] * 4


def test_a_sequence_that_drafts_at_most_doubles_the_step_of_another():
    [length], _ = choose_lengths([DraftCandidate([1.0] * 48)], 2, 64, COSTS)
    assert length > 5 and COSTS.step_s(2 + length) <= 2 * COSTS.step_s(2)


@pytest.mark.parametrize("row_s", [0.0001, 0.001, 0.004])
def test_the_costs_are_learnt_through_noise_and_stalls(row_s):
    rng, costs = random.Random(0), DecodeCosts()
    assert costs.affordable_drafts(1) == 0
    for step in range(1000):
        rows = rng.choice((1, 1, 1, 3, 20))
        costs.observe(rows, (0.005 + rows * row_s) * rng.uniform(0.9, 1.1) * (30 if step % 97 == 0 else 1))
    assert (costs.fixed_s, costs.row_s) == pytest.approx((0.005, row_s), rel=0.25, abs=0.0001)
    assert costs.affordable_drafts(1) * costs.row_s <= STEP_TARGET_S


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        (DraftSettings(max_tokens=5), (0, 0)),
        (DraftSettings(("ngram-simple", "draft-mtp")), (48, 3)),
        (DraftSettings(("ngram-simple",), max_tokens=3), (3, 0)),
        (DraftSettings(("draft-simple",), max_tokens=1000), (0, 64)),
        (DraftSettings(("ngram-simple", "draft-simple"), max_tokens=0), (0, 0)),
    ],
)
def test_limits(settings, limits):
    assert draft_limits(settings) == limits
