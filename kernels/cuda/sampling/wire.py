"""Encodes a step's draws and outputs as 32-bit words, which cross to and from the device in one copy each.

The request is the number of draws, a header for each, their edits as pairs of token and amount, then their masks. The
outputs are, for each draw, the `Output` fields and then pairs of token and logprob.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.sampler_io import (
    MAX_STEPS,
    MIN_REPORTED_LOGPROB,
    PackedSamplerInputs,
    SamplerInput,
    SamplerOutput,
    Step,
    mask_words,
)

MAX_TOP = 1024
FRACTION_BITS = 31
EDITING_STEPS = Step.DRY + 1


class Header(IntEnum):
    """The offsets of a draw's fields."""

    TOP_K = 0
    MIN_KEEP = 1
    TOP_LOGPROBS = 2
    POST_SAMPLING = 3
    STEP_COUNT = 4
    XTC_FIRES = 5
    TYPICAL_P = 6
    TOP_P = 7
    CHANCE = 8
    REPEAT_PENALTY = 9
    TOP_N_SIGMA = 10
    MIN_P = 11
    XTC_THRESHOLD = 12
    TEMPERATURE = 13
    DYNATEMP_RANGE = 14
    DYNATEMP_EXPONENT = 15
    MU = 16
    ADAPTED_TARGET = 17
    OUTPUT_AT = 18
    MASK_AT = 19  # 0 if the draw has no mask
    EDITS_AT = 20  # where the edits of each editing step start, then where the last end
    STEPS = EDITS_AT + EDITING_STEPS + 1


class Output(IntEnum):
    TOKEN = 0
    LOGPROB = 1  # among the candidates that the chain left
    RAW_LOGPROB = 2  # only if the draw asks for the model's own logprobs
    FORMER_LOGPROB = 3  # only if the chain ends with adaptive_p: the logprob before that step
    TOP_COUNT = 4
    TOP = 5


HEADER_WORDS = Header.STEPS + MAX_STEPS
_INTEGERS = slice(Header.TOP_K, Header.TYPICAL_P)
_FRACTIONS = slice(Header.TYPICAL_P, Header.REPEAT_PENALTY)  # fractions of 2 ** FRACTION_BITS
_REALS = slice(Header.REPEAT_PENALTY, Header.OUTPUT_AT)
_COPIED_NAMES = [field.name.lower() for field in Header if field < Header.OUTPUT_AT]
_LARGEST_REAL = 2.0**126  # the sum of two is finite


def most_request_words(rows: int, vocab_size: int) -> int:
    return 1 + rows * (HEADER_WORDS + 2 * EDITING_STEPS * vocab_size + mask_words(vocab_size))


def most_output_words(rows: int) -> int:
    return rows * (Output.TOP + 2 * MAX_TOP)


def output_bounds(draws: Sequence[SamplerInput]) -> list[int]:
    """Returns where each draw's output starts, then where the last ends."""
    bounds = [0]
    for draw in draws:
        if draw.params.top_logprobs > MAX_TOP:
            raise ValueError(f"at most {MAX_TOP} top logprobs can be listed, not {draw.params.top_logprobs}")
        bounds.append(bounds[-1] + Output.TOP + 2 * max(draw.params.top_logprobs, 0))
    return bounds


def request_words(draws: Sequence[SamplerInput], packed: PackedSamplerInputs) -> NDArray[np.int32]:
    """Encodes the draws, with `packed` as scratch."""
    packed.load(draws)
    all_params, varying = packed.all_params[: len(draws)], packed.draws[: len(draws)]
    edits_at, edit_count = 1 + len(draws) * HEADER_WORDS, varying["edit_bounds"].max(initial=0)
    masks_at = edits_at + 2 * edit_count
    words = np.empty(masks_at + packed.mask_end, np.int32)
    words[0] = len(draws)

    headers = words[1:edits_at].reshape(-1, HEADER_WORDS)
    fields = np.transpose(
        [(varying if name in (varying.dtype.names or ()) else all_params)[name] for name in _COPIED_NAMES]
    )
    headers[:, _INTEGERS] = fields[:, _INTEGERS]
    headers[:, _FRACTIONS] = np.fmax(np.fmin(fields[:, _FRACTIONS], 1 - 2.0**-FRACTION_BITS), 0) * 2**FRACTION_BITS
    headers.view(np.float32)[:, _REALS] = fields[:, _REALS].clip(-_LARGEST_REAL, _LARGEST_REAL)
    headers[:, Header.OUTPUT_AT] = output_bounds(draws)[:-1]
    headers[:, Header.MASK_AT] = np.where(varying["mask_start"] < 0, 0, masks_at + varying["mask_start"])
    headers[:, Header.EDITS_AT : Header.STEPS] = edits_at + 2 * varying["edit_bounds"]
    headers[:, Header.STEPS :] = all_params["steps"]

    words[edits_at:masks_at:2] = packed.edit_tokens[:edit_count]
    words.view(np.float32)[edits_at + 1 : masks_at : 2] = packed.edit_amounts[:edit_count]
    words[masks_at:] = packed.masks[: packed.mask_end]
    return words


def read_outputs(draws: Sequence[SamplerInput], words: NDArray[np.int32]) -> list[SamplerOutput]:
    return [_read_output(draw, words[start:]) for draw, start in zip(draws, output_bounds(draws), strict=False)]


def _read_output(draw: SamplerInput, words: NDArray[np.int32]) -> SamplerOutput:
    reals = words.view(np.float32)
    token, logprob = int(words[Output.TOKEN]), float(reals[Output.LOGPROB])
    is_reweighed = draw.params.steps[-1:] == (Step.ADAPTIVE_P,)
    surprise = -(float(reals[Output.FORMER_LOGPROB]) if is_reweighed else logprob) / math.log(2)
    if draw.params.top_logprobs < 0:
        return SamplerOutput(token, None, (), surprise)
    end = Output.TOP + 2 * words[Output.TOP_COUNT]
    top = zip(words[Output.TOP : end : 2].tolist(), reals[Output.TOP + 1 : end : 2].tolist(), strict=True)
    if not draw.params.post_sampling:
        return SamplerOutput(token, float(reals[Output.RAW_LOGPROB]), tuple(top), surprise)
    return SamplerOutput(token, logprob, tuple(entry for entry in top if entry[1] >= MIN_REPORTED_LOGPROB), surprise)


class Record(NamedTuple):
    """A header or an output as a kernel sees it: two pointers to the same words, and where it starts."""

    words: Any
    reals: Any
    start: int


@device_function
def integer(record: Record, field: int) -> Any:
    return np.int64(record.words[record.start + field])


@device_function
def real(record: Record, field: int) -> Any:
    return record.reals[record.start + field]
