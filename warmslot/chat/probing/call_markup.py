"""Finds a template's markup for calls.

A reply with two calls is cut at their arguments. What the text before the first and the text between them end with is a
call's head. What the text between them and the text after the second start with is its tail.
"""

import re
from dataclasses import replace

from warmslot.chat.probing.prober import (
    ARGUMENTS,
    CALL_IDS,
    CONTENT,
    NAMES,
    REASONING,
    RESULT,
    TYPED_ARGUMENTS,
    Prober,
    calling,
)
from warmslot.chat.probing.reply_markup import ReplyFrame, find_endings
from warmslot.chat.tool_parsers.json_calls import JSON, CallObject
from warmslot.chat.tool_parsers.known_formats import with_call_habits, with_reply_habits
from warmslot.chat.tool_parsers.literals import GEMMA_ARGUMENTS, PYTHON_ARGUMENTS
from warmslot.chat.tool_parsers.markup import ArgumentSyntax, CallMarkup, ReplyMarkup
from warmslot.chat.tool_parsers.patterns import (
    CALL_ID,
    NAME,
    NUMBER,
    SLOT,
    TYPE,
    common_end,
    common_start,
    leading_space,
)
from warmslot.chat.tool_parsers.tagged import TaggedArguments
from warmslot.chat.turns import Turn

(_KEY, _VALUE), (_LAST_KEY, _LAST_VALUE) = ARGUMENTS.items()
_WRITTEN: dict[ArgumentSyntax, str] = {  # how each syntax of its own writes the probe's arguments
    JSON: rf'\{{\s*"{_KEY}":\s*"{_VALUE}",\s*"{_LAST_KEY}":\s*"{_LAST_VALUE}"\s*\}}',
    PYTHON_ARGUMENTS: rf"""\({_KEY}=["']{_VALUE}["'], ?{_LAST_KEY}=["']{_LAST_VALUE}["']\)""",
    GEMMA_ARGUMENTS: re.escape(f'{{{_KEY}:<|"|>{_VALUE}<|"|>,{_LAST_KEY}:<|"|>{_LAST_VALUE}<|"|>}}'),
}
_TAGGED = re.compile(rf"{_KEY}(.+?){_VALUE}(.+?){_LAST_KEY}\1{_LAST_VALUE}", re.DOTALL)
_AWKWARD_TEXT = "Probe<\n&x"
_NEEDS_ESCAPES = "Probe\\'\"\r\nx"


def find_call_markup(prober: Prober, frame: ReplyFrame) -> tuple[ReplyMarkup, CallMarkup] | None:
    """Returns the complete markup of replies, or None if the template writes no calls in a known syntax."""
    count = 1 + prober.writes_two_calls()
    written, _, _ = _reply(prober, frame, count).rpartition(_LAST_VALUE)
    endings = find_endings(prober, calling(count), _LAST_VALUE)
    calls_ending = _with_slots(endings.calls)
    text = written + _LAST_VALUE + calls_ending
    if not (found := _find_arguments(prober, text)):
        return None
    arguments, regex = found
    if len(pieces := re.split(regex, text)) != count + 1:
        return None
    calls = _from_pieces(arguments, *pieces)
    if NAME not in calls.head and not CallObject.find(calls):
        return None
    if SLOT.match((calls.opening + calls.head).lstrip()) and not frame.markup.answer_opening:
        return None  # nothing would tell a call from content
    if isinstance(arguments, TaggedArguments):
        bare = _with_slots(prober.after_question(*calling(1, {}))).partition(calls.head)[2]
        bare = leading_space(bare).removesuffix(leading_space(calls.tail))
        arguments = replace(arguments, call_tail=calls.tail, no_arguments=bare)
        calls = replace(calls, arguments=arguments)

    preamble_opening, after_content = "", None
    before, content, after = re.split(regex, _reply(prober, frame, 1, CONTENT))[0].partition(CONTENT)
    if content and after.endswith(calls.head) and not prober.form.null_content:
        preamble_opening, after_content = before if before.strip() else "", after.removesuffix(calls.head)
    single = common_start(_reply(prober, frame, 1).rpartition(_LAST_VALUE)[2], calls_ending)
    calls = replace(calls, last_words=endings.last_words)
    if single != calls_ending:  # the template closes only a series of calls
        calls = replace(calls, closing="", last_words=calls.closing + calls.last_words)
    has_long_ids = RESULT in prober.after_question(*_with_long_id())
    calls = replace(
        calls,
        opening_after_content=after_content,
        stub_endings=(calls_ending, single),
        call_id="/[a-zA-Z0-9_-]{1,64}/" if has_long_ids else calls.call_id,
    )
    answer_closing = (endings.answer + endings.last_words).rstrip()
    markup = replace(frame.markup, answer_closing=answer_closing, preamble_opening=preamble_opening)
    return with_reply_habits(markup, prober.template.source), with_call_habits(calls)


