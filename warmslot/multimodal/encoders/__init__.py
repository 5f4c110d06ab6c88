"""The vision encoders, one in each module. A new module is found without being listed anywhere."""

import importlib
import pkgutil
from functools import cache

from warmslot.multimodal.encoder_family import EncoderFamily


@cache
def encoder_families() -> dict[str, EncoderFamily]:
    """Returns every family of encoders, under GGUF's name for its projector."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {each.projector: each() for each in classes if issubclass(each, EncoderFamily) and each is not EncoderFamily}
