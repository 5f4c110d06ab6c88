"""The flags that set a request's defaults. Their ranges are those of the request's fields."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from warmslot.flags import values
from warmslot.flags.kinds import Option, option
from warmslot.requests import CacheOptions, SamplingParams

_PARSERS: dict[object, Callable[[str], Any]] = {int: values.integer(), float: values.number(), bool: values.switch}

SAMPLING = (
    *(
        Option(field.metadata["flag"], field.name, _PARSERS[field.type], field.metadata["help"])
        for field in fields(SamplingParams)
        if field.metadata.get("flag")
    ),
    # Each option that holds a list has a syntax of its own.
    Option("--samplers NAMES", "samplers", values.sampler_names, "samplers in order, separated by semicolons"),
    Option("--sampler-seq --sampling-seq LETTERS", "samplers", str, "the same in letters, such as edskypmxt"),
    Option(
        "--dry-sequence-breaker TEXT",
        "dry_sequence_breakers",
        values.sequence_breaker,
        "text that ends a repeat, in place of the default ones, or none; may be repeated",
        repeats=True,
    ),
    Option(
        "-l --logit-bias ID+BIAS",
        "logit_bias",
        values.logit_bias,
        "add to a token's logit, as in 15043+1 or 15043-inf; may be repeated",
        repeats=True,
    ),
)


def declared(key: str) -> Option:
    """Returns the flag that a field of `CacheOptions` declares."""
    given = next(field.metadata for field in fields(CacheOptions) if field.name == key)
    return option(given["flag"], key, given["help"], given["bounds"] and values.integer(*given["bounds"]))
