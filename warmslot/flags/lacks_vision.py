"""Exits with 0 if the flags name a model whose vision encoder needs libraries that are missing. `make serve` asks."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from warmslot.errors import WarmslotError
from warmslot.flags.parsing import parse_flags
from warmslot.loading.model import open_model
from warmslot.multimodal.finding import missing_libraries, own_encoder


def lacks_vision(flags: Sequence[str]) -> bool:
    """Whatever is wrong with the flags or the model is left for the server to report."""
    try:
        settings, _ = parse_flags(flags, os.environ)
        if not settings.vision.uses_vision or not missing_libraries():
            return False
        model = open_model(settings.updated(uses_vision=False))
        return bool(model.no_vision_reason and (settings.vision.mmproj or own_encoder(Path(model.path), settings)))
    except WarmslotError:
        return False


if __name__ == "__main__":
    sys.exit(not lacks_vision(sys.argv[1:]))
