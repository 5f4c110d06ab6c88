import itertools
import json

import openai
import pytest

from tests.dialects.agents import ChainingAgent, ChatAgent, MessagesAgent, ResponsesAgent
from tests.families import EDIT_CALL, FAMILIES, READ, READ_CALL
from tests.scripted import ScriptedServer
from tests.server import wait_until

pytestmark = pytest.mark.slow

AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "chained": ChainingAgent, "messages": MessagesAgent}
TOOLS = [{"type": "function", "function": READ}]


@pytest.fixture(params=AGENTS)
def new_agent(request, gpt, claude):
    return lambda **options: AGENTS[request.param](claude if request.param == "messages" else gpt, **options)


def call_turn(server, agent, calls=(READ_CALL,), **options):
    content = "I will look." if server.family.has_preamble else ""
    server.say(content, calls, "The user wants a change, so I should look at the file first.", **options)
    step = agent.step()
    assert (step.content, [call[1:] for call in step.calls]) == (content, list(calls))
    agent.report([(id, f"{n} lines:\n" + "total = total + 1\n" * 8) for n, (id, _, _) in enumerate(step.calls)])
    return step


def recomputed(before, after):
    """Tokens of the last prompt and its reply that were computed again. A reply's last token never was."""
    return before.prompt_tokens + before.reply_tokens - 1 - after.cached_tokens


def converse(server, agent):
    """Twenty replies: five questions, each with three rounds of calls and an answer."""
    steps = []
    for question in range(5):
        agent.hear(f"Please fix problem number {question}.")
        for calls in ([READ_CALL], [READ_CALL, EDIT_CALL][: 1 + server.family.parallel], [EDIT_CALL]):
            steps.append(call_turn(server, agent, calls))
        server.say("It is fixed now.", reasoning="That was all.")
        steps.append(agent.step())
    return steps


def computed_over_new(steps):
    """New tokens are those by which the prompt has grown, less those that the model generated."""
    computed = sum(step.prompt_tokens - step.cached_tokens for step in steps[1:])
    generated = sum(step.reply_tokens - 1 for step in steps[:-1])
    return computed / (steps[-1].prompt_tokens - steps[0].prompt_tokens - generated)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gpt-oss", "smollm2"])
def test_twenty_turns_compute_little_but_the_new_tokens(server, new_agent, family):
    server.use(family)
    agent = new_agent(returns_reasoning=family != "qwen3.5")
    assert 0.99 <= computed_over_new(converse(server, agent)) <= 1.1


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3-coder", "llama3.1", "mistral", "mistral-ids", "mistral-list"])
def test_a_call_that_is_written_anew_costs_nothing(server, claude, family):
    server.use(family)
    agent = MessagesAgent(claude)
    agent.hear("Fix it.")
    steps = [call_turn(server, agent, [EDIT_CALL]) for _ in range(3)]
    assert [recomputed(*pair) for pair in itertools.pairwise(steps)] == [0, 0]


def test_the_flag_turns_replay_off(server, gpt):
    server.use("qwen3", "--no-replay-replies")
    agent = ChatAgent(gpt)
    agent.hear("Fix it.")
    first, second = call_turn(server, agent), call_turn(server, agent)
    assert 0 < recomputed(first, second) < first.reply_tokens
    prompt = server.json("/apply-template", {"messages": agent.history} | agent.extra)["prompt"]
    assert prompt.count('{"lines": 20, "path": "src/é.py"}') == 2


def test_a_call_that_was_really_changed_is_the_clients_and_so_is_another_tenants(server, gpt):
    agent = ChatAgent(gpt)
    agent.hear("Fix it.")
    call_turn(server, agent)

    def prompt(**fields):
        return server.json("/apply-template", {"messages": agent.history} | agent.extra | fields)["prompt"]

    assert '{"path" : "src/é.py" ,  "lines" : 20}' in prompt()
    assert '{"lines": 20, "path": "src/é.py"}' in prompt(cache_salt="other")
    agent.history[1]["tool_calls"][0]["function"]["arguments"] = '{"path":"b.py"}'
    assert '{"path": "b.py"}' in prompt()
    assert "src/" not in prompt()


