"""A drafter that knows the replies, so that any model and sampler has drafts both accepted and rejected."""

import random
from dataclasses import replace

from tests.engine.rig import ROOMY
from warmslot.kernels.paging import pages_for
from warmslot.settings import DraftSettings

DRAFTING = replace(ROOMY, draft_tokens=20)
BY_MODEL = DraftSettings(("draft-simple",), max_tokens=20)
BY_NGRAMS = DraftSettings(("ngram-simple",))


class Oracle:
    """It tells requests apart by their seeds."""

    def __init__(self, rig, requests, results, accuracy=0.85):
        self.accuracy, self.asked = accuracy, []
        self._rng = random.Random(0)
        self._texts = {
            request.sampling.seed: request.prompt + [token for token, *_ in result]
            for request, result in zip(requests, results, strict=True)
        }
        assert len(self._texts) == len(requests)
        rig.runner.runner.propose = self.propose

    def propose(self, heads, lengths):
        self.asked.append(lengths)
        drafts = []
        for head, length in zip(heads, lengths, strict=True):
            text, start = self._texts[head.draw.params.seed] + [7] * length, head.draw.position
            assert head.tokens == text[start - 1 : start] and len(head.pages) >= pages_for(head.position + 1 + length)
            right = text[start : start + length]
            drafts.append([token if self._rng.random() < self.accuracy else self._wrong(token) for token in right])
        return drafts

    def _wrong(self, token):
        return self._rng.choice([other for other in range(50) if other != token])


def counts(rig, request):
    """Drafted and accepted."""
    last = rig.outputs[request.id][-1]
    return last.drafted_tokens, last.accepted_tokens
