"""What templates do not show: the formats of those that write no calls, and the habits of some formats' models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from warmslot.chat.parser import ReasoningTags
from warmslot.chat.tool_parsers.json_calls import JSON
from warmslot.chat.tool_parsers.literals import GEMMA_ARGUMENTS
from warmslot.chat.tool_parsers.markup import THINK, CallMarkup, ReplyMarkup
from warmslot.chat.tool_parsers.patterns import CALL_ID, NAME
from warmslot.chat.turns import Call, Turn
from warmslot.text.template import to_json

_GEMMA_THOUGHT = ReasoningTags("<|channel>thought", "<channel|>", "<|channel>thought\n", "\n<channel|>")
_THOUGHTS, _RESPONSE = "Here is my thought process:", "Here is my response:"  # Granite 3.2 has words for tags

REASONING_TAGS = (
    THINK,
    ReasoningTags("[THINK]", "[/THINK]", "[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>", "<seed:think>", "</seed:think>"),
    _GEMMA_THOUGHT,
    ReasoningTags(_THOUGHTS, _RESPONSE, f"{_THOUGHTS}\n", f"\n\n{_RESPONSE}\n"),
)
"""A template that writes no past reasoning may still mention one of these."""

_OBJECT = f'{{"name": "{NAME}", "arguments": '
_MISTRAL_HEADS = (f"[TOOL_CALLS]{NAME}[ARGS]", f"[TOOL_CALLS]{NAME}[CALL_ID]{CALL_ID}[ARGS]")

HERMES = CallMarkup(
    head=f"<tool_call>\n{_OBJECT}",
    arguments=JSON,
    tail="}\n</tool_call>",
    separator="\n",
    stub_endings=('"}}\n</tool_call>',),
)


class UnwrittenFormat(NamedTuple):
    """The format of a model whose template lists tools, but expects past calls in the content."""

    sign: str  # a text in the template's source
    opening: str
    write_call: Callable[[Call], str]
    separator: str
    closing: str

    def write(self, calls: Sequence[Call]) -> str:
        return self.opening + self.separator.join(map(self.write_call, calls)) + self.closing


def _as_object(call: Call) -> str:
    return to_json({"name": call.name, "arguments": call.argument_object})


def _as_hermes(call: Call) -> str:
    return f"<tool_call>\n{_as_object(call)}\n</tool_call>"


def _as_python(call: Call) -> str:
    return f"{call.name}({', '.join(f'{key}={to_json(value)}' for key, value in call.argument_object.items())})"


UNWRITTEN_FORMATS = (
    UnwrittenFormat("<|/tool|>", "<|tool_call|>[", _as_object, ", ", "]<|/tool_call|>"),  # Phi-4-mini
    UnwrittenFormat("<|tool_call|>", "<|tool_call|>[", _as_object, ", ", "]"),  # Granite 3
    UnwrittenFormat("<tool_call>", "", _as_hermes, "\n", ""),  # SmolLM3
    UnwrittenFormat("List of tools: ", "<|tool_call_start|>[", _as_python, ", ", "]<|tool_call_end|>"),  # LFM2
)


def is_in_generic_format(turn: Turn) -> bool:
    """Returns whether a stored reply has calls in the generic format, as from before its template's was derived."""
    text = (turn.generated or "").rstrip() if turn.calls else ""
    return text.endswith(HERMES.tail) and HERMES.head.partition(NAME)[0] in text


def reasons_by_default(format_name: str) -> bool:
    """Returns whether llama-server turns reasoning on for this format, although its template would not."""
    return format_name == GEMMA_ARGUMENTS.name


def with_reply_habits(markup: ReplyMarkup, template_source: str) -> ReplyMarkup:
    """Allows the markup that some models write around their content although their templates never do."""
    if markup.reasoning and markup.reasoning.closing == _GEMMA_THOUGHT.closing:
        return replace(markup, reopens_reasoning=True)
    if "<response></response>" in template_source:  # Granite 3.3's system message asks for them
        return replace(markup, reasoned_answer_tags=("<response>", "</response>"))
    return markup


def with_call_habits(calls: CallMarkup) -> CallMarkup:
    """Gives a well-known format its name, and allows what its models write although their templates never do."""
    lead = "".join((calls.opening + calls.head).split())
    if lead.startswith('<tool_call>{"name"'):
        return replace(calls, name="hermes")
    if lead.startswith("<tool_call><function="):
        return replace(calls, name="qwen-xml", ends_reasoning=True)
    if lead.startswith("<|tool_call>call:"):  # Gemma 4
        return replace(calls, ends_reasoning=True)
    if lead.startswith('<|tool_call|>[{"name"'):  # Granite 3 and Phi-4-mini
        return replace(calls, other_openings=("<tool_call>[", "<|tool_call|>"), unmarked_opening="[")
    if lead in _MISTRAL_HEADS:
        others = tuple(head for head in _MISTRAL_HEADS if head != lead)
        return replace(calls, name="mistral", ends_reasoning=True, other_heads=others)
    if lead.startswith("[TOOL_CALLS][{"):
        return replace(calls, name="mistral-list")
    if lead.removeprefix("<|python_tag|>") == f'{{"name":"{NAME}","parameters":':
        return replace(calls, name="llama3", optional_opening="" if "<|" in lead else "<|python_tag|>")
    return calls