def find_bare_quote(prober: Prober, calls: CallMarkup) -> str:
    """Returns the quote of a template that writes Python's strings without escaping them, or else ""."""
    text = prober.after_question(*calling(1, {_KEY: _NEEDS_ESCAPES})) if calls.arguments is PYTHON_ARGUMENTS else ""
    return next((quote for quote in "'\"" if f"{_KEY}={quote}{_NEEDS_ESCAPES}{quote}" in text), "")


def _reply(prober: Prober, frame: ReplyFrame, count: int, content: str = "") -> str:
    """Renders a reply with calls. Returns it from after its reasoning up to the first result."""
    text = prober.after_question(*calling(count, content=content, reasoning=REASONING))
    return _with_slots(frame.after_reasoning(text.partition(RESULT)[0]))


def _with_slots(text: str) -> str:
    for slot, values in ((NAME, NAMES), (CALL_ID, CALL_IDS), (NUMBER, [r"(?<![\w.])[0-2](?![\w.])"])):
        text = re.sub("|".join(values), slot, text)
    return text


def _with_long_id() -> list[Turn]:
    reply, result = calling()
    call = replace(reply.calls[0], id="call_with_a_long_id")
    return [replace(reply, calls=(call,)), replace(result, call_id=call.id)]


def _from_pieces(arguments: ArgumentSyntax, lead: str, *rest: str) -> CallMarkup:
    """Takes the texts before, between and after the calls' arguments."""
    if len(rest) == 1:
        return CallMarkup(lead, arguments, rest[0])
    between, ending = rest
    tail = common_start(between, ending)
    head = common_end(lead, between := between.removeprefix(tail))
    opening, separator = lead.removesuffix(head), between.removesuffix(head)
    return CallMarkup(head, arguments, tail, opening, separator, ending.removeprefix(tail))


def _find_arguments(prober: Prober, text: str) -> tuple[ArgumentSyntax, str] | None:
    """Returns the syntax of the arguments in a reply, and a regex for those of one call."""
    for syntax, regex in _WRITTEN.items():
        if re.search(regex, text):
            return syntax, regex
    if not (found := _TAGGED.search(text)):
        return None
    value_opening, between = found.groups()
    value_closing = common_start(between, text.rpartition(_LAST_VALUE)[2])
    key_opening = common_end(text[: found.start()], between := between.removeprefix(value_closing))
    if not (key_opening.strip() and value_opening.strip() and value_closing.strip()):
        return None
    tagged = TaggedArguments(key_opening, value_opening, value_closing, between.removesuffix(key_opening), "")
    return _with_value_forms(prober, tagged), re.escape(key_opening + found[0] + value_closing)


def _with_value_forms(prober: Prober, tagged: TaggedArguments) -> TaggedArguments:
    """Finds how the template writes values other than plain words."""
    text = prober.after_question(*calling(1, TYPED_ARGUMENTS | {_KEY: _AWKWARD_TEXT}))
    opening, closing = tagged.value_opening, tagged.value_closing
    awkward = f"{_KEY}{re.escape(opening)}(.+?){_AWKWARD_TEXT}(.+?){re.escape(closing)}"
    if found := re.search(awkward, text):
        tagged = replace(tagged, escapes=(found[1], found[2]))
    if (found := re.search(r"probe_c(.+?)7351", text, re.DOTALL)) and found[1] != opening:
        before, after = common_start(opening, found[1]), common_end(opening, found[1])
        string_type = opening.removeprefix(before).removesuffix(after)
        tagged = replace(tagged, value_opening=before + TYPE + after, string_type=string_type)
    return replace(tagged, writes_python="'probe_e'" in text)
