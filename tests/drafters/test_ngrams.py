import random

import pytest

from warmslot.speculative.ngrams import SURE_MATCH_TOKENS, NgramDrafter


def longest_match(tokens):
    """Its length, and what follows the latest such match."""

    def length(end):
        return next(n for n in range(end + 1) if n == end or tokens[end - 1 - n] != tokens[-1 - n])

    end = max(range(len(tokens)), key=lambda end: (min(length(end), SURE_MATCH_TOKENS), end))
    return length(end), tokens[end]


@pytest.mark.parametrize("min_match_tokens", [1, 2, 5])
@pytest.mark.parametrize("vocabulary", [(0, 1), (7, 256, 0xD800, 0xDC00, 248_000)])
def test_the_guess_follows_the_latest_of_the_longest_matches(vocabulary, min_match_tokens):
    rng = random.Random(0)
    tokens = rng.choices(vocabulary, k=1)
    drafter = NgramDrafter(tokens, min_match_tokens)
    while len(tokens) < 300:
        tokens += rng.choices(vocabulary, k=rng.choice((0, 1, 1, 4)))
        drafter.follow(tokens)
        length, guess = longest_match(tokens)
        for each in (drafter, NgramDrafter(tokens, min_match_tokens)):
            assert (each.chances(1) and each.draft(1)) == ([guess] if length >= min_match_tokens else [])


def test_a_short_period_is_drafted_many_times_over():
    assert NgramDrafter([9, 1, 2, 3, 1, 2]).draft(8) == [3, 1, 2, 3, 1, 2, 3, 1]


def test_a_match_must_be_as_long_as_asked():
    text = list(range(100))
    assert [bool(NgramDrafter(text + text[:n], 40).chances(1)) for n in (39, 40)] == [False, True]


def test_chances_grow_along_a_draft_and_follow_what_the_text_has_shown():
    def after(text):
        (drafter := NgramDrafter(text[:1])).follow(text)
        return drafter.chances(48)

    fresh = after([1, 2, 3, 1, 2])
    assert len(fresh) == 48 and fresh == sorted(fresh)
    misleading = [token for n in range(30) for token in (1, 2, 100 + n)]
    reliable = [token for n in range(30) for token in (1, 2, 3, 100 + n)]
    assert after([*misleading, 1, 2])[0] < 0.1 < fresh[0] < 0.8 < after([*reliable, 1, 2])[0]
