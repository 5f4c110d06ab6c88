"""Explains a choice's time to first token in fields and in words."""

from collections.abc import Sequence
from typing import Any

from warmslot.requests import TIME_PARTS, TimePart

_WORDS: dict[TimePart, str] = {
    "preparing": "preparing the request",
    "waking": "loading or waking the model",
    "queue": "waiting for a slot",
    "restoring": "restoring cached tokens",
    "images": "encoding images",
    "prefill": "reading the prompt",
    "others": "waiting for the work of other requests",
    "preemption": "waiting for room in the KV cache",
}


def time_to_first_token(
    elapsed_ms: float, submitted_ms: float, waking_ms: float, device_ms: Sequence[float]
) -> dict[str, Any]:
    """Times count from the request's arrival. The queue gets what neither the front end nor the device has measured.

    Only durations are added, so the clocks of different machines need not agree.
    """
    parts = dict(zip(TIME_PARTS, device_ms or [0.0] * len(TIME_PARTS), strict=True))
    parts["waking"] += waking_ms
    parts["preparing"] += submitted_ms - waking_ms
    parts["queue"] += elapsed_ms - sum(parts.values())
    parts = {name: round(max(0.0, ms), 3) for name, ms in parts.items()}
    total, largest = round(sum(parts.values()), 3), max(parts, key=parts.__getitem__)
    words = f"the first token took {_duration(total)}, with {_duration(parts[largest])} spent {_WORDS[largest]}"
    return {"ms": total, "parts": parts, "largest": largest, "explanation": words}


def split_in_words(field: dict[str, Any]) -> str:
    parts = ", ".join(f"{name} {round(ms)}" for name, ms in field["parts"].items() if round(ms))
    return f"{field['explanation']} (ms: {parts})" if parts else str(field["explanation"])


def _duration(ms: float) -> str:
    return f"{round(ms)} ms" if ms < 1000 else f"{ms / 1000:.1f} s"
