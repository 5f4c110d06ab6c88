"""The CPU sampler. Each row of logits is one work unit."""

import math
from typing import Any

import numpy as np
from numba import carray
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.simd import at, row_at
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Longs, Opaque, Rows, Work
from warmslot.kernels.cpu.runtime.memory import reserve_floats
from warmslot.kernels.cpu.sampling.chain import apply_mask, apply_step, edit
from warmslot.kernels.cpu.sampling.selection import (
    BLOCK,
    Row,
    find_peaks,
    index_of,
    limited,
    routine,
    select_best,
    sort_selection,
    token_at,
    weigh,
)
from warmslot.kernels.sampler_io import DRAW, MIN_REPORTED_LOGPROB, OUTPUT, PARAMS, PackedSamplerInputs, Step


class Sampler(PackedSamplerInputs):
    """Samples the first rows of `logits`, which it leaves unchanged: `load`, run the kernel, then read `results`."""

    def __init__(self, logits: NDArray[np.float32], vocab_size: int, threads: int) -> None:
        super().__init__(len(logits), vocab_size)
        room = -(-vocab_size // BLOCK) * BLOCK
        self.kernel = _sample_rows.bind(
            logits=logits,
            vocab_size=vocab_size,
            room=room,
            floats=reserve_floats(threads * 4, room),
            ints=np.empty((threads, room), np.int32),
            longs=np.empty((threads, 3, room), np.int64),
            all_params=self.all_params,
            draws=self.draws,
            edit_tokens=self.edit_tokens,
            edit_amounts=self.edit_amounts,
            masks=self.masks,
            outputs=self.outputs,
            top_tokens=self.top_tokens,
            top_logprobs=self.top_logprobs,
        )


@Kernel
def _sample_rows(
    work: Work,
    logits: Rows,
    vocab_size: int,
    room: int,
    floats: Floats,
    ints: Ints,
    longs: Longs,
    all_params: Opaque,
    draws: Opaque,
    edit_tokens: Ints,
    edit_amounts: Floats,
    masks: Ints,
    outputs: Opaque,
    top_tokens: Ints,
    top_logprobs: Opaque,
) -> None:
    row = _scratch(vocab_size, room, work.thread, floats, ints, longs)
    for unit in range(work.first, work.last):
        params, draw = carray(all_params, work.last, PARAMS)[unit], carray(draws, work.last, DRAW)[unit]
        output, raw = carray(outputs, work.last, OUTPUT)[unit], row_at(logits, unit)
        logprobs = carray(top_logprobs, work.last * vocab_size, np.float64)
        top = at(top_tokens, draw.top_start), logprobs[draw.top_start :]
        for token in range(vocab_size):
            row.logits[token] = limited(raw[token])

        reports_raw, raw_peak, raw_log_mass = params.top_logprobs >= 0 and not params.post_sampling, 0.0, 0.0
        output.top_count = -1
        if reports_raw:
            raw_peak = find_peaks(row, row.logits, vocab_size)
            raw_log_mass = math.log(weigh(row, vocab_size, raw_peak))
            output.top_count = _report(row, vocab_size, raw_peak, raw_log_mass, params, top)

        if draw.mask_start >= 0:
            apply_mask(row, at(masks, draw.mask_start))
        size = _run_chain(row, params, draw, edit_tokens, edit_amounts)
        peak = find_peaks(row, row.logits, size)
        mass = weigh(row, size, peak)
        index = _pick(row, size, draw.chance * mass)
        output.token = token_at(row, size, index)
        output.logprob = row.logits[index] - peak - math.log(mass)
        is_reweighed = params.step_count > 0 and params.steps[params.step_count - 1] == Step.ADAPTIVE_P
        output.surprise = -(row.keys[index] if is_reweighed else output.logprob) / math.log(2)

        if reports_raw:
            output.logprob = limited(raw[output.token]) - raw_peak - raw_log_mass
        elif params.top_logprobs >= 0:
            output.top_count = _report(row, size, peak, math.log(mass), params, top)


@routine
def _scratch(vocab_size: int, room: int, thread: int, floats: Any, ints: Any, longs: Any) -> Row:
    floats, longs = at(floats, thread * 4 * room), at(longs, thread * 3 * room)
    return Row(
        vocab_size=vocab_size,
        logits=floats,
        weights=at(floats, room),
        keys=at(floats, 2 * room),
        peaks=at(floats, 3 * room),
        tokens=at(ints, thread * room),
        ranks=longs,
        pool=at(longs, room),
        masses=at(longs, 2 * room),
    )


@routine
def _run_chain(row: Row, params: Any, draw: Any, edit_tokens: Any, edit_amounts: Any) -> int:
    size = row.vocab_size
    for index in range(params.step_count):
        step = int(params.steps[index])
        if step > Step.DRY:
            size = apply_step(row, size, step, params, draw)
        else:
            penalty = params.repeat_penalty if step == Step.PENALTIES else 1.0
            for entry in range(draw.edit_bounds[step], draw.edit_bounds[step + 1]):
                edit(row, size, edit_tokens[entry], edit_amounts[entry], penalty)
    return size


@routine
def _pick(row: Row, size: int, target: float) -> int:
    """Returns the first candidate at which the weights add up past `target`, or the last if rounding leaves none."""
    picked = 0
    for index in range(size):
        weight = row.weights[index]
        picked = index if weight > 0 else picked
        target -= weight
        if target < 0:
            break
    return picked


@routine
def _report(row: Row, size: int, peak: float, log_mass: float, params: Any, top: Any) -> int:
    """Writes the top logprobs, and returns how many."""
    tokens, logprobs = top
    count = select_best(row, row.logits, size, params.top_logprobs) if params.top_logprobs else 0
    sort_selection(row, count)
    for place in range(count):
        index = index_of(row.ranks[place])
        tokens[place], logprobs[place] = token_at(row, size, index), row.logits[index] - peak - log_mass
        if params.post_sampling and logprobs[place] < MIN_REPORTED_LOGPROB:
            return place
    return count
