"""Collects a reply's reasoning, content and tool calls as a tool parser finds them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

DeltaKind = Literal["reasoning", "content", "call", "arguments", "call_end"]


class Delta(NamedTuple):
    """One piece of a streamed reply. A call that is left unfinished gets no "call_end"."""

    kind: DeltaKind
    text: str = ""  # for a "call", the tool's name


@dataclass
class ParsedCall:
    name: str
    pieces: list[str] = field(default_factory=list)
    own_id: str = ""  # the id that the model wrote, as some Mistral models do

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class TooManyCallsError(Exception):
    """The reply has begun one more call than it may make."""


class TextPart:
    """The reasoning or the content. Trailing whitespace is held back, since it belongs to any markup that follows."""

    def __init__(self, kind: DeltaKind, deltas: list[Delta]) -> None:
        self._kind = kind
        self._deltas = deltas
        self._pieces: list[str] = []
        self._space = ""
        self._follows_markup = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        if self._follows_markup:
            if not (text := text.lstrip()):
                return
            self._follows_markup = False
            self._space = "\n" if self._pieces else ""
        if words := text.rstrip():
            self.add_verbatim(words)
        self._space += text[len(words) :]

    def add_unheld(self, text: str) -> None:
        """Adds text that no markup can follow, so its trailing whitespace is released at once."""
        self.add(text)
        self.add_verbatim("")

    def add_verbatim(self, text: str) -> None:
        text, self._space = self._space + text, ""
        if text:
            self._pieces.append(text)
            self._deltas.append(Delta(self._kind, text))

    def meet_markup(self) -> None:
        """Notes that markup comes here, which drops the whitespace on both sides of it."""
        self._space, self._follows_markup = "", True


class ReplyParts:
    def __init__(self, *, parallel_calls: bool) -> None:
        self.deltas: list[Delta] = []
        self.reasoning = TextPart("reasoning", self.deltas)
        self.content = TextPart("content", self.deltas)
        self.calls: list[ParsedCall] = []
        self.is_in_call = False
        self._parallel_calls = parallel_calls

    def open_call(self, name: str) -> None:
        if self.calls and not self._parallel_calls:
            raise TooManyCallsError
        self.content.meet_markup()
        self.is_in_call = True
        self.calls.append(ParsedCall(name))
        self.deltas.append(Delta("call", name))

    def add_arguments(self, text: str) -> None:
        if text:
            self.calls[-1].pieces.append(text)
            self.deltas.append(Delta("arguments", text))

    def close_call(self) -> None:
        if not self.calls[-1].pieces:
            self.add_arguments("{}")
        self.is_in_call = False
        self.deltas.append(Delta("call_end"))
