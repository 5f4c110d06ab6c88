"""Finds where a template starts and ends a reply, and its markup for reasoning and content."""

import re
from dataclasses import replace
from typing import NamedTuple

from warmslot.chat.parser import ReasoningTags
from warmslot.chat.probing.prober import CONTENT, FOLLOW_UP, NAMES, REASONING, RESULT, Prober, calling
from warmslot.chat.tool_parsers.base import ToolParser
from warmslot.chat.tool_parsers.known_formats import REASONING_TAGS
from warmslot.chat.tool_parsers.markup import ReplyMarkup
from warmslot.chat.tool_parsers.message_form import THINKING_BLOCK
from warmslot.chat.tool_parsers.patterns import common_end, common_start, is_tag, leading_space, overlap, words
from warmslot.chat.turns import Turn

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", THINKING_BLOCK)
_LAST_TAG = re.compile(r"(?:<[^<>]+>\w+)?(?:<[^<>]+>|\[[A-Z_]+\])\s*$")  # it may be a word between two tags
_ANSWER, _REASONED_ANSWER = Turn("assistant", CONTENT), Turn("assistant", CONTENT, REASONING)


class ReplyFrame(NamedTuple):
    """The text around a past reply."""

    start: str  # from the end of a question to the reply
    markup: ReplyMarkup  # its `answer_closing` is not yet known

    def after_reasoning(self, text: str) -> str:
        """Returns a reply from its content or calls on. `text` starts at the end of the question."""
        text, tags = text[len(common_start(text, self.start)) :], self.markup.reasoning
        if tags and REASONING in text:
            text = text.partition(REASONING)[2]
            return text[len(common_start(text, tags.closed)) :]
        return _without_empty_reasoning(text, tags)


def with_reasoning_key(prober: Prober) -> Prober:
    """Returns the prober with a form in whose reasoning field the template looks, if there is one."""
    for key in _REASONING_KEYS:
        other = prober._replace(form=replace(prober.form, reasoning_key=key))
        text = "".join(_reasoned_replies(other))
        if REASONING in text and f"'{REASONING}'" not in text and f'"{REASONING}"' not in text:  # not dumped as data
            return other
    return prober


def find_frame(prober: Prober) -> ReplyFrame:
    """A reply starts where new replies and past ones, with and without reasoning, begin to differ."""
    thinking, not_thinking = _in_both_modes(prober)
    plain = prober.after_question(_ANSWER, FOLLOW_UP).partition(CONTENT)[0]
    answer, call = (text if REASONING in text else "" for text in _reasoned_replies(prober))
    start = common_start(thinking, not_thinking, plain, *filter(None, [answer, call]))
    if tags := _reasoning_tags(start, thinking, answer, call):
        start = start.removesuffix(tags.opened)
    elif tags := next((tags for tags in REASONING_TAGS if tags.closing in prober.template.source), None):
        start = start.partition(tags.opening)[0].partition(tags.closing)[0]
    frame = ReplyFrame(start, ReplyMarkup(tags))
    opening = frame.after_reasoning(answer if tags and CONTENT in answer else plain).partition(CONTENT)[0]
    opening = opening if opening.strip() else ""
    no_reasoning = plain.removeprefix(start).removesuffix(opening) if tags else ""
    if not no_reasoning.strip() or (tags and tags.opening in no_reasoning):
        no_reasoning = ""
    return ReplyFrame(start, ReplyMarkup(tags, no_reasoning, opening))


def find_reply_openings(prober: Prober, tool_parser: ToolParser) -> tuple[str, ...]:
    """Returns the text that starts every reply, if there is one, and any other that starts a reply after a result."""

    def shared(before: list[Turn], word: str) -> str:
        """Returns what new and past replies share after the word, up to any reasoning tag, since those come and go."""
        chats = (before, [*before, _ANSWER, FOLLOW_UP])
        texts = (text for chat in chats for text in _in_both_modes(prober, *chat))
        text = common_start(*((text.partition(word)[2] if word else text).partition(CONTENT)[0] for text in texts))
        return _before_reasoning(text, tool_parser.reasoning_tags, closed)

    closed = prober.after_question(opens_reply=False)
    if closed == prober.after_question():  # the template opens a reply always, or never
        repeated = prober.after_question(FOLLOW_UP).partition(FOLLOW_UP.content)[0]
        closed = common_start(closed, repeated) if common_start(closed, repeated).strip() else closed
    opened = shared([], "")
    if not (opening := opened[len(common_start(opened, closed)) :]):
        return ()
    after_result = shared(calling(), RESULT) if tool_parser.is_native else ""
    tags = [word for word in words(after_result) if is_tag(word)]
    return (
        (opening, after_result[after_result.rfind(tags[-1]) :]) if tags and opening not in after_result else (opening,)
    )


