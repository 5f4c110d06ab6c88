"""Stores replies as they were generated, and replays them when their ids come back in a client's history."""

import asyncio
import hashlib
import re
import secrets
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec

from warmslot.chat.encryption import ReplyCipher
from warmslot.chat.normalise import with_ids
from warmslot.chat.reply_file import ReplyFile
from warmslot.chat.tenant_cache import TenantCache
from warmslot.chat.turns import Call, Tool, Turn, decode_arguments

MEMORY_BYTES = 128 << 20

_ID = re.compile(r"_(ws[0-9a-f]{24})[0-9]*$")


class StoredCall(msgspec.Struct):
    name: str
    arguments: str
    own_id: str = ""


class StoredReply(msgspec.Struct):
    """A reply in the reply store. Its field names are part of a stored format: see docs/reference/formats.md."""

    generated: str | None  # the raw text, escaped; None if the reply was cut short
    content: str  # this and the fields below are what the client was sent
    reasoning: str
    calls: list[StoredCall]

    @property
    def is_worth_encrypting(self) -> bool:
        """Whether the reply is complete, and has more in it than the plain text that a client returns anyway."""
        return self.generated not in (None, self.content.strip())


class ReplayedHistory(NamedTuple):
    turns: list[Turn]
    lost: list[int]  # the indexes of the turns that name a reply that is not held
    changed: list[int]  # the indexes of the turns that differ from their reply, or whose reply was cut short


def new_reply_id() -> str:
    """Returns an unguessable id. A call's or an item's id is a prefix, an underscore, this id and a number."""
    return f"ws{secrets.token_hex(12)}"


def reply_id_in(*ids: str | None) -> str:
    return next((found[1] for text in ids if text and (found := _ID.search(text[-64:]))), "")


class ReplyStore:
    """Keeps each tenant's replies in memory and, given a folder, in a file that outlasts the server."""

    def __init__(self, template_source: str, folder: str = "") -> None:
        self._template = hashlib.sha256(template_source.encode()).digest()
        self._memory = TenantCache(MEMORY_BYTES)
        self.file = ReplyFile(folder, self._template) if folder else None
        self.cipher = ReplyCipher(folder) if folder else None
        self.deletions = asyncio.Lock()  # callers of `delete` queue here, so that they do not hold a thread each
        self._copying = threading.Lock()  # keeps a reply from passing to memory while it is erased from the file

    def put(self, tenant: bytes, reply_id: str, reply: StoredReply, *, on_disk: bool = True) -> None:
        data = zlib.compress(msgspec.json.encode(reply), level=1)  # zlib's checksum reveals damage
        self._memory.put(tenant, reply_id, data)
        if self.file and on_disk:
            self.file.write({_file_key(tenant, reply_id, self._template): data})

    def delete(self, tenant: bytes, reply_id: str) -> bool:
        """Removes a reply from memory and from the file, and says whether the file had it. It waits for the disk."""
        with self._copying:
            self._memory.delete(tenant, reply_id)
            return self.file.erase(partial(_file_key, tenant, reply_id)) if self.file else False

    def encrypt(self, tenant: bytes, reply_id: str) -> str:
        """Returns a reply that is in memory as encrypted text for `restore`, or "" if its client will not need that."""
        if self.cipher and (data := self._memory.get(tenant, reply_id)) and _decoded(data).is_worth_encrypting:
            return self.cipher.encrypt(data, _file_key(tenant, reply_id, self._template))
        return ""

    def restore(self, tenant: bytes, reply_id: str, encrypted: str) -> None:
        """Puts an encrypted reply back in memory, unless it is damaged or of another tenant or template."""
        if not self.cipher or self._memory.get(tenant, reply_id):
            return
        if data := self.cipher.decrypt(encrypted, _file_key(tenant, reply_id, self._template)):
            self._memory.put(tenant, reply_id, data)

    def replay(self, tenant: bytes, turns: Sequence[Turn], tools: Sequence[Tool]) -> ReplayedHistory:
        """Sets `generated` on each turn that is a stored reply come back unchanged. It may read the disk."""
        ids = {index: reply_id for index, turn in enumerate(turns) if (reply_id := _reply_id(turn))}
        replies = self.find(tenant, set(ids.values()))
        history = ReplayedHistory(list(turns), [index for index in ids if ids[index] not in replies], [])
        properties = {tool.name: tool.properties for tool in tools}
        own_ids: dict[str, str] = {}  # the ids that the model wrote for its calls, which their results have to repeat
        for index, turn in enumerate(turns):
            reply = replies.pop(ids.get(index, ""), None)  # only once, or a short history could expand without bound
            if reply and reply.generated is not None and _is_unchanged(turn, reply, properties):
                turn = replace(turn, generated=reply.generated)
                pairs = zip(turn.calls, reply.calls, strict=True)
                own_ids.update((call.id, stored.own_id) for call, stored in pairs if stored.own_id)
            elif reply:
                history.changed.append(index)
            history.turns[index] = with_ids(turn, lambda each: own_ids.get(each, each)) if own_ids else turn
        return history

    def find(self, tenant: bytes, reply_ids: set[str]) -> dict[str, StoredReply]:
        found = {reply_id: self._memory.get(tenant, reply_id) for reply_id in reply_ids}
        missing = {_file_key(tenant, name, self._template): name for name, data in found.items() if data is None}
        if self.file and missing:
            with self._copying:
                on_disk = self.file.read(list(missing))
                for key, data in on_disk.items():
                    found[missing[key]] = data
                    self._memory.put(tenant, missing[key], data)
            self.file.refresh(list(on_disk))
        replies = {}
        for reply_id, stored in found.items():
            with suppress(zlib.error, msgspec.DecodeError):
                if stored:
                    replies[reply_id] = _decoded(stored)
        return replies


