"""Server-sent events that are named after their type, as in the Responses and Messages APIs."""

from typing import Any

from warmslot.api.http.context import sse


def named_sse(event: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), sse(event))
