"""What the name of a GGUF file says about it, by llama-server's conventions."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from warmslot.errors import StartupError
from warmslot.models.assembly import SUPPORTED_TYPES
from warmslot.models.gguf_header import SPLIT_GGUF_REFUSAL

_COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
_SPLIT = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.gguf$")
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)+|[a-z]{2}fp4\w*)(?=[.-])", re.IGNORECASE)


def is_model_gguf(path: str) -> bool:
    name = PurePosixPath(path).name
    return name.endswith(".gguf") and not name.startswith(".") and not any(word in name for word in _COMPANIONS)


def with_quant(paths: Iterable[str], quant: str) -> list[str]:
    """The files that have `quant` as a whole word, so that F16 does not find BF16. Unsplit ones come first."""
    word = re.compile(rf"(?:^|[-./]){re.escape(quant)}[.-]", re.IGNORECASE)
    return sorted(filter(word.search, paths), key=is_split)


def unsupported_quant(path: str) -> str | None:
    match = _QUANT.search(PurePosixPath(path).name)
    quant = match[0].upper() if match else None
    return None if quant in {kind.name for kind in SUPPORTED_TYPES} else quant


def is_split(path: str) -> bool:
    return bool(_SPLIT.search(path))


def refuse_split(path: str) -> None:
    if is_split(path):
        raise StartupError(SPLIT_GGUF_REFUSAL)
