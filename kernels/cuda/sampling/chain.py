"""The steps of the sampler chain. All threads of a block hold the same values here, and take the same branches."""

import math
from typing import Any

import numpy as np

from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.sampling.block import block_max, block_sum, thread_count
from warmslot.kernels.cuda.sampling.candidates import (
    ABOVE_ALL,
    BELOW_ALL,
    BY_LOGIT,
    BY_NEARNESS,
    CHUNK,
    LIMIT,
    ONE,
    OUT,
    UNLISTED,
    ZERO,
    Candidates,
    Order,
    Row,
    all_chunks,
    count_from,
    from_fixed,
    highest,
    limited,
    log_of,
    mean_gap,
    my_quads,
    order_of,
    peak_of,
    quad,
    rank_from,
    rank_of,
    to_fixed,
    token_of,
    total_mass,
)
from warmslot.kernels.cuda.sampling.look_back import SKIPPED
from warmslot.kernels.cuda.sampling.selection import (
    cut_by_count,
    cut_by_mass,
    likeliest_first,
    portion,
    select,
    select_best,
    spare_list,
)
from warmslot.kernels.cuda.sampling.wire import Header, Record, integer, real
from warmslot.kernels.sampler_io import ADAPTIVE_SHARPNESS, ADAPTIVE_WIDTH, MIN_TEMPERATURE, MIROSTAT_FIT_TOKENS, Step

_LN_2 = np.float32(math.log(2))
_COLDEST = np.float32(MIN_TEMPERATURE)
_SHARPNESS, _WIDTH = np.float32(ADAPTIVE_SHARPNESS), np.float32(ADAPTIVE_WIDTH)


@device_function
def apply_step(row: Row, candidates: Candidates, step: Any, header: Record, vocab_size: int) -> Candidates:
    """Returns the candidates after one step. If a filter keeps fewer than `least`, the `least` best are kept."""
    if step == Step.BIAS and integer(header, Header.MASK_AT):
        _mask(row, header, vocab_size)
    if step <= Step.DRY:
        _edit(row, candidates, step, header)
        return candidates
    if step == Step.XTC:
        return _without_top_choices(row, candidates, header) if integer(header, Header.XTC_FIRES) else candidates
    if step == Step.ADAPTIVE_P:
        _favour_target(row, candidates, real(header, Header.ADAPTED_TARGET))
        return candidates
    order, least = order_of(BY_LOGIT), np.int64(1)
    if step == Step.TEMPERATURE:
        if _temper(row, candidates, _temperature(row, candidates, header)):
            return candidates
    elif step == Step.TOP_K:
        least = integer(header, Header.TOP_K)
    elif step == Step.MIROSTAT_1:
        least = _mirostat_count(row, candidates, real(header, Header.MU), vocab_size)
    else:
        kept, order = _filter(row, candidates, step, header)
        if step != Step.TOP_N_SIGMA and step != Step.MIROSTAT_2:
            least = integer(header, Header.MIN_KEEP)
        if kept.size >= least:
            return kept
    return select_best(row, candidates, order, least)


