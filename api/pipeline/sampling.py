"""The sampling fields and their ranges, for requests and flags alike."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from warmslot.errors import InvalidRequestError
from warmslot.requests import SAMPLERS

MAX_INT32 = 2**31 - 1
MAX_SEED = 2**63 - 1
MAX_FLOAT = 1e30  # leaves float32 room for sums of them
MAX_BIASES = 2**17

Count = Annotated[int, Meta(ge=0, le=MAX_INT32)]
CountOrAll = Annotated[int, Meta(ge=-1, le=MAX_INT32)]
Real = Annotated[float, Meta(ge=-MAX_FLOAT, le=MAX_FLOAT)]
NonNegative = Annotated[float, Meta(ge=0, le=MAX_FLOAT)]
Share = Annotated[float, Meta(ge=0, le=1)]
_Breaker = Annotated[str, Meta(max_length=40)]
_SamplerName = Annotated[str, Meta(max_length=32)]


class _ReportedBias(msgspec.Struct):
    """As /props and `generation_settings` give it, which clients send back. JSON turns a ban's -inf into null."""

    token: int
    bias: float | None


_Biases = (
    Annotated[list[tuple[int | str, float | bool] | _ReportedBias], Meta(max_length=MAX_BIASES)]
    | Annotated[dict[str, float | bool], Meta(max_length=MAX_BIASES)]
)

_RANDOM_SEED_UINT32 = 2**32 - 1  # llama-server's other spelling of -1
_SAMPLER_LETTERS = dict(zip("edskypmxta", SAMPLERS, strict=True))
_SAMPLER_NAMES = {name.replace("_", ""): name for name in SAMPLERS} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}


class SamplingFields(msgspec.Struct, kw_only=True):
    """The fields of `Sampling` as users write them. None means that one was not given."""

    seed: Annotated[int, Meta(ge=-MAX_SEED - 1, le=MAX_SEED)] | None = None
    temperature: NonNegative | None = None
    dynatemp_range: NonNegative | None = None
    dynatemp_exponent: NonNegative | None = None
    top_k: CountOrAll | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Share | None = None
    top_n_sigma: Real | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    min_keep: Count | None = None
    repeat_last_n: CountOrAll | None = None
    repeat_penalty: Annotated[float, Meta(ge=1e-6, le=MAX_FLOAT)] | None = None  # logits are divided by it
    presence_penalty: Real | None = None
    frequency_penalty: Real | None = None
    dry_multiplier: NonNegative | None = None
    dry_base: NonNegative | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: CountOrAll | None = None
    dry_sequence_breakers: Annotated[tuple[_Breaker, ...], Meta(max_length=64)] | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | None = None
    mirostat_tau: NonNegative | None = None
    mirostat_eta: NonNegative | None = None
    adaptive_target: Annotated[float, Meta(ge=-MAX_FLOAT, le=1)] | None = None
    adaptive_decay: Share | None = None
    samplers: _SamplerName | Annotated[tuple[_SamplerName, ...], Meta(max_length=32)] | None = None
    logit_bias: _Biases | None = None
    ignore_eos: bool | None = None


def check_sampling(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Validates `Sampling` fields that did not come in a request, and answers as `given_sampling` does."""
    try:
        return given_sampling(msgspec.convert(fields, SamplingFields))
    except msgspec.ValidationError as error:
        raise invalid_field(error) from None


def given_sampling(fields: SamplingFields) -> dict[str, Any]:
    """The fields that were given, as `Sampling` holds them, except that `logit_bias` may still name text."""
    given = {name: value for name in SamplingFields.__struct_fields__ if (value := getattr(fields, name)) is not None}
    if fields.seed == _RANDOM_SEED_UINT32:
        given["seed"] = -1
    elif fields.seed is not None and fields.seed < -1:  # OpenAI takes any 64-bit integer
        given["seed"] = fields.seed & MAX_SEED
    if fields.top_k == -1:
        given["top_k"] = 0
    if fields.dry_base is not None and fields.dry_base < 1:  # llama-server reads this as "the default"
        del given["dry_base"]
    if fields.samplers is not None:
        given["samplers"] = _sampler_order(fields.samplers)
    if fields.logit_bias is not None:
        given["logit_bias"] = _bias_pairs(fields.logit_bias)
    return given


def invalid_field(error: msgspec.ValidationError, within: str = "") -> InvalidRequestError:
    """Rewords msgspec's "Expected `int` - at `$.a.b`" to lead with the field, whose path starts with `within`."""
    problem, _, path = str(error).partition(" - at `$")
    field = (within + path.removesuffix("`")).removeprefix(".")
    return InvalidRequestError(f"invalid {field or 'request'}: {problem[0].lower()}{problem[1:]}")


def _sampler_order(samplers: str | tuple[str, ...]) -> tuple[str, ...]:
    known = _SAMPLER_LETTERS if isinstance(samplers, str) else _SAMPLER_NAMES
    order = []
    for name in samplers:
        if name == "tfs_z":  # llama.cpp has removed it and skips the name, which SillyTavern's presets still have
            continue
        if (sampler := known.get(name.lower().replace("_", "").replace("-", ""))) is None:
            choices = ", ".join(f"{sampler} ({letter})" for letter, sampler in _SAMPLER_LETTERS.items())
            raise InvalidRequestError(f"invalid samplers: {name!r} is not one of {choices}")
        order.append(sampler)
    return tuple(order)


def _bias_pairs(biases: _Biases) -> tuple[tuple[int | str, float], ...]:
    if isinstance(biases, dict):
        return tuple((_bias_target(key), _bias(value)) for key, value in biases.items())
    pairs = ((entry.token, entry.bias) if isinstance(entry, _ReportedBias) else entry for entry in biases)
    return tuple((target, _bias(value)) for target, value in pairs)


def _bias_target(key: str) -> int | str:
    """An object's keys are always strings: those that spell a number are token ids."""
    return int(key) if re.fullmatch(r"-?[0-9]{1,18}", key) else key


def _bias(value: float | bool | None) -> float:
    if value is None or value is False or value < -MAX_FLOAT:
        return -math.inf
    if value is True or not value <= MAX_FLOAT:
        raise InvalidRequestError(f"invalid logit_bias: expected false or a number up to {MAX_FLOAT}, got {value}")
    return value
