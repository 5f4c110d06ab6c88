"""Compares steps that verify drafts with steps of the same backend that have none."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, require_equal
from warmslot.kernels.reference.comparisons.decoder import VOCAB_SIZE, Shape, decoder_ops
from warmslot.kernels.reference.comparisons.operations import read_pages
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput, SamplerParams

_DRAW = SamplerInput(SamplerParams(top_logprobs=2))


def leave_no_trace(backend: Backend, shape: Shape, start: int, rounds: Sequence[tuple[int, int]]) -> None:
    """Checks that rejected drafts change nothing.

    After `start` tokens, each round has one certain token and then the given numbers of right and wrong drafts.
    Draws, pages and states must be those of the text alone. After each round the state is read past its last draft,
    and then copied from where the right ones end.
    """
    (op_list, kv, logits), drafts = decoder_ops(shape), max(map(sum, rounds))
    length = start + sum(1 + right for right, _ in rounds)
    text = np.random.default_rng(0).integers(VOCAB_SIZE, size=length).tolist()
    count = pages_for(length + drafts)
    plain, drafting = ([*range(own, 2 * count, 2)] for own in range(2))
    plain_state, state, copy = (index * kv.has_state for index in range(3))
    limits = EngineLimits(max(start, 2 * drafts + 2), 2, length + drafts, 2 * count, 3 * kv.has_state, drafts)
    with closing(backend.build([*op_list, ops.Sample(logits)], kv, limits)) as tested:
        if start:
            tested.run([SequenceChunk(text[:start], 0, plain, None, plain_state)])
            for source, target in zip(plain, drafting, strict=True):
                tested.copy_page(source, target)
            if kv.has_state:
                tested.copy_state(plain_state, state, start)
        position = start
        for right, wrong in rounds:
            end, expected = position + 1 + right, list[SamplerOutput]()
            for at in range(position, end):
                expected += tested.run([SequenceChunk([text[at]], at, plain, _DRAW, plain_state)])
            tokens, checks = text[position:end] + [VOCAB_SIZE - 1] * wrong, [_DRAW] * (right + wrong)
            found = tested.run([SequenceChunk(tokens, position, drafting, _DRAW, state, checks=checks)])
            require_equal(len(found), len(tokens), "the numbers of draws and of tokens")
            require_equal(found[: 1 + right], expected, "the draws with and without drafts")
            if kv.has_state:
                tested.read_state(state, end + wrong)
                tested.copy_state(state, copy, end)
                blobs = {tested.read_state(each, end) for each in (plain_state, state, copy)}
                require_equal(len(blobs), 1, "the states with and without drafts")
            position = end
        blobs_alone, blobs_drafted = (read_pages(tested, pages, length) for pages in (plain, drafting))
        require_equal(blobs_drafted, blobs_alone, "the pages with and without drafts")
