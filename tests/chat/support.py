from functools import cache

from tests.families import CONTROL_TOKENS, EDIT, READ
from warmslot.chat.parser import ReplyParser
from warmslot.chat.renderer import ChatRenderer
from warmslot.chat.turns import Call, Conversation, Tool, Turn, decode_arguments
from warmslot.settings import Settings
from warmslot.text.escaping import Escaper
from warmslot.text.template import ChatTemplate

TOOLS = [Tool(READ), Tool(EDIT)]
QUESTION = Turn("user", "Fix it.")
CONTROL_IDS = {text: 256 + index for index, text in enumerate(CONTROL_TOKENS)}  # after one token for each byte


@cache
def renderer(source):
    return ChatRenderer(ChatTemplate(source, bos_token="<s>", eos_token="</s>"), Escaper(CONTROL_IDS), Settings())


def render(family, turns, **options):
    return renderer(family.template).render(Conversation(turns, **{"tools": TOOLS} | options))


def parse(family, pieces, *, is_cut=False, reasoning_format="auto", **options):
    """The parser after a reply to QUESTION, and its deltas with neighbours of one kind joined."""
    conversation = Conversation([QUESTION], **{"tools": TOOLS} | options)
    phase = renderer(family.template).render(conversation).phase
    parser = ReplyParser(renderer(family.template).tool_parser, conversation, phase, reasoning_format)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.feed("", last=True, is_cut=is_cut)
    joined = []
    for kind, text in deltas:
        if joined and joined[-1][0] == kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return parser, joined


def calls_of(parser):
    return [(call.name, decode_arguments(call.arguments)) for call in parser.parts.calls]


def calling(*calls, content="", reasoning=""):
    """An assistant's turn, and a result for each of its calls."""
    made = tuple(Call(f"callid{n:03}", name, arguments) for n, (name, arguments) in enumerate(calls))
    results = [Turn("tool", f"Result-{n}", call_id=call.id) for n, call in enumerate(made)]
    return [Turn("assistant", content, reasoning, made), *results]
