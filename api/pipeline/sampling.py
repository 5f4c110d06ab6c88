"""Validates and normalises the options that `SamplingParams` and `CacheOptions` declare."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from warmslot.api.http.errors import validated
from warmslot.errors import InvalidRequestError
from warmslot.requests import MAX_FLOAT, MAX_INT32, MAX_SEED, SAMPLERS, CacheOptions, SamplingParams

MAX_BIASES = 2**17

Count = Annotated[int, Meta(ge=0, le=MAX_INT32)]
CountOrAll = Annotated[int, Meta(ge=-1, le=MAX_INT32)]
_Breaker = Annotated[str, Meta(max_length=40)]
_SamplerName = Annotated[str, Meta(max_length=32)]


class _ReportedBias(msgspec.Struct):
    """A bias in the form of /props and `generation_settings`, which clients send back. A ban's -inf is null."""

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
_LIST_TYPES = {
    "dry_sequence_breakers": Annotated[tuple[_Breaker, ...], Meta(max_length=64)],
    "samplers": _SamplerName | Annotated[tuple[_SamplerName, ...], Meta(max_length=32)],
    "logit_bias": _Biases,
}


def _request_field(option: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    """Returns the name, type and default of an option's field in a request. None means that it was not given."""
    kind: Any = _LIST_TYPES.get(option.name, option.type)
    if bounds := option.metadata.get("bounds"):
        kind = Annotated[kind, Meta(ge=bounds[0], le=bounds[1])]
    return option.name, kind | None, msgspec.field(default=None, name=option.metadata.get("key") or None)


_FIELDS = [_request_field(option) for option in dataclasses.fields(SamplingParams) + dataclasses.fields(CacheOptions)]
if TYPE_CHECKING:  # mypy takes no computed base class
    OptionFields = msgspec.Struct
else:
    OptionFields = msgspec.defstruct("OptionFields", _FIELDS, kw_only=True)


def given_options(fields: OptionFields, options: type) -> dict[str, Any]:
    """Returns the values that a request gives for the fields of `options`."""
    return {name: value for name in options.__annotations__ if (value := getattr(fields, name)) is not None}


def check_sampling(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Validates options that come from flags, and returns them as `given_sampling` does."""
    return given_sampling(validated(fields, OptionFields))


def given_sampling(fields: OptionFields) -> dict[str, Any]:
    """Returns the options that were given, as `SamplingParams` holds them, except that `logit_bias` may name text."""
    given = given_options(fields, SamplingParams)
    if (seed := given.get("seed", -1)) == _RANDOM_SEED_UINT32:
        given["seed"] = -1
    elif seed < -1:  # OpenAI takes any 64-bit integer
        given["seed"] = seed & MAX_SEED
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.get("dry_base", 1) < 1:  # llama-server reads this as "the default"
        del given["dry_base"]
    if "samplers" in given:
        given["samplers"] = _sampler_order(given["samplers"])
    if "logit_bias" in given:
        given["logit_bias"] = _bias_pairs(given["logit_bias"])
    return given


def generation_settings(sampling: SamplingParams, max_tokens: int) -> dict[str, Any]:
    """Returns the settings as llama-server reports them. A ban's bias, -inf, is encoded as null."""
    biases = [{"token": token, "bias": bias} for token, bias in sampling.logit_bias]
    return vars(sampling) | {"logit_bias": biases, "n_predict": max_tokens, "max_tokens": max_tokens}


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
    """Reads a key that spells a number as a token id, since a JSON object's keys are always strings."""
    return int(key) if re.fullmatch(r"-?[0-9]{1,18}", key) else key


def _bias(value: float | bool | None) -> float:
    if value is None or value is False or value < -MAX_FLOAT:
        return -math.inf
    if value is True or not value <= MAX_FLOAT:
        raise InvalidRequestError(f"invalid logit_bias: expected false or a number up to {MAX_FLOAT}, got {value}")
    return value
