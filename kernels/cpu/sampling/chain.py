"""The steps of the sampler chain. Each works on a row's `size` candidates."""

import math
from typing import Any

import numpy as np

from warmslot.kernels.cpu.isa.simd import keep_flagged, load, store
from warmslot.kernels.cpu.sampling.selection import (
    MASS_UNIT,
    Row,
    find_peaks,
    index_of,
    keep_selection,
    limited,
    narrow_to_mass,
    routine,
    select_best,
    select_from,
    sort_selection,
    weigh,
)
from warmslot.kernels.sampler_io import (
    ADAPTIVE_SHARPNESS,
    ADAPTIVE_WIDTH,
    LOGIT_LIMIT,
    MIN_TEMPERATURE,
    MIROSTAT_FIT_TOKENS,
    Step,
)

_LN_2 = math.log(2)


@routine
def apply_mask(row: Row, words: Any) -> None:
    """Bans the masked tokens. All tokens must still be candidates. It may write to the padding."""
    for start in range(0, row.vocab_size, 16):
        bits = words[start >> 5] >> (start & 16)
        store(row.logits, start, keep_flagged(load(row.logits, start), bits, np.float32(-np.inf)))


@routine
def edit(row: Row, size: int, token: int, amount: float, penalty: float) -> None:
    index = token if size == row.vocab_size else _search(row.tokens, size, token)
    if index >= 0 and row.logits[index] > -math.inf:
        logit = row.logits[index]
        scaled = logit / penalty if logit > 0 else logit * penalty
        row.logits[index] = amount if amount == -math.inf else limited(scaled + amount)


@routine
def _search(tokens: Any, size: int, token: int) -> int:
    low, high = 0, size - 1
    while low < high:
        middle = low + high >> 1
        if tokens[middle] < token:
            low = middle + 1
        else:
            high = middle
    return low if tokens[low] == token else -1


@routine
def apply_step(row: Row, size: int, step: int, params: Any, draw: Any) -> int:
    """Applies a step that is no edit, and returns how many candidates it leaves.

    A filter makes a selection; if that is smaller than `least`, the `least` best are kept instead.
    """
    keys, count, least = row.logits, 0, 1
    peak = find_peaks(row, keys, size)
    if step == Step.TOP_K:
        least = params.top_k
    elif step == Step.TOP_P:
        mass = weigh(row, size, peak)
        # Tokens below this floor weigh less together than what top_p leaves out.
        count = select_from(row, keys, size, peak + math.log((1 - params.top_p) * mass / (2 * size)))
        count, least = narrow_to_mass(row, count, params.top_p * mass * MASS_UNIT), params.min_keep
    elif step == Step.MIN_P:
        count, least = select_from(row, keys, size, peak + math.log(params.min_p)), params.min_keep
    elif step == Step.TYP_P:
        keys, count, least = row.keys, _select_typical(row, size, peak, params.typical_p), params.min_keep
    elif step == Step.TOP_N_SIGMA:
        count = select_from(row, keys, size, peak - params.top_n_sigma * _deviation(row, size, peak))
    elif step == Step.MIROSTAT_1:
        least = _mirostat_count(row, size, draw.mu)
    elif step == Step.MIROSTAT_2:
        count = select_from(row, keys, size, _floor(peak, math.log(weigh(row, size, peak)) - draw.mu * _LN_2))
    elif step == Step.XTC:
        if draw.xtc_fires:
            _exclude_top_choices(row, size, peak, params.xtc_threshold, params.min_keep)
        return size
    elif step == Step.ADAPTIVE_P:
        _favour_target(row, size, peak, draw.adapted_target)
        return size
    elif _temper(row, size, _temperature(row, size, peak, params)):
        return size
    if count < least:
        count = select_best(row, keys, size, least)
    keep_selection(row, size, count)
    return count


@routine
def _floor(peak: float, offset: float) -> float:
    """Returns `peak + offset`, rounded up, so that a huge peak does not swallow a positive offset."""
    floor = peak + offset
    return floor + abs(floor) * 2.0**-52 if floor - peak < offset else floor


