"""The input and the output of sampling one row, as records and as the flat arrays that kernels read."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_STEPS = 64
LOGIT_LIMIT = 2.0**100  # logits stay within this either way, so their differences are finite; only a ban is -inf
MIN_TEMPERATURE = 1e-10  # anything colder is greedy
MIN_REPORTED_LOGPROB = -100.0  # after sampling, a less likely token counts as removed
MIROSTAT_FIT_TOKENS = 100
# adaptive_p gives a token whose probability is d widths from its target the logit -sharpness * d * d / (1 + d).
ADAPTIVE_WIDTH = 0.3
ADAPTIVE_SHARPNESS = 10.0
_COUNTER = struct.Struct("<QQB")  # the seed, the position and the purpose of a random number


class Step(IntEnum):
    """A step of the sampler chain. The first three apply the draw's edits of that index, and BIAS its mask too."""

    BIAS = 0
    PENALTIES = 1
    DRY = 2
    TOP_N_SIGMA = 3
    TOP_K = 4
    TYP_P = 5
    TOP_P = 6
    MIN_P = 7
    XTC = 8
    TEMPERATURE = 9
    MIROSTAT_1 = 10
    MIROSTAT_2 = 11
    ADAPTIVE_P = 12  # it can only be the last


class Purpose(IntEnum):
    """Tells apart the random numbers of one position."""

    TOKEN = 0
    XTC = 1


class Edits(NamedTuple):
    """Amounts to add to some logits; -inf bans. Tokens are distinct and within the vocabulary."""

    tokens: NDArray[np.int32]
    amounts: NDArray[np.float32]


NO_EDITS = Edits(np.empty(0, np.int32), np.empty(0, np.float32))

