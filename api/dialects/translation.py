"""Steps that the chat dialects share on their way to a `Conversation`."""

import base64
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from warmslot.api.http.errors import validated
from warmslot.chat.turns import Turn, merged
from warmslot.errors import InvalidRequestError

MAX_MESSAGES = 16384

Word = Annotated[str, Meta(min_length=1, max_length=64)]
Part = TypeVar("Part")


class _ModerationRule(msgspec.Struct):
    mode: Word | None = None


class Moderation(msgspec.Struct):
    """OpenAI's content check. Missing scores leave a response valid, but a block that never comes does not."""

    policy: dict[str, _ModerationRule | None] | None = None

    @property
    def blocks(self) -> bool:
        return any(rule and rule.mode == "block" for rule in (self.policy or {}).values())


def converted(values: Iterable[Any], kind: type[Part], field: str) -> list[Part]:
    """Checks the members of a list that was decoded as plain JSON, so that it can be sent back whole."""
    return [validated(value, kind, f"{field}[{index}]") for index, value in enumerate(values)]


def file_text(name: object, data: object) -> str | None:
    """Returns the name and the text of a file that is given inline in base64, or None if it is no text file."""
    if not isinstance(data, str):
        return None
    try:
        content = base64.b64decode(data.partition(",")[2] if data.startswith("data:") else data)
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except ValueError:
        return None
    if not content or "\0" in text or text.startswith("%PDF-"):
        return None
    text = text.replace("\r\n", "\n")
    return f"{name}\n{text}" if name and isinstance(name, str) else text


def with_replies_joined(turns: Sequence[Turn]) -> list[Turn]:
    """Merges neighbouring assistant turns with no separator, since a later one may continue a word."""
    joined = []
    for is_reply, group in groupby(turns, lambda turn: turn.role == "assistant"):
        neighbours = list(group)
        joined += [merged(neighbours, "")] if is_reply else neighbours
    return joined


def continued_part(
    turns: Sequence[Turn], field: str, only_counts: bool = False
) -> Literal["content", "reasoning"] | None:
    last = turns[-1]
    if last.calls and only_counts:
        return None
    if last.role != "assistant" or last.calls:
        raise InvalidRequestError(f"invalid {field}: only an assistant message without tool calls can be continued")
    if len(turns) > 1 and turns[-2].role == "assistant":
        raise InvalidRequestError(f"invalid {field}: they end with two assistant messages")
    return "reasoning" if last.reasoning and not last.content else "content"