def _before_reasoning(text: str, tags: ReasoningTags | None, question_end: str) -> str:
    """Cuts the text at a reasoning tag. In some formats, the closing also ends a question."""
    for marker in (tags or ())[:2]:
        if not overlap(question_end, marker):
            text = text.partition(marker)[0]
    return text


class Endings(NamedTuple):
    """What ends a reply, without the token that ends its turn."""

    answer: str  # after the content
    calls: str  # after the text of the last argument
    last_words: str  # after either


def find_endings(prober: Prober, turns: list[Turn], last_value: str) -> Endings:
    """`turns` are a reply with calls and their results. A turn ends where a last turn and an earlier one differ."""
    chat = prober.after_question(_ANSWER, FOLLOW_UP).partition(FOLLOW_UP.content)[0].rpartition(CONTENT)[2]
    answer = common_start(chat, prober.after_question(_ANSWER, opens_reply=False).rpartition(CONTENT)[2]).rstrip()
    calls = prober.after_question(*turns).partition(RESULT)[0].rpartition(last_value)[2]
    tags = [word for word in words(answer or chat) if is_tag(word)]
    turn_end = (tags[-1] if answer else tags[0]) if tags else answer.strip()
    if turn_end and turn_end in calls:
        answer, calls = chat[: len(answer) or None].rpartition(turn_end)[0], calls.partition(turn_end)[0]
        shared = common_end(answer, calls)
        return Endings(answer.removesuffix(shared), calls.removesuffix(shared), shared)
    calls = common_start(calls, prober.after_question(turns[0], opens_reply=False).rpartition(last_value)[2]).rstrip()
    # Either calls have a token of their own that ends the turn, or the next turn's opening is what ends it.
    return Endings(_without_last_tag(answer), _without_last_tag(calls), "") if answer else Endings("", calls, "")


def _in_both_modes(prober: Prober, *turns: Turn) -> tuple[str, str]:
    """Renders the turns with thinking on and off, without any switch that a template appends to the question."""
    thinking, not_thinking = (prober.after_question(*turns, thinks=thinks) for thinks in (True, False))
    return thinking, not_thinking[max(not_thinking.find("".join(words(thinking)[:1])), 0) :]


def _without_last_tag(text: str) -> str:
    last = "".join(words(text)[-1:])
    return text.removesuffix(last) if is_tag(last) else text


def _reasoned_replies(prober: Prober) -> tuple[str, str]:
    """Renders an answer and a call with reasoning. Some templates keep the reasoning of only one of them."""
    return prober.after_question(_REASONED_ANSWER, opens_reply=False), prober.after_question(
        *calling(1, reasoning=REASONING)
    )


def _reasoning_tags(start: str, new_reply: str, answer: str, call: str) -> ReasoningTags | None:
    """The closing is what follows the reasoning both before content and before a call, or else the first tag."""
    if not (answer or call):
        return None
    sequels = [text.partition(REASONING)[2] for text in (answer, call) if text]
    closed = common_start(*sequels).partition(CONTENT)[0].partition(NAMES[0])[0]
    if len(sequels) == 1:
        tag = next((word for word in words(closed) if is_tag(word)), "")
        before_tag, _, rest = closed.partition(tag) if tag else ("", "", "")
        closed = before_tag + tag + leading_space(rest)
    before = (answer or call).partition(REASONING)[0]
    opened = before.removeprefix(start)
    if not opened.strip() and closed.strip() not in new_reply.removeprefix(start):  # only a new reply has the opening
        opened = new_reply.removeprefix(start).lstrip()
    if not opened.strip() and (last_tag := _LAST_TAG.search(before)):  # every reply has it
        opened = last_tag[0]
    return ReasoningTags(opened.strip(), closed.strip(), opened, closed) if opened.strip() and closed.strip() else None


def _without_empty_reasoning(text: str, tags: ReasoningTags | None) -> str:
    for marker in (tags or ())[:2]:
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker).lstrip()
    return text
