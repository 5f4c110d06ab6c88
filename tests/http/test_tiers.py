"""With a pool that is too small: the RAM tier, preemption, and the disk."""

import pytest

from tests.http.wire import (
    CRAMPED_DISK_MIN_TOKENS,
    CRAMPED_KEYS,
    CRAMPED_POOL_TOKENS,
    fresh_salt,
    key,
    random_tokens,
    sampled,
)
from warmslot.bench.session import together
from warmslot.cache.hashes import common_prefix_length

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
TOPICS = ["bees", "volcanoes", "sailing", "chess", "bread", "comets"]


def cached_for_strangers(server, body, stranger_key):
    """What another key finds, another salt, and the two together. Each asks for little, since it must compute it."""
    start = {"prompt": body["prompt"][:70], "n_predict": 1}
    own_salt = {"cache_salt": body["cache_salt"]}
    askers = [(stranger_key, own_salt), (CRAMPED_KEYS[0], fresh_salt()), (stranger_key, {})]
    return [server.call("/completion", start | salt, headers=key(its))[1]["timings"]["cache_n"] for its, salt in askers]


def test_a_conversation_comes_back_from_ram_for_its_tenant_alone(cramped):
    body = {"prompt": random_tokens("ram", 150), "seed": 1} | fresh_salt()  # too short for the disk
    cold, _ = sampled(cramped, body)
    assert cached_for_strangers(cramped, body, CRAMPED_KEYS[1]) == [0, 0, 0]
    cramped.json("/completion", {"prompt": random_tokens("flood", CRAMPED_POOL_TOKENS - 2), "n_predict": 1})
    assert cached_for_strangers(cramped, body, CRAMPED_KEYS[2]) == [0, 0, 0]
    assert sampled(cramped, body) == (cold, 149)


def test_six_chats_with_titles_take_turns_on_two_slots_and_compute_only_what_is_new(cramped):
    options = {"max_tokens": 6, "temperature": 0, "return_tokens": True} | fresh_salt()
    seen, computed, necessary = [[]], [], []

    def ask(messages):
        prompt = cramped.json(
            "/tokenize", {"content": cramped.json("/apply-template", {"messages": messages})["prompt"]}
        )
        prompt, answer = prompt["tokens"], cramped.json(CHAT, options | {"messages": messages})
        computed.append(answer["timings"]["prompt_n"])
        necessary.append(len(prompt) - max(common_prefix_length(prompt, earlier) for earlier in seen))
        seen.append(prompt + answer["choices"][0]["tokens"][:-1])
        return answer["choices"][0]["message"]

    system = {"role": "system", "content": "You are a patient teacher who answers in plain words. " * 6}
    chats = {topic: [system] for topic in TOPICS}
    for question in ("Tell me about {}.", "What else is known of {}?", "Why do people like {}?"):
        for topic, messages in chats.items():
            messages.append({"role": "user", "content": question.format(topic)})
            messages.append(ask(messages))
            ask([{"role": "system", "content": "Write a title."}, messages[-2]])
    assert sum(necessary) > CRAMPED_POOL_TOKENS
    assert sum(necessary) <= sum(computed) <= 1.05 * sum(necessary)


def test_requests_that_overflow_the_pool_together_all_finish_unchanged(cramped):
    """Any two prompts fill the pool exactly, so one of them is preempted when their replies begin a new page."""
    options = {"n_predict": 24, "ignore_eos": True, "seed": 4}
    bodies = [options | {"prompt": random_tokens(name, CRAMPED_POOL_TOKENS // 2 - 2)} for name in "wxyz"]
    salt = fresh_salt()
    crowded = together(lambda body: sampled(cramped, body | salt), bodies)
    assert crowded == [sampled(cramped, body | {"cache_prompt": False}) for body in bodies]
    assert {cached_tokens for _, cached_tokens in crowded} == {0}


def test_a_restart_keeps_conversations_and_slot_files_for_their_tenants_alone(cramped):
    system = {"role": "system", "content": "Be brief and kind. " * (CRAMPED_DISK_MIN_TOKENS // 5)}
    messages = [system, {"role": "user", "content": "Name a river."}]
    salt = fresh_salt()
    first = cramped.json(CHAT, {"messages": messages, "max_tokens": 8, "temperature": 0} | salt)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "And a lake?"}]
    prompt = cramped.json("/tokenize", {"content": cramped.json("/apply-template", {"messages": messages})["prompt"]})
    next_turn = {"prompt": prompt["tokens"], "seed": 5} | salt
    cold_turn, _ = sampled(cramped, next_turn | fresh_salt())

    short = {"prompt": random_tokens("file", 100), "seed": 6, "id_slot": 0} | salt  # too short for the disk tier
    cold_short, _ = sampled(cramped, short)
    cramped.json("/slots/0?action=save", {"filename": "short"} | salt)

    cramped.restart()
    assert cached_for_strangers(cramped, next_turn, CRAMPED_KEYS[3]) == [0, 0, 0]
    assert sampled(cramped, next_turn) == (cold_turn, cached_tokens := first["usage"]["total_tokens"] - 1)
    assert cramped.metrics()["warmslot_cached_tokens_total 0 disk"] == cached_tokens
    cramped.json("/slots/1?action=restore", {"filename": "short"} | salt)
    assert sampled(cramped, short) == (cold_short, 99)
