"""Only the newest lease commands a region."""

import pytest

from tests.engine.rig import cold, make_request, prompt
from warmslot.engine.messages import Lease, StaleLeaseError
from warmslot.requests import SamplingParams


def test_an_old_lease_cannot_write(rig):
    replaced, current = make_request(prompt(0), 100), make_request(prompt(1), 20)
    rig.begin(0, replaced)
    old = rig.leases[0]
    rig.step(5)
    heard = len(rig.outputs[replaced.id])
    rig.begin(0, current)
    rig.step(5)
    before = rig.engine.regions()
    for lease in old, rig.leases[0]:
        with pytest.raises(StaleLeaseError):
            rig.engine.begin(lease, make_request(prompt(2)))
    with pytest.raises(StaleLeaseError):
        rig.engine.end(old, 0)
    assert rig.engine.regions() == before
    rig.settle()
    assert rig.result(current) == cold(current) and len(rig.outputs[replaced.id]) == heard


def test_a_lease_ends_once(rig):
    rig.run(first := make_request(prompt(0)))
    assert rig.end(0, 1000) == first.prompt + rig.tokens(first)[:-1]
    with pytest.raises(StaleLeaseError):
        rig.end(0, 0)
    assert rig.engine.regions()[0].cached_tokens == 47


def test_an_end_that_overtakes_its_begin_cancels_it(rig):
    rig.engine.end(Lease(0, 0, 1), 0)
    with pytest.raises(StaleLeaseError):
        rig.engine.begin(Lease(0, 0, 1), make_request(prompt(0)))
    assert rig.step() == []


def test_reaping_frees_one_region_only(rig):
    idle, dead, running = make_request(prompt(0)), make_request(prompt(1), 100), make_request(prompt(2), 100)
    rig.run(idle)
    rig.begin(1, dead)
    rig.begin(2, running)
    rig.step(10)
    before, heard = rig.engine.regions(), len(rig.outputs[dead.id])
    rig.engine.reap(1, 0)
    assert rig.engine.regions() == [before[0], (0, (), 0), before[2]]
    rig.settle()
    assert rig.result(running) == cold(running) and len(rig.outputs[dead.id]) == heard
    assert rig.engine.pool.free_count == rig.engine.pool.size - 1 - 3


@pytest.mark.parametrize("deaths", [1, 2, 3])
def test_a_dead_slots_commands_are_refused_and_its_successors_are_not(rig, deaths):
    for incarnation in range(deaths):
        rig.engine.reap(0, incarnation)
    late = Lease(0, deaths - 1, 10**9)
    with pytest.raises(StaleLeaseError):
        rig.engine.begin(late, make_request(prompt(0)))
    with pytest.raises(StaleLeaseError):
        rig.engine.end(late, 0)
    rig.engine.begin(Lease(0, deaths, 0), successor := make_request(prompt(1)))
    rig.step(3)
    rig.engine.reap(0, deaths - 1)  # heard twice, or late
    rig.settle()
    assert rig.result(successor) == cold(successor)


@pytest.mark.parametrize(
    "unusable",
    [
        make_request([]),
        make_request(prompt(0, 512)),
        make_request(prompt(0), sampling=SamplingParams(samplers=("unheard_of",))),
    ],
)
def test_a_request_that_cannot_begin_leaves_its_slot_usable(rig, unusable):
    with pytest.raises((ValueError, KeyError)):
        rig.begin(0, unusable)
    assert rig.step() == [] and rig.end(0) == []
    assert rig.run(following := make_request(prompt(1))) == [cold(following)]
