from collections import Counter

import pytest

from tests.together.combinations import FAMILIES, POOL_TOKENS, check

KV_TYPES = ("f16", "bf16", "q8_0", "q4_0", "kvarn4")  # each further one is compiled; `python -m tests.together` has all


@pytest.mark.slow
def test_every_combination_equals_its_cold_lone_run(tmp_path):
    seen = sum((check(seed, KV_TYPES, tmp_path, [each]) for seed, each in enumerate(FAMILIES * 4)), Counter())
    wanted = {*FAMILIES, *KV_TYPES, "ngram-simple", "draft-simple", "draft-mtp", "cancelled", "accepted", "rejected"}
    assert seen.keys() == wanted | {f"hits, {tier}" for tier in POOL_TOKENS}