def test_a_changed_call_costs_that_turn_alone(server, claude):
    server.use("qwen3.5")
    agent = MessagesAgent(claude)
    agent.hear("Fix it.")
    steps = [call_turn(server, agent)]
    agent.history[1]["content"][-1]["input"] = {"path": "other.py"}
    steps += [call_turn(server, agent), call_turn(server, agent)]
    agent.hear("And this.")
    steps.append(call_turn(server, agent))
    changed, *later = (recomputed(*pair) for pair in itertools.pairwise(steps))
    assert 0 < changed < steps[0].reply_tokens
    assert later == [0, 0]


def test_a_reply_that_tokenises_differently_costs_that_turn_alone(server, new_agent):
    agent = new_agent()
    agent.hear("Fix it.")
    steps = [call_turn(server, agent, by_character=turn == 1) for turn in range(4)]
    assert recomputed(steps[0], steps[1]) == recomputed(steps[2], steps[3]) == 0
    assert steps[1].prompt_tokens <= steps[2].cached_tokens < steps[1].prompt_tokens + 10


def test_an_answer_without_its_reasoning_costs_that_turn_alone(server, gpt):
    agent, steps = ChatAgent(gpt, returns_reasoning=False), []
    for _ in range(3):
        agent.hear("Why?")
        server.say("Because.")
        steps.append(agent.step())
    assert [step.cached_tokens for step in steps[1:]] == [step.prompt_tokens for step in steps[:-1]]


def test_a_replayed_prompt_gives_what_it_gives_cold_and_alone(server, gpt):
    agent = ChatAgent(gpt)
    agent.hear("Fix it.")
    call_turn(server, agent)
    body = {"messages": agent.history, "tools": TOOLS} | agent.extra
    sampling = {"seed": 3, "max_tokens": 8, "n_probs": 2, "return_tokens": True}
    server.json("/v1/chat/completions", body | {"max_tokens": 0})
    warm = server.json("/v1/chat/completions", body | sampling)
    prompt = server.json("/apply-template", body)["prompt"]
    cold = server.json("/completion", {"prompt": prompt, "cache_salt": "cold"} | sampling)
    assert (warm["timings"]["prompt_n"], cold["timings"]["cache_n"]) == (1, 0)
    assert warm["choices"][0]["logprobs"]["content"] == cold["completion_probabilities"]


def test_a_responses_replay_whose_state_is_gone_goes_on_from_what_is_visible(server, gpt, tmp_path):
    agent = ResponsesAgent(gpt, returns_reasoning=False)
    agent.hear("Fix it.")
    first = call_turn(server, agent)
    server.use("qwen3", "--trace", tmp_path / "trace")
    second = call_turn(server, agent)
    assert second.cached_tokens == first.prompt_tokens
    wait_until(lambda: any("continues from the visible history" in line for line in server.log[server.log_start :]))
    lost, _, _, _, reply, *_ = map(json.loads, (tmp_path / "trace").read_text().splitlines())
    assert (lost["event"], lost["turns"], lost["request"]) == ("reply_state_lost", [2], reply["request"])
    assert (reply["event"], reply["cached_tokens"], reply["version"]) == ("reply", second.cached_tokens, 1)
    assert recomputed(second, call_turn(server, agent)) == 0


def test_a_call_is_found_after_a_restart_with_a_disk_cache(chat_model, tmp_path):
    (tmp_path / "template").write_text(FAMILIES["qwen3.5"].template)
    flags = ["--chat-template-file", tmp_path / "template", "--kv-disk-dir", tmp_path / "kv"]
    with ScriptedServer("-m", chat_model, "-c", 4096, "-np", 1, "--kv-cache-min-tokens", 64, *flags) as server:
        server.family = FAMILIES["qwen3.5"]
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            agent = ChatAgent(client, returns_reasoning=False)
            agent.hear("Fix it.")
            before = call_turn(server, agent, [EDIT_CALL])
            server.restart()
            client.base_url = f"{server.url}/v1"
            assert recomputed(before, call_turn(server, agent)) == 0
