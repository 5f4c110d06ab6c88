"""The default model's own tokens finish a loop of call, result and answer, with each official client."""

import json
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import agents
import anthropic
import openai
import pytest

from tests.server import Server

pytestmark = pytest.mark.slow
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

ABOUT = {"name": "get_weather", "description": "Gets the current weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CITIES = iter(["Paris", "Oslo", "Lima", "Rome", "Cairo", "Tokyo", "Berlin", "Madrid", "Vienna", "Dublin"])


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


class Weather:
    """A question about a city that no other test asks about, so that only its own first turn can be in the cache."""

    def __init__(self):
        self.city, self.calls = next(CITIES), []
        self.question = f"What is the temperature in {self.city}?"

    def get_weather(self, city: str) -> str:
        """Gets the current weather in a city."""
        self.calls.append(city)
        return '{"temperature_c": 17}'

    def check(self, answer, usages):
        assert self.calls == [self.city] and "17" in answer and len(usages) == 2
        for first, second in pairwise(usages):  # the last token of a reply is sampled, and never computed
            assert first.cached < first.prompt and second.cached >= first.prompt + first.generated - 1


@pytest.fixture(scope="module")
def real_server():
    with Server("-c", 4096, "-t", 1) as server:
        yield server


@pytest.fixture
def options(real_server):
    return {"base_url": f"{real_server.url}/v1", "api_key": "unused", "max_retries": 0}


def responses_usage(usage):
    return Usage(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)


@streamed_or_not
def test_openai_chat(options, stream):
    def ask():
        tools = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
        body = {"model": "any", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 64}
        if not stream:
            return client.chat.completions.create(**body)
        with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    weather = Weather()
    messages = [{"role": "user", "content": weather.question}]
    with openai.OpenAI(**options) as client:
        messages.append((first := ask()).choices[0].message)
        for call in messages[-1].tool_calls:
            result = weather.get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        second = ask()
    assert [each.choices[0].finish_reason for each in (first, second)] == ["tool_calls", "stop"]
    usages = [
        Usage(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)
        for usage in (first.usage, second.usage)
    ]
    weather.check(second.choices[0].message.content, usages)


@streamed_or_not
def test_openai_responses(options, stream):
    def ask():
        tools = [{"type": "function", **ABOUT, "parameters": SCHEMA}]
        body = {"model": "any", "input": items, "tools": tools, "temperature": 0, "max_output_tokens": 64}
        if not stream:
            return client.responses.create(**body)
        with client.responses.stream(**body) as events:
            return events.get_final_response()

    weather = Weather()
    items = [{"role": "user", "content": weather.question}]
    with openai.OpenAI(**options) as client:
        items += (first := ask()).output
        for call in (item for item in first.output if item.type == "function_call"):
            result = weather.get_weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        second = ask()
    assert second.status == "completed"
    weather.check(second.output_text, [responses_usage(each.usage) for each in (first, second)])


@streamed_or_not
def test_anthropic_messages(real_server, options, stream):
    def ask():
        body = {"model": "any", "messages": messages, "tools": [ABOUT | {"input_schema": SCHEMA}], "max_tokens": 64}
        if not stream:
            return client.messages.create(**body, extra_body={"temperature": 0})
        with client.messages.stream(**body, extra_body={"temperature": 0}) as events:
            return events.get_final_message()

    weather = Weather()
    messages = [{"role": "user", "content": weather.question}]
    with anthropic.Anthropic(**options | {"base_url": real_server.url}) as client:
        first = ask()
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": weather.get_weather(**block.input)}
            for block in first.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        second = ask()
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    usages = [
        Usage(usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens)
        for usage in (first.usage, second.usage)
    ]
    weather.check(second.content[0].text, usages)


@streamed_or_not
@pytest.mark.parametrize("api", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
async def test_the_agents_sdk(options, api, stream):
    agents.set_tracing_disabled(True)  # or it would upload each run to OpenAI
    weather, settings = Weather(), agents.ModelSettings(temperature=0, max_tokens=64, include_usage=True)
    async with openai.AsyncOpenAI(**options) as client:
        tools = [agents.function_tool(weather.get_weather)]
        agent = agents.Agent("Forecaster", model=api("any", client), model_settings=settings, tools=tools)
        if stream:
            result = agents.Runner.run_streamed(agent, weather.question, max_turns=2)
            assert "run_item_stream_event" in [event.type async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, weather.question, max_turns=2)
    weather.check(result.final_output, [responses_usage(each.usage) for each in result.raw_responses])


def test_the_readmes_example(real_server):
    """Only its address is changed, since port 8080 may be taken."""
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    [example] = re.findall(r"^```python\n(.*?)^```", readme, re.S | re.M)
    before, after = example.split("http://localhost:8080")
    done = subprocess.run([sys.executable, "-c", before + real_server.url + after], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Lisbon is 17" in done.stdout
