"""Finishes the draws that depend on a token which the host has not seen: penalties, DRY, Mirostat and adaptive_p.

A window arrives in the place of its step's edits, as pairs of a token and a spare word. One pair of each token that is
to be edited gets the amount, and the other pairs get the token SKIPPED. It is a matter of chance which pair that is.
"""

from typing import Any, NamedTuple

import numpy as np

from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.cuda.sampling.block import MAX_THREADS, thread_count
from warmslot.kernels.cuda.sampling.candidates import ONE, ZERO, limited
from warmslot.kernels.cuda.sampling.wire import (
    HEADER_WORDS,
    LARGEST_REAL,
    Header,
    LookBack,
    Output,
    Record,
    integer,
    real,
)
from warmslot.kernels.sampler_io import Step

SKIPPED = -1
_PENALTIES = int(Step.PENALTIES)  # DRY is the next step
_LOG2_E, _LARGEST = np.float32(np.log2(np.e)), np.float32(LARGEST_REAL)


class _Window(NamedTuple):
    words: Any
    start: Any
    end: Any
    tallies: Any  # from `tallies_at`, a word for each token of the vocabulary
    tallies_at: Any


@device_function
def _my_pairs(window: _Window) -> range:
    return range(window.start + 2 * p.thread_index(), window.end, 2 * thread_count())


@device_function
def _tally_at(window: _Window, pair: Any) -> Any:
    return window.tallies_at + np.int64(window.words[pair])


@device_function
def _begin(window: _Window, token: Any) -> None:
    """Appends the unseen token, and clears the tallies of the window's tokens."""
    if p.thread_index() == 0:
        window.words[window.end - 2] = token
    p.sync_block()
    for pair in _my_pairs(window):
        window.tallies[_tally_at(window, pair)] = 0
    p.sync_block()


@device_function
def _penalise(window: _Window, record: Record) -> None:
    for pair in _my_pairs(window):
        window.words[pair + 1] = p.count_alone(window.tallies, _tally_at(window, pair))
    p.sync_block()
    for pair in _my_pairs(window):
        if window.words[pair + 1]:
            window.words[pair] = SKIPPED
        else:
            amount = p.mul(np.float32(window.tallies[_tally_at(window, pair)]), -real(record, LookBack.FREQUENCY))
            record.reals[pair + 1] = limited(amount - real(record, LookBack.PRESENCE))


@device_function
def _is_in(words: Any, mask_at: Any, token: Any) -> Any:
    return mask_at != 0 and np.int64(words[mask_at + (token >> 5)]) >> (token & 31) & 1 != 0


@device_function
def _power(base: Any, exponent: Any) -> Any:
    power = ONE
    while exponent:
        if exponent & 1:
            power = p.mul(power, base)
        base, exponent = p.mul(base, base), exponent >> 1
    return power


@device_function
def _penalise_repeats(window: _Window, record: Record, token: Any) -> None:
    """A token's tally is one more than the longest repeat that it would extend."""
    words, allowed, breakers_at = window.words, integer(record, LookBack.ALLOWED), integer(record, LookBack.BREAKERS_AT)
    is_broken = _is_in(words, breakers_at, token) or _is_in(words, integer(record, LookBack.ENDINGS_AT), token)
    longest = 0 if is_broken else integer(record, LookBack.LONGEST)
    for pair in _my_pairs(window):
        length, most = 0, min(pair - window.start >> 1, longest)
        while length < most and words[pair - 2 - 2 * length] == words[window.end - 2 - 2 * length]:
            length += 1
        words[pair + 1] = 1
        if length >= allowed and pair > window.start and not _is_in(words, breakers_at, np.int64(words[pair])):
            words[pair + 1] = p.raise_to(window.tallies, _tally_at(window, pair), length + 1)
    p.sync_block()
    for pair in _my_pairs(window):
        if words[pair + 1]:
            words[pair] = SKIPPED
        else:
            exponent = np.int64(window.tallies[_tally_at(window, pair)]) - 1 - allowed
            amount = p.mul(-real(record, LookBack.MULTIPLIER), _power(real(record, LookBack.BASE), exponent))
            record.reals[pair + 1] = limited(amount)


@kernel(MAX_THREADS)
def look_back(request: Ints, reals: Floats, tokens: Ints, mus: Floats, lists: Ints, room: int) -> None:
    """A block has one draw. `tokens` and `mus` are those of the step before, and `reals` points to the request."""
    index = p.block_index()[0]
    header = Record(request, reals, 1 + index * HEADER_WORDS)
    record = Record(request, reals, integer(header, Header.LOOK_BACK_AT))
    if not record.start:
        return
    token, mu = np.int64(tokens[integer(record, LookBack.DRAW_INDEX)]), mus[integer(record, LookBack.DRAW_INDEX)]
    if p.thread_index() == 0:
        target = real(header, Header.STATE_TARGET)
        reals[header.start + Header.MU] = mu
        reals[header.start + Header.ADAPTED_TARGET] = p.minimum(p.maximum(target + target - mu, ZERO), ONE)
    for step in range(_PENALTIES, _PENALTIES + 2):
        start, end = integer(header, Header.EDITS_AT + step), integer(header, Header.EDITS_AT + step + 1)
        if start < end:
            window = _Window(request, start, end, lists, index * 2 * room)
            _begin(window, token)
            if step == Step.PENALTIES:
                _penalise(window, record)
            else:
                _penalise_repeats(window, record, token)


@device_function
def mu_after(header: Record, output: Record) -> Any:
    """Computes `sampler_io.next_mu` for a draw whose logprobs have been written."""
    mu, rate, steps = real(header, Header.MU), real(header, Header.STATE_RATE), integer(header, Header.STEP_COUNT)
    if rate == ZERO:
        return mu
    if integer(header, Header.STEPS + steps - 1) == Step.ADAPTIVE_P:
        return p.fma(rate, p.exp(real(output, Output.FORMER_LOGPROB)) - mu, mu)
    excess = p.fma(real(output, Output.LOGPROB), -_LOG2_E, -real(header, Header.STATE_TARGET))
    return p.minimum(p.maximum(p.fma(-rate, excess, mu), -_LARGEST), _LARGEST)
