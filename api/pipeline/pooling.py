"""Runs the inputs of a request for embeddings or for reranking, and hands back their vectors."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.api.app_state import AppState
from warmslot.kernels.encoder import MAX_STEP_INPUTS
from warmslot.models.architecture import active_block_weights
from warmslot.requests import Adapters, EncoderInput, EngineRequest, Pooling, SamplingParams

MAX_INPUTS = 2048
MAX_INPUT_TOKENS = 2**21  # for all inputs together

PACK_WORK = 2 * 10**10
"""On a CPU, an encoder's request packs inputs up to this many multiplications, since no step can end inside it."""

_QUEUED_REQUESTS = 128  # queued at a time, so that a few clients cannot fill the queue


class Input(NamedTuple):
    tokens: list[int]
    second_tokens: int = 0  # as in `EncoderInput`


async def pooled(
    app: AppState, tenant: bytes, inputs: Sequence[Input], pooling: Pooling, adapters: Adapters
) -> AsyncGenerator[tuple[int, NDArray[np.float32]]]:
    """Yields an input's index with its vector, in any order. The pooling "none" gives each token's, in their order."""
    is_encoder, width = bool(app.model.weights.spec.encoder), app.model.vector_width(pooling)
    shares_prefixes = pooling == "rank" and not is_encoder  # every document follows the same instruction and query
    shared = EngineRequest(0, [], SamplingParams(seed=0), 0, cache_prompt=shares_prefixes, tenant=tenant)
    packs = list(_packs(app, inputs)) if is_encoder else [range(at, at + 1) for at in range(len(inputs))]
    for start in range(0, len(packs), _QUEUED_REQUESTS):
        requests, owners = list[EngineRequest](), dict[int, Iterator[int]]()
        for pack in packs[start : start + _QUEUED_REQUESTS]:
            own = inputs[pack.start : pack.stop]
            packed = tuple(EncoderInput(len(each.tokens), each.second_tokens) for each in own) if is_encoder else ()
            request = replace(
                shared, id=app.requests.new_request_id(), pooling=pooling, inputs=packed, adapters=adapters
            )
            requests.append(replace(request, prompt=[token for each in own for token in each.tokens]))
            rows = [len(each.tokens) if pooling == "none" else 1 for each in own]
            owners[request.id] = iter(np.repeat(pack, rows).tolist())
        async with app.requests.generate(requests) as stream:
            async for output in stream:
                if output.finish:
                    app.metrics.of(app.requests.replica_of(output.slot_id)).count(None, output)
                for row in np.frombuffer(output.embedding, "<f4").reshape(-1, width):
                    yield next(owners[output.request_id]), row


def _packs(app: AppState, inputs: Sequence[Input]) -> Iterator[range]:
    most_tokens, most_inputs = app.limits.context_tokens - 1, max(1, MAX_STEP_INPUTS // app.limits.sequences)
    if app.settings.hardware.device != "cuda":
        most_tokens = min(most_tokens, PACK_WORK // active_block_weights(app.model.weights))
    start = tokens = 0
    for index, each in enumerate(inputs):
        if index > start and (tokens + len(each.tokens) > most_tokens or index - start == most_inputs):
            yield range(start, index)
            start, tokens = index, 0
        tokens += len(each.tokens)
    if inputs:
        yield range(start, len(inputs))
