"""Lists a stored response's input in the pages of GET /v1/responses/{id}/input_items."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmslot.api.http.errors import validated
from warmslot.errors import InvalidRequestError

_PART_DEFAULTS: dict[str, dict[str, Any]] = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}


class _Query(msgspec.Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def page(response_id: str, given: list[dict[str, Any]], query: Mapping[str, str]) -> dict[str, Any]:
    asked = validated(dict(query), _Query, strict=False)
    items, ids = [], set()
    for index, item in enumerate(given):
        is_named = item.get("id") and item["id"] not in ids  # paging would never end if an id came twice
        items.append(item if is_named else item | {"id": f"item_{response_id.removeprefix('resp_')}_{index}"})
        ids.add(items[-1]["id"])
    if asked.order == "desc":
        items.reverse()
    if asked.after is not None:
        if asked.after not in ids:
            raise InvalidRequestError("invalid after: no input item has this id")
        items = items[[item["id"] for item in items].index(asked.after) + 1 :]
    data = [_in_full(item) for item in items[: asked.limit]]
    ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    return {"object": "list", "data": data, **ends, "has_more": len(items) > len(data)}


def _in_full(item: dict[str, Any]) -> dict[str, Any]:
    """Spells out what a request may leave implied, and a listed item may not."""
    item = item | {"type": item.get("type") or "message", "status": item.get("status") or "completed"}
    if item["type"] != "message":
        return item
    kind, parts = "output_text" if item.get("role") == "assistant" else "input_text", item.get("content") or []
    if isinstance(parts, str):
        parts = [{"type": kind, "text": parts}]
    parts = [part | {"type": kind} if isinstance(part.get("text"), str) else part for part in parts]
    return item | {"content": [_PART_DEFAULTS.get(part.get("type"), {}) | part for part in parts]}