def _file_key(tenant: bytes, reply_id: str, template: bytes) -> bytes:
    return hashlib.sha256(template + hashlib.sha256(tenant).digest() + reply_id.encode()).digest()


def _decoded(data: bytes) -> StoredReply:
    return msgspec.json.decode(zlib.decompress(data), type=StoredReply)


def _reply_id(turn: Turn) -> str:
    return (reply_id_in(*(call.id for call in turn.calls)) or turn.reply_id) if turn.role == "assistant" else ""


def _is_unchanged(turn: Turn, reply: StoredReply, properties: dict[str, dict[str, Any]]) -> bool:
    """Compares loosely: a client may trim text, drop the reasoning or move it into the content, and reformat JSON."""
    content, reasoning = turn.content.strip(), turn.reasoning.strip()
    if content != reply.content.strip() and content.startswith("<think>"):
        reasoning, _, content = (text.strip() for text in content.removeprefix("<think>").partition("</think>"))
    if content != reply.content.strip() or reasoning not in ("", reply.reasoning.strip()):
        return False
    return [call.name for call in turn.calls] == [stored.name for stored in reply.calls] and all(
        _has_same_arguments(call, stored, properties.get(call.name, {}))
        for call, stored in zip(turn.calls, reply.calls, strict=True)
    )


def _has_same_arguments(call: Call, stored: StoredCall, properties: dict[str, Any]) -> bool:
    """Compares arguments with the schema's defaults filled in, since Claude Code spells those out."""
    defaults = {
        key: part["default"] for key, part in properties.items() if isinstance(part, dict) and "default" in part
    }
    generated = replace(call, arguments=decode_arguments(stored.arguments))
    try:
        return _is_same_value(defaults | call.argument_object, defaults | generated.argument_object)
    except RecursionError:
        return False


def _is_same_value(first: Any, second: Any) -> bool:
    """Compares JSON values as Python does, except that true is not 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same_value(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same_value, first, second))
    return first == second and isinstance(first, bool) == isinstance(second, bool)