@routine
def _live_count(row: Row, size: int) -> int:
    count = 0
    for index in range(size):
        count += row.logits[index] > -math.inf
    return count


@routine
def _mean_gap(row: Row, size: int, peak: float, mass: float) -> float:
    """Returns how far below the peak a sampled logit is expected to be."""
    total = 0.0
    for index in range(size):
        if row.weights[index] > 0:
            total += row.weights[index] * (peak - row.logits[index])
    return total / mass


@routine
def _select_typical(row: Row, size: int, peak: float, share: float) -> int:
    """A token's surprise is as far from the entropy as its logit is from the expected logit."""
    mass = weigh(row, size, peak)
    expected = np.float32(peak - _mean_gap(row, size, peak, mass))
    for index in range(size):
        row.keys[index] = -abs(row.logits[index] - expected)
    find_peaks(row, row.keys, size)
    return narrow_to_mass(row, select_from(row, row.keys, size, -math.inf), share * mass * MASS_UNIT + 1)


@routine
def _deviation(row: Row, size: int, peak: float) -> float:
    count = total = squares = 0.0
    for index in range(size):
        if row.logits[index] > -LOGIT_LIMIT:
            gap = peak - row.logits[index]
            count, total, squares = count + 1, total + gap, squares + gap * gap
    return math.sqrt(squares * count - total * total) / count if count else 0.0


@routine
def _exclude_top_choices(row: Row, size: int, peak: float, threshold: float, min_keep: int) -> None:
    count = select_from(row, row.logits, size, _floor(peak, math.log(threshold * weigh(row, size, peak))))
    if count > 1 and _live_count(row, size) - (count - 1) >= min_keep:
        spared = row.ranks[0]
        for slot in range(1, count):
            row.logits[index_of(max(spared, row.ranks[slot]))] = -math.inf
            spared = min(spared, row.ranks[slot])


@routine
def _temperature(row: Row, size: int, peak: float, params: Any) -> float:
    count = _live_count(row, size) if params.dynatemp_range > 0 else 0
    if count < 2:
        return params.temperature
    mass = weigh(row, size, peak)
    evenness = (math.log(mass) + _mean_gap(row, size, peak, mass)) / math.log(count)
    coldest, hottest = max(0.0, params.temperature - params.dynatemp_range), params.temperature + params.dynatemp_range
    return coldest + (hottest - coldest) * evenness**params.dynatemp_exponent


@routine
def _temper(row: Row, size: int, temperature: float) -> bool:
    """Divides the logits, unless the temperature means greedy."""
    if not temperature >= MIN_TEMPERATURE:
        return False
    for index in range(size):
        logit = row.logits[index]
        row.logits[index] = limited(logit / temperature) if logit > -math.inf else logit
    return True


@routine
def _favour_target(row: Row, size: int, peak: float, target: float) -> None:
    """Gives the highest logits to the probabilities nearest `target`. The former logprobs are left in `row.keys`."""
    mass = weigh(row, size, peak)
    log_mass = math.log(mass)
    for index in range(size):
        if row.logits[index] > -math.inf:
            row.keys[index] = row.logits[index] - peak - log_mass
            distance = abs(row.weights[index] / mass - target) / ADAPTIVE_WIDTH
            row.logits[index] = -ADAPTIVE_SHARPNESS * distance * distance / (1 + distance)


@routine
def _mirostat_count(row: Row, size: int, mu: float) -> int:
    """Fits Zipf's law to the likeliest tokens, and finds how many to keep for a surprise of `mu`."""
    fitted = select_best(row, row.logits, size, np.int64(MIROSTAT_FIT_TOKENS))
    sort_selection(row, fitted)
    products = squares = 0.0
    for place in range(1, fitted):
        rank_gap = math.log((place + 1) / place)
        products += rank_gap * (row.logits[index_of(row.ranks[place - 1])] - row.logits[index_of(row.ranks[place])])
        squares += rank_gap * rank_gap
    slope = products / squares
    count = ((slope - 1) * 2.0**mu / (1 - float(row.vocab_size) ** (1 - slope))) ** (1 / slope)
    return int(min(count, float(size))) if count >= 1 else 1
