"""Responses that a later request may continue. Each holds only what it added, and names the one before it."""

from typing import Any

import msgspec

from warmslot.api.dialects.responses.items import Item
from warmslot.api.dialects.translation import MAX_MESSAGES
from warmslot.api.http.errors import ApiError
from warmslot.chat.replay import reply_id_in
from warmslot.chat.tenant_cache import TenantCache
from warmslot.errors import InvalidRequestError

MAX_ITEMS = 4 * MAX_MESSAGES


class NotStoredError(ApiError):
    def __init__(self, status: int, what: str, name: str, code: str | None = None) -> None:
        super().__init__(status, f"{what} with id {name[:100]!r} not found: it was not stored, or is no longer")
        self.code = code


class _Response(msgspec.Struct):
    previous_response_id: str | None
    output: list[dict[str, Any]]


class _Record(msgspec.Struct):
    input: msgspec.Raw  # as the client sent it, so an item that it referred to is gone once its response is deleted
    response: msgspec.Raw


class _Link(msgspec.Struct):
    previous_response_id: str | None


class _LinkRecord(msgspec.Struct):
    response: _Link


def _previous_id(record: bytes) -> str | None:
    return msgspec.json.decode(record, type=_LinkRecord).response.previous_response_id


class StoredResponses:
    """The stored responses of one tenant."""

    def __init__(self, store: TenantCache, tenant: bytes) -> None:
        self._store = store
        self._tenant = tenant

    def keep(self, encoded_input: bytes, response: dict[str, Any]) -> None:
        record = {"input": msgspec.Raw(encoded_input), "response": response}
        self._store.put(self._tenant, response["id"], msgspec.json.encode(record))

    def response(self, response_id: str) -> msgspec.Raw:
        return self._required(response_id).response

    def input(self, response_id: str) -> list[dict[str, Any]]:
        """Returns a response's own input items. A reference is looked up, or left out if its item is gone."""
        data = self._required(response_id).input
        items, given = msgspec.json.decode(data, type=list[Item]), msgspec.json.decode(data)
        outputs = self._outputs([item.id or "" for item in items if item.kind == "item_reference"])
        pairs = zip(items, given, strict=True)
        found = (outputs.get(item.id or "") if item.kind == "item_reference" else sent for item, sent in pairs)
        return [item for item in found if item]

    def delete(self, response_id: str) -> bool:
        return self._store.delete(self._tenant, response_id)

    def history(self, response_id: str | None) -> list[Item]:
        """Returns the items of a chain of responses, oldest first. Reading the chain also keeps it from eviction."""
        stretches, count = [], 0
        for data in (
            self._store.get_chain(self._tenant, response_id, _previous_id, MAX_ITEMS + 1) if response_id else ()
        ):
            record = msgspec.json.decode(data, type=_Record)
            link = msgspec.json.decode(record.response, type=_Response)
            stretches.append(
                msgspec.json.decode(record.input, type=list[Item]) + msgspec.convert(link.output, list[Item])
            )
            if (count := count + len(stretches[-1]) + 1) > MAX_ITEMS:
                raise InvalidRequestError(f"invalid previous_response_id: its history has over {MAX_ITEMS} items")
            response_id = link.previous_response_id
        if response_id:
            raise NotStoredError(400, "Previous response", response_id, "previous_response_not_found")
        return [item for stretch in reversed(stretches) for item in stretch]

    def resolved(self, items: list[Item]) -> list[Item]:
        """Replaces each reference with the output item that it names. Only reasoning may be missing."""
        references = [item.id or "" for item in items if item.kind == "item_reference"]
        if len(set(references)) < len(references):
            raise InvalidRequestError("invalid input: it refers to one item twice")
        outputs, found = self._outputs(references), {}
        for name in references:
            if name not in outputs and not name.startswith("rs_"):
                raise NotStoredError(404, "Item", name)
            found[name] = msgspec.convert(outputs[name], Item) if name in outputs else Item("reasoning", name)
        return [found[item.id or ""] if item.kind == "item_reference" else item for item in items]

    def _outputs(self, references: list[str]) -> dict[str, dict[str, Any]]:
        """Returns, by id, the output items of the stored responses that the references point into."""
        outputs: dict[str, dict[str, Any]] = {}
        for reply_id in {reply_id_in(reference) for reference in references}:
            if record := self._record(f"resp_{reply_id}"):
                outputs |= {item["id"]: item for item in msgspec.json.decode(record.response, type=_Response).output}
        return outputs

    def _required(self, response_id: str) -> _Record:
        if (record := self._record(response_id)) is None:
            raise NotStoredError(404, "Response", response_id)
        return record

    def _record(self, response_id: str) -> _Record | None:
        data = self._store.get(self._tenant, response_id)
        return msgspec.json.decode(data, type=_Record) if data else None
