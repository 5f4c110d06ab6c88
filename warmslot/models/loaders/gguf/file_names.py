"""Interprets the names of GGUF files by llama-server's conventions."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

_UNNAMED = ""  # stands for a name that shows no type
_PREFERRED_QUANTS = (
    *("Q4_K_M", "Q8_0", "Q4_0", "MXFP4", "MXFP4_MOE", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q4_1"),
    *("Q4_K_XL", "Q4_K_L", "Q4_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q5_1", "Q5_K_XL", "Q5_K_L", "Q5_K"),
    *("Q6_K", "Q6_K_XL", "Q6_K_L", "Q8_K_XL", "F16", "BF16", "F32", "Q3_K_XL", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q3_K"),
    *(_UNNAMED, "Q2_K_XL", "Q2_K_L", "Q2_K", "Q2_K_S", "NVFP4", "IQ3_M", "IQ3_S", "IQ3_XS", "IQ3_XXS"),
    *("IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0"),
)
"""This is the order of choice when a hub repository offers several types. The first two are llama-server's."""
UNKNOWN_RANK = len(_PREFERRED_QUANTS)

_PROJECTOR_TYPES = ("BF16", "F16", "Q8_0", "F32")

_HEAD = "mtp-"
_COMPANIONS = ("mmproj", "imatrix", _HEAD, "eagle3-", "dflash-", "dspark-")
_HEAD_IN_FOLDER = re.compile(r"(?:^|/)MTP/[^/]*-MTP\.gguf\Z")
"""Such a file is usually a separate head. It might be a whole model, so it is chosen last rather than never."""
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_BITS = re.compile(r"[-.][a-z_]*(\d{1,9})\w*\Z", re.IGNORECASE | re.ASCII)
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]+)+|[a-z]{2}fp4\w*)(?=[.-])", re.IGNORECASE)


def is_model_gguf(path: str) -> bool:
    name = PurePosixPath(path).name
    return name.endswith(".gguf") and not name.startswith(".") and not any(word in name for word in _COMPANIONS)


def models_among(paths: Iterable[str]) -> list[str]:
    """Returns one path for each model. For a split model it is the first part, even if that is not among them."""
    return list(dict.fromkeys(parts_of(path)[0] for path in paths if is_model_gguf(path)))


def model_stem(name: str) -> str:
    """Returns a file's name without its suffix and the number of its part."""
    return part["stem"] if (part := _PART.fullmatch(name)) else name.removesuffix(".gguf")


def projector_among(paths: Iterable[str]) -> str | None:
    projectors = sorted(path for path in paths if path.endswith(".gguf") and "mmproj" in PurePosixPath(path).name)
    preferred = (path for kind in _PROJECTOR_TYPES for path in with_quant(projectors, kind))
    return next(preferred, projectors[0] if projectors else None)


def head_beside(model: str, paths: Collection[str], quant: str = "") -> str | None:
    """Chooses the first part of a separate MTP head, in the model's folder or in one above it.

    The nearest folder wins, then a file of the type `quant`, and then the nearest number of bits. Without a
    `model`, any folder will do.
    """
    folders = list(PurePosixPath(model).parents) or sorted({PurePosixPath(path).parent for path in paths})
    bits = _bits(f"-{quant}" if quant else model)

    def rank(path: str) -> tuple[int, bool, int]:
        is_named = bool(quant) and f"-{quant}.".upper() in path.upper()
        return folders.index(PurePosixPath(path).parent), not is_named, abs(_bits(path) - bits)

    heads = (parts_of(path) for path in paths if _is_head_gguf(path) and PurePosixPath(path).parent in folders)
    return min((parts[0] for parts in heads if all(part in paths for part in parts)), key=rank, default=None)


def _is_head_gguf(path: str) -> bool:
    name = PurePosixPath(path).name
    return name.endswith(".gguf") and not name.startswith(".") and _HEAD in name


def _bits(path: str) -> int:
    """Returns the first number in the last word of a file's name, such as the 4 of Q4_K_M, or else 0."""
    return int(match[1]) if (match := _BITS.search(model_stem(path))) else 0


def parts_of(path: str) -> list[str]:
    """Lists all the files of the model that this file belongs to."""
    if not (match := _PART.fullmatch(path)) or not 0 < int(match["number"]) <= int(match["count"]):
        return [path]
    return [f"{match['stem']}-{number:05}-of-{match['count']}.gguf" for number in range(1, int(match["count"]) + 1)]


def with_quant(paths: Iterable[str], quant: str) -> list[str]:
    """Finds the files that have `quant` as a whole word, so that F16 does not find BF16. Unsplit ones come first.

    An underscore starts a word only after the model's size, as in name-E2B_q4_0-it.gguf.
    """
    word = re.compile(rf"(?:^|[-./]|\db_){re.escape(quant)}[.-]", re.IGNORECASE)
    found = filter(word.search, paths)
    return sorted(found, key=lambda path: (bool(_HEAD_IN_FOLDER.search(path)), len(parts_of(path)) > 1))


def rank_of(path: str) -> int:
    """Returns the file's place in the order of choice. A name is only a hint: the header tells the types."""
    if _HEAD_IN_FOLDER.search(path):
        return UNKNOWN_RANK + 1
    named = (rank for rank, quant in enumerate(_PREFERRED_QUANTS) if quant and with_quant([path], quant))
    return next(named, UNKNOWN_RANK if _QUANT.search(PurePosixPath(path).name) else _PREFERRED_QUANTS.index(_UNNAMED))
