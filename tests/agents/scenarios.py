"""What an agent is taken through, and what must hold afterwards."""

import json
import re
from typing import NamedTuple

from tests.agents import mcp_server

SMALL_CONTEXT_TOKENS = 32768

_OLD, _NEW = "TAX_PERCENT = 19", "TAX_PERCENT = 21"
_LAST_LINE = "# Prices are in cents, and tax is rounded down."
_SOURCE = "".join(
    [
        f"{_OLD}\n\n\n",
        *(
            f"def price_of_{item}(count):\n    net = count * {cents}\n    return net + net * TAX_PERCENT // 100\n\n\n"
            for item, cents in {"tea": 350, "coffee": 420, "bread": 280, "cheese": 990, "apples": 60}.items()
        ),
        f"{_LAST_LINE}\n",
    ]
)
_REASONING = "The user has asked for something that I can do with my tools, so I will take it one step at a time."
_PROBE = "HEAD /api/hello"  # Claude Code sends it without a key, and takes any answer


class CheckFailedError(Exception):
    pass


class Cost(NamedTuple):
    """Prompt tokens after the first request."""

    computed_tokens: int
    new_tokens: int  # by which the prompt has grown, less those that the model generated

    @property
    def ratio(self):
        return self.computed_tokens / self.new_tokens


class Run:
    """One conversation of a client with a scripted server."""

    def __init__(self, server, client, family, *flags):
        self._server, self._client, self._trace = server, client, client.home.parent / "trace"
        server.use(family, "--trace", self._trace, *flags)
        self._log_start = len(server.log)
        if client.title_cue:
            server.say("Taxes", when=client.title_cue)

    def edit(self):
        """It reads a file, edits it and answers; then it is resumed, calls an MCP tool and answers again."""
        client, file = self._client, self._client.project / "prices.py"
        file.write_text(_SOURCE)
        edits, look_ups = [client.read(file.name), client.edit(file.name, _OLD, _NEW)], client.look_up()
        self._turn("Raise the tax in prices.py to 21 percent.", edits, "The tax is 21 percent now.")
        _check(file.read_text() == _SOURCE.replace(_OLD, _NEW), "the file was not edited")
        self._turn("How high is it in Norway?", look_ups, "It is higher there.")
        prompt = self._server.json("/prompt")
        _check(_LAST_LINE in prompt, "the file's text is not in the resumed prompt")
        _check(mcp_server.ANSWER in prompt, "the MCP tool's result did not reach the model")
        _check(not (errors := self._errors()), f"the server answered with errors: {errors}")
        _check(not (loose := self._events("schemas_not_enforced")), f"the schemas were not enforced: {loose}")
        return _cost(self._chat_replies(len(edits) + len(look_ups) + 2))

    def overflow(self):
        """It reads more than the context holds, and must go on from a summary."""
        client, server = self._client, self._server
        if not client.compacts_on_error:
            client.expect_context(SMALL_CONTEXT_TOKENS)
        summary, answer = "Several tables of numbers were read.", "They hold nothing but numbers."
        server.say(f"<summary>{summary}</summary>", when=client.summary_cue)
        server.say(answer, when=summary)
        for name in (f"table{number}.txt" for number in range(8)):
            (client.project / name).write_text("".join(f"{row**9:048}\n" for row in range(100)))
            self._script_call(client.read(name))
        status, output = client.hear("Read all the tables.")
        _check(status == client.status_after_overflow, f"it exited with {status}:\n{output[-2000:]}")
        _check(answer in output, f"it did not go on from a summary:\n{output[-2000:]}")
        errors = self._errors()
        _check(all(" 400 " in line for line in errors), f"the server answered with other errors than 400: {errors}")
        if not client.compacts_on_error:
            return "compacts by the reported usage, and goes on"
        _check(errors, "the server refused no prompt")
        return "compacts on the error, and goes on"

    def _turn(self, question, calls, answer):
        for call in calls:
            self._script_call(call)
        self._server.say(answer, reasoning="That was all, so I can answer.")
        status, output = self._client.hear(question)
        _check(status == 0 and answer in output, f"it exited with {status} {self._errors()}:\n{output[-2000:]}")

    def _script_call(self, call):
        self._server.say("I will see to that." * self._server.family.has_preamble, [call], _REASONING)

    def _errors(self):
        lines = [line.strip() for line in self._server.log[self._log_start :]]
        failed = [line for line in lines if re.search(r" [45]\d\d in [\d.]+ s|Traceback", line)]
        return [line for line in failed if _PROBE not in line]

    def _events(self, kind):
        return [event for event in map(json.loads, self._trace.read_text().splitlines()) if event["event"] == kind]

    def _chat_replies(self, expected):
        """Side requests, such as for a title, have no tools and so a shorter prompt than the first call's."""
        replies = self._events("reply")
        opening_tokens = next(reply["prompt_tokens"] for reply in replies if reply["calls"])
        replies = [reply for reply in replies if reply["prompt_tokens"] >= opening_tokens]
        _check(len(replies) == expected, f"{expected} replies were scripted, but the trace has {replies}")
        return replies


def _cost(replies):
    computed = sum(reply["prompt_tokens"] - reply["cached_tokens"] for reply in replies[1:])
    generated = sum(reply["generated_tokens"] - 1 for reply in replies[:-1])  # a reply's last token is not computed
    return Cost(computed, replies[-1]["prompt_tokens"] - replies[0]["prompt_tokens"] - generated)


def _check(condition, problem):
    if not condition:
        raise CheckFailedError(problem)
