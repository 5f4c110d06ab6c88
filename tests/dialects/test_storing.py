"""What the Responses API leaves on the server: nothing after a deletion, and nothing on disk with `store: false`."""

import itertools
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.dialects.agents import ChatAgent, ResponsesAgent, StreamingAgent
from tests.dialects.test_history import call_turn, recomputed
from tests.dialects.test_responses import ASK, FUNCTION, prompt_of
from tests.families import EDIT_CALL, READ, READ_CALL
from tests.server import wait_until

pytestmark = pytest.mark.slow

FILE = "warmslot-replies-v1.sqlite"
QUESTION, MORE = {"role": "user", "content": "Fix it."}, {"role": "user", "content": "More."}
SEALED = {"store": False, "include": ["reasoning.encrypted_content"]}


def rows(folder):
    if not (folder / FILE).exists():
        return []
    with closing(sqlite3.connect(folder / FILE)) as database:
        has_table = database.execute("SELECT 1 FROM sqlite_schema WHERE name = 'replies'").fetchone()
        return [data for (data,) in database.execute("SELECT reply FROM replies")] if has_table else []


def replayed(server, response):
    """Returns the prompt of a history that names the response's reasoning and does not hold it."""
    return prompt_of(server, {"input": [QUESTION, response.to_dict()["output"][1], MORE], "store": False})


@pytest.mark.parametrize("flags", [None, [], ["--no-replay-replies"]], ids=["at once", "restarted", "not replaying"])
def test_a_deleted_response_is_gone_from_memory_and_from_the_files_bytes(server, gpt, tmp_path, flags):
    server.use("qwen3", "--kv-disk-dir", tmp_path)
    for secret in ("The code is 4711.", "Another thought."):
        server.say("Yes.", reasoning=secret)
    response, other = gpt.responses.create(**ASK), gpt.responses.create(**ASK)
    assert "4711" in replayed(server, response)
    wait_until(lambda: len(rows(tmp_path)) == 2)
    data, other_data = rows(tmp_path)
    if flags is not None:
        server.use("qwen3", "--kv-disk-dir", tmp_path, *flags)
    gpt.responses.delete(response.id)
    assert rows(tmp_path) == [other_data]
    assert not any(data[-16:] in path.read_bytes() for path in tmp_path.iterdir())
    assert "4711" not in replayed(server, response)
    with pytest.raises(openai.NotFoundError):
        gpt.responses.delete(response.id)
    server.use("qwen3", "--kv-disk-dir", tmp_path)
    assert "Another thought." in replayed(server, other)


def test_a_response_that_referred_to_a_deleted_one_holds_no_copy(server, gpt):
    server.say("It is 4711.")
    first = gpt.responses.create(**ASK)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second = gpt.responses.create(model="any", input=[QUESTION, *references, MORE], max_output_tokens=1)
    assert "4711" in prompt_of(server, {"input": [MORE], "previous_response_id": second.id})
    assert "4711" in gpt.responses.input_items.list(second.id).to_json()
    gpt.responses.delete(first.id)
    assert "4711" not in gpt.responses.input_items.list(second.id).to_json()
    assert server.call("/v1/responses", {"input": [MORE], "previous_response_id": second.id})[0] == 404


def test_a_deletion_that_the_disk_prevents_holds_nobody_up_and_can_be_repeated(server, gpt, tmp_path):
    server.use("qwen3", "--kv-disk-dir", tmp_path)
    response = gpt.responses.create(**ASK, max_output_tokens=1)
    wait_until(lambda: rows(tmp_path))
    with closing(sqlite3.connect(tmp_path / FILE)) as other, ThreadPoolExecutor(1) as pool:
        other.execute("BEGIN EXCLUSIVE")
        deletion, answered_at = pool.submit(gpt.responses.delete, response.id), [time.monotonic()]
        while not deletion.done():
            gpt.responses.retrieve(response.id)
            answered_at.append(time.monotonic())
        longest_wait = max(later - earlier for earlier, later in itertools.pairwise(answered_at))
        assert longest_wait < 0.75 * (answered_at[-1] - answered_at[0])
        with pytest.raises(openai.InternalServerError, match="not deleted"):
            deletion.result()
    gpt.responses.delete(response.id)
    assert not rows(tmp_path)


