"""/lora-adapters, which lists the adapters and sets the scales of the requests that name none."""

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.adapters import AdapterScale


async def list_adapters(app: AppState, ctx: RequestContext) -> None:
    each = enumerate(zip(app.adapters.paths, app.adapters.scales, strict=True))
    await ctx.send_json([{"id": number, "path": path, "scale": scale} for number, (path, scale) in each])


async def set_scales(app: AppState, ctx: RequestContext) -> None:
    app.adapters.scales = await ctx.parse(list[AdapterScale], app.adapters.listed)
    await ctx.send_json({"success": True})
