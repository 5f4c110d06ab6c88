"""/v1/embeddings and /embedding."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext, encode_json
from warmslot.api.http.errors import ApiError, ContextOverflowError
from warmslot.api.http.tenants import Salt
from warmslot.api.pipeline.prompts import Prompts, split_prompts
from warmslot.errors import InvalidRequestError
from warmslot.requests import EngineRequest, Pooling, SamplingParams

MAX_INPUTS = 2048
MAX_INPUT_TOKENS = 2**21  # of all inputs together
MAX_NUMBERS = 2**24  # in one answer
_QUEUED_INPUTS = 128  # at a time, so that a few requests cannot fill the queue
_INT16_RANGE = 32760  # llama-server's, for a norm of 0


class _Body(msgspec.Struct):
    input: Prompts | None = None
    content: Prompts | None = None
    model: Annotated[str, Meta(max_length=1024)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=2**16)] | None = None
    cache_salt: Salt | None = None


@dataclass(frozen=True)
class _Request:
    body: _Body
    inputs: list[list[int]]
    pooling: Pooling
    norm: int

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))


async def openai_embeddings(app: AppState, ctx: RequestContext) -> None:
    if (pooling := _pooling(app)) == "none":
        raise InvalidRequestError("this route needs one vector for each input, but --pooling is none: use /embedding")
    request = await ctx.parse(_Body, lambda body: _request(app, body, pooling))
    vectors = await _embed(app, ctx, request, _base64 if request.body.encoding_format == "base64" else _floats)
    await ctx.send_json(
        {
            "object": "list",
            "model": request.body.model or app.names[0],
            "data": [{"object": "embedding", "index": i, "embedding": rows[0]} for i, rows in enumerate(vectors)],
            "usage": {"prompt_tokens": request.tokens, "total_tokens": request.tokens},
        }
    )


async def native_embeddings(app: AppState, ctx: RequestContext) -> None:
    pooling = _pooling(app)
    request = await ctx.parse(_Body, lambda body: _request(app, body, pooling))
    vectors = await _embed(app, ctx, request, _floats)
    await ctx.send_json([{"index": index, "embedding": rows} for index, rows in enumerate(vectors)])


def _pooling(app: AppState) -> Pooling:
    if pooling := app.model.pooling_under(app.settings):
        return pooling
    raise ApiError(
        501,
        f"{app.names[0]} was not made for embeddings: serve an embedding model, "
        "or start the server with --embeddings or --pooling to get this model's anyway",
    )


def _request(app: AppState, body: _Body, pooling: Pooling) -> _Request:
    field, given = ("content", body.content) if body.input is None else ("input", body.input)
    if given is None:
        raise InvalidRequestError("the body needs input or content")
    width = app.model.weights.spec.hidden_size
    if (dimensions := body.dimensions or width) > width:
        raise InvalidRequestError(f"invalid dimensions: the model's embeddings have only {width}")
    inputs, tokens = [], 0
    for index, part in enumerate(split_prompts(given, field, MAX_INPUTS)):
        if not part:
            raise InvalidRequestError(f"invalid {field}: item {index} is empty")
        try:
            inputs.append(app.encoder.prompt(part, field))
        except ContextOverflowError as error:
            error.args = (f"{field} {index}: {error}",)
            raise
        if (tokens := tokens + len(inputs[-1])) > MAX_INPUT_TOKENS:
            raise InvalidRequestError(f"invalid {field}: it has over {MAX_INPUT_TOKENS} tokens in all")
    if (numbers := dimensions * (tokens if pooling == "none" else len(inputs))) > MAX_NUMBERS:
        raise InvalidRequestError(f"the answer would hold {numbers} numbers; the limit is {MAX_NUMBERS}")
    norm = app.settings.embedding.embedding_norm if body.embd_normalize is None else body.embd_normalize
    return _Request(body, inputs, pooling, -1 if pooling == "none" else norm)


async def _embed(
    app: AppState, ctx: RequestContext, request: _Request, encode: Callable[[NDArray[np.float32]], object]
) -> list[list[msgspec.Raw]]:
    """Each input's vectors. They are encoded as they come: all at once, that would pause other streams."""
    tenant, width = ctx.tenant(request.body.cache_salt), app.model.weights.spec.hidden_size
    new_id, pooling = app.runtime.new_request_id, request.pooling
    requests = [
        EngineRequest(
            new_id(), tokens, SamplingParams(seed=0), max_tokens=0, cache_prompt=False, tenant=tenant, pooling=pooling
        )
        for tokens in request.inputs
    ]
    vectors: dict[int, list[msgspec.Raw]] = {engine_request.id: [] for engine_request in requests}
    for start in range(0, len(requests), _QUEUED_INPUTS):
        async with app.runtime.generate(requests[start : start + _QUEUED_INPUTS]) as stream:
            async for output in stream:
                if output.finish:
                    app.metrics.of(app.runtime.replica_of(output.slot_id)).count(None, output)
                for row in np.frombuffer(output.embedding, "<f4").reshape(-1, width):
                    vector = _normalised(row[: request.body.dimensions], request.norm)
                    vectors[output.request_id].append(msgspec.Raw(encode_json(encode(vector))))
    ctx.summary = f"{request.tokens} tokens embedded"
    return list(vectors.values())


def _normalised(vector: NDArray[np.float32], norm: int) -> NDArray[np.float32]:
    peak = np.float64(np.abs(vector).max())
    if norm < 0 or not peak:
        return vector
    scaled = vector / peak  # so that no power overflows
    return (scaled / np.linalg.norm(scaled, norm) if norm else scaled * _INT16_RANGE).astype("<f4")


def _floats(vector: NDArray[np.float32]) -> object:
    return vector.tolist()


def _base64(vector: NDArray[np.float32]) -> object:
    return base64.b64encode(vector.tobytes()).decode()
