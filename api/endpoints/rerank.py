"""/v1/rerank, in Jina's format if the body has `documents`, and in that of TEI if it has `texts`."""

import re
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ApiError, ContextOverflowError, unsupported
from warmslot.api.http.tenants import Salt
from warmslot.api.pipeline.pooling import MAX_INPUT_TOKENS, MAX_INPUTS, Input, pooled
from warmslot.errors import InvalidRequestError


class _Parts(msgspec.Struct):
    text: str | list[str] = ""
    image: Any = None


_Texts = Annotated[list[str | _Parts], Meta(min_length=1, max_length=MAX_INPUTS)]


class _Body(msgspec.Struct):
    query: str | _Parts
    documents: _Texts | None = None
    texts: _Texts | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_text: bool | None = None
    return_documents: bool | None = None
    model: Annotated[str, Meta(max_length=1024)] | None = None
    cache_salt: Salt | None = None


async def rerank(app: AppState, ctx: RequestContext) -> None:
    if app.model.pooling_under(app.settings) != "rank":
        advice = "start the server with --reranking" if app.model.weights.heads.classifier else "serve a reranker"
        raise ApiError(501, f"{app.names[0]} is not served as a reranker: {advice}")
    body, (texts, inputs) = await ctx.parse(_Body, lambda body: (body, _tokenised(app, body)))
    async with aclosing(pooled(app, ctx.tenant(), inputs, "rank", app.adapters.current)) as vectors:
        scores = {index: float(vector[0]) async for index, vector in vectors}
    best = sorted(scores, key=lambda index: (-scores[index], index))[: body.top_n]
    tokens = sum(len(each.tokens) for each in inputs)
    ctx.summary = f"{len(inputs)} documents of {tokens} tokens ranked"
    if body.documents is None:
        await ctx.send_json(
            [{"index": at, "score": scores[at]} | ({"text": texts[at]} if body.return_text else {}) for at in best]
        )
        return
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": texts[at]}} if body.return_documents else {})
        for at in best
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    await ctx.send_json({"model": body.model or app.names[0], "object": "list", "usage": usage, "results": results})


def _tokenised(app: AppState, body: _Body) -> tuple[list[str], list[Input]]:
    field, given = ("texts", body.texts) if body.documents is None else ("documents", body.documents)
    if given is None:
        raise InvalidRequestError("the body needs documents or texts")
    query, texts, inputs, tokens = _text(body.query), list(map(_text, given)), [], 0
    for index, text in enumerate(texts):
        try:
            inputs.append(_pair(app, query, text))
        except ContextOverflowError as error:
            error.args = (f"the query with {field}[{index}]: {error}",)
            raise
        if (tokens := tokens + len(inputs[-1].tokens)) > MAX_INPUT_TOKENS:
            raise InvalidRequestError(f"invalid {field}: with the query, they have over {MAX_INPUT_TOKENS} tokens")
    return texts, inputs


def _text(given: str | _Parts) -> str:
    if isinstance(given, str):
        return given
    if given.image:
        raise unsupported("reranking with images")
    return given.text if isinstance(given.text, str) else "".join(given.text)


def _pair(app: AppState, query: str, document: str) -> Input:
    if app.model.weights.spec.encoder:
        return Input(*app.encoder.pair(query, document))
    escape = app.model.tokenizer.escaper.text
    texts = {"query": escape(query), "document": escape(document)}
    return Input(
        app.encoder.chat(re.sub(r"\{(query|document)\}", lambda name: texts[name[1]], app.model.rerank_prompt))
    )
