"""Runs a model and its MTP head as one runner."""

from collections.abc import Callable, Sequence

import numpy as np

from warmslot.kernels.drafted_kv import HIDDEN_TYPE, DraftedKv, state_parts
from warmslot.kernels.interface import BlockingRunner, EngineLimits, KvBlob, ModelRunner, SequenceChunk
from warmslot.kernels.ops import Buffer
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.speculative.backlog import DeferredChunk
from warmslot.speculative.draft_model import DraftModelRunner
from warmslot.speculative.drafting import Rows


class MtpRunner(BlockingRunner, DraftModelRunner):
    """The head's row at a position comes from that token and the target's hidden state after the one before.

    So a page depends on no later token, and the last hidden state is part of a sequence's state.
    """

    def __init__(
        self,
        target: ModelRunner,
        head: ModelRunner,
        kv: DraftedKv,
        limits: EngineLimits,
        min_probability: float,
        hidden: Buffer,
        carried: Buffer,
    ) -> None:
        """The buffers are those of `HeadOps`."""
        super().__init__(target, head, kv, limits, min_probability)
        self._hidden_buffer, self._carried_buffer = hidden, carried
        self._newest: dict[int, dict[int, Rows]] = {}  # by state, then by each position that it can go on from

    def compute(self, batch: Sequence[SequenceChunk]) -> list[SamplerOutput]:
        """Runs the target's whole step, since the head needs its hidden states."""
        self._target.submit(batch)
        try:
            read_hidden = self._target.fetch_states()
        finally:
            outputs = self._target.collect()
        self._step_hidden, deferred, row = read_hidden(), [], 0
        for chunk in batch:
            count = len(chunk.tokens)
            rows = np.concatenate([self._hidden_at(chunk.state, chunk.position), self._step_hidden[row:][:count]])
            deferred.append(self._deferred(chunk, rows[:-1]))
            resumable = range(count - len(chunk.checks), count + 1)
            self._newest[chunk.state] = {chunk.position + index: rows[[index]] for index in resumable}
            row += count
        self._defer(deferred)
        return outputs

    def fetch_states(self) -> Callable[[], Rows]:
        rows = self._step_hidden
        return lambda: rows

    def copy_state(self, source: int, target: int, position: int) -> None:
        super().copy_state(source, target, position)
        self._newest[target] = {position: self._hidden_at(source, position)}

    def read_state(self, state: int, position: int) -> bytes:
        return super().read_state(state, position) + self._hidden_at(state, position).astype(HIDDEN_TYPE).tobytes()

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        super().write_state(state, position, blob)
        row = np.frombuffer(state_parts(self._kv, blob, position)[1], HIDDEN_TYPE)
        self._newest[state] = {position: row.astype(np.float32)[None]}

    def _hidden_at(self, state: int, position: int) -> Rows:
        """Returns the hidden state after the token before `position`, as one row."""
        if not position:
            return np.zeros((1, self._kv.hidden_size), np.float32)
        if position not in self._newest.get(state, ()):
            raise ValueError(f"state {state} does not stand at token {position}")
        return self._newest[state][position]

    def _run(self, step: list[DeferredChunk]) -> list[SamplerOutput]:
        self._drafter.write(self._hidden_buffer, np.concatenate([each.hidden for each in step]))
        return super()._run(step)

    def _carried(self, draws: int) -> list[Rows]:
        return list(self._drafter.read(self._carried_buffer, draws)[:, None])