@device_function
def _mask(row: Row, header: Record, vocab_size: int) -> None:
    """A word of the mask is a chunk of the row. `_edit` follows, and waits for all threads."""
    p.sync_block()
    for chunk in range(p.thread_index(), (vocab_size + CHUNK - 1) // CHUNK, thread_count()):
        bits, peak = np.int64(header.words[integer(header, Header.MASK_AT) + chunk]), OUT
        if bits != -1:
            for offset in range(0, CHUNK, 4):
                at, flags = row.logits_at + chunk * CHUNK + offset, bits >> offset
                old = p.load_4_floats(row.logits, at, flags & 15 != 0)
                four = (
                    old[0] if flags & 1 else OUT,
                    old[1] if flags & 2 else OUT,
                    old[2] if flags & 4 else OUT,
                    old[3] if flags & 8 else OUT,
                )
                p.store_4_floats(row.logits, at, four, True)
                peak = p.maximum(peak, highest(four))
            row.logits[all_chunks(row).logits_at + chunk] = peak


@device_function
def _edit(row: Row, candidates: Candidates, step: Any, header: Record) -> None:
    """Applies biases or penalties. It does no harm to edit a token that is no longer listed."""
    penalty = real(header, Header.REPEAT_PENALTY) if step == Step.PENALTIES else ONE
    first, end = integer(header, Header.EDITS_AT + step), integer(header, Header.EDITS_AT + step + 1)
    my_entries = range(first + 2 * p.thread_index(), end, 2 * thread_count())
    p.sync_block()
    for entry in my_entries:
        token, amount = np.int64(header.words[entry]), header.reals[entry + 1]
        at = row.logits_at + token
        logit = row.logits[at] if token != SKIPPED else OUT
        if logit > OUT:
            scaled = logit / penalty if logit > ZERO else logit * penalty
            row.logits[at] = limited(scaled + amount) if amount > OUT else OUT
    p.sync_block()
    if candidates.list_at == UNLISTED:
        for entry in my_entries:
            if header.words[entry] != SKIPPED:
                _renew_peak(row, np.int64(header.words[entry]) // CHUNK)
        p.sync_block()


@device_function
def _renew_peak(row: Row, chunk: Any) -> None:
    """Threads whose edits share a chunk write the same value."""
    peak = OUT
    for offset in range(0, CHUNK, 4):
        peak = p.maximum(peak, highest(p.load_4_floats(row.logits, row.logits_at + chunk * CHUNK + offset, True)))
    row.logits[all_chunks(row).logits_at + chunk] = peak


@device_function
def _filter(row: Row, candidates: Candidates, step: Any, header: Record) -> tuple[Candidates, Order]:
    order, peak = order_of(BY_LOGIT), peak_of(row, candidates)
    if step == Step.MIN_P:
        floor = rank_from(peak, p.log(real(header, Header.MIN_P)))
    elif step == Step.TOP_N_SIGMA:
        floor = rank_from(peak, -real(header, Header.TOP_N_SIGMA) * _deviation(row, candidates, peak))
    elif step == Step.MIROSTAT_2:
        floor = rank_from(peak, log_of(total_mass(row, candidates, peak)) - real(header, Header.MU) * _LN_2)
    else:
        mass = total_mass(row, candidates, peak)
        if step == Step.TYP_P:  # a token's surprise is as far from the entropy as its logit is from the expected logit
            order = Order(np.int64(BY_NEARNESS), peak - mean_gap(row, candidates, peak, mass))
            wanted = portion(mass, integer(header, Header.TYPICAL_P)) + 1
        else:
            wanted = max(portion(mass, integer(header, Header.TOP_P)), 1)
            if candidates.list_at == UNLISTED:  # what this drops weighs less together than what top_p leaves out
                negligible = p.log(from_fixed(mass - wanted) / np.float32(2 * candidates.size))
                candidates = select(row, candidates, order, rank_from(peak, negligible), ABOVE_ALL)
        floor = cut_by_mass(row, candidates, order, peak, wanted)
    return select(row, candidates, order, floor, ABOVE_ALL), order


@device_function
def _deviation(row: Row, candidates: Candidates, peak: Any) -> Any:
    """Returns the deviation of the logits above -LIMIT. Gaps are scaled by the widest, to fit fixed point."""
    lowest = count = np.int64(0)
    for start in my_quads(candidates):
        for token, logit in quad(row, candidates, start):
            if logit > -LIMIT:
                lowest, count = max(lowest, rank_of(order_of(BY_LOGIT), token, -logit)), count + 1
    lowest, count = block_max(lowest), block_sum(count)
    widest = peak - row.logits[candidates.logits_at + token_of(lowest)] if count else ZERO
    if widest == ZERO:
        return ZERO
    mean = _moment(row, candidates, peak, widest, ZERO, np.False_) / np.float32(count)
    return widest * np.float32(math.sqrt(_moment(row, candidates, peak, widest, mean, np.True_) / np.float32(count)))


@device_function
def _moment(row: Row, candidates: Candidates, peak: Any, unit: Any, centre: Any, squared: np.bool_) -> Any:
    total = np.int64(0)
    for start in my_quads(candidates):
        for _, logit in quad(row, candidates, start):
            if logit > -LIMIT:
                distance = (peak - logit) / unit - centre
                total += to_fixed(distance * distance if squared else distance)
    return from_fixed(block_sum(total))


@device_function
def _without_top_choices(row: Row, candidates: Candidates, header: Record) -> Candidates:
    order, peak = order_of(BY_LOGIT), peak_of(row, candidates)
    offset = p.log(real(header, Header.XTC_THRESHOLD) * from_fixed(total_mass(row, candidates, peak)))
    removed = count_from(row, candidates, rank_from(peak, offset)) - 1
    if removed < 1 or count_from(row, candidates, BELOW_ALL) - removed < integer(header, Header.MIN_KEEP):
        return candidates
    return select(row, candidates, order, BELOW_ALL, cut_by_count(row, candidates, order, removed))


@device_function
def _temperature(row: Row, candidates: Candidates, header: Record) -> Any:
    temperature, leeway = real(header, Header.TEMPERATURE), real(header, Header.DYNATEMP_RANGE)
    count = count_from(row, candidates, BELOW_ALL) if leeway > ZERO else 0
    if count < 2:
        return temperature
    peak = peak_of(row, candidates)
    mass = total_mass(row, candidates, peak)
    evenness = (log_of(mass) + mean_gap(row, candidates, peak, mass)) / p.log(np.float32(count))
    coldest, hottest = p.maximum(ZERO, temperature - leeway), temperature + leeway
    return coldest + (hottest - coldest) * p.power(evenness, real(header, Header.DYNATEMP_EXPONENT))


@device_function
def _temper(row: Row, candidates: Candidates, temperature: Any) -> bool:
    """Divides the logits, unless the temperature means greedy."""
    if not temperature >= _COLDEST:
        return False
    if candidates.list_at == UNLISTED:  # the peaks follow the logits, and dividing keeps each the highest of its chunk
        candidates = Candidates(candidates.logits_at, candidates.list_at, row.room + all_chunks(row).size)
    p.sync_block()
    for start in my_quads(candidates):
        for token, logit in quad(row, candidates, start):
            if logit > OUT:
                row.logits[candidates.logits_at + token] = limited(logit / temperature)
    p.sync_block()
    return True


@device_function
def _favour_target(row: Row, candidates: Candidates, target: Any) -> None:
    """Gives the highest logits to the probabilities nearest `target`.

    The bits of each token's former logprob are left in the spare list, indexed by token.
    """
    peak, spare_at = peak_of(row, candidates), spare_list(row, candidates)
    log_mass = log_of(total_mass(row, candidates, peak))
    p.sync_block()
    for start in my_quads(candidates):
        for token, logit in quad(row, candidates, start):
            if logit > OUT:
                logprob = logit - peak - log_mass
                row.lists[spare_at + token] = np.int32(p.float_bits(logprob))
                distance = abs(p.exp(logprob) - target) / _WIDTH
                row.logits[candidates.logits_at + token] = -_SHARPNESS * distance * distance / (ONE + distance)
    p.sync_block()
    if candidates.list_at == UNLISTED:
        for chunk in range(p.thread_index(), all_chunks(row).size, thread_count()):
            _renew_peak(row, chunk)
        p.sync_block()


@device_function
def _mirostat_count(row: Row, candidates: Candidates, mu: Any, vocab_size: int) -> Any:
    """Fits Zipf's law to the likeliest tokens, and finds how many to keep for a surprise of `mu`."""
    best = likeliest_first(row, candidates, np.int64(MIROSTAT_FIT_TOKENS))
    products = squares = ZERO
    for place in range(1, best.size):
        higher, lower = np.int64(row.lists[best.list_at + place - 1]), np.int64(row.lists[best.list_at + place])
        rank_gap = p.log(np.float32(place + 1) / np.float32(place))
        products += rank_gap * (row.logits[best.logits_at + higher] - row.logits[best.logits_at + lower])
        squares += rank_gap * rank_gap
    slope, size = products / squares, np.float32(vocab_size)
    count = p.exp((p.log((slope - ONE) / (ONE - p.power(size, ONE - slope))) + mu * _LN_2) / slope)
    return np.int64(p.minimum(p.maximum(count, ONE), size))
