"""/tokenize and /detokenize."""

import codecs

import msgspec

from warmslot.api.app_state import AppState
from warmslot.api.http.bodies import SLICE_ITEMS
from warmslot.api.http.context import RequestContext
from warmslot.api.pipeline.prompts import Mixed
from warmslot.errors import InvalidRequestError

MAX_TOKENIZE_CHARS = 2**21


class _TokenizeBody(msgspec.Struct):
    content: Mixed | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class _DetokenizeBody(msgspec.Struct):
    tokens: list[int] | None = None


async def tokenize(app: AppState, ctx: RequestContext) -> None:
    await ctx.send_json({"tokens": await ctx.parse(_TokenizeBody, lambda body: _tokens(app, body))})


async def detokenize(app: AppState, ctx: RequestContext) -> None:
    await ctx.send_json({"content": await ctx.parse(_DetokenizeBody, lambda body: _text(app, body))})


def _tokens(app: AppState, body: _TokenizeBody) -> object:
    parts: list[int | str] = [body.content] if isinstance(body.content, str) else body.content or []
    if (chars := sum(len(part) for part in parts if isinstance(part, str))) > MAX_TOKENIZE_CHARS:
        raise InvalidRequestError(f"invalid content: it has {chars} characters; the limit is {MAX_TOKENIZE_CHARS}")
    tokens = app.encoder.mixed(
        parts, "content", add_special=bool(body.add_special), parse_special=body.parse_special is not False
    )
    if not body.with_pieces:
        return tokens
    entries = {token: {"id": token, "piece": _printable(app.model.tokenizer.piece(token))} for token in set(tokens)}
    return [entries[token] for token in tokens]


def _printable(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def _text(app: AppState, body: _DetokenizeBody) -> str:
    tokens = body.tokens or []
    app.encoder.check_ids(tokens, "tokens")
    piece = app.model.tokenizer.piece
    slices = (b"".join(map(piece, tokens[at : at + SLICE_ITEMS])) for at in range(0, len(tokens), SLICE_ITEMS))
    return "".join(codecs.iterdecode(slices, "utf-8", "replace"))
