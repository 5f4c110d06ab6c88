"""/v1/embeddings and /embedding."""

from typing import TYPE_CHECKING

from warmslot.api.errors import ApiError
from warmslot.api.exchange import Exchange

if TYPE_CHECKING:
    from warmslot.api.service import Service


async def openai_embeddings(service: "Service", exchange: Exchange) -> None:
    raise ApiError(501, "this route is not supported")


async def native_embeddings(service: "Service", exchange: Exchange) -> None:
    raise ApiError(501, "this route is not supported")
