"""A byte-budgeted cache for the values that tenants leave with the server."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

_ENTRY_BYTES = 1024  # about what Python needs for an entry and, at worst, its tenant


class TenantCache:
    """A thread-safe LRU cache in which no tenant takes more than half of the budget."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._values: OrderedDict[tuple[bytes, str], bytes] = OrderedDict()
        self._keys: dict[bytes, OrderedDict[str, None]] = {}
        self._tenant_bytes: dict[bytes, int] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, tenant: bytes, key: str) -> bytes | None:
        with self._lock:
            if (value := self._values.get((tenant, key))) is not None:
                self._values.move_to_end((tenant, key))
                self._keys[tenant].move_to_end(key)
            return value

    def get_many(self, tenant: bytes, keys: Sequence[str]) -> list[bytes | None]:
        return [self.get(tenant, key) for key in keys]

    def get_chain(
        self, tenant: bytes, key: str | None, next_key: Callable[[bytes], str | None], most: int
    ) -> list[bytes]:
        """Returns values of which each names the next, up to one that is missing."""
        values: list[bytes] = []
        while key and len(values) < most and (value := self.get(tenant, key)):
            values.append(value)
            key = next_key(value)
        return values

    def put(self, tenant: bytes, key: str, value: bytes) -> None:
        """Stores a value, unless it is larger than a tenant's share."""
        size = len(value) + _ENTRY_BYTES
        if size > self._limit_bytes // 2:
            return
        with self._lock:
            self._remove(tenant, key)
            while self._tenant_bytes.get(tenant, 0) + size > self._limit_bytes // 2:
                self._remove(tenant, next(iter(self._keys[tenant])))
            while self._bytes + size > self._limit_bytes:
                self._remove(*next(iter(self._values)))
            self._values[tenant, key] = value
            self._keys.setdefault(tenant, OrderedDict())[key] = None
            self._tenant_bytes[tenant] = self._tenant_bytes.get(tenant, 0) + size
            self._bytes += size

    def delete(self, tenant: bytes, key: str) -> bool:
        with self._lock:
            return self._remove(tenant, key)

    def _remove(self, tenant: bytes, key: str) -> bool:
        if (value := self._values.pop((tenant, key), None)) is None:
            return False
        del self._keys[tenant][key]
        self._tenant_bytes[tenant] -= len(value) + _ENTRY_BYTES
        self._bytes -= len(value) + _ENTRY_BYTES
        if not self._keys[tenant]:
            del self._keys[tenant], self._tenant_bytes[tenant]
        return True
