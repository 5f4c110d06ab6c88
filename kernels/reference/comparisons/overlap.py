"""Compares draws that the device finishes, or gets late, with those of separate steps."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.comparisons.backend import Backend, floats, require_close, require_equal
from warmslot.kernels.reference.sampling import completed
from warmslot.kernels.sampler_io import Dry, Penalties, SamplerInput, SamplerParams, Step, Unseen, mask_of, next_mu

_LIKELY_TOKENS = 4


def sampling_ahead(backend: Backend, vocab_size: int, window_tokens: int) -> None:
    """A few tokens fill the windows and are the likeliest, so the unseen token is penalised and continues repeats."""
    rng, logits = np.random.default_rng(0), ops.Buffer(vocab_size, sampled_only=True)
    window = (vocab_size - 1 - rng.integers(_LIKELY_TOKENS, size=window_tokens)).astype(np.int32)
    dry = Dry(window, 0.3, 1.2, 1, 7, mask_of([0], vocab_size), mask_of([1], vocab_size))
    reported: dict[str, Any] = {"top_logprobs": 2 * _LIKELY_TOKENS, "post_sampling": True}
    kinds = [
        (SamplerParams((Step.PENALTIES, Step.DRY), 1, 1.2), 0.0, (Penalties(window[:9], 0.1, 0.3), dry)),
        (SamplerParams((Step.MIROSTAT_2,), 2, state_rate=0.5, state_target=3.0), 6.0, (None, None)),
        (SamplerParams((Step.ADAPTIVE_P,), 3, state_rate=0.5, state_target=0.2), 0.2, (None, None)),
    ]
    first = [SamplerInput(replace(params, **reported), 0, mu=mu) for params, mu, _ in kinds]
    ahead = [draw._replace(position=1, unseen=Unseen(at, *kinds[at][2])) for at, draw in enumerate(first)][::-1]
    rows, count = floats(rng, len(kinds), vocab_size), len(kinds)
    rows[:, -_LIKELY_TOKENS:] += 12

    def batch(draws: list[SamplerInput]) -> list[SequenceChunk]:
        return [SequenceChunk([0], 0, [page], draw) for page, draw in enumerate(draws)]

    limits = EngineLimits(count, count, 1, count)
    with closing(backend.build([ops.Sample(logits)], KvShape.uniform(1, 1, 16), limits)) as tested:
        tested.write(logits, rows)
        before = tested.run(batch(first))
        by_host = [
            next_mu(draw.params, draw.mu, drawn._replace(mu=None)) for draw, drawn in zip(first, before, strict=True)
        ]
        require_close(np.array([drawn.mu for drawn in before[1:]]), np.array(by_host[1:]), 1e-4)
        expected = tested.run(batch([completed(*each) for each in zip(ahead, before[::-1], strict=True)]))
        for is_late in False, True:
            tested.submit(batch(first))
            (tested.submit_forward if is_late else tested.submit)(batch(first if is_late else ahead))
            require_equal(tested.collect(), before, "the draws of two runs")
            if is_late:
                tested.submit_draws(ahead)
            require_equal(tested.collect(), expected, "the draws that the device finished and those of the host")
