"""Finds the RoPE flags and the keys of --override-kv that a model does not react to, by trying other values."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from warmslot.errors import StartupError
from warmslot.models.families import families
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.loaders.gguf.reader import GgufModel
from warmslot.models.loaders.hf.tokenizer import tokenizer_overrides
from warmslot.models.overrides import Overrides
from warmslot.models.reading import read_config
from warmslot.settings import OverrideSettings


def unused_overrides(path: Path, overrides: Overrides) -> list[str]:
    """Returns each one as a launch line names it."""
    if not (variants := dict(_variants(overrides))):
        return []
    read = partial(_of_folder, path) if path.is_dir() else partial(_of_gguf, read_joined_header(path))
    served = read(overrides)
    return [name for name, variant in variants.items() if _gives(read, variant, served)]


def _variants(overrides: Overrides) -> Iterator[tuple[str, Overrides]]:
    """Yields a copy for each override, in which it has another value."""
    for name in (field.name for field in fields(OverrideSettings) if field.name != "override_kv"):
        if (value := getattr(overrides, name)) not in (None, "none"):
            yield f"--{name.replace('_', '-')}", replace(overrides, **{name: _another(value)})
    for key, value in (metadata := overrides.metadata()).items():
        pairs = (metadata | {key: _another(value)}).items()
        yield f"--override-kv {key}", replace(overrides, override_kv=tuple(pairs))


def _another(value: Any) -> Any:
    if isinstance(value, str):
        return "linear" if value == "yarn" else "yarn"  # for any other key, one string is as good as another
    return not value if isinstance(value, bool) else 4 * value + 1


def _gives(read: Callable[[Overrides], object], overrides: Overrides, expected: object) -> bool:
    try:
        return read(overrides) == expected
    except StartupError:
        return False


def _of_folder(folder: Path, overrides: Overrides) -> object:
    return read_config(folder, overrides)[1], tokenizer_overrides(overrides)


def _of_gguf(header: GgufHeader, overrides: Overrides) -> object:
    file = GgufModel(header, families(), overrides)
    return families()[file.architecture].from_gguf(file.config), file.vocabulary, file.serving_defaults()
