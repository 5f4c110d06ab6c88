"""A coding agent's session, scaled down to fit a context of 8,192 tokens.

The main agent calls tools, twice hands work to four sub-agents that run side by side, and then has its history
compacted. All of them start with one long system prompt. The client makes short side requests in between.
"""

import time
from dataclasses import dataclass

from warmslot.bench.endpoint import Endpoint
from warmslot.bench.session import Session, together

TITLE = "An agent's session"
_SUB_AGENTS = 4

# These lengths are in tokens.
_SYSTEM_PROMPT = 3000  # with the definitions of the tools
_TASK = 60
_TOOL_CALL = 24
_TOOL_RESULT = 120
_REPORT = 32
_SIDE_INSTRUCTION = 100
_SIDE_REPLY = 8
_SUMMARY = 64


@dataclass(frozen=True)
class AgentRun:
    seconds: float  # from the first request to the last reply
    requests: int
    computed_tokens: int
    necessary_tokens: int


def run_agent(endpoint: Endpoint) -> AgentRun:
    Session(endpoint).turn([], _TASK, _SIDE_REPLY)  # to warm up
    session = Session(endpoint)
    started_at = time.perf_counter()
    _play(session)
    seconds = time.perf_counter() - started_at
    return AgentRun(seconds, session.requests, session.computed_tokens, session.necessary_tokens)


def _play(session: Session) -> None:
    system_prompt, side_instruction = session.text(_SYSTEM_PROMPT), session.text(_SIDE_INSTRUCTION)

    def side_request(history: list[int]) -> None:
        """Asks for something like a title, or a safety check of the last tool call."""
        session.ask(side_instruction + history[-_TASK:], _SIDE_REPLY)

    def sub_agent(_: int) -> list[int]:
        history = session.turn(system_prompt, _TASK, _TOOL_CALL)
        return session.turn(history, _TOOL_RESULT, _REPORT)[-_REPORT:]

    history = system_prompt
    for _ in range(2):
        history = session.turn(history, _TASK, _TOOL_CALL)
        side_request(history)
        history = session.turn(history, _TOOL_RESULT, _TOOL_CALL)
        reports = [token for report in together(sub_agent, range(_SUB_AGENTS)) for token in report]
        history = session.turn(history + reports, 0, _REPORT)
        side_request(history)

    summary = session.turn(history, _SIDE_INSTRUCTION, _SUMMARY)[-_SUMMARY:]
    history = session.turn(system_prompt + summary, _TASK, _TOOL_CALL)
    side_request(history)
    session.turn(history, _TOOL_RESULT, _REPORT)
