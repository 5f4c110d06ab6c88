"""Encodes a step's draws and outputs as 32-bit words, which cross to and from the device in one copy each.

The request is the number of draws, a header for each, and then what the headers point to: edits as pairs of token and
amount, masks, and `LookBack` records. The outputs are, for each draw, the `Output` fields and then pairs of token and
logprob.
"""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.sampler_io import (
    MAX_STEPS,
    MIN_REPORTED_LOGPROB,
    Edits,
    Mask,
    Purpose,
    SamplerInput,
    SamplerOutput,
    SamplerParams,
    Step,
    Unseen,
    longest_window,
    mask_words,
)

MAX_TOP = 1024
FRACTION_BITS = 31
EDITING_STEPS = Step.DRY + 1
LARGEST_REAL = 2.0**126  # the sum of two is finite


class Header(IntEnum):
    """The offsets of a draw's fields. Those before CHANCE are the same for a whole request."""

    TOP_K = 0
    MIN_KEEP = 1
    TOP_LOGPROBS = 2
    POST_SAMPLING = 3
    TYPICAL_P = 4  # this, TOP_P and CHANCE are fractions of 2 ** FRACTION_BITS
    TOP_P = 5
    REPEAT_PENALTY = 6
    TOP_N_SIGMA = 7
    MIN_P = 8
    XTC_THRESHOLD = 9
    TEMPERATURE = 10
    DYNATEMP_RANGE = 11
    DYNATEMP_EXPONENT = 12
    STATE_RATE = 13
    STATE_TARGET = 14
    STEP_COUNT = 15
    STEPS = 16
    CHANCE = STEPS + MAX_STEPS
    XTC_FIRES = CHANCE + 1
    MU = CHANCE + 2
    ADAPTED_TARGET = CHANCE + 3
    OUTPUT_AT = CHANCE + 4
    MASK_AT = CHANCE + 5  # 0 if the draw has no mask
    LOOK_BACK_AT = CHANCE + 6  # 0 unless the draw has an unseen token
    EDITS_AT = CHANCE + 7  # where the edits of each editing step start, then where the last end


class LookBack(IntEnum):
    """The fields of `Unseen`. Each window takes the place of its step's edits, with a last pair for that token."""

    DRAW_INDEX = 0
    FREQUENCY = 1
    PRESENCE = 2
    MULTIPLIER = 3
    BASE = 4
    ALLOWED = 5
    LONGEST = 6
    BREAKERS_AT = 7
    ENDINGS_AT = 8


class Output(IntEnum):
    TOKEN = 0
    LOGPROB = 1  # among the candidates that the chain left
    RAW_LOGPROB = 2  # only if the draw asks for the model's own logprobs
    FORMER_LOGPROB = 3  # only if the chain ends with adaptive_p: the logprob before that step
    MU = 4
    TOP_COUNT = 5
    TOP = 6


_VARYING, _LOOK_BACK = struct.Struct(f"<2i2f{3 + EDITING_STEPS + 1}i"), struct.Struct("<i4f4i")
HEADER_WORDS = Header.CHANCE + _VARYING.size // 4
_TOKEN, _LOGPROB, _RAW_LOGPROB, _FORMER_LOGPROB, _MU, _TOP_COUNT, _TOP = map(int, Output)  # these are quicker to read
_ADAPTIVE_P = (Step.ADAPTIVE_P,)


def most_request_words(rows: int, vocab_size: int) -> int:
    tables = 2 * EDITING_STEPS * longest_window(vocab_size) + 3 * mask_words(vocab_size)
    return 1 + rows * (HEADER_WORDS + len(LookBack) + tables)


def most_output_words(rows: int) -> int:
    return rows * (Output.TOP + 2 * MAX_TOP)


def output_bounds(draws: Sequence[SamplerInput]) -> list[int]:
    """Returns where each draw's output starts, then where the last ends."""
    counts = [draw.params.top_logprobs for draw in draws]
    if (most := max(counts, default=0)) > MAX_TOP:
        raise ValueError(f"at most {MAX_TOP} top logprobs can be listed, not {most}")
    return list(accumulate([_TOP + 2 * count if count > 0 else _TOP for count in counts], initial=0))


def _fraction(value: float) -> int:
    return int(max(0.0, min(1 - 2.0**-FRACTION_BITS, value)) * 2**FRACTION_BITS)


def _real(value: float) -> float:
    return min(max(value, -LARGEST_REAL), LARGEST_REAL)


