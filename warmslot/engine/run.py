"""A job's progress on the device."""

from warmslot.cache.region import Region
from warmslot.engine.sampling import JobSampler
from warmslot.jobs import Finish, Job, Output
from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import Segment

MAX_LEAD_TOKENS = 128
"""How far a job may run past the last token that its receiver has acknowledged."""


class Run:
    """`tokens` is the prompt and the reply so far. The region holds a prefix of it.

    Steps in flight compute the tokens after that prefix, and may draw a token beyond `tokens`. The rest is pending.
    """

    def __init__(self, job: Job, slot_id: int, region: Region, vocab_size: int, context_tokens: int, now: float):
        if not 0 < len(job.prompt) < context_tokens:
            raise ValueError(f"a prompt of {len(job.prompt)} tokens does not suit a context of {context_tokens}")
        self.job = job
        self.slot_id = slot_id
        self.region = region
        self.tokens = list(job.prompt)
        self.length = len(self.tokens)  # once the draws in flight have been answered
        self.acknowledged_tokens = 0
        self.passed_over_steps = 0  # in a row, that read other prompts and nothing of this one
        self.is_over = False
        self._sampler = JobSampler(job, vocab_size)
        self._prompt_tokens = len(job.prompt)
        self._limit = self._prompt_tokens + job.max_tokens if job.max_tokens >= 0 else -1
        self._last_length = min(self._limit, context_tokens) if job.max_tokens > 0 else context_tokens
        self._cached_tokens = len(region.tokens)
        self._tokens_in_flight = 0
        self._draw_index = 0  # of its newest draw, among that step's
        self._started_at = self._prompt_read_at = now

    @property
    def decoded_tokens(self) -> int:
        return len(self.tokens) - self._prompt_tokens

    @property
    def position(self) -> int:
        """Of the first pending token."""
        return len(self.region.tokens) + self._tokens_in_flight

    @property
    def pending_tokens(self) -> int:
        """0 once the last step is in flight."""
        return self.length - self.position if self.length < self._last_length else 0

    @property
    def waits_for_receiver(self) -> bool:
        return self.length - self._prompt_tokens - self.acknowledged_tokens >= MAX_LEAD_TOKENS

    @property
    def needs_token_in_flight(self) -> bool:
        """Whether the host must see the token that is being drawn before it can describe the next draw."""
        return self._sampler.looks_back and self.length > len(self.tokens)

    def advance(self, length: int, draw_index: int) -> Segment:
        """Puts the next pending tokens in flight. `draw_index` is how many draws precede them in their step."""
        position, unseen_tokens = self.position, self.length - len(self.tokens)
        tokens = [~self._draw_index] if unseen_tokens else self.tokens[position : position + length]
        self._tokens_in_flight += length
        if position + length < self.length or self.job.max_tokens == 0:
            return Segment(tokens, position, self.region.pages)
        self.length += 1
        self._draw_index = draw_index
        return Segment(tokens, position, self.region.pages, self._sampler.draw(self.tokens, unseen_tokens))

    def commit(self, segment: Segment, drawn: Drawn | None, now: float) -> Output:
        length = len(segment.tokens)
        self.region.tokens += self.tokens[segment.position : segment.position + length]
        self._tokens_in_flight -= length
        if len(self.tokens) == self._prompt_tokens:
            self._prompt_read_at = now
        if drawn is None:
            return self.output(now, None, "limit" if len(self.region.tokens) == self._limit else None)
        self._sampler.accept(drawn)
        self.tokens.append(drawn.token)
        return self.output(now, drawn, self._finish(drawn.token))

    def abandon_steps(self) -> None:
        """What was in flight is pending again."""
        self.length, self._tokens_in_flight = len(self.tokens), 0

    def output(self, now: float, drawn: Drawn | None, finish: Finish | None) -> Output:
        return Output(
            job_id=self.job.id,
            slot_id=self.slot_id,
            cached_tokens=self._cached_tokens,
            read_tokens=self._prompt_tokens if len(self.tokens) > self._prompt_tokens else len(self.region.tokens),
            prompt_ms=(self._prompt_read_at - self._started_at) * 1000,
            predicted_ms=(now - self._prompt_read_at) * 1000,
            token=drawn.token if drawn else None,
            logprob=drawn.logprob if drawn else None,
            top=drawn.top if drawn else (),
            finish=finish,
        )

    def _finish(self, token: int) -> Finish | None:
        if token in self.job.stop_tokens:
            return "eos"
        if len(self.tokens) < self._last_length:
            return None
        return "limit" if len(self.tokens) == self._limit else "context"
