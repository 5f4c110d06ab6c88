import json
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.http.wire import ENDLESS, fresh_salt, post, sampled, stream, wait_for_decoding, wait_for_idle
from warmslot.api.pipeline.constraints import MAX_SOURCE_CHARS, Constraints
from warmslot.api.pipeline.fields import GenerationFields
from warmslot.errors import InvalidRequestError
from warmslot.loading.model import open_model
from warmslot.requests import Grammar
from warmslot.settings import RequestDefaults, Settings
from warmslot.structured.rules import grammar_rule, json_rule

pytestmark = pytest.mark.slow

PROMPT = "Ada is 36 and likes chess. As JSON:"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "likes": {"type": "array", "items": {"enum": ["chess", "go"]}, "maxItems": 2},
    },
    "required": ["name", "age", "likes"],
    "additionalProperties": False,
}
WORDS = {"grammar": 'root ::= (" " [a-z]+){30}'}


def refusal(server, body):
    status, answer = server.call("/completion", {"prompt": "Hi"} | body)
    assert status == 400, answer
    return answer["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": PERSON},
        {"response_format": {"type": "json_object", "schema": PERSON}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": PERSON, "strict": True}}},
    ],
)
def test_every_choice_follows_the_schema(client, fields):
    answer = client.completions.create(model="m", prompt=PROMPT, n=2, max_tokens=200, seed=1, extra_body=fields)
    for choice in answer.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), PERSON)


@pytest.mark.parametrize("fields", [{"json_schema": {}}, {"response_format": {"type": "json_object"}}])
def test_without_a_schema_it_is_any_object(tiny, fields):
    assert tiny.json("/completion", {"prompt": "a", "n_predict": 1} | fields)["content"] == "{"


def test_a_streamed_reply_follows_a_grammar_whatever_the_weights(tiny):
    chunks = stream(tiny, "/completion", {"prompt": "a", "n_predict": 99, "grammar": 'root ::= [à-ü]{5} "!"'})
    assert re.fullmatch("[à-ü]{5}!", "".join(chunk["content"] for chunk in chunks))
    assert chunks[-1]["stop_type"] == "eos"


def test_cached_and_batched_replies_equal_the_cold_one(smol):
    body = {"prompt": PROMPT, "seed": 3, "repeat_penalty": 1.2} | WORDS | fresh_salt()
    expected, cached_tokens = sampled(smol, body)
    assert not cached_tokens
    with ThreadPoolExecutor() as pool:
        others = [body | {"grammar": ""}, body | {"grammar": None, "json_schema": PERSON}]
        again, free, _ = pool.map(lambda each: sampled(smol, each), [body, *others])
    assert again[0] == expected != free[0] and again[1]


CHAIN = {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(5000)} | {"5000": {}}
REFUSED = [
    (WORDS | {"json_schema": PERSON}, "grammar and json_schema conflict"),
    (WORDS | {"response_format": {"type": "json_object"}}, "grammar and response_format conflict"),
    (WORDS | {"grammar_lazy": True}, "grammar_lazy"),
    ({"response_format": {"type": "xml"}}, "'xml'"),
    ({"json_schema": [1]}, "json_schema"),
    ({"json_schema": {"type": "string", "minLength": 3, "maxLength": 2}}, "Unsatisfiable"),
    ({"json_schema": {"enum": list(range(200_000))}}, "too large"),
    ({"json_schema": {"const": "x" * MAX_SOURCE_CHARS}}, "too large"),
    ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "chain of references"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"if": {}}, "strict": True}}}, '"if"'),
    ({"grammar": 'root ::= root "a" | "b"'}, "left recursion"),
    ({"grammar": '%llguidance {}\nstart: "a" rest\nrest: rest "b"'}, "cannot go on"),
]


def test_refusals_name_the_cause_and_cost_a_running_stream_nothing(pinged):
    """The last one fails after its first token, so it needs the slot."""
    *early, (late, late_cause) = REFUSED
    with post(pinged, "/completion", ENDLESS):
        [before] = wait_for_decoding(pinged)
        for body, cause in early:
            assert cause in refusal(pinged, body)
        assert wait_for_decoding(pinged)[0]["id_task"] == before["id_task"]
    assert late_cause in refusal(pinged, late)
    assert pinged.json("/completion", {"prompt": "a", "grammar": 'root ::= "ok"'})["content"] == "ok"


def test_a_remote_reference_is_not_fetched(tiny):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        assert url in refusal(tiny, {"json_schema": {"$ref": url}})
        assert not select.select([listener], [], [], 0)[0]


def test_hanging_up_frees_the_slot(pinged):
    with post(pinged, "/completion", ENDLESS | {"grammar": "root ::= [a-z]+"}):
        wait_for_decoding(pinged)
    wait_for_idle(pinged)


def test_the_flags_apply_to_requests_without_a_constraint():
    constraints = Constraints(RequestDefaults(json_schema=PERSON), None)
    assert constraints.rule(GenerationFields(grammar="")) == json_rule(PERSON, strict=False)
    assert constraints.rule(GenerationFields(**WORDS)) == grammar_rule(WORDS["grammar"])
    assert Constraints(RequestDefaults(), None).rule(GenerationFields(json_schema="")) is None


async def test_200_tools_fit_one_grammar_and_verdicts_are_remembered(tiny_model, monkeypatch):
    def tool(number):
        properties = {f"p{number}_{index}": {"type": "string", "description": "x" * 2000} for index in range(12)}
        return f't{number}: "{number}:" a{number}\na{number}: {json_rule({"properties": properties}, strict=False)}'

    source = "\n".join(["start: " + " | ".join(f"t{number}" for number in range(200)), *map(tool, range(200))])
    constraints = Constraints(RequestDefaults(), open_model(Settings.of(model=str(tiny_model))).tokenizer)
    for _ in range(2):
        await constraints.check(Grammar(source, '199:{"p199_3": "'))
        with pytest.raises(InvalidRequestError, match="does not match"):
            await constraints.check(Grammar(source, '199:{"p0_'))
        monkeypatch.setattr(constraints, "_find_error", None)
