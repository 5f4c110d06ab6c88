"""A front end's stand-ins for the state that the driver keeps. Those that block are used only by worker threads."""

import logging
import sys
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any

from warmslot.api.app_state import SharedState
from warmslot.api.front_ends.driver import DriverCalls
from warmslot.api.front_ends.link import Link
from warmslot.api.http.errors import ApiError
from warmslot.api.monitoring.sequences import Sequences
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.resumable.streams import ResumableStreams, StreamKey
from warmslot.cache.misses import ClosestSequence, Outcome
from warmslot.chat.encryption import ReplyCipher
from warmslot.chat.replay import ReplyStore, StoredReply
from warmslot.chat.tenant_cache import TenantCache
from warmslot.loading.model import Model
from warmslot.settings import Settings


class RemoteState(SharedState):
    """The shared state as the requests for one model see it. `key` is that model's."""

    def __init__(self, link: Link, key: int, settings: Settings) -> None:
        super().__init__(_Trace(link, bool(settings.status.trace_path)))
        self._link, self._key, self.responses = link, key, _Responses(link)

    def new_replies(self, settings: Settings, model: Model) -> ReplyStore:
        return _Replies(self._link, self._key, model.template.source, bool(settings.disk.folder))

    def new_sequences(self) -> Sequences:
        return _Sequences(self._link, self._key)

    async def settle(self) -> None:
        await self._link.ask(DriverCalls.settle)


class SharedStreams(ResumableStreams):
    def __init__(self, link: Link, timeout_s: float, new_number: Callable[[], int]) -> None:
        super().__init__(timeout_s, new_number)
        self._link = link

    async def of_tenant_elsewhere(self, tenant: bytes) -> list[dict[str, Any]]:
        return await self._link.ask(DriverCalls.streams_of, tenant)

    async def end_elsewhere(self, key: StreamKey, error: ApiError) -> None:
        """Of two streams that begin at once on two front ends, only the older is ended."""
        await self._link.ask(DriverCalls.end_stream, key, error, self.number_of(key) or sys.maxsize)


class LogToDriver(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.tell(DriverCalls.log, record.name, record.levelno, self.format(record))


class _Trace(TraceFile):
    def __init__(self, link: Link, is_on: bool) -> None:
        self._link, self._is_on = link, is_on

    @property
    def is_on(self) -> bool:
        return self._is_on

    def append(self, line: bytes) -> None:
        self._link.tell(DriverCalls.trace, line)


class _Responses(TenantCache):
    def __init__(self, link: Link) -> None:
        self._link = link

    def get(self, tenant: bytes, key: str) -> bytes | None:
        return next(iter(self.get_chain(tenant, key, _no_key, 1)), None)

    def get_chain(
        self, tenant: bytes, key: str | None, next_key: Callable[[bytes], str | None], most: int
    ) -> list[bytes]:
        return self._link.wait_for(DriverCalls.responses, tenant, key, next_key, most)

    def put(self, tenant: bytes, key: str, value: bytes) -> None:
        self._link.tell(DriverCalls.put_response, tenant, key, value)


def _no_key(value: bytes) -> None:
    return None


class _Sequences(Sequences):
    def __init__(self, link: Link, key: int) -> None:
        self._link, self._key = link, key

    async def closest(self, scope: bytes, prompts: Sequence[bytes]) -> list[ClosestSequence]:
        return await self._link.ask(DriverCalls.closest, self._key, scope, prompts)

    async def days_to_try(self, earlier: ClosestSequence, today: date) -> list[date]:
        return await self._link.ask(DriverCalls.days_to_try, self._key, earlier._replace(packed=b""), today)

    def add(self, scope: bytes, packed: bytes, outcome: Outcome) -> None:
        self._link.tell(DriverCalls.add_sequence, self._key, scope, packed, outcome)


class _Cipher(ReplyCipher):
    def __init__(self, link: Link, key: int) -> None:
        self._link, self._key, self._secret = link, key, b""

    def load(self) -> bytes:
        self._secret = self._secret or self._link.wait_for(DriverCalls.reply_secret, self._key)
        return self._secret


class _Replies(ReplyStore):
    """Its own memory has only the replies that it may be asked to encrypt."""

    def __init__(self, link: Link, key: int, template_source: str, has_folder: bool) -> None:
        super().__init__(template_source)
        self._link, self._key, self.cipher = link, key, _Cipher(link, key) if has_folder else None

    def put(self, tenant: bytes, reply_id: str, reply: StoredReply, *, on_disk: bool = True) -> None:
        if self.cipher and not on_disk:
            super().put(tenant, reply_id, reply)
        self._link.tell(DriverCalls.put_reply, self._key, tenant, reply_id, reply, on_disk)

    def restore(self, tenant: bytes, reply_id: str, encrypted: str) -> None:
        self._link.wait_for(DriverCalls.restore_reply, self._key, tenant, reply_id, encrypted)

    def find(self, tenant: bytes, reply_ids: set[str]) -> dict[str, StoredReply]:
        return self._link.wait_for(DriverCalls.find_replies, self._key, tenant, reply_ids) if reply_ids else {}