@pytest.mark.parametrize("agent_type", [ResponsesAgent, StreamingAgent])
@pytest.mark.parametrize("family", ["qwen3.5", "gpt-oss", "qwen3-coder"])
def test_unstored_replies_stay_off_the_disk_and_cost_nothing_after_a_restart(server, gpt, tmp_path, family, agent_type):
    agent, steps = agent_type(gpt, returns_reasoning=False), []
    for calls in ([EDIT_CALL], None, [READ_CALL], [EDIT_CALL]):
        server.use(family, "--kv-disk-dir", tmp_path)
        if not steps or not steps[-1].calls:
            agent.hear("Fix it.")
        if calls:
            steps.append(call_turn(server, agent, calls))
        else:
            server.say("It is fixed now.")
            steps.append(agent.step())
    costs = [recomputed(*pair) for pair in itertools.pairwise(steps)]
    assert costs == [0, 0, 0]
    last = gpt.responses.create(**ASK, max_output_tokens=1)
    gpt.responses.delete(last.id)  # which waits for all earlier writes
    assert rows(tmp_path) == []


def test_an_encrypted_reply_that_returns_after_its_calls_results_changes_nothing(server, gpt, tmp_path):
    server.use("qwen3-coder", "--kv-disk-dir", tmp_path)
    server.say("", [READ_CALL])
    sealed, call = gpt.responses.create(**ASK, tools=[FUNCTION], **SEALED).to_dict()["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Done."}
    endings = [call, result], [sealed, call, result], [call, sealed, result], [call, result, sealed]
    assert len({prompt_of(server, {"input": [QUESTION, *ending]}) for ending in endings}) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("family", "before"), [("qwen3", ["reasoning"]), ("qwen3-coder", [])])
def test_only_a_client_that_asks_for_encrypted_content_gets_a_further_item(
    server, gpt, tmp_path, family, before, stream
):
    def output(**fields):
        server.say("", [READ_CALL])
        return (StreamingAgent if stream else ResponsesAgent)(gpt).respond(**ASK, tools=[FUNCTION], **fields).output

    server.use(family, "--kv-disk-dir", tmp_path)
    assert [item.type for item in output(store=False)] == [*before, "function_call"]
    expected = [*before, "function_call", "reasoning"] if stream else ["reasoning", "function_call"]
    assert [item.type for item in output(**SEALED)] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_an_encrypted_reply_serves_its_tenant_and_any_other_content_is_only_lost(server, gpt, tmp_path, stream):
    server.use("qwen3", "--kv-disk-dir", tmp_path)
    server.say("Yes.", reasoning="The code is 4711.")
    answer = gpt.responses.create(**ASK, store=False, stream=stream)
    reasoning, message = (list(answer)[-1].response if stream else answer).to_dict()["output"]
    sealed = reasoning["encrypted_content"]

    def prompt(content, **fields):
        server.use("qwen3", "--kv-disk-dir", tmp_path)
        item = {"type": "reasoning", "summary": [], "encrypted_content": content}
        return prompt_of(server, {"input": [QUESTION, item, message, MORE], **fields})

    assert "4711" in prompt(sealed)
    visible = prompt(sealed, cache_salt="another")
    assert "Yes." in visible and "4711" not in visible
    from_openai = sealed.split(".")[1]  # its tokens are Fernet's too
    for content in (from_openai, sealed[:60], sealed[:60] + sealed[64:], sealed.replace("sealed1", "sealed2")):
        assert prompt(content) == visible


def test_a_plain_answer_has_no_further_item(server, gpt, tmp_path):
    server.use("smollm2", "--kv-disk-dir", tmp_path)
    server.say("Yes.")
    assert [item.type for item in gpt.responses.create(**ASK, **SEALED).output] == ["message"]


def test_a_chat_completion_that_is_not_to_be_stored_stays_off_the_disk(server, gpt, tmp_path):
    server.use("qwen3", "--kv-disk-dir", tmp_path)
    for store in (False, None):
        server.say("", [READ_CALL])
        tools = [{"type": "function", "function": READ}]
        gpt.chat.completions.create(model="any", messages=[QUESTION], tools=tools, store=store)
    gpt.responses.delete(gpt.responses.create(**ASK, max_output_tokens=1).id)
    assert len(rows(tmp_path)) == 1


def test_such_a_chat_costs_nothing_while_the_server_runs(server, gpt, tmp_path):
    server.use("qwen3.5", "--kv-disk-dir", tmp_path)
    agent = ChatAgent(gpt, returns_reasoning=False)
    agent.extra["store"] = False
    agent.hear("Fix it.")
    assert recomputed(call_turn(server, agent, [EDIT_CALL]), call_turn(server, agent, [READ_CALL])) == 0
