"""RoPE's frequencies under each kind of scaling."""

import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.models.loaders.files import Count, Index, Positive


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float
    context: int  # that the model reaches with this scaling


class RopeSettings(msgspec.Struct):
    """Under the names that config.json uses."""

    rope_type: str = "default"
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None  # yarn, from here on
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    mrope_section: tuple[Index, ...] = (11, 11, 10)  # Qwen3.5's
    mrope_interleaved: bool = True


_SCALING_KEYS = {
    "linear": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
}


def used_rope_keys(values: dict[str, Any], *, has_axes: bool) -> dict[str, Any]:
    """Leaves out the settings that this kind of scaling does not read, so that no value of theirs is an error."""
    used = {"rope_type", "rope_theta", "partial_rotary_factor", *_SCALING_KEYS.get(str(values.get("rope_type")), ())}
    return {key: value for key, value in values.items() if key in used or (has_axes and key.startswith("mrope_"))}


def build_rope(settings: RopeSettings, head_size: int, context: int, *, may_be_partial: bool = False) -> Rope:
    part = settings.partial_rotary_factor
    if part != 1 and not (may_be_partial and 0 < part < 1):
        raise StartupError(f"RoPE on part of each head ({part:g} of it) is not supported")
    size = round(head_size * part)
    plain = settings.rope_theta ** (-np.arange(0, size, 2) / size)
    original = settings.original_max_position_embeddings or context
    factor, gain = settings.factor or context / original, 1.0
    match settings.rope_type:
        case "default":
            slowed = np.zeros_like(plain)
        case "linear":
            slowed = np.ones_like(plain)
        case "llama3":
            turns = original * plain / (2 * math.pi)
            slowed = 1 - _ramp(turns, settings.low_freq_factor, settings.high_freq_factor)
        case "yarn":
            slowed = _ramp(np.arange(len(plain), dtype=np.float64), *_yarn_pairs(settings, size, original))
            gain, context = _yarn_gain(settings, factor), max(context, round(original * factor))
        case other:
            raise StartupError(f"RoPE scaling {other!r} is not supported (supported: linear, llama3, yarn)")
    return Rope(tuple((plain * (1 - slowed + slowed / factor)).tolist()), gain, context)


def interleaved_axes(settings: RopeSettings, pairs: int) -> tuple[int, ...]:
    """The frequencies follow time, height and width in turn. Once a section is used up, time takes its turns."""
    sections = settings.mrope_section
    if not settings.mrope_interleaved or len(sections) < 3 or any(sections[3:]):
        raise StartupError(f"RoPE must interleave three axes, and the sections {list(sections)} do not")
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn_pairs(settings: RopeSettings, head_size: int, original_context: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the original context."""
    low, high = (
        head_size / 2 * math.log(original_context / (2 * math.pi * turns), settings.rope_theta)
        for turns in (settings.beta_fast, settings.beta_slow)
    )
    if settings.truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, head_size - 1)


def _yarn_gain(settings: RopeSettings, factor: float) -> float:
    if settings.attention_factor is not None:
        return settings.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if settings.mscale > 0 and settings.mscale_all_dim > 0:
        return (1 + settings.mscale * growth) / (1 + settings.mscale_all_dim * growth)
    return 1 + growth
