"""Implements `truncation: "auto"`, which drops the oldest items of a conversation that is too long for a slot."""

import asyncio
import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise

import msgspec

from warmslot.api.dialects.responses.body import Input, ResponsesRequest, to_request
from warmslot.api.dialects.responses.items import Item, reply_carriers
from warmslot.api.http.errors import ContextOverflowError
from warmslot.api.pipeline.chats import ChatRequest

_REPLY_SHARE = 8  # one part in this many of the context is left for the reply
_MOST_BYTES_PER_TOKEN = 8  # a longer conversation is unlikely to fit, so it is not tried first


class Cuts:
    """The positions at which a conversation may be cut, oldest first. The first drops nothing, and the last all it can.

    A cut comes before a user's message, or before a reply that follows results, so no call loses its result. Cuts lie
    about `step_bytes` of JSON apart, counted from the start. So they stay where they are as the conversation grows,
    and the turns after a cut find their prompt in the cache until the next one is needed.
    """

    def __init__(self, items: Sequence[Item], step_bytes: int) -> None:
        self._items = items
        offsets = [0, *accumulate(len(msgspec.json.encode(item)) for item in items)]
        self.total_bytes = offsets[-1]
        shown = sorted(set(range(len(items))) - reply_carriers(items))
        allowed = [0, *(at for before, at in pairwise(shown) if _may_cut_between(items[before], items[at]))]
        steps = [at for before, at in pairwise(allowed) if offsets[at] // step_bytes > offsets[before] // step_bytes]
        after_last_step = allowed[bisect.bisect(allowed, max(steps, default=0)) :]  # in case that step is too long
        self.positions = [0, *steps, *after_last_step]

    def dropped(self, position: int) -> frozenset[int]:
        """Returns the indexes of the items that a cut drops. Instructions stay, and so does the question at hand."""
        roles = [item.role if item.kind == "message" else None for item in self._items[: position + 1]]
        question = max((at for at, role in enumerate(roles) if role == "user"), default=None)
        return frozenset(at for at in range(position) if at != question and roles[at] not in ("system", "developer"))


async def truncated(given: Input) -> ResponsesRequest:
    """Renders the longest end of the conversation that leaves room for a reply, or else the shortest."""
    context_tokens, asked = given.app.limits.context_tokens, given.body.max_completion_tokens
    reply_tokens = context_tokens // _REPLY_SHARE
    limit_tokens = context_tokens - max(1, reply_tokens if asked is None or asked < 0 else min(asked, reply_tokens))
    cuts = await asyncio.to_thread(Cuts, given.items, context_tokens)

    async def attempt(index: int) -> tuple[ResponsesRequest, bool]:
        chat = await asyncio.to_thread(lambda: to_request(given, cuts.dropped(cuts.positions[index])).render())
        return chat, await _fits(chat, limit_tokens)

    too_long, fitting, stride = -1, len(cuts.positions) - 1, 1
    if cuts.total_bytes <= _MOST_BYTES_PER_TOKEN * context_tokens:
        best, fits = await attempt(0)
        if fits or not fitting:
            return best
        too_long = 0
    # It searches from the end in growing strides, so that no attempt is much longer than the context.
    best, fits = await attempt(fitting)
    while fits and fitting - too_long > 1:
        index = max(fitting - stride, (too_long + fitting) // 2)
        chat, is_short_enough = await attempt(index)
        if is_short_enough:
            best, fitting, stride = chat, index, 2 * stride
        else:
            too_long = index
    return best


async def _fits(chat: ChatRequest, limit_tokens: int) -> bool:
    try:
        tokens = await asyncio.to_thread(chat.app.encoder.chat, chat.rendered.prompt)
    except ContextOverflowError:
        return False
    return await chat.image_inputs.count_tokens(tokens) <= limit_tokens


def _may_cut_between(before: Item, item: Item) -> bool:
    return item.role == "user" or (before.is_result and not item.is_result)
