"""Builds an HTTP request from the arguments of `generate`."""

import json
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

from warmslot.errors import InvalidRequestError

Prompt = str | Sequence[int] | Sequence[dict[str, Any]]


def build_request(prompt: Prompt, logprobs: int, options: dict[str, Any]) -> tuple[str, bytes]:
    """Returns the route and the body. Encoding it now lets the caller go on to edit its messages."""
    is_chat = isinstance(prompt, Sequence) and isinstance(next(iter(prompt), None), Mapping)
    fields = options | {"messages" if is_chat else "prompt": prompt, "stream": True, "return_tokens": True}
    fields.setdefault("n_probs", fields.pop("top_logprobs", None) or int(logprobs or 0))  # OpenAI's spelling too
    if is_chat:
        fields.setdefault("reasoning_format", "none")  # a chunk has one text
    if fields.get("tools") and fields.get("tool_choice") != "none":
        raise InvalidRequestError("invalid tools: a Chunk holds no tool calls; point the openai package at client.url")
    members = ",".join(_member(name, value) for name, value in fields.items())
    body = f"{{{members}}}".encode(errors="backslashreplace")  # this gives a lone surrogate its JSON escape
    return "/v1/chat/completions" if is_chat else "/v1/completions", body


def _member(name: str, value: object) -> str:
    try:
        text = json.dumps({name: _plain(value)}, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"invalid {name}: {error}") from None
    return text[1:-1]


def _plain(value: Any) -> Any:
    """Converts a value to the types that JSON has."""
    if isinstance(value, int | str):
        return value
    if hasattr(value, "tolist"):  # an array or a number of numpy or torch
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return False if value == -math.inf else value  # a bias of false bans a token
