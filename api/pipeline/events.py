"""Turns a request's outputs into text events, from which every dialect builds its chunks and its whole answer."""

from array import array
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from warmslot.api.pipeline.fields import GenerationFields
from warmslot.api.pipeline.prompt_scores import Sampled
from warmslot.chat.parts import Delta
from warmslot.requests import EngineOutput, EngineRequest, Finish
from warmslot.text.detokenizer import IncrementalDetokenizer
from warmslot.text.tokenizer import Tokenizer

Ending = Finish | Literal["word", "call"]
"""A choice also ends at a stop string, and at one call too many."""


class Event(NamedTuple):
    """Holds what one output added to a choice. An event with no tokens and no `finish` reports prefill progress."""

    choice: "Choice"
    text: str
    tokens: Sequence[Sampled]
    finish: Ending | None
    deltas: Sequence[Delta] = ()  # in a chat, `text` parsed into reasoning, content and calls
    scores: bytes = b""  # as in `EngineOutput`

    def emptied(self) -> "Event":
        return Event(self.choice, "", (), self.finish)


class Choice:
    """The reply to one engine request so far. The writers and the trace read its counts and timings from here."""

    latest: EngineOutput  # set before its first event
    shown_tokens: frozenset[int] = frozenset()  # control tokens that count as text

    def __init__(self, index: int, request: EngineRequest, body: GenerationFields, vocab: Tokenizer, echo: str) -> None:
        self.index = index
        self.request = request
        self.decoded_tokens = 0
        self.token_ids = array("i")  # the sampled tokens, up to the first context shift
        self.cache_fields: dict[str, Any] = {}  # the trace fills this in after prefill
        self.text = IncrementalDetokenizer(body.stop_strings)
        self._line_limits = body.line_limits()
        self._reported_tokens = -1
        self._unsent_echo = echo
        self._echo_chars = len(echo)
        self._piece = vocab.piece

    @property
    def takes_runs(self) -> bool:
        """Is false if it needs the time of each token."""
        return not self._line_limits

    @property
    def may_end_itself(self) -> bool:
        """Is true if its text can end it before the device does."""
        return bool(self._line_limits or self.text.has_stop_strings)

    def advance(self, output: EngineOutput) -> Event:
        self.latest = output
        if output.token is None and output.finish is None:
            return Event(self, "", (), None)
        return self.add(output.token, output.finish)

    def add(self, token: int | None, finish: Finish | None = None) -> Event:
        """Adds a token, an end or both. `latest` is their output, or the last of their run."""
        latest, detokenizer = self.latest, self.text
        piece, tokens = b"", []
        if token is not None:
            self.decoded_tokens += 1
            if not latest.is_truncated:
                self.token_ids.append(token)
            piece = b"" if finish == "eos" else self._piece(token, special=token in self.shown_tokens)
            tokens.append(Sampled(token, latest.logprob, latest.top, self._echo_chars + detokenizer.decoded_chars))
        text = detokenizer.feed(piece, last=finish is not None)
        if self._line_limits and (end := self._line_limits.end_in(text, latest.predicted_ms)) is not None:
            text, finish = text[:end], "limit"
        if self._unsent_echo:
            text, self._unsent_echo = self._unsent_echo + text, ""
        return self._event(text, tokens, finish if detokenizer.stop_string is None else "word")

    def _event(self, text: str, tokens: Sequence[Sampled], finish: Ending | None) -> Event:
        return Event(self, text, tokens, finish, (), self.latest.scores)

    def take_progress(self) -> list[dict[str, int]]:
        """Returns the new prefill progress. As in llama-server, the first report counts only the cached tokens."""
        latest, reports = self.latest, []
        for processed, time_ms in ((latest.cached_tokens, 0), (latest.read_tokens, round(latest.prompt_ms))):
            if processed > self._reported_tokens:
                self._reported_tokens = processed
                sizes = {"total": len(self.request.prompt), "cache": latest.cached_tokens, "processed": processed}
                reports.append(sizes | {"time_ms": time_ms})
        return reports

    def counts(self) -> dict[str, int]:
        """Returns the token counts for the trace."""
        prompt = {"prompt_tokens": len(self.request.prompt), "cached_tokens": self.latest.cached_tokens}
        return prompt | {"generated_tokens": self.decoded_tokens}

    def measures(self) -> dict[str, Any]:
        """Returns `timings`, with the cache's fields beside it, since clients take it for a table of numbers."""
        return {"timings": self.prompt_timings() | self.reply_timings()} | self.cache_fields

    def prompt_timings(self) -> dict[str, Any]:
        latest = self.latest
        computed_tokens = latest.read_tokens - latest.cached_tokens
        reason = {"recompute_reason": latest.recompute_reason} if latest.recompute_reason else {}
        rates = _rates("prompt", computed_tokens, computed_tokens, latest.prompt_ms)
        return {"cache_n": latest.cached_tokens} | rates | reason

    def reply_timings(self) -> dict[str, Any]:
        """Returns the decode timings. The first token is not timed, as it comes out of the last prefill step."""
        latest = self.latest
        rates = _rates("predicted", self.decoded_tokens, self.decoded_tokens - 1, latest.predicted_ms)
        drafts = {"draft_n": latest.drafted_tokens, "draft_n_accepted": latest.accepted_tokens}
        return rates | drafts if latest.drafted_tokens else rates


def merged(events: Sequence[Event]) -> Event:
    """Returns all the events of one choice as one."""
    tokens = [token for event in events for token in event.tokens]
    deltas = [delta for event in events for delta in event.deltas]
    text, scores = "".join(event.text for event in events), b"".join(event.scores for event in events)
    return Event(events[-1].choice, text, tokens, events[-1].finish, deltas, scores)


def _rates(phase: str, tokens: int, timed_tokens: int, time_ms: float) -> dict[str, Any]:
    time_ms = round(time_ms, 3)
    is_timed = timed_tokens > 0 and time_ms > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": time_ms,
        f"{phase}_per_token_ms": time_ms / timed_tokens if is_timed else 0.0,
        f"{phase}_per_second": timed_tokens / time_ms * 1000 if is_timed else 0.0,
    }
