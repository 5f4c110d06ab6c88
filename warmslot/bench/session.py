"""Conversations with fixed token counts, and an account of how much of their prompts the server computed."""

import random
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmslot.bench.endpoint import Endpoint
from warmslot.bench.workloads import Requests, check_work
from warmslot.cache.hashes import common_prefix_length

Item = TypeVar("Item")
Result = TypeVar("Result")


class Session:
    """Counts its requests' prompt tokens. Its text is new each time, so that no earlier cache can serve it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.requests = 0
        self.computed_tokens = 0  # the prompt tokens that the server reports as computed
        self.necessary_tokens = 0  # those that a perfect cache would have computed
        self._endpoint = endpoint
        self._words = Requests(endpoint).words
        self._seen: list[list[int]] = []
        self._lock = threading.Lock()

    def text(self, tokens: int) -> list[int]:
        return random.choices(self._words, k=tokens)

    def ask(self, prompt: list[int], reply_tokens: int) -> list[int]:
        """Returns the server's own reply, which a client would send back in its next turn."""
        body = {"prompt": prompt, "n_predict": reply_tokens, "ignore_eos": True, "cache_prompt": True}
        answer = self._endpoint.json("/completion", body | {"return_tokens": True})
        check_work(body, answer.get("timings", {}))
        with self._lock:
            known_tokens = max((common_prefix_length(prompt, seen) for seen in self._seen), default=0)
            self._seen.append(prompt + answer["tokens"][:-1])  # the last was drawn, but not computed
            self.requests += 1
            self.computed_tokens += answer["timings"]["prompt_n"]
            self.necessary_tokens += max(len(prompt) - known_tokens, 1)
        return answer["tokens"]

    def turn(self, history: list[int], message_tokens: int, reply_tokens: int) -> list[int]:
        """Returns the history after one more message and its reply."""
        prompt = history + self.text(message_tokens)
        return prompt + self.ask(prompt, reply_tokens)


def together(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))
