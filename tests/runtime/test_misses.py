"""The reasons that a server's tests cannot bring about cheaply."""

import pytest

from warmslot.api.monitoring.explaining import cache_fields
from warmslot.cache.hashes import pack
from warmslot.cache.misses import Outcome, RecentSequences, find_miss
from warmslot.chat.token_origin import TokenOrigin
from warmslot.requests import EngineOutput, EngineRequest, SamplingParams

PROMPT = list(range(200))


def miss(sequences, cached_tokens, prompt=PROMPT, slack_tokens=0, **fields):
    read = EngineOutput(0, 0, cached_tokens, len(prompt), 0, 0, 1, None, (), None, **fields)
    earlier = sequences.closest(b"", pack(prompt))
    return find_miss(
        EngineRequest(0, prompt, SamplingParams()), read, earlier, earlier.outcome.replica != 0, slack_tokens
    )


@pytest.mark.parametrize(
    ("earlier", "outcome", "cached_tokens", "fields", "expected"),
    [
        (PROMPT[:150], Outcome(1, 150), 0, {}, ("other_replica", 0)),
        (PROMPT[:150], Outcome(1, 150), 128, {}, ("other_replica", 128)),
        (PROMPT[:15], Outcome(1, 15), 0, {}, ("other_replica", 0)),
        (PROMPT[:150], Outcome(1, 128, "cancelled"), 128, {}, ("cancelled", 128)),
        (PROMPT[:150], Outcome(0, 64, "shifted"), 64, {}, ("shifted", 64)),
        (PROMPT[:150], Outcome(0, 64, "shifted"), 0, {}, ("evicted", 0)),
        (PROMPT[:150], Outcome(0, 128, "cancelled"), 128, {}, ("cancelled", 128)),
        (PROMPT[:150], Outcome(0, 128, "cancelled"), 64, {}, ("evicted", 64)),
        (PROMPT[:150], Outcome(0, 150), 64, {"recompute_reason": "why"}, ("no_checkpoint", 64)),
        (PROMPT[:150], Outcome(0, 150), 144, {"slack_tokens": 16}, ("new", 150)),
        (PROMPT, Outcome(0, 200), 195, {"slack_tokens": 16}, ("no_checkpoint", 195)),
        ([*PROMPT[:20], 7, *PROMPT[20:]], Outcome(0, 201), 199, {"is_approximate": True}, ("differs", 20)),
        ([*PROMPT[:20], 7], Outcome(0, 21), 128, {}, ("new", 128)),  # as after a restart with a disk tier
    ],
)
def test_reasons(earlier, outcome, cached_tokens, fields, expected):
    (sequences := RecentSequences()).add(b"", pack(earlier), outcome)
    assert miss(sequences, cached_tokens, **fields)[:2] == expected


def test_an_edit_is_named_beside_the_checkpoint_that_it_falls_back_to():
    (sequences := RecentSequences()).add(b"", pack([*PROMPT[:150], 7]), Outcome(0, 151))
    found, earlier = miss(sequences, 64, recompute_reason="why"), sequences.closest(b"", pack(PROMPT))
    fields = cache_fields(
        EngineOutput(0, 0, 64, 200, 0, 0, 1, None, (), None), found, earlier, lambda at: TokenOrigin("system", at - 5)
    )
    assert fields["cache_miss"]["differs_at"] == {"token": 150, "message": "system", "message_token": 145}
    assert fields["cache_miss"]["explanation"].startswith(
        "no checkpoint fits beyond token 64 (token 59 of system), and"
    )


def test_a_chat_takes_the_room_of_its_longest_turn_and_the_oldest_chat_goes_first():
    sequences = RecentSequences(max_bytes=2000)
    for first in (1, 2, 3):
        for length in (100, 200, 150):
            sequences.add(b"", pack([first, *PROMPT[:length]]), Outcome(0, length))
    assert [sequences.closest(b"", pack([first, *PROMPT])).shared_tokens for first in (1, 2, 3)] == [0, 201, 201]
    assert sequences.closest(b"other", pack([3, *PROMPT])).shared_tokens == 0
