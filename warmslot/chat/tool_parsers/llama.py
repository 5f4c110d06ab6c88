"""Llama 3: a reply that is {"name": ..., "parameters": {...}}, bare or after <|python_tag|>."""

from warmslot.chat.lark import Lark
from warmslot.chat.parser import ReplyParser
from warmslot.chat.reader import Waiting
from warmslot.chat.tool_parsers.base import GrammarSpec, ToolParser
from warmslot.chat.tool_parsers.json_calls import json_call_grammar, read_json_call


class LlamaParser(ToolParser):
    name = "llama3"
    opening, closing = "<|python_tag|>", '"}}'

    def read_answer(self, reply: ReplyParser) -> Waiting[None]:
        if reply.tools:
            yield from self.read_calls(reply, "")
            if reply.reader.is_cut and reply.reader.ran_out and _may_begin_call(reply):
                reply.reader.take(len(reply.reader.unread))
        yield from super().read_answer(reply)

    def read_calls(self, reply: ReplyParser, opening: str) -> Waiting[None]:
        """Reads calls. There may be no marker, so only an object that names one of the tools counts as a call."""
        reader, calls = reply.reader, reply.parts.calls
        while True:
            cursor, count = reader.cursor(), len(calls)
            if calls:
                yield from reader.accept_after_space(";", ",")
            if not (yield from read_json_call(reply, reply.tools)):
                break
            reply.close_call()
        if len(calls) == count:
            reader.put_back(cursor)

    def answer_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        text = spec.answer or lark.rule(r"/(\s*[^{\s](?s:.*))?/")
        if not spec.tools:
            return text
        call = lark.rule(f"({lark.markup(self.opening)})? {self.calls_grammar(lark, spec)}")
        return call if spec.needs_call else lark.either([text, call])

    def calls_grammar(self, lark: Lark, spec: GrammarSpec) -> str:
        """Allows one call: the template refuses more, so the models have not learnt to make them."""
        return f'{json_call_grammar(lark, spec.tools, "parameters")} "}}"'


def _may_begin_call(reply: ReplyParser) -> bool:
    """Returns whether the unread text may be the start of a call. A JSON answer that is cut short stays content."""
    text = "".join(reply.reader.unread.split())
    if reply.needs_call or reply.parts.calls:
        return True
    starts = (f'{{{kind}"name":"{name}"' for name in reply.tools for kind in ("", '"type":"function",'))
    return len(text) > 1 and any(start.startswith(text) or text.startswith(start) for start in starts)
