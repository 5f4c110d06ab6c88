"""How a model's own files say that its embeddings are pooled."""

from pathlib import Path

from warmslot.models.loaders.files import read_optional_json
from warmslot.requests import Pooling

POOLING_FILE = "1_Pooling/config.json"  # of sentence-transformers

_GGUF_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}  # 0 is also what a model without pooling has
_MODES: dict[str, Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_SWITCHES = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


def gguf_pooling(pooling_type: object) -> Pooling | None:
    return _GGUF_TYPES.get(pooling_type) if isinstance(pooling_type, int) else None


def folder_pooling(folder: Path) -> Pooling | None:
    config = read_optional_json(folder / POOLING_FILE)
    for mode, pooling in _MODES.items():
        if config.get("pooling_mode") == mode or config.get(f"pooling_mode_{_SWITCHES[mode]}"):
            return pooling
    return None
