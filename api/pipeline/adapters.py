"""The scales at which the LoRA adapters are applied, by default and for one request."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from warmslot.errors import InvalidRequestError
from warmslot.models.spec import Adapter
from warmslot.requests import MAX_ADAPTER_SCALE, Adapters
from warmslot.settings import AdapterSettings


class AdapterScale(msgspec.Struct):
    id: int = -1
    scale: Annotated[float, Meta(ge=-MAX_ADAPTER_SCALE, le=MAX_ADAPTER_SCALE)] = 0.0


class AdapterScales:
    def __init__(self, settings: AdapterSettings, adapters: Sequence[Adapter]) -> None:
        self._digests = [adapter.digest for adapter in adapters]
        self.paths = [path for path, _ in settings.loras]
        self.scales = [scale if settings.applies_loras else 0.0 for _, scale in settings.loras]

    @property
    def current(self) -> Adapters:
        return self._applied(self.scales)

    def for_request(self, given: Sequence[AdapterScale] | None) -> Adapters:
        return self._applied(self.listed(given) if given else self.scales)

    def listed(self, given: Sequence[AdapterScale]) -> list[float]:
        """Returns every adapter's scale. Those that are not listed get 0."""
        scales = [0.0] * len(self.paths)
        for each in given:
            if 0 <= each.id < len(scales):
                scales[each.id] = each.scale
            elif each.scale:
                known = f"its ids go from 0 to {len(scales) - 1}" if scales else "it was started without --lora"
                raise InvalidRequestError(f"invalid lora: the server has no adapter {each.id}, as {known}")
        return scales

    def _applied(self, scales: Sequence[float]) -> Adapters:
        """The digest leaves out the adapters whose scale is 0, since those change no bit."""
        used = [digest + struct.pack("<f", scale) for digest, scale in zip(self._digests, scales, strict=True) if scale]
        return Adapters(tuple(scales), hashlib.sha256(b"".join(used)).digest()) if used else Adapters()
