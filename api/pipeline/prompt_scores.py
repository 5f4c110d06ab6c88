"""Turns the engine's scores of a prompt into the tokens that `echo` shows, and into vLLM's `prompt_logprobs`."""

from typing import Any, NamedTuple

import numpy as np

from warmslot.cache.scores import score_type
from warmslot.requests import EngineRequest
from warmslot.text.detokenizer import IncrementalDetokenizer
from warmslot.text.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class Sampled(NamedTuple):
    token: int
    logprob: float | None
    top: tuple[tuple[int, float], ...]
    text_offset: int  # the token's position in the choice's whole text, in characters


def scored_prompt(request: EngineRequest, data: bytes, tokenizer: Tokenizer, unshown_tokens: int = 0) -> list[Sampled]:
    """The first token has no logprob. The text lacks the first `unshown_tokens`, such as a BOS that was added to it."""
    scores = np.frombuffer(data, score_type(min(request.prompt_logprobs or 0, tokenizer.size)))
    columns = (scores[name].tolist() for name in ("logprob", "top_tokens", "top_logprobs"))
    tokens, text = list[Sampled](), IncrementalDetokenizer()
    for token, logprob, top_tokens, top_logprobs in zip(request.prompt, *columns, strict=True):
        top = tuple(zip(top_tokens, top_logprobs, strict=True))
        tokens.append(Sampled(token, logprob, top, text.decoded_chars) if tokens else Sampled(token, None, (), 0))
        if len(tokens) > unshown_tokens:
            text.feed(tokenizer.piece(token))
    return tokens


def vllm_logprobs(prompt: list[Sampled], top: int, tokenizer: Tokenizer) -> list[dict[str, Any] | None]:
    """Maps ids to logprobs for each token but the first. A token that is not among the likeliest has no rank."""

    def entry(token: int, logprob: float, rank: int | None) -> dict[str, Any]:
        return {"logprob": max(logprob, LEAST_LOGPROB), "rank": rank, "decoded_token": tokenizer.decode([token])}

    return [
        None
        if each.logprob is None
        else {str(each.token): entry(each.token, each.logprob, None)}
        | {str(token): entry(token, logprob, rank) for rank, (token, logprob) in enumerate(each.top[:top], 1)}
        for each in prompt
    ]
