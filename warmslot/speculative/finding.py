"""Opens the draft model or the MTP head for speculative decoding."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.weights import Weight
from warmslot.models.architecture import with_kv_format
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
    draft, is_head = settings.draft, "draft-mtp" in settings.draft.drafters
    if not is_head and "draft-simple" not in draft.drafters:
        return None
    named = draft.hf_repo or draft.model
    try:
        with failing_as(f"cannot draft with {named or 'an MTP head'}"):
            quantize = settings.source.quantize
            if named or not is_head:
                own = settings.updated(model=draft.model, hf_repo=draft.hf_repo, hf_file="", quantize=None)
                _, path = locate(own, is_whole_model=not is_head)
                quantize = quantize if path.is_dir() else None
            if is_head:
                head = read_head(path, target, quantize) if named else _own_head(path, target, settings)
                return with_kv_format(head, draft.kv_format)
            contents = read_model(path, quantize, Overrides.of(settings))
            _check_vocabulary(contents.tokenizer, tokenizer)
            weights = _with_vocab_size(contents.weights, target.spec.vocab_size)
            return with_kv_format(weights, draft.kv_format, settings.cache.swa_full)
    except StartupError as error:
        log.warning("going on without the drafter: %s", error)
        return None


def _own_head(path: Path, target: ModelWeights, settings: DeviceSettings) -> ModelWeights:
    """Reads the head in the model's own files, or else the one that its repository has in a separate file."""
    try:
        return read_head(path, target, settings.source.quantize)
    except NoHeadError as absence:
        try:
            separate = locate_head(path, settings)
        except StartupError as error:
            raise StartupError(f"{absence}, and no separate one was found: {error}") from error
        if not separate:
            raise
    return read_head(separate, target, None)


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
        matrix = matrices[name]
        matrices[name] = Weight(matrix.type, size, matrix.columns, partial(_resized, matrix.read, size))
    if "output.bias" in vectors:
        vectors["output.bias"] = _resized(vectors["output.bias"].copy, size)
    return ModelWeights(replace(weights.spec, vocab_size=size), matrices, vectors)


def _resized(read: Callable[[], NDArray], size: int) -> NDArray:
    """In every weight type, a row of zero bytes is a row of zeros."""
    rows = read()
    return np.concatenate([rows[:size], np.zeros((max(0, size - len(rows)), *rows.shape[1:]), rows.dtype)])
