"""Chooses which of a repository's files a name such as `owner/repo:Q4_K_M` means."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from warmslot.errors import StartupError
from warmslot.models.loaders.gguf.file_names import (
    UNKNOWN_RANK,
    head_beside,
    models_among,
    parts_of,
    rank_of,
    with_quant,
)
from warmslot.models.loaders.hf.config import CONFIG_FILE
from warmslot.models.loaders.hf.safetensors_files import SHARD_INDEX, SINGLE_FILE
from warmslot.models.loaders.hf.tokenizer import TOKENIZER_FILE, vocabulary_file

FOLDER = ""
"""The choice of the repository's safetensors, in place of a GGUF file's name."""


@dataclass(frozen=True)
class HubRequest:
    """A model's name on the hub, taken apart. `quant` and `file` are empty unless the user gave them."""

    repo: str
    quant: str
    file: str
    prefer_gguf: bool  # decides when the repository has both GGUF and safetensors
    is_whole_model: bool = True  # if not, an MTP head is wanted: in a file of its own, or else within a model
    head_of: str | None = None  # the choice whose separate MTP head is wanted, and no model

    def rank(self, choice: str) -> tuple[int, int]:
        """Orders the choices for a name without a type or a file. The lowest is the best."""
        if choice == FOLDER:
            return (UNKNOWN_RANK if self.prefer_gguf else -1), 0
        return rank_of(choice), len(parts_of(choice))


def choose(request: HubRequest, files: Collection[str]) -> str:
    """Returns FOLDER, or the first part of a GGUF model or MTP head all of whose parts are among the files."""
    if request.is_whole_model:
        return _choose_model(request, files)
    if (model := request.head_of) is None:
        with suppress(StartupError):  # the repository may hold only heads
            model = _choose_model(request, files)
    if head := head_beside(model or FOLDER, files, request.quant):
        return head
    if request.head_of is not None:
        raise StartupError("the repository has no mtp-*.gguf file beside it")
    return _choose_model(request, files)


def _choose_model(request: HubRequest, files: Collection[str]) -> str:
    ggufs = models_among(files)
    offer = f"its GGUF files are {', '.join(ggufs)}" if ggufs else "it has no GGUF files"
    if request.file:
        if request.file not in files:
            raise StartupError(f"the repository has no file {request.file}; {offer}")
        if not request.file.endswith(".gguf"):
            raise StartupError(f"{request.file} is not a GGUF file; leave out --hf-file to load safetensors")
        return _if_complete(parts_of(request.file)[0], files)
    if request.quant:
        if not (matches := with_quant(ggufs, request.quant)):
            raise StartupError(f"the repository has no {request.quant} file; {offer}")
        return _if_complete(matches[0], files)
    choices = [file for file in ggufs if set(parts_of(file)) <= set(files)]
    vocabulary = vocabulary_file(files.__contains__)
    if (SINGLE_FILE in files or SHARD_INDEX in files) and {CONFIG_FILE, vocabulary} <= set(files):
        choices.append(FOLDER)
    if not choices:
        raise StartupError(
            f"the repository has neither safetensors with {CONFIG_FILE} and {TOKENIZER_FILE}, "
            f"nor a complete GGUF model; {offer}"
        )
    return min(choices, key=request.rank)


def _if_complete(file: str, files: Collection[str]) -> str:
    if missing := [part for part in parts_of(file) if part not in files]:
        raise StartupError(f"the repository lacks {missing[0]}, which is a part of the model")
    return file
