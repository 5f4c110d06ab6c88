"""Reads the sampling settings that a model's authors recommend."""

import logging
from typing import Annotated, Any, Literal

import msgspec

from warmslot.models.loaders.files import typed
from warmslot.requests import SAMPLERS

logger = logging.getLogger("warmslot.models")

_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_CountOrAll = Annotated[int, msgspec.Meta(ge=-1, le=2**30)]


class _Recommended(msgspec.Struct):
    """Holds the fields of `SamplingParams`, under the keys that a GGUF file has in general.sampling."""

    samplers: str | None = msgspec.field(default=None, name="sequence")
    temperature: _NotNegative | None = msgspec.field(default=None, name="temp")
    repeat_last_n: _CountOrAll | None = msgspec.field(default=None, name="penalty_last_n")
    repeat_penalty: Annotated[float, msgspec.Meta(ge=1e-6, le=1e30)] | None = msgspec.field(
        default=None, name="penalty_repeat"
    )
    top_k: _CountOrAll | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    xtc_probability: _Share | None = None
    xtc_threshold: _Share | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: _NotNegative | None = None
    mirostat_eta: _NotNegative | None = None


def sampling_defaults(values: dict[str, Any], origin: str) -> dict[str, Any]:
    """Takes the keys under general.sampling, or those of generation_config.json."""
    renamed = {"temp": values.get("temperature"), "penalty_repeat": values.get("repetition_penalty")} | values
    given = msgspec.structs.asdict(typed(renamed, _Recommended, origin))
    # Rounding turns the float32 nearest to 0.6 back into 0.6.
    defaults = {name: round(value, 6) for name, value in given.items() if isinstance(value, int | float)}
    if given["top_k"] == -1:  # another way to say that it is off
        defaults["top_k"] = 0
    if given["samplers"]:
        return defaults | {"samplers": _sampler_chain(given["samplers"])}
    return defaults


def _sampler_chain(sequence: str) -> tuple[str, ...]:
    names = sequence.split(";")
    if unknown := [name for name in names if name not in SAMPLERS]:
        logger.warning("leaving the unknown samplers %s out of the model's recommended chain", unknown)
    return tuple(name for name in names if name in SAMPLERS)
