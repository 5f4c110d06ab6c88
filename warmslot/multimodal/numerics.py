"""Where an encoder runs. That decides the last bits of its rows, and so is part of an image's name."""

import hashlib
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from warmslot.machine import is_simulated
from warmslot.models.vision import VisionModel
from warmslot.settings import DeviceSettings

NUMERICS_VERSION = 1
"""Raise it with any change to this package that can alter a bit of a row, since stored pages are named after it."""


def runs_on_gpu(settings: DeviceSettings) -> bool:
    return settings.hardware.device == "cuda" and settings.vision.vision_on_gpu and not is_simulated()


def encoder_digest(model: VisionModel, settings: DeviceSettings) -> bytes:
    """The kind of GPU is in the name of every page already."""
    place = "cuda" if runs_on_gpu(settings) else _processor()
    description = f"{NUMERICS_VERSION} {place} torch={version('torch')} pillow={version('pillow')}"
    return hashlib.sha256(model.digest + description.encode()).digest()


def _processor() -> str:
    """torch's libraries choose their kernels by its make and its features."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return " ".join(line for line in lines if line.startswith(("model name", "flags", "CPU part", "Features")))
    return platform.processor()
