"""A job's progress on the device."""

from warmslot.cache.region import Region
from warmslot.engine.sampling import JobSampler
from warmslot.jobs import Finish, Job, Output
from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import Segment

MAX_LEAD_TOKENS = 128
"""How far a job may run past the last token that its receiver has acknowledged."""


class Run:
    """`tokens` is the prompt and the reply so far. The region holds a prefix of it; the rest is pending."""

    def __init__(self, job: Job, slot_id: int, region: Region, vocab_size: int, context_tokens: int, now: float):
        self.job = job
        self.slot_id = slot_id
        self.region = region
        self.tokens = list(job.prompt)
        self.acknowledged_tokens = 0
        self._sampler = JobSampler(job, vocab_size)
        self._context_tokens = context_tokens
        self._cached_tokens = len(region.tokens)
        self._started_at = self._prompt_read_at = now

    @property
    def decoded_tokens(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - len(self.region.tokens)

    @property
    def waits_for_receiver(self) -> bool:
        return self.decoded_tokens - self.acknowledged_tokens >= MAX_LEAD_TOKENS

    def segment(self, length: int) -> Segment:
        position = len(self.region.tokens)
        samples = length == self.pending_tokens and self.job.max_tokens != 0
        draw = self._sampler.draw(self.tokens) if samples else None
        return Segment(self.tokens[position : position + length], position, self.region.pages, draw)

    def commit(self, segment: Segment, drawn: Drawn | None, now: float) -> Output:
        self.region.tokens += segment.tokens
        if not self.decoded_tokens:
            self._prompt_read_at = now
        if drawn is None:
            return self.output(now, None, None if self.pending_tokens else "limit")
        self._sampler.accept(drawn)
        self.tokens.append(drawn.token)
        return self.output(now, drawn, self._finish(drawn.token))

    def output(self, now: float, drawn: Drawn | None, finish: Finish | None) -> Output:
        prompt_tokens = len(self.job.prompt)
        return Output(
            job_id=self.job.id,
            slot_id=self.slot_id,
            cached_tokens=self._cached_tokens,
            read_tokens=prompt_tokens if self.decoded_tokens else len(self.region.tokens),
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
        if self.decoded_tokens == self.job.max_tokens:
            return "limit"
        return "context" if len(self.tokens) >= self._context_tokens else None
