"""Identifies the vision encoder's arithmetic, which decides the last bits of an embedding and so an image's ids."""

import hashlib
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from warmslot.kernels.cpu.runtime.darwin import sysctl
from warmslot.machine import is_simulated
from warmslot.models.vision import VisionModel
from warmslot.settings import DeviceSettings

NUMERICS_VERSION = 1
"""Raise this with any change to the package that can alter a bit of an embedding, since page hashes depend on it."""


def runs_on_gpu(settings: DeviceSettings) -> bool:
    return settings.hardware.device == "cuda" and settings.vision.vision_on_gpu and not is_simulated()


def encoder_digest(model: VisionModel, settings: DeviceSettings) -> bytes:
    """Hashes the encoder with the hardware and libraries that run it. Page hashes already cover the kind of GPU."""
    hardware_name = "cuda" if runs_on_gpu(settings) else _processor()
    description = f"{NUMERICS_VERSION} {hardware_name} torch={version('torch')} pillow={version('pillow')}"
    return hashlib.sha256(model.digest + description.encode()).digest()


def _processor() -> str:
    """Returns the CPU's model and features, by which torch's libraries choose their kernels."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return " ".join(line for line in lines if line.startswith(("model name", "flags", "CPU part", "Features")))
    return sysctl("machdep.cpu.brand_string").decode() or platform.processor()  # that is "arm" on any Apple chip
