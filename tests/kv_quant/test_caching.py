"""With quantised KV, sharing, tiers, preemption, checkpoints and cancellation change no bit of a reply."""

from contextlib import closing

import numpy as np
import pytest

from tests.engine.rig import make_request, prompt
from tests.kv_quant.support import case, case_id
from tests.tiny_models import write_tiny_model
from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_codec import sides
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.loading.model import open_model
from warmslot.settings import Settings

CASES = [
    case("plain", "q8_0"),
    case("plain", "bf16", "q4_0"),
    case("plain", "q4_0", tail_tokens=64),
    case("plain", "kvarn4"),
    case("paged window", "kvarn3", "q8_0", 256, "bf16"),
    case("window", "q4_0", "bf16"),
    case("window", "f16", "kvarn5"),
    case("hybrid", "q8_0", "q4_0"),
    case("hybrid", "kvarn4", tail_tokens=256),
]
every_case = pytest.mark.parametrize("bench", CASES, ids=case_id, indirect=True)
END_OF_TURN = 60


def in_flight(bench):
    """Half of the cases overlap their steps, as a GPU does."""
    return 1 + [kv_format for _, kv_format in CASES].index(bench.kv.format) % 2


@every_case
def test_four_chats_compute_one_system_message_once(bench):
    system = [*prompt(0, 199), END_OF_TURN]
    chats = [
        make_request([*system, 100 + n, *prompt(n + 1, 300 + 20 * n)], 30, turn_ends={END_OF_TURN}) for n in range(4)
    ]
    with bench.rig(in_flight(bench)) as rig:
        assert rig.run(*chats) == bench.cold(*chats)
        assert rig.computed_tokens == sum(len(chat.prompt) + 29 for chat in chats) - 3 * len(system)
        regions = rig.engine.regions()
        assert len({region.pages[:3] for region in regions}) == 1
        assert len({region.pages[3] for region in regions}) == 4
        sealed = {node.page for node in rig.engine.cache.tree if node.is_full}
        for tokens, pages, _ in regions:
            assert sealed >= set(pages[: tokens // PAGE_TOKENS])
            blob = rig.runner.read_rows(pages[4], PAGE_TOKENS)  # with the second half of the first packed group
            assert all(side.any() for side in sides(bench.kv, blob))


@pytest.mark.parametrize("bench", [case("plain", "kvarn4", tail_tokens=512)], ids=case_id, indirect=True)
def test_live_sequences_share_the_finished_pages_of_a_tail(bench):
    system = prompt(0, 520)
    chats = [make_request([*system, 100 + n, 7], 4) for n in range(4)]
    with bench.rig() as rig:
        assert rig.run(*chats) == bench.cold(*chats)
        tail = rig.runner.runner._lowering.states.tail
        assert [len({tail.page(state, index) for state in range(4)}) for index in range(9)] == [1] * 8 + [4]


@every_case
def test_the_next_turn_continue_and_regenerate_around_every_boundary(bench):
    """One chat grows past the end of a page, of a group, of both its pages, and of the tail. Copies go to RAM."""
    history, requests = [], []
    with bench.rig(in_flight(bench), slots=1) as rig:

        def computed_again(tokens, known_tokens):
            requests.append(make_request(tokens, 6))
            return known_tokens - rig.serve(requests[-1]).cached_tokens

        for number, boundary in enumerate(range(PAGE_TOKENS, 9 * PAGE_TOKENS, PAGE_TOKENS)):
            length = boundary + (-6, -5, -4, 0, 1)[number % 5]  # the reply ends there, or the prompt
            known_tokens, turn = max(0, len(history) - 1), [*history, *prompt(number, length - len(history))]
            assert computed_again(turn, known_tokens) == 0
            history = turn + rig.tokens(requests[-1])[:-1]
            assert computed_again(turn, length) <= TRAIL_STEP_TOKENS
            assert computed_again(history, length + 5) <= TRAIL_STEP_TOKENS
            history = history + rig.tokens(requests[-1])
        for length in (513, 512, 449, 385, 384, 383, 321, 320, 319, 257, 256, 255, 193, 129, 128, 127, 1):
            assert computed_again([*history[:length], 70], length) <= PAGE_TOKENS * bench.kv.has_state
        assert [rig.result(each) for each in requests] == bench.cold(*requests)
        assert not bench.kv.has_state or rig.engine.checkpoints.ram_bytes


@every_case
def test_a_sequence_comes_back_from_ram(bench):
    first, other = make_request(prompt(0, 470), 10), make_request(prompt(1, 500), 2)
    with bench.rig(in_flight(bench), slots=1, context=512, pages=8, cache_ram_mb=-1) as rig:
        rig.serve(first)
        rig.serve(other)
        assert rig.engine.cache.ram_bytes == 479 * bench.kv.token_bytes
        turn = make_request([*first.prompt, *rig.tokens(first), 70], 20)
        assert rig.serve(turn).cached_tokens >= 479 - TRAIL_STEP_TOKENS * bench.kv.has_state
        assert [rig.result(turn)] == bench.cold(turn)


@every_case
@pytest.mark.parametrize("cache_ram_mb", [0, -1])
def test_requests_are_preempted_in_a_full_pool(bench, cache_ram_mb):
    system = prompt(0, 70)
    requests = [
        make_request([*system, *prompt(1, 240)], 110),
        make_request([*system, *prompt(2, 250)], 90),
        make_request(prompt(3, 60), 40),
    ]
    with bench.rig(in_flight(bench), context=512, pages=10, cache_ram_mb=cache_ram_mb) as rig:
        rig.begin(0, requests[0], reads=False)
        rig.settle()
        rig.begin(1, requests[1])
        rig.begin(2, requests[2])
        rig.settle()
        assert len(rig.engine.regions()[0].pages) < 6
        rig.engine.acknowledge(requests[0].id, 1000)
        rig.settle()
        assert [rig.result(each) for each in requests] == bench.cold(*requests)


@every_case
def test_a_cancelled_request_hands_over_and_its_retry_resumes(bench):
    tokens = prompt(0, 560)
    leader, follower, retry = make_request(tokens, 500), make_request([*tokens[:400], 70], 20), make_request(tokens, 12)
    with bench.rig(in_flight(bench)) as rig:
        rig.begin(0, leader)
        rig.begin(1, follower)
        rig.step(3)
        rig.end(0)
        rig.settle()
        assert rig.outputs[follower.id][-1].cached_tokens >= 192
        rig.begin(0, second := make_request(tokens, 500))
        while len(rig.tokens(second)) < 20:
            rig.step()
        rig.end(0)
        assert rig.serve(retry).cached_tokens >= 559 - TRAIL_STEP_TOKENS
        assert [rig.result(follower), rig.result(retry)] == bench.cold(follower, retry)
        rig.end(1)
        assert rig.engine.cache.held_pages == 0
        assert rig.engine.pool.free_count + rig.engine.cache.device_pages == rig.engine.pool.size


@pytest.mark.parametrize("head_size", [64, 256])
def test_32768_tokens_in_kvarn4_with_a_tail_take_at_most_34_percent_of_f16(head_size):
    """The tail is counted at its longest, as the backend holds it."""
    tokens, kv = 32768, KvShape.uniform(1, 1, head_size, format=KvFormat.of("kvarn4", "kvarn4", 1024))
    qkv, angles, pages = ops.Buffer(3 * head_size), ops.Buffer(32), range(pages_for(tokens))
    layer = [ops.RopeAngles(np.ones(16, np.float32), 1.0, angles), ops.RopeStore(qkv, angles, 0, 1)]
    with closing(CpuRunner(layer, kv, EngineLimits(500, 1, tokens, len(pages), 1), 1)) as runner:
        tail, tail_pages = runner._lowering.states.tail, 0
        for start in range(0, tokens, 500):
            runner.run([SequenceChunk([0] * min(500, tokens - start), start, pages)])
            tail_pages = max(tail_pages, np.count_nonzero(tail._references))
        held_bytes = runner._lowering.pool._pages.nbytes + tail_pages * tail.pool._pages[0].nbytes
    assert tail_pages > (128 + 1024) // PAGE_TOKENS
    assert held_bytes <= 0.34 * tokens * 2 * head_size * 2


def test_a_type_that_does_not_suit_the_heads_is_refused(tmp_path):
    folder = str(write_tiny_model(tmp_path))
    with pytest.raises(StartupError, match="kvarn4 needs heads of 64 or more, not of 16"):
        open_model(Settings.of(model=folder, kv_format=KvFormat.of("f16", "kvarn4")))
    with pytest.raises(StartupError, match="q8_0 needs a head size that 32 divides, not 16"):
        open_model(Settings.of(model=folder, kv_format=KvFormat.of("q8_0", "f16")))
