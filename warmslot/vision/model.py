"""What is known of a vision encoder without reading its weights. It is small and picklable."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VisionModel:
    nbytes: int  # that it needs on the device, with room to work
