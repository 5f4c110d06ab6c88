"""Holds all that is read from a model's own files."""

from typing import Any, NamedTuple

from warmslot.models.spec import ModelWeights
from warmslot.requests import Pooling
from warmslot.text.tokenizer import Tokenizer


class Contents(NamedTuple):
    weights: ModelWeights
    tokenizer: Tokenizer
    template_source: str | None
    sampling_defaults: dict[str, Any]
    pooling: Pooling | None
    rerank_prompt: str = ""  # as `Family.rerank_prompt`