Mask = NDArray[np.int32]
"""The tokens that may be drawn: token t is bit t % 32 of word t // 32."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def mask_of(tokens: ArrayLike, vocab_size: int) -> Mask:
    bits = np.zeros(32 * mask_words(vocab_size), np.bool_)
    bits[np.asarray(tokens, np.intp)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


_INTEGERS = ("top_k", "min_keep", "top_logprobs", "post_sampling")
_REALS = (
    "repeat_penalty",
    "top_n_sigma",
    "typical_p",
    "top_p",
    "min_p",
    "xtc_threshold",
    "temperature",
    "dynatemp_range",
    "dynatemp_exponent",
)
PARAMS = np.dtype(
    [(name, np.int64) for name in _INTEGERS]
    + [(name, np.float64) for name in _REALS]
    + [("step_count", np.int64), ("steps", np.uint8, MAX_STEPS)]
)
DRAW = np.dtype(
    [
        ("chance", np.float64),
        ("xtc_fires", np.int64),
        ("mu", np.float64),
        ("adapted_target", np.float64),
        ("edit_bounds", np.int64, 4),  # the edits of step `s` lie from bound `s` to bound `s + 1`
        ("top_start", np.int64),
        ("mask_start", np.int64),  # -1 if there is no mask
    ]
)
OUTPUT = np.dtype([("token", np.int64), ("logprob", np.float64), ("surprise", np.float64), ("top_count", np.int64)])


@dataclass(frozen=True, eq=False)
class SamplerParams:
    """The settings that last for a whole request. Each matters only if its step is in `steps`. Defaults are greedy.

    They are compared by identity, so that looking up their encoding costs a step little.
    """

    steps: tuple[Step, ...] = (Step.TEMPERATURE,)
    seed: int = 0
    repeat_penalty: float = 1.0
    top_n_sigma: float = 1.0
    top_k: int = 1
    typical_p: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    temperature: float = 0.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    min_keep: int = 1  # at least 1
    top_logprobs: int = -1  # -1: no logprobs at all; at most the vocabulary's size
    post_sampling: bool = False
    state_rate: float = 0.0  # Mirostat's learning rate, or one minus adaptive_p's decay
    state_target: float = 0.0  # the surprise that Mirostat aims at, or the probability that adaptive_p does

    @cached_property
    def record(self) -> np.void:
        steps = self.steps + (0,) * (MAX_STEPS - len(self.steps))
        return np.array([(*(getattr(self, name) for name in _INTEGERS + _REALS), len(self.steps), steps)], PARAMS)[0]


class Penalties(NamedTuple):
    """Each token of the window gets `count * -frequency - presence`, computed in float32."""

    window: NDArray[np.int32]
    frequency: float
    presence: float


class Dry(NamedTuple):
    """A token that would extend a repeat of `length` gets `-multiplier * base ** (length - allowed)`.

    That is computed in float32, and the power by multiplying the squares of the base, from the lowest on.
    """

    window: NDArray[np.int32]
    multiplier: float
    base: float
    allowed: int
    longest: int  # a longer repeat counts as this long, and none counts if this is below `allowed`
    breakers: Mask  # the tokens that are never penalised; as the unseen token, each makes `longest` 0
    endings: Mask | None  # further tokens that do the latter, since they complete a longer breaker


class Unseen(NamedTuple):
    """Lets the device finish a draw that depends on a token which the host has not seen.

    The device appends that token to each window, and makes the edits that the host would have made, bit for bit. It
    takes `mu` and `adapted_target` from the state that the token's draw left.
    """

    draw_index: int  # of that draw, in the step before
    penalties: Penalties | None = None
    dry: Dry | None = None


def longest_window(vocab_size: int) -> int:
    """Returns how many tokens a window of `Unseen` may have, counting the unseen one."""
    return max(vocab_size, 1024)


class SamplerInput(NamedTuple):
    """Says how to make one draw: how to sample the token at one position. The default is greedy."""

    params: SamplerParams = SamplerParams()
    position: int = 0
    edits: tuple[Edits, Edits, Edits] = (NO_EDITS, NO_EDITS, NO_EDITS)  # the bias must leave a token unbanned
    mu: float = 0.0  # Mirostat's bound on surprise in bits, or adaptive_p's average probability
    mask: Mask | None = None  # it must allow a token that the bias leaves, and the chain must start with the bias
    adapted_target: float = 0.0  # the probability, from 0 to 1, that adaptive_p favours
    unseen: Unseen | None = None

    def chance(self, purpose: Purpose) -> float:
        """Returns a uniform number in [0, 1) that depends only on the seed, the position and the purpose."""
        digest = blake2b(_COUNTER.pack(self.params.seed, self.position, purpose), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53

    @property
    def xtc_fires(self) -> bool:
        return self.params.xtc_probability > 0 and self.chance(Purpose.XTC) < self.params.xtc_probability


class SamplerOutput(NamedTuple):
    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (token, logprob), likeliest first
    surprise: float = 0.0  # -log2 of its probability among the tokens that the chain left, before adaptive_p
    mu: float | None = None  # for the next draw, if the device has a use for it and so has computed it


def next_mu(params: SamplerParams, mu: float, drawn: SamplerOutput) -> float:
    """Returns `mu` for the draw after this one."""
    if drawn.mu is not None:
        return drawn.mu
    if params.steps[-1:] == (Step.ADAPTIVE_P,):
        return mu + params.state_rate * (2.0**-drawn.surprise - mu)
    return mu - params.state_rate * (drawn.surprise - params.state_target) if params.state_rate else mu


def adapted_target(params: SamplerParams, mu: float) -> float:
    """adaptive_p aims as far above its target as the average has fallen below it. A device gets the same float32."""
    return min(1.0, max(0.0, 2 * as_float32(params.state_target) - as_float32(mu)))


def as_float32(value: float) -> float:
    """Rounds a setting to a finite float32."""
    return float(np.float32(min(max(value, -LOGIT_LIMIT), LOGIT_LIMIT)))


class PackedSamplerInputs:
    """A batch's draws and outputs at fixed addresses. Lists are packed from the front, so most memory is untouched."""

    def __init__(self, max_rows: int, vocab_size: int) -> None:
        self.all_params = np.zeros(max_rows, PARAMS)
        self.draws = np.zeros(max_rows, DRAW)
        self.edit_tokens = np.empty(max_rows * 3 * vocab_size, np.int32)
        self.edit_amounts = np.empty(max_rows * 3 * vocab_size, np.float32)
        self.masks = np.empty(max_rows * mask_words(vocab_size), np.int32)
        self.mask_end = 0
        self.outputs = np.zeros(max_rows, OUTPUT)  # a `top_count` of -1 means no logprobs
        self.top_tokens = np.empty(max_rows * vocab_size, np.int32)
        self.top_logprobs = np.empty(max_rows * vocab_size, np.float64)

    def load(self, draws: Sequence[SamplerInput]) -> None:
        edit_end = top_start = self.mask_end = 0
        for row, draw in enumerate(draws):
            bounds = [edit_end]
            for tokens, amounts in draw.edits:
                if len(tokens):
                    edit_end += len(tokens)
                    self.edit_tokens[bounds[-1] : edit_end] = tokens
                    self.edit_amounts[bounds[-1] : edit_end] = amounts
                bounds.append(edit_end)
            mask_start = -1
            if draw.mask is not None:
                mask_start, self.mask_end = self.mask_end, self.mask_end + len(draw.mask)
                self.masks[mask_start : self.mask_end] = draw.mask
            self.all_params[row] = draw.params.record
            chance = draw.chance(Purpose.TOKEN)
            self.draws[row] = (chance, draw.xtc_fires, draw.mu, draw.adapted_target, bounds, top_start, mask_start)
            top_start += max(draw.params.top_logprobs, 0)

    def results(self, count: int) -> list[SamplerOutput]:
        return [
            SamplerOutput(token, None, (), surprise)
            if top_count < 0
            else SamplerOutput(token, logprob, self._top(row), surprise)
            for row, (token, logprob, surprise, top_count) in enumerate(self.outputs[:count].tolist())
        ]

    def _top(self, row: int) -> tuple[tuple[int, float], ...]:
        start = self.draws["top_start"][row]
        top = slice(start, start + self.outputs["top_count"][row])
        return tuple(zip(self.top_tokens[top].tolist(), self.top_logprobs[top].tolist(), strict=True))
