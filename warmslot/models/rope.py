"""Computes RoPE's frequencies under each kind of scaling. The settings have the names that config.json uses."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.loaders.fields import Fields
from warmslot.models.overrides import NO_OVERRIDES, Overrides
from warmslot.models.spec import RopeSpec

_REPLACEABLE = ("default", "linear", "yarn")
"""The flags replace these kinds of scaling. They apply on top of any other, which GGUF holds as a tensor."""


def build_rope(
    settings: Fields,
    head_size: int,
    context: int,
    sections: tuple[int, ...] = (),
    allows_partial: bool = False,
    overrides: Overrides = NO_OVERRIDES,
) -> tuple[RopeSpec, int]:
    """Also returns the context that the model reaches with this scaling.

    `sections` is the default for a model whose RoPE has three axes. Such a model may rotate just a part of a head,
    and any other only if its family `allows_partial`.
    """
    if not overrides.changes_rope:
        return _scaled(settings, head_size, context, sections, allows_partial, overrides.context)
    if settings.text("rope_type", "default") in _REPLACEABLE:
        flagged, gain, reach = _with_flags(settings, context, overrides)
        rope, context = _scaled(flagged, head_size, context, sections, allows_partial)
        return replace(rope, gain=rope.gain * gain), max(context, reach)
    rope, context = _scaled(settings, head_size, context, sections, allows_partial, overrides.context)
    plain, size = Fields({"rope_theta": settings.values.get("rope_theta")}, settings.origin), 2 * len(rope.frequencies)
    (before, _), (after, context) = (build_rope(plain, size, context, overrides=by) for by in (NO_OVERRIDES, overrides))
    frequencies = np.divide(after.frequencies, before.frequencies) * rope.frequencies
    return RopeSpec(tuple(frequencies.tolist()), rope.gain * after.gain, rope.axes), context


def _with_flags(settings: Fields, context: int, flags: Overrides) -> tuple[Fields, float, int]:
    """Returns the settings that llama.cpp makes of the flags, a further gain, and the context that they ask for."""
    own_kind, original = settings.text("rope_type", "default"), "original_max_position_embeddings"
    own_factor = 1 if own_kind == "default" else settings.positive("factor", context / settings.size(original, context))
    kind = flags.rope_scaling or own_kind
    factor = 1 if kind == "none" else flags.rope_scale or own_factor
    mix = float(kind == "yarn") if flags.yarn_ext_factor is None else flags.yarn_ext_factor
    given = {"rope_theta": flags.rope_freq_base, original: flags.yarn_orig_ctx}
    given |= {"beta_fast": flags.yarn_beta_fast, "beta_slow": flags.yarn_beta_slow}
    values = settings.values | Fields(given, "the flags").values
    values |= {"rope_type": "yarn" if mix else "linear", "factor": factor, "extrapolation_factor": mix}
    if factor != own_factor:
        values["attention_factor"] = None  # the file's belongs to the file's factor
    flagged = Fields(values, settings.origin)
    unstretched = flagged.size(original, context) if kind == "yarn" else context / own_factor
    return flagged, 1 if mix else flags.yarn_attn_factor or 1, round(unstretched * factor)


def _scaled(
    settings: Fields, head_size: int, context: int, sections: tuple[int, ...], allows_partial: bool, served: int = 0
) -> tuple[RopeSpec, int]:
    part = settings.number("partial_rotary_factor", 1)
    if part != 1 and not ((sections or allows_partial) and 0 < part < 1):
        raise StartupError(f"RoPE on part of each head ({part:g} of it) is not supported")
    size, base = round(head_size * part), settings.number("rope_theta", 10000, above=1)
    frequencies, gain = base ** (-np.arange(0, size, 2) / size), 1.0
    if (kind := settings.text("rope_type", "default")) == "longrope":
        divisors, gain = _longrope(settings, len(frequencies), context, served)
        frequencies = frequencies / divisors
    elif kind != "default":
        original = settings.size("original_max_position_embeddings", context)
        factor = settings.positive("factor", context / original)
        if kind == "linear":
            slowed = np.ones_like(frequencies)
        elif kind == "llama3":
            turns = original * frequencies / (2 * math.pi)
            slowed = 1 - _ramp(turns, settings.positive("low_freq_factor", 1), settings.positive("high_freq_factor", 4))
        elif kind == "yarn":
            slowed = _ramp(np.arange(len(frequencies), dtype=np.float64), *_yarn_pairs(settings, base, size, original))
            slowed += (1 - slowed) * (1 - settings.positive("extrapolation_factor", 1))
            gain, context = _yarn_gain(settings, factor), max(context, round(original * factor))
        else:
            raise StartupError(f"RoPE scaling {kind!r} is not supported (supported: linear, llama3, longrope, yarn)")
        frequencies = frequencies * (1 - slowed + slowed / factor)
    axes = _interleaved_axes(settings, sections, len(frequencies)) if sections else ()
    return RopeSpec(tuple(frequencies.tolist()), gain, axes), context


def longrope_factors(settings: Fields, context: int, served: int) -> Literal["short", "long"]:
    """Chooses LongRoPE's factors by the context that a sequence is `served` with, or by the model's if that is 0.

    transformers chooses by each batch's length. A token's KV would then depend on the tokens after it.
    """
    return "long" if min(served or context, context) > settings.size("original_max_position_embeddings") else "short"


def _longrope(settings: Fields, pairs: int, context: int, served: int) -> tuple[list[float], float]:
    """Returns a divisor for each frequency, and the gain, which is the same with either set of factors."""
    if not {"short_factor", "long_factor"} <= settings.values.keys():
        raise StartupError(f"RoPE scaling 'longrope' needs short and long factors, and {settings.origin} lacks them")
    divisors = settings.values[key := f"{longrope_factors(settings, context, served)}_factor"]
    if type(divisors) is not list or len(divisors) != pairs:
        raise StartupError(f"{settings.origin}: {key} must be a list of {pairs} numbers")
    original = settings.number("original_max_position_embeddings", above=1)
    gain = math.sqrt(1 + math.log(max(settings.positive("factor", context / original), 1), original))
    checked = [Fields({key: each}, settings.origin).positive(key) for each in divisors]
    return checked, settings.positive("attention_factor", gain)


def _interleaved_axes(settings: Fields, default: tuple[int, ...], pairs: int) -> tuple[int, ...]:
    """The frequencies follow time, height and width in turn. Once a section is used up, time takes its turns."""
    sections = settings.items("mrope_section", int, default)
    if not settings.flag("mrope_interleaved", True) or len(sections) < 3 or any(sections[3:]) or min(sections) < 0:
        raise StartupError(f"RoPE must interleave three axes, and the sections {sections} do not")
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn_pairs(settings: Fields, base: float, head_size: int, original_context: int) -> tuple[float, float]:
    """Returns the pairs of channels that turn `beta_fast` and `beta_slow` times over the original context."""
    low, high = (
        head_size / 2 * math.log(original_context / (2 * math.pi * turns), base)
        for turns in (settings.positive("beta_fast", 32), settings.positive("beta_slow", 1))
    )
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, head_size - 1)


def _yarn_gain(settings: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    mscale, of_all = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    gain = (1 + mscale * growth) / (1 + of_all * growth) if mscale > 0 and of_all > 0 else 1 + growth
    return settings.positive("attention_factor", gain)
