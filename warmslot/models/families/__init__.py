"""Each module here defines one model family, and is found without being listed anywhere."""

import importlib
import pkgutil
from functools import cache

from warmslot.models.family import Family


@cache
def families() -> dict[str, Family]:
    """Maps GGUF's name of each architecture to its family."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {each.architecture: each() for each in classes if issubclass(each, Family) and "architecture" in vars(each)}
