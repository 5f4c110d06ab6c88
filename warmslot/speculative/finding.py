"""Opens the draft model, the MTP head or the assistant for speculative decoding."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import OnlyDraftsError, StartupError
from warmslot.models.architecture import with_kv_format
from warmslot.models.assistant import read_assistant
from warmslot.models.derived_weights import with_rows
from warmslot.models.loaders.files import failing_as
from warmslot.models.location import locate, locate_head
from warmslot.models.overrides import Overrides
from warmslot.models.reading import NoHeadError, read_head, read_model
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.text.tokenizer import Tokenizer

log = logging.getLogger("warmslot.models")

MAX_DIFFERING_SHARE = 0.01
"""This share of the ids may differ, since the models of one family differ in padding and in a few added tokens."""


def find_drafter(
    path: Path, target: ModelWeights, tokenizer: Tokenizer, settings: DeviceSettings
) -> ModelWeights | None:
    """Leaves out a drafter that cannot be used, with a warning, since that costs only speed."""
    draft = settings.draft
    if "draft-mtp" not in draft.drafters and "draft-simple" not in draft.drafters:
        return None
    named = draft.hf_repo or draft.model
    try:
        with failing_as(f"cannot draft with {named or 'an MTP head'}"):
            if "draft-mtp" not in draft.drafters:
                with suppress(OnlyDraftsError):  # it is a head or an assistant after all
                    return _draft_model(target, tokenizer, settings)
            if not named:
                return _own_head(path, target, settings)
            return _head(_locate(settings, is_whole_model=False), target, settings)
    except StartupError as error:
        log.warning("going on without the drafter: %s", error)
        return None


def _locate(settings: DeviceSettings, is_whole_model: bool) -> Path:
    own = settings.updated(model=settings.draft.model, hf_repo=settings.draft.hf_repo, hf_file="", quantize=None)
    return locate(own, is_whole_model=is_whole_model)[1]


def _draft_model(target: ModelWeights, tokenizer: Tokenizer, settings: DeviceSettings) -> ModelWeights:
    path = _locate(settings, is_whole_model=True)
    contents = read_model(path, settings.source.quantize if path.is_dir() else None, Overrides.of(settings))
    _check_vocabulary(contents.tokenizer, tokenizer)
    weights = _with_vocab_size(contents.weights, target.spec.vocab_size)
    return with_kv_format(weights, settings.draft.kv_format, settings.cache.swa_full)


def _head(path: Path, target: ModelWeights, settings: DeviceSettings) -> ModelWeights:
    """Reads an MTP head or an assistant that lies apart from the model. --quantize leaves such a GGUF file alone."""
    quantize = settings.source.quantize if path.is_dir() else None
    if assistant := read_assistant(path, target, quantize):
        return assistant
    return with_kv_format(read_head(path, target, quantize), settings.draft.kv_format)


def _own_head(path: Path, target: ModelWeights, settings: DeviceSettings) -> ModelWeights:
    """Reads the head in the model's own files, or else the one that its repository has in a separate file."""
    try:
        return with_kv_format(read_head(path, target, settings.source.quantize), settings.draft.kv_format)
    except NoHeadError as absence:
        try:
            separate = locate_head(path, settings)
        except StartupError as error:
            raise StartupError(f"{absence}, and no separate one was found: {error}") from error
        if not separate:
            raise
    return _head(separate, target, settings)


def _check_vocabulary(own: Tokenizer, target: Tokenizer) -> None:
    differing = [token for token in range(min(own.size, target.size)) if own.pieces[token] != target.pieces[token]]
    if len(differing) + abs(own.size - target.size) > MAX_DIFFERING_SHARE * target.size:
        if own.size != target.size:
            raise StartupError(f"its vocabulary has {own.size} tokens, and the model's has {target.size}")
        token = differing[0]
        raise StartupError(
            f"its vocabulary differs from the model's in {len(differing)} tokens: token {token} is "
            f"{own.decode([token])!r} instead of {target.decode([token])!r}"
        )


def _with_vocab_size(weights: ModelWeights, size: int) -> ModelWeights:
    """Pads or cuts the drafter's vocabulary, so that the target's tokens, biases and masks suit it."""
    if weights.spec.vocab_size == size:
        return weights
    matrices, vectors = dict(weights.matrices), dict(weights.vectors)
    for name in matrices.keys() & {"token_embd.weight", "output.weight"}:
        matrices[name] = with_rows(matrices[name], size, partial(_resized, matrices[name].read, size))
    if "output.bias" in vectors:
        vectors["output.bias"] = _resized(vectors["output.bias"].copy, size)
    return ModelWeights(replace(weights.spec, vocab_size=size), matrices, vectors)


def _resized(read: Callable[[], NDArray], size: int) -> NDArray:
    """In every weight type, a row of zero bytes is a row of zeros."""
    rows = read()
    return np.concatenate([rows[:size], np.zeros((max(0, size - len(rows)), *rows.shape[1:]), rows.dtype)])
