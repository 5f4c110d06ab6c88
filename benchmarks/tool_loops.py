"""Counts the loops of call, result and answer that a model finishes with greedy sampling, on a fixed set of tasks."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

from benchmarks.servers import WARMSLOT, running
from warmslot.bench.endpoint import Endpoint

MAX_TURNS, MAX_TOKENS = 3, 96

Outcome = Literal["finished", "made no call", "kept calling", "lost the result"]


class Tool(NamedTuple):
    name: str
    description: str
    parameter: str
    result: str  # it returns this whatever it is given

    def definition(self) -> dict[str, Any]:
        schema = {"type": "object", "properties": {self.parameter: {"type": "string"}}, "required": [self.parameter]}
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}


class Task(NamedTuple):
    question: str
    fact: str  # the answer must have it, and only a result does
    tools: tuple[Tool, ...]


WEATHER = Tool("get_weather", "Gets the current weather in a city.", "city", '{"temperature_c": 17, "sky": "cloudy"}')
STOCK = Tool("get_stock_price", "Gets the latest price of a stock.", "symbol", '{"price_usd": 231.5}')
ORDER = Tool("track_order", "Finds where an order is.", "order_id", '{"status": "in transit", "location": "Leipzig"}')
TIME = Tool("get_time", "Gets the local time in a city.", "city", "09:41")
FILE = Tool("read_file", "Reads a text file.", "path", "The meeting has moved to Thursday.")
PHONE = Tool("find_phone_number", "Looks up a contact's phone number.", "name", "555-0142")
USER = Tool("find_customer_id", "Finds the id of a customer.", "name", '{"customer_id": "C-77"}')
BALANCE = Tool("get_balance", "Gets the balance for a customer id.", "customer_id", '{"balance_eur": 482}')
TASKS = (
    Task("What is the temperature in Paris right now?", "17", (WEATHER,)),
    Task("How much is one share of AAPL?", "231.5", (STOCK,)),
    Task("Where is my order A1234?", "Leipzig", (ORDER,)),
    Task("What time is it in Tokyo?", "9:41", (TIME,)),
    Task("Read notes.txt and tell me the day of the meeting.", "Thursday", (FILE,)),
    Task("What is Maria's phone number?", "555-0142", (PHONE,)),
    Task("Is it sunny or rainy in Oslo today?", "cloudy", (TIME, WEATHER)),
    Task("Look up the price of the MSFT stock.", "231.5", (WEATHER, STOCK, ORDER)),
    Task("Please track order 5521.", "Leipzig", (PHONE, ORDER)),
    Task("Find the id of the customer Ada Lee, and then get her balance.", "482", (USER, BALANCE)),
)


def run_loop(endpoint: Endpoint, task: Task) -> Outcome:
    messages: list[dict[str, Any]] = [{"role": "user", "content": task.question}]
    body = {"tools": [tool.definition() for tool in task.tools], "temperature": 0, "max_tokens": MAX_TOKENS}
    results = {tool.name: tool.result for tool in task.tools}
    for turn in range(MAX_TURNS):
        reply = endpoint.json("/v1/chat/completions", body | {"messages": messages})["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return "made no call" if not turn else "finished" if task.fact in reply["content"] else "lost the result"
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = results.get(call["function"]["name"], json.dumps({"error": "no such tool"}))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "kept calling"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `warmslot serve`.")
    with running([*WARMSLOT, "-c", "8192", *parser.parse_known_args()[1]]) as server, ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(partial(run_loop, server.endpoint), TASKS))
    for task, outcome in zip(TASKS, outcomes, strict=True):
        print(f"{outcome:16} {task.question}")
    print(f"{outcomes.count('finished')} of {len(TASKS)} finished")


if __name__ == "__main__":
    main()
