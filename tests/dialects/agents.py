"""An agent in each dialect, on the official clients. Each returns calls with their JSON written anew."""

import json
import secrets
from typing import NamedTuple

from tests.families import EDIT, READ

SYSTEM = "You are a careful agent. " * 20


class Step(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    content: str
    calls: list  # of (id, name, arguments)


def rewritten(arguments):
    return dict(reversed(arguments.items()))


class Agent:
    def __init__(self, client, *, returns_reasoning=True):
        self.client = client
        self.returns_reasoning = returns_reasoning
        self.history = []
        self.extra = {"cache_salt": secrets.token_hex(8)}

    def hear(self, text):
        self.history.append({"role": "user", "content": text})


class ChatAgent(Agent):
    def step(self):
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        tools = [{"type": "function", "function": function} for function in (READ, EDIT)]
        answer = self.client.chat.completions.create(model="any", messages=messages, tools=tools, extra_body=self.extra)
        message, usage = answer.choices[0].message.to_dict(), answer.usage
        calls = []
        for call in message.get("tool_calls", ()):
            calls.append((call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])))
            call["function"]["arguments"] = json.dumps(rewritten(calls[-1][2]))
        if not self.returns_reasoning:
            message.pop("reasoning_content", None)
        self.history.append(message)
        cached_tokens = usage.prompt_tokens_details.cached_tokens
        return Step(usage.prompt_tokens, cached_tokens, usage.completion_tokens, message["content"] or "", calls)

    def report(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class ResponsesAgent(Agent):
    def respond(self, **fields):
        return self.client.responses.create(**fields)

    def create(self, **options):
        tools = [{"type": "function", "strict": False} | function for function in (READ, EDIT)]
        answer = self.respond(
            model="any", instructions=SYSTEM, input=self.history, tools=tools, extra_body=self.extra, **options
        )
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in answer.output if i.type == "function_call"]
        usage, cached_tokens = answer.usage, answer.usage.input_tokens_details.cached_tokens
        return answer, Step(usage.input_tokens, cached_tokens, usage.output_tokens, answer.output_text, calls)

    def step(self):
        answer, step = self.create(store=False, include=["reasoning.encrypted_content"])
        for item in (item.to_dict() for item in answer.output):
            if "arguments" in item:
                item["arguments"] = json.dumps(rewritten(json.loads(item["arguments"])))
            if item["type"] == "reasoning" and not self.returns_reasoning:
                item = {"type": "reasoning", "summary": [], "encrypted_content": item["encrypted_content"]}
            self.history.append(item)
        return step

    def report(self, results):
        self.history += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]


class StreamingAgent(ResponsesAgent):
    """Like Codex, it takes each item from the event that ends it."""

    def respond(self, **fields):
        events = list(self.client.responses.create(**fields, stream=True))
        response = events[-1].response
        response.output = [event.item for event in events if event.type == "response.output_item.done"]
        return response


class ChainingAgent(ResponsesAgent):
    previous_id = None

    def step(self):
        answer, step = self.create(previous_response_id=self.previous_id)
        self.previous_id, self.history = answer.id, []
        return step


class MessagesAgent(Agent):
    def step(self):
        stamp = f"x-anthropic-billing-header: cc_version=2.1.{secrets.token_hex(2)}; cch={secrets.token_hex(3)};"
        answer = self.client.messages.create(
            model="any",
            max_tokens=10**6,
            system=[{"type": "text", "text": stamp}, {"type": "text", "text": SYSTEM}],
            messages=self.history,
            tools=[
                {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
                for f in (READ, EDIT)
            ],
            thinking={"type": "adaptive"},
            extra_body=self.extra,
        )
        blocks = [block.to_dict() for block in answer.content if self.returns_reasoning or block.type != "thinking"]
        calls = [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        blocks = [block | {"input": rewritten(block["input"])} if "input" in block else block for block in blocks]
        self.history.append({"role": "assistant", "content": blocks})
        usage, content = answer.usage, "".join(block.get("text", "") for block in blocks)
        prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
        return Step(prompt_tokens, usage.cache_read_input_tokens, usage.output_tokens, content, calls)

    def report(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        self.history.append({"role": "user", "content": blocks})
