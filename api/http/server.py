"""The HTTP server of the driver, which is the only front end unless --front-ends asks for more."""

from warmslot.api.front_ends.pool import DriverState, FrontEndPool
from warmslot.api.http.context import RequestContext
from warmslot.api.http.site import Site
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.resumable.streams import ResumableStreams
from warmslot.api.router.dispatch import Handler
from warmslot.api.router.manager import ModelManager, ReadListings
from warmslot.settings import Settings


class HttpServer(Site):
    """Answers 503 from `bind` until its models have started. From then on, front ends take its place if it has any."""

    def __init__(self, settings: Settings, read_listings: ReadListings | None) -> None:
        super().__init__(settings, ResumableStreams(settings.http.timeout_s))
        state = DriverState(TraceFile(settings.status.trace_path)) if settings.http.has_front_ends else None
        self.models = ModelManager(settings, read_listings, state)
        self._listeners = self._listen()
        self._front_ends = FrontEndPool(self.models, state, self, self._listeners.sockets) if state else None
        self.urls = self._urls(self._listeners)

    @classmethod
    async def bind(cls, settings: Settings, read_listings: ReadListings | None = None) -> "HttpServer":
        server = cls(settings, read_listings)
        await server._accept(server._listeners.sockets)
        return server

    @property
    def url(self) -> str:
        return self.urls[0]

    @property
    def is_ready(self) -> bool:
        return self.models.is_ready and not self._front_ends

    async def start(self) -> None:
        await self.models.start()
        if self._front_ends and self._acceptor:
            await self._stop_accepting()
            self._acceptor.drop_connections()
            if not isinstance(self._settings.front_ends, int):  # one may be on this node
                self._close_listeners()
            self.urls = await self._front_ends.start() or self.urls

    async def run(self, handler: Handler, ctx: RequestContext) -> None:
        await handler(self.models, ctx)

    async def drain(self) -> None:
        await (self._front_ends.drain() if self._front_ends else super().drain())

    async def close(self) -> None:
        if self._front_ends:
            await self._front_ends.close()
        await super().close()

    def _close_listeners(self) -> None:
        self._listeners.close()
