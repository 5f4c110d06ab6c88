"""/v1/embeddings and /embedding."""

import base64
from contextlib import aclosing
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext, encode_json
from warmslot.api.http.errors import ApiError, ContextOverflowError
from warmslot.api.http.tenants import Salt
from warmslot.api.pipeline.adapters import AdapterScale
from warmslot.api.pipeline.pooling import MAX_INPUT_TOKENS, MAX_INPUTS, Input, pooled
from warmslot.api.pipeline.prompts import Prompts, split_prompts
from warmslot.errors import InvalidRequestError
from warmslot.requests import Pooling

MAX_NUMBERS = 2**24  # the most that one response holds
_INT16_RANGE = 32760  # llama-server's scale for a norm of 0


class _Body(msgspec.Struct):
    input: Prompts | None = None
    content: Prompts | None = None
    model: Annotated[str, Meta(max_length=1024)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=2**16)] | None = None
    lora: list[AdapterScale] | None = None
    cache_salt: Salt | None = None


async def openai_embeddings(app: AppState, ctx: RequestContext) -> None:
    if _pooling(app) == "none":
        raise InvalidRequestError("this route needs one vector for each input, but --pooling is none: use /embedding")
    body, inputs = await ctx.parse(_Body, lambda body: (body, _tokenised(app, body)))
    vectors = await _embed(app, ctx, body, inputs, as_base64=body.encoding_format == "base64")
    data = [{"object": "embedding", "index": index, "embedding": rows[0]} for index, rows in enumerate(vectors)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, inputs)))
    await ctx.send_json({"object": "list", "model": body.model or app.names[0], "data": data, "usage": usage})


async def native_embeddings(app: AppState, ctx: RequestContext) -> None:
    _pooling(app)  # refuses before the body is read
    vectors = await _embed(app, ctx, *await ctx.parse(_Body, lambda body: (body, _tokenised(app, body))))
    await ctx.send_json([{"index": index, "embedding": rows} for index, rows in enumerate(vectors)])


def _pooling(app: AppState) -> Pooling:
    if (pooling := app.model.pooling_under(app.settings)) == "rank":
        raise ApiError(501, f"{app.names[0]} is served as a reranker, and gives no embeddings: use /v1/rerank")
    if pooling:
        return pooling
    raise ApiError(
        501,
        f"{app.names[0]} was not made for embeddings: serve an embedding model, "
        "or start the server with --embeddings or --pooling to get this model's anyway",
    )


def _tokenised(app: AppState, body: _Body) -> list[list[int]]:
    field, given = ("content", body.content) if body.input is None else ("input", body.input)
    if given is None:
        raise InvalidRequestError("the body needs input or content")
    width = app.model.vector_width(_pooling(app))
    if (dimensions := body.dimensions or width) > width:
        raise InvalidRequestError(f"invalid dimensions: the model's embeddings have only {width}")
    inputs, tokens = [], 0
    for index, part in enumerate(split_prompts(given, field, MAX_INPUTS)):
        if not part and not (part == "" and app.model.weights.spec.encoder):  # an encoder adds tokens of its own
            raise InvalidRequestError(f"invalid {field}: item {index} is empty")
        try:
            inputs.append(app.encoder.prompt(part, field))
        except ContextOverflowError as error:
            error.args = (f"{field} {index}: {error}",)
            raise
        if (tokens := tokens + len(inputs[-1])) > MAX_INPUT_TOKENS:
            raise InvalidRequestError(f"invalid {field}: it has over {MAX_INPUT_TOKENS} tokens in all")
    if (numbers := dimensions * (tokens if _pooling(app) == "none" else len(inputs))) > MAX_NUMBERS:
        raise InvalidRequestError(f"the answer would hold {numbers} numbers; the limit is {MAX_NUMBERS}")
    return inputs


async def _embed(
    app: AppState, ctx: RequestContext, body: _Body, inputs: list[list[int]], as_base64: bool = False
) -> list[list[msgspec.Raw]]:
    """Returns each input's vectors. They are encoded as they come, since all at once would stall other streams."""
    pooling, adapters = _pooling(app), app.adapters.for_request(body.lora)
    norm = app.settings.embedding.embedding_norm if body.embd_normalize is None else body.embd_normalize
    vectors: list[list[msgspec.Raw]] = [[] for _ in inputs]
    async with aclosing(pooled(app, ctx.tenant(), list(map(Input, inputs)), pooling, adapters)) as rows:
        async for index, row in rows:
            vector = _normalised(row[: body.dimensions], -1 if pooling == "none" else norm)
            value = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
            vectors[index].append(msgspec.Raw(encode_json(value)))
    ctx.summary = f"{sum(map(len, inputs))} tokens embedded"
    return vectors


def _normalised(vector: NDArray[np.float32], norm: int) -> NDArray[np.float32]:
    peak = np.float64(np.abs(vector).max())
    if norm < 0 or not peak:
        return vector
    scaled = vector / peak  # so that no power overflows
    return (scaled / np.linalg.norm(scaled, norm) if norm else scaled * _INT16_RANGE).astype("<f4")
