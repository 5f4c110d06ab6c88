"""Runs a model and its assistant as one runner.

An assistant has no KV of its own. It attends to the target's, so whatever the cache restores is there for it too, and
the cache's blobs and names are those of the target alone.
"""

from collections.abc import Sequence

import numpy as np

from warmslot.kernels.interface import KvBlob, ModelRunner, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Buffer
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.speculative.backlog import DeferredChunk
from warmslot.speculative.drafting import DraftingRunner, Rows


class AssistantRunner(DraftingRunner):
    """All tokens of a draft stand at the pending token's position, and see the tokens before it.

    The first goes in with the hidden state from which the target drew it. A sequence that has just been restored lacks
    that, and gets no draft until the target has drawn once more.
    """

    def __init__(
        self,
        target: ModelRunner,
        assistant: ModelRunner,
        kv: KvShape,
        min_probability: float,
        of_target: Buffer,
        hidden: Buffer,
        carried: Buffer,
    ) -> None:
        """`of_target` is the target's `Sample.hidden`, and the other two buffers are those of `HeadOps`."""
        super().__init__(target, assistant, [(target, kv)], min_probability)
        self.numerics = target.numerics
        self._of_target, self._hidden_buffer, self._carried_buffer = of_target, hidden, carried
        self._drawn_from: dict[int, dict[int, Rows]] = {}  # by state, then by the position of the drawn token
        self._draws: list[tuple[int, int]] = []  # the state and the position of each draw in flight

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        self._drawn_from |= {chunk.state: {} for chunk in batch}
        self._draws = [(each.state, each.end - back) for each in batch for back in reversed(range(len(each.draws)))]
        self._target.submit(batch)

    def collect(self) -> list[SamplerOutput]:
        outputs = self._target.collect()
        self.last_step_s = self._target.last_step_s
        if self._draws:
            rows = self._target.read(self._of_target, len(self._draws))
            for (state, position), row in zip(self._draws, rows[:, None], strict=True):
                self._drawn_from[state][position] = row
        return outputs

    def propose(self, chunks: Sequence[SequenceChunk], lengths: Sequence[int]) -> list[list[int]]:
        are_ready = (chunk.position in self._drawn_from.get(chunk.state, ()) for chunk in chunks)
        return super().propose(chunks, [length * is_ready for length, is_ready in zip(lengths, are_ready, strict=True)])

    def copy_state(self, source: int, target: int, position: int) -> None:
        self._drawn_from[target] = dict(self._drawn_from.get(source, {}))
        super().copy_state(source, target, position)

    def read_state(self, state: int, position: int) -> bytes:
        return self._target.read_state(state, position)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        self._drawn_from[state] = {}
        self._target.write_state(state, position, blob)

    def _first_step(self, chunks: list[SequenceChunk]) -> list[DeferredChunk]:
        """`KvShape.borrowed` explains why a chunk lies one position early. Its coordinates give RoPE the true one."""
        step = []
        for chunk in chunks:
            position, coordinates = chunk.position, np.full((1, 3), chunk.position, np.int32)
            own = SequenceChunk(chunk.tokens, position - 1, chunk.pages, self._draw_like(chunk), chunk.state)
            step.append(DeferredChunk(own._replace(coordinates=coordinates), self._drawn_from[chunk.state][position]))
        return step

    def _following(self, last: SequenceChunk, pages: Sequence[int]) -> SequenceChunk:
        return last

    def _run(self, step: list[DeferredChunk]) -> list[SamplerOutput]:
        self._drafter.write(self._hidden_buffer, np.concatenate([each.hidden for each in step]))
        return super()._run(step)

    def _carried(self, draws: int) -> list[Rows]:
        return list(self._drafter.read(self._carried_buffer, draws)[:, None])