@lru_cache(1024)
def _lasting_fields(params: SamplerParams) -> bytes:
    values = [getattr(params, field.name.lower()) for field in Header if field < Header.STEP_COUNT]
    integers, fractions = values[: Header.TYPICAL_P], values[Header.TYPICAL_P : Header.REPEAT_PENALTY]
    reals, steps = values[Header.REPEAT_PENALTY :], params.steps + (0,) * (MAX_STEPS - len(params.steps))
    fields = *integers, *map(_fraction, fractions), *map(_real, reals), len(params.steps), *steps
    return struct.pack(f"<{Header.REPEAT_PENALTY:d}i{len(reals)}f{1 + MAX_STEPS}i", *fields)


class _Tables:
    """Collects what follows the headers."""

    def __init__(self, start: int) -> None:
        self.parts: list[Any] = []
        self.end = start

    def add(self, words: Mask | bytes | None) -> int:
        """Returns where the words will lie, or 0 if there are none."""
        if words is None:
            return 0
        self.parts.append(view := memoryview(words if isinstance(words, bytes) else np.ascontiguousarray(words).data))
        self.end += view.nbytes // 4
        return self.end - view.nbytes // 4

    def add_edits(self, edits: Edits) -> None:
        if len(edits.tokens):
            pairs = np.empty(2 * len(edits.tokens), np.int32)
            pairs[::2], pairs.view(np.float32)[1::2] = edits
            self.add(pairs)

    def add_window(self, window: NDArray[np.int32]) -> None:
        pairs = np.zeros(2 * len(window) + 2, np.int32)
        pairs[:-2:2] = window
        self.add(pairs)

    def add_look_back(self, unseen: Unseen) -> int:
        index, penalties, dry = unseen
        of_penalties = penalties[1:] if penalties else (0, 0)
        of_dry = (*dry[1:5], self.add(dry.breakers), self.add(dry.endings)) if dry else (0,) * 6
        return self.add(_LOOK_BACK.pack(index, *of_penalties, *of_dry))

    def add_draw(self, draw: SamplerInput) -> list[int]:
        """Returns the header's fields from MASK_AT on."""
        places = [self.add(draw.mask), self.add_look_back(draw.unseen) if draw.unseen else 0, self.end]
        for edits, looks_back in zip(draw.edits, (None, *(draw.unseen or Unseen(0))[1:]), strict=True):
            if looks_back:
                self.add_window(looks_back.window)
            else:
                self.add_edits(edits)
            places.append(self.end)
        return places


def request_words(draws: Sequence[SamplerInput], bounds: Sequence[int]) -> NDArray[np.int32]:
    """Encodes the draws, whose `output_bounds` are given. This loop runs for every stream in every step."""
    headers, tables = [struct.pack("<i", len(draws))], _Tables(1 + len(draws) * HEADER_WORDS)
    nothing, purpose = (0,) * (3 + EDITING_STEPS), Purpose.TOKEN
    for draw, output_at in zip(draws, bounds, strict=False):
        params, _, (bias, penalties, repeats), mu, mask, target, unseen = draw
        is_plain = mask is None and not (unseen or bias.tokens.size or penalties.tokens.size or repeats.tokens.size)
        places, chance = nothing if is_plain else tables.add_draw(draw), int(draw.chance(purpose) * 2**FRACTION_BITS)
        if not -LARGEST_REAL <= mu <= LARGEST_REAL:
            mu = _real(mu)
        headers += _lasting_fields(params), _VARYING.pack(chance, draw.xtc_fires, mu, target, output_at, *places)
    return np.frombuffer(b"".join(headers + tables.parts), np.int32)


def read_outputs(draws: Sequence[SamplerInput], bounds: Sequence[int], words: NDArray[np.int32]) -> list[SamplerOutput]:
    integers, reals, outputs = words.data, words.view(np.float32).data, []
    for draw, at in zip(draws, bounds, strict=False):
        params, token, logprob = draw.params, integers[at + _TOKEN], reals[at + _LOGPROB]
        surprise = -(reals[at + _FORMER_LOGPROB] if params.steps[-1:] == _ADAPTIVE_P else logprob) / math.log(2)
        mu = reals[at + _MU] if params.state_rate else None
        if params.top_logprobs < 0:
            outputs.append(SamplerOutput(token, None, (), surprise, mu))
            continue
        end = at + _TOP + 2 * integers[at + _TOP_COUNT]
        top = tuple(zip(integers[at + _TOP : end : 2], reals[at + _TOP + 1 : end : 2], strict=True))
        if params.post_sampling:
            top = tuple(entry for entry in top if entry[1] >= MIN_REPORTED_LOGPROB)
        outputs.append(
            SamplerOutput(token, logprob if params.post_sampling else reals[at + _RAW_LOGPROB], top, surprise, mu)
        )
    return outputs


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
