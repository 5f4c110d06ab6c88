"""Each tenant's latest requests and rates, for the web page."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from warmslot.api.http.errors import ApiError

MAX_REQUESTS = 50
HISTORY_S = 120


class Overview(NamedTuple):
    requests: list[dict[str, Any]]
    computed: Sequence[int]  # the tokens of each of the last whole seconds, oldest first
    generated: Sequence[int]


class Activity:
    def __init__(self) -> None:
        self.requests: deque[dict[str, Any]] = deque(maxlen=MAX_REQUESTS)  # newest first; open ones change in place
        self._seconds: deque[list[int]] = deque(maxlen=HISTORY_S + 1)  # [second, computed tokens, generated tokens]

    def add_refusal(self, route: str, error: ApiError) -> None:
        """Lists a request that ended with an error before it was submitted."""
        state = "failed" if error.status == 500 else "refused"
        row = {"time": time.time(), "state": state, "route": route, "generated_tokens": 0}
        self.requests.appendleft(row | {"error": without_text(error)})

    def count(self, computed_tokens: int, generated_tokens: int) -> None:
        now = int(time.monotonic())
        if not self._seconds or self._seconds[-1][0] != now:
            self._seconds.append([now, 0, 0])
        self._seconds[-1][1] += computed_tokens
        self._seconds[-1][2] += generated_tokens

    def overview(self) -> Overview:
        now, counts = int(time.monotonic()), {second: tokens for second, *tokens in self._seconds}
        computed, generated = zip(*(counts.get(second, (0, 0)) for second in range(now - HISTORY_S, now)), strict=True)
        return Overview(list(self.requests), computed, generated)


def overview_fields(parts: Sequence[Overview]) -> dict[str, Any]:
    """Joins the parts of all front ends."""
    requests, computed, generated = zip(*parts, strict=True)
    newest = sorted(chain(*requests), key=itemgetter("time"), reverse=True)[:MAX_REQUESTS]
    sums = [list(map(sum, zip(*each, strict=True))) for each in (computed, generated)]
    return {"throughput": {"computed": sums[0], "generated": sums[1]}, "requests": newest}


def without_text(error: ApiError) -> dict[str, Any]:
    """Returns an error's code, type and sizes. Its message may quote the request."""
    return {name: value for name, value in error.body()["error"].items() if name != "message"}
