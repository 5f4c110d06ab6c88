"""The CPU sampler: one row of logits is one work unit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.simd import at
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Longs, Opaque
from warmslot.kernels.cpu.runtime.memory import reserve_floats
from warmslot.kernels.cpu.sampling.chain import apply_mask, apply_step, edit
from warmslot.kernels.cpu.sampling.selection import (
    BLOCK,
    Row,
    cluster_stats,
    index_of,
    limited,
    routine,
    select_best,
    sort_selection,
    token_at,
    weigh,
)
from warmslot.kernels.sampler_io import (
    DRAW,
    MIN_REPORTED_LOGPROB,
    OUTPUT,
    PARAMS,
    PackedSamplerInputs,
    SamplerInput,
    SamplerOutput,
    Step,
)


class Sampler:
    """Samples the first rows of `logits`, which it leaves unchanged: `load`, run the kernel, then read `results`."""

    def __init__(self, logits: NDArray[np.float32], vocab_size: int, threads: int) -> None:
        max_rows, stride = logits.shape
        self._packed = packed = PackedSamplerInputs(max_rows, vocab_size)
        room = -(-vocab_size // BLOCK) * BLOCK
        self.kernel = _sample_rows.bind(
            logits=logits,
            stride=stride,
            vocab_size=vocab_size,
            room=room,
            floats=reserve_floats(threads * 4, room),
            ints=np.empty((threads, room), np.int32),
            longs=np.empty((threads, 3, room), np.int64),
            all_params=packed.all_params,
            turns=packed.draws,
            edit_tokens=packed.edit_tokens,
            edit_amounts=packed.edit_amounts,
            masks=packed.masks,
            answers=packed.outputs,
            top_tokens=packed.top_tokens,
            top_logprobs=packed.top_logprobs,
        )

    def load(self, draws: Sequence[SamplerInput]) -> None:
        self._packed.load(draws)

    def results(self, count: int) -> list[SamplerOutput]:
        return self._packed.results(count)


@Kernel
def _sample_rows(
    first: int,
    last: int,
    thread: int,
    logits: Floats,
    stride: int,
    vocab_size: int,
    room: int,
    floats: Floats,
    ints: Ints,
    longs: Longs,
    all_params: Opaque,
    turns: Opaque,
    edit_tokens: Ints,
    edit_amounts: Floats,
    masks: Ints,
    answers: Opaque,
    top_tokens: Ints,
    top_logprobs: Opaque,
) -> None:
    row = _scratch(vocab_size, room, thread, floats, ints, longs)
    for unit in range(first, last):
        params, turn = carray(all_params, last, PARAMS)[unit], carray(turns, last, DRAW)[unit]
        answer, raw = carray(answers, last, OUTPUT)[unit], at(logits, unit * stride)
        top = (at(top_tokens, turn.top_start), carray(top_logprobs, last * vocab_size, np.float64)[turn.top_start :])
        for token in range(vocab_size):
            row.logits[token] = limited(raw[token])

        reports_raw, raw_peak, raw_log_mass = params.top_logprobs >= 0 and not params.post_sampling, 0.0, 0.0
        answer.top_count = -1
        if reports_raw:
            raw_peak = cluster_stats(row, row.logits, vocab_size)
            raw_log_mass = math.log(weigh(row, vocab_size, raw_peak))
            answer.top_count = _report(row, vocab_size, raw_peak, raw_log_mass, params, top)

        if turn.mask_start >= 0:
            apply_mask(row, at(masks, turn.mask_start))
        size = _run_chain(row, params, turn, edit_tokens, edit_amounts)
        peak = cluster_stats(row, row.logits, size)
        mass = weigh(row, size, peak)
        index = _pick(row, size, turn.chance * mass)
        answer.token = token_at(row, size, index)
        answer.logprob = row.logits[index] - peak - math.log(mass)
        is_reweighed = params.step_count > 0 and params.steps[params.step_count - 1] == Step.ADAPTIVE_P
        answer.surprise = -(row.keys[index] if is_reweighed else answer.logprob) / math.log(2)

        if reports_raw:
            answer.logprob = limited(raw[answer.token]) - raw_peak - raw_log_mass
        elif params.top_logprobs >= 0:
            answer.top_count = _report(row, size, peak, math.log(mass), params, top)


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
def _run_chain(row: Row, params: Any, turn: Any, edit_tokens: Any, edit_amounts: Any) -> int:
    size = row.vocab_size
    for link in range(params.step_count):
        step = int(params.steps[link])
        if step > Step.DRY:
            size = apply_step(row, size, step, params, turn)
        else:
            penalty = params.repeat_penalty if step == Step.PENALTIES else 1.0
            for entry in range(turn.edit_bounds[step], turn.edit_bounds[step + 1]):
                edit(row, size, edit_tokens[entry], edit_amounts[entry], penalty)
    return size


@routine
def _pick(row: Row, size: int, target: float) -> int:
    """The first candidate at which the weights add up to more than `target`; if rounding leaves none, the last."""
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
