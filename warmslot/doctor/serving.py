"""Checks a whole server: however a request is served, its reply must equal that of a cold, lone request."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from warmslot.client import Client, Generation, start

SLOTS = 3
_LOW_TOKENS = range(3, 200)  # every vocabulary has these
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1.2, "seed": 1},
    {"temperature": 0.9, "seed": 2, "repeat_penalty": 1.2},
)


class Reply(NamedTuple):
    drawn: list[tuple[int, float, dict[int, float]]]
    cached_tokens: int


class Requests:
    """Sends one request for each slot, each with a prompt and sampling parameters of its own."""

    def __init__(self, client: Client, prompt_tokens: int, reply_tokens: int) -> None:
        self._client, self._reply_tokens = client, reply_tokens
        self.prompts = [random.Random(i).choices(_LOW_TOKENS, k=prompt_tokens // (i + 1) + 1) for i in range(SLOTS)]

    def start(self, index: int, slot_id: int, cached: bool, max_tokens: int = 0) -> Generation:
        options = {"max_tokens": max_tokens or self._reply_tokens, "id_slot": slot_id, "cache_prompt": cached}
        return self._client.generate(self.prompts[index], logprobs=3, ignore_eos=True, **options, **_SAMPLINGS[index])

    async def reply(self, index: int, slot_id: int, cached: bool = False) -> Reply:
        chunks = [chunk async for chunk in self.start(index, slot_id, cached)]
        drawn = [entry for c in chunks for entry in zip(c.tokens, c.logprobs, c.top_logprobs, strict=True)]
        return Reply(drawn, chunks[-1].usage.cached_tokens if chunks[-1].usage else 0)

    async def cancel_midway(self, index: int, slot_id: int) -> None:
        generation = self.start(index, slot_id, False, 1 << 20)
        await anext(generation)
        await generation.aclose()


async def check_server(
    model: str, device: str, prompt_tokens: int, reply_tokens: int
) -> AsyncIterator[tuple[str, str]]:
    """Yields each check's name with its fault, which is empty if it passed."""
    sizes = ["--parallel", SLOTS, "--ctx-size", SLOTS * 2 * (prompt_tokens + reply_tokens)]
    async with start(model, "--device", device, *map(str, sizes)) as client:
        async for result in check_replies(Requests(client, prompt_tokens, reply_tokens), reply_tokens):
            yield result


async def check_replies(requests: Requests, reply_tokens: int) -> AsyncIterator[tuple[str, str]]:
    everyone = range(SLOTS)
    cold = [await requests.reply(i, i) for i in everyone]
    is_sound = all(len(reply.drawn) == reply_tokens and not reply.cached_tokens for reply in cold)
    yield "cold replies", "" if is_sound else "a reply is cut short, or came from the cache"

    cached = [await requests.reply(i, (i + 2) % SLOTS, cached=True) for i in everyone]
    was_cached = [reply.cached_tokens for reply in cached] == [len(prompt) - 1 for prompt in requests.prompts]
    yield "cached replies", _difference(cached, cold) or ("" if was_cached else "the cache was not used")

    batched = await asyncio.gather(*(requests.reply(i, (i + 1) % SLOTS) for i in everyone))
    yield "batched replies", _difference(batched, cold)

    await requests.cancel_midway(1, 0)
    yield "a reply after a cancel", _difference([await requests.reply(0, 0, cached=True)], cold[:1])


def _difference(replies: Sequence[Reply], cold: Sequence[Reply]) -> str:
    for reply, expected in zip(replies, cold, strict=True):
        for position, (found, wanted) in enumerate(zip(reply.drawn, expected.drawn, strict=False)):
            if found != wanted:
                return f"token {position} is {found}, where the cold run has {wanted}"
        if len(reply.drawn) != len(expected.drawn):
            return f"{len(reply.drawn)} tokens, where the cold run has {len(expected.drawn)}"
    return ""
