"""Reads and constrains the usual reply, which is optional reasoning, then content and calls, in any markup."""

from collections.abc import Iterator
from typing import NamedTuple

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReasoningPhase, ReasoningTags, ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.tool_parsers.base import GrammarSpec, ToolParser
from warmslot.chat.tool_parsers.derived_grammar import ReplyGrammar
from warmslot.chat.tool_parsers.json_calls import CallObject
from warmslot.chat.tool_parsers.markup import THINK, CallMarkup, ReplyMarkup
from warmslot.chat.tool_parsers.message_form import MessageForm
from warmslot.chat.tool_parsers.patterns import (
    CALL_ID,
    NAME,
    SLOT,
    first_marker,
    is_tag,
    read_pattern,
    sees,
    skip_pattern,
    words,
)
from warmslot.chat.turns import Tool


class _Lead(NamedTuple):
    """One way in which a call may start."""

    opening: str
    head: str
    is_sure: bool  # it is a call whatever its name; otherwise the name has to be a tool's

    @property
    def marker(self) -> str:
        return first_marker(self.opening + self.head)


class DerivedParser(ToolParser):
    """It is more lenient than its grammar: whitespace is free, and closing markup may be missing."""

    def __init__(self, form: MessageForm, markup: ReplyMarkup, calls: CallMarkup) -> None:
        self.form, self._markup, self._calls = form, markup, calls
        self._object = CallObject.find(calls)
        first = _Lead(calls.opening, calls.head, bool(_marker_in_text(calls.opening + calls.head)))
        later = first._replace(opening=calls.opening_after_content or calls.opening)
        self.opening = later.marker if calls.opening_after_content else _marker_in_text(later.opening + later.head)
        self._first_lead = first
        self._leads = [later._replace(is_sure=True)] * bool(self.opening) + list(_other_leads(calls))
        separators = dict.fromkeys([calls.separator or "", "", ";", ","])
        heads = (calls.head, *calls.other_heads)
        self._next_leads = [_Lead(each, head, first.is_sure) for each in separators for head in heads]
        tags = markup.reasoning
        self._stray_tags = (first_marker(tags.opening), tags.closing) if tags and markup.reopens_reasoning else ()

        self.name = calls.name or calls.arguments.name
        self.reasoning_tags, self.shown_tags = markup.reasoning, markup.reasoning or THINK
        self.answer_opening, self.list_closing = markup.answer_opening, calls.closing
        self.call_in_reasoning = SLOT.split(calls.opening + calls.head)[0].lstrip() * calls.ends_reasoning
        self.reasons_once = not markup.reopens_reasoning
        self.stub_endings = calls.stub_endings
        call_start = first_marker(markup.no_reasoning + calls.opening + calls.head)
        self.stub_openings = markup.no_reasoning + markup.answer_opening, call_start

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        markup, calls = self._markup, self._calls
        always = (*(markup.reasoning or ())[:2], markup.no_reasoning, markup.answer_opening, markup.answer_closing)
        leads = (lead.opening + lead.head for lead in (self._first_lead, *self._leads))
        ends = (calls.tail, calls.separator or "", calls.closing, calls.last_words)
        around_calls = (markup.preamble_opening, *leads, *calls.arguments.markers, *ends)
        return always + markup.reasoned_answer_tags + around_calls * with_calls

    def grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        return ReplyGrammar(lark, spec, self._markup, self._calls, self.opening).reply()

    def read(self, reply: ReplyParser, phase: ReasoningPhase) -> Waiting[None]:
        reader, tags, closing = reply.reader, self.reasoning_tags, self._markup.answer_closing
        if tags and phase == "undecided":
            if (yield from reader.accept_after_space(tags.opening)):
                phase = "thinking"
            elif reply.drops_cut_markup(tags.opening):
                return
            else:
                yield from self._skip_opening(reply, self._markup.no_reasoning)
        if tags and phase == "thinking":
            yield from self._read_reasoning(reply, tags, reader.taken() or None)
            if (yield from self._skip_opening(reply, self._markup.reasoned_answer_tags[0])):
                closing = self._markup.reasoned_answer_tags[1]
        if (reply.tools and self._first_lead.marker != self.opening) or not self.opening:
            yield from self._read_calls_at_start(reply)
        yield from self._read_unmarked_calls(reply)
        yield from self._skip_opening(reply, self._markup.answer_opening, self._markup.preamble_opening)
        yield from self._read_content(reply, closing)

    def _read_reasoning(self, reply: ReplyParser, tags: ReasoningTags, opened_by: str | None) -> Waiting[None]:
        yield from reply.read_reasoning((tags.closing,), opened_by, self.call_in_reasoning if reply.tools else "")

    def _read_stray_tag(self, reply: ReplyParser) -> Waiting[None]:
        """Reads further reasoning if its opening comes next. Otherwise, it drops the tag that does."""
        if (tags := self.reasoning_tags) and (yield from reply.reader.accept(tags.opening)):
            yield from self._read_reasoning(reply, tags, tags.opening)
        else:
            yield from reply.reader.accept(*self._stray_tags)
            reply.parts.content.meet_markup()

    def _skip_opening(self, reply: ReplyParser, *openings: str) -> Waiting[bool]:
        """Takes one of the openings if it comes next, and returns whether it did."""
        markers = {opening.lstrip() for opening in openings} - {""}
        if markers and (yield from reply.reader.accept_after_space(*markers)):
            reply.parts.content.meet_markup()
            return True
        reply.drops_cut_markup(*markers)
        return False

    def _read_unmarked_calls(self, reply: ReplyParser) -> Waiting[None]:
        reader, lead = reply.reader, _Lead(self._calls.unmarked_opening, self._calls.head, is_sure=False)
        if reply.tools and lead.opening and (yield from sees(reader, lead.opening + lead.head)):
            cursor = reader.cursor()
            if not (yield from self._read_calls(reply, lead)):
                reader.put_back(cursor)

    def _read_calls_at_start(self, reply: ReplyParser) -> Waiting[None]:
        """Reads calls that open the answer without the marker that they have after content, or with none at all."""
        reader = reply.reader
        if not reply.tools:
            return
        cursor, reader.ran_out = reader.cursor(), False
        if not (yield from self._read_calls(reply, self._first_lead)):
            reader.put_back(cursor)
        if reader.is_cut and reader.ran_out and self._may_begin_call(reply):
            reader.take(len(reader.unread))

    def _may_begin_call(self, reply: ReplyParser) -> bool:
        """Returns whether the unread text may be the start of a call. A JSON answer that is cut short stays content."""
        if reply.needs_call or reply.parts.calls:
            return True
        text = "".join(reply.reader.unread.split()).replace('"type":"function",', "", 1)
        before = "".join((self._calls.opening + self._calls.head).split()).partition(NAME)[0]
        starts = (before + name for name in reply.tools)
        return len(text) > 1 and any(start.startswith(text) or text.startswith(start) for start in starts)

    def _read_content(self, reply: ReplyParser, closing: str) -> Waiting[None]:
        """Reads content and calls. A marker that leads to no call is content, unless the reply was cut off there."""
        reader, content = reply.reader, reply.parts.content
        leads, answer_end = self._leads if reply.tools else [], first_marker(closing)
        markers = list({lead.marker for lead in leads} | {answer_end, *self._stray_tags} - {""})
        while marker := (yield from reply.until(markers, content.add if markers else content.add_unheld)):
            cursor, reader.ran_out = reader.cursor() - 1, False
            for lead in (lead for lead in leads if lead.marker == marker):
                reader.put_back(cursor)
                if (yield from self._read_calls(reply, lead)):
                    break
            else:
                reader.put_back(cursor)
                if marker == answer_end:
                    yield from skip_pattern(reader, closing)
                    content.meet_markup()
                elif marker in self._stray_tags:
                    yield from self._read_stray_tag(reply)
                elif not (reader.is_cut and reader.ran_out):
                    content.add(reader.take(len(marker)))
            if reader.is_cut and reader.ran_out:
                reader.take(len(reader.unread))
                content.meet_markup()

    def _read_calls(self, reply: ReplyParser, lead: _Lead) -> Waiting[bool]:
        """Reads a series of calls with its closing, and returns whether there was one."""
        reader = reply.reader
        if not (yield from self._read_call(reply, lead)):
            return False
        while not reply.parts.is_in_call:
            cursor = reader.cursor()
            for following in self._next_leads:
                if (yield from self._read_call(reply, following)):
                    break
                reader.put_back(cursor)
            else:
                yield from skip_pattern(reader, self._calls.closing + self._calls.last_words)
                break
        return True

    def _read_call(self, reply: ReplyParser, lead: _Lead) -> Waiting[bool]:
        """Reads one call, and returns whether it opened one. It closes the call only if that is complete."""
        reader, parts, count = reply.reader, reply.parts, len(reply.parts.calls)
        head, tail = (self._object.before, self._object.after) if self._object else (lead.head, self._calls.tail)
        if (slots := (yield from read_pattern(reader, lead.opening + head))) is None:
            return False
        if self._object:
            is_whole = yield from self._object.read(reply, None if lead.is_sure else reply.tools)
        elif (yield from self._starts_arguments(reply, slots[NAME], lead.is_sure)):
            parts.open_call(slots[NAME])
            parts.calls[-1].own_id = slots.get(CALL_ID, "")
            is_whole = yield from self._calls.arguments.read(reply, reply.tools.get(slots[NAME]) or Tool({}))
        if len(parts.calls) == count:
            return False
        if (yield from skip_pattern(reader, tail)) or is_whole:
            reply.close_call()
        return True

    def _starts_arguments(self, reply: ReplyParser, name: str, is_sure: bool) -> Waiting[bool]:
        reader = reply.reader
        if name not in reply.tools and not (is_sure and len(name.split()) == 1):
            return False
        for start in self._calls.arguments.starts:
            if (yield from sees(reader, start)):
                return True
        return reader.has_ended and not reader.is_cut and not reader.unread.strip()


def _marker_in_text(lead: str) -> str:
    """Returns the lead's marker if it can be told from a reply's own text."""
    marker = first_marker(lead)
    return marker if marker.startswith("<") or is_tag(marker) else ""


def _other_leads(calls: CallMarkup) -> Iterator[_Lead]:
    """Yields the leads of the models' habits, and of a call that lacks its outer tag, as Qwen3-Coder's often do."""
    yield from (_Lead(calls.opening, head, True) for head in calls.other_heads)
    yield from (_Lead(opening, calls.head, False) for opening in calls.other_openings)
    if calls.optional_opening:
        yield _Lead(calls.optional_opening + calls.opening, calls.head, False)
    inner = calls.head if calls.opening.strip() else "".join(words(calls.head.lstrip())[1:])
    if NAME in inner and inner.lstrip().startswith("<") and not CallObject.find(calls):
        yield _Lead("", inner, False)
