"""Holds all that is read from a model's own files."""

from dataclasses import dataclass
from typing import Any

from warmslot.models.spec import ModelWeights
from warmslot.requests import Pooling
from warmslot.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Contents:
    weights: ModelWeights
    tokenizer: Tokenizer
    template_source: str | None
    sampling_defaults: dict[str, Any]
    pooling: Pooling | None
