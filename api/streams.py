"""The routes of streams that outlive their connection."""

from typing import TYPE_CHECKING

from warmslot.api.errors import ApiError
from warmslot.api.exchange import Exchange

if TYPE_CHECKING:
    from warmslot.api.service import Service


async def follow(service: "Service", exchange: Exchange) -> None:
    raise ApiError(501, "this route is not supported")


async def cancel(service: "Service", exchange: Exchange) -> None:
    raise ApiError(501, "this route is not supported")


async def lookup(service: "Service", exchange: Exchange) -> None:
    raise ApiError(501, "this route is not supported")
