"""The routes of the web page. They need no model, so stored chats can be read while one loads."""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Annotated

import msgspec

from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError
from warmslot.api.page.renderer import MarkdownRenderer
from warmslot.settings import StatusSettings

MAX_MARKDOWN_CHARS = 2**20

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class _MarkdownBody(msgspec.Struct):
    text: Annotated[str, msgspec.Meta(max_length=MAX_MARKDOWN_CHARS)]


async def send_page_file(settings: StatusSettings, ctx: RequestContext) -> None:
    _check(settings, ctx, "GET")
    name = ctx.http_request.match_info.get("name", "index.html")
    if name not in _page_files():
        raise ApiError(404, "the web page has no such file")
    content_type = {"Content-Type": f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8"}
    await ctx.connection.send(_page_files()[name], 200, _page_headers() | content_type)


async def send_markdown_tree(settings: StatusSettings, renderer: MarkdownRenderer, ctx: RequestContext) -> None:
    _check(settings, ctx, "POST")
    text = await ctx.parse(_MarkdownBody, lambda body: body.text)
    await ctx.connection.send(await renderer.render(text), 200, {"Content-Type": "application/json"})


def _check(settings: StatusSettings, ctx: RequestContext, method: str) -> None:
    if not settings.web_page:
        raise ApiError(404, "the web page is turned off by --no-webui")
    if ctx.http_request.method.replace("HEAD", "GET") != method:
        raise ApiError(405, f"this route takes {method}, not {ctx.http_request.method}", {"Allow": method})


@cache
def _page_files() -> dict[str, bytes]:
    found = (files("warmslot.api") / "web").iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.rpartition(".")[2] in _TYPES}


@cache
def _page_headers() -> dict[str, str]:
    """The policy allows the page's own files, and its one inline script by that script's hash."""
    (script,) = re.findall(b"<script>(.*?)</script>", _page_files()["index.html"])
    scripts = f"script-src 'self' 'sha256-{b64encode(sha256(script).digest()).decode()}'"
    policy = f"default-src 'self'; {scripts}; img-src 'self' data:; base-uri 'none'; frame-ancestors 'self'"
    return {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
