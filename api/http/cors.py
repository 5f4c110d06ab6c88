"""Decides which web pages may call the server: its own, and those of --cors-origins."""

from aiohttp import web

from warmslot.api.http.errors import ApiError
from warmslot.settings import HttpSettings

_ONLY_SAME_ORIGIN = "localhost"  # as in llama-server, where it admits no other port either
_PREFLIGHT_LIFE_S = 600


class Cors:
    def __init__(self, settings: HttpSettings) -> None:
        self._origins = {origin.lower().rstrip("/") for origin in settings.cors_origins} - {_ONLY_SAME_ORIGIN}
        self._methods = [method.upper() for method in settings.cors_methods]
        self._headers = settings.cors_headers
        self._credentials = settings.cors_credentials

    def headers(self, request: web.Request) -> dict[str, str]:
        """Returns the CORS headers for the response, whatever its status."""
        headers = {"Vary": "Origin"} if self._origins else {}
        origin = _echoed(request, "Origin")
        if not origin or not self._admits(origin):
            return headers
        is_public = "*" in self._origins and not self._credentials
        headers["Access-Control-Allow-Origin"] = "*" if is_public else origin
        if self._credentials:
            headers["Access-Control-Allow-Credentials"] = "true"
        if not is_preflight(request):
            return headers | {"Access-Control-Expose-Headers": "Retry-After"}
        # To a browser, * never covers Authorization, and with credentials it covers nothing.
        methods = [_echoed(request, "Access-Control-Request-Method")] if "*" in self._methods else self._methods
        names = [_echoed(request, "Access-Control-Request-Headers")] if "*" in self._headers else self._headers
        return headers | {
            "Access-Control-Allow-Methods": ", ".join(methods),
            "Access-Control-Allow-Headers": ", ".join(names),
            "Access-Control-Max-Age": str(_PREFLIGHT_LIFE_S),
        }

    def check(self, request: web.Request) -> None:
        """Refuses a foreign page. Withholding the headers is not enough, as a browser posts text without asking."""
        if not _is_from_another_origin(request) or _is_followed_link(request):
            return
        if not self._admits(origin := request.headers.get("Origin", "")):
            page = ascii(origin[:100]) if origin else "another origin"
            raise ApiError(403, f"a page of {page} may not call this server: see --cors-origins")
        method = request.method.replace("HEAD", "GET")
        if not is_preflight(request) and not {method, "*"}.intersection(self._methods):
            raise ApiError(403, f"a page of another origin may not use {method}: see --cors-methods")

    def _admits(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins


def is_preflight(request: web.Request) -> bool:
    headers = request.headers
    return request.method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers


def _is_from_another_origin(request: web.Request) -> bool:
    """Trusts the browser's own verdict first, since a reverse proxy may have changed Host."""
    headers = request.headers
    if site := headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")  # none: the user typed the address
    return "Origin" in headers and headers["Origin"].partition("://")[2].lower() != request.host.lower()


def _is_followed_link(request: web.Request) -> bool:
    return request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"


def _echoed(request: web.Request, name: str) -> str:
    value = request.headers.get(name, "")
    return value if value.isascii() and value.isprintable() else ""
