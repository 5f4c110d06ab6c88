"""Reads the modules that sentence-transformers puts after a model: its pooling, and dense layers."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from warmslot.errors import StartupError
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.files import read_json, read_optional_json
from warmslot.models.loaders.hf.safetensors_files import SINGLE_FILE, require_plain, tensors_in
from warmslot.models.loaders.tensors import Tensor
from warmslot.requests import Pooling

POOLING_FILE = "1_Pooling/config.json"

_DENSE_FILE = re.compile(rf"\d_Dense/(config\.json|{SINGLE_FILE})")
_ACTIVATIONS: dict[str, Literal["", "tanh"]] = {"Identity": "", "Tanh": "tanh"}
_POOLING_MODES: dict[Pooling, tuple[str, str]] = {  # each mode's name, and the name of its switch in older files
    "mean": ("mean", "mean_tokens"),
    "cls": ("cls", "cls_token"),
    "last": ("lasttoken", "lasttoken"),
}


def dense_files(present: Collection[str]) -> list[str]:
    return sorted(filter(_DENSE_FILE.fullmatch, present))


def folder_pooling(folder: Path) -> Pooling | None:
    config = read_optional_json(folder / POOLING_FILE)
    for pooling, (mode, switch) in _POOLING_MODES.items():
        if config.get("pooling_mode") == mode or config.get(f"pooling_mode_{switch}"):
            return pooling
    return None


def dense_modules(folder: Path) -> list[tuple[Tensor, Tensor | None, Literal["", "tanh", "sigmoid"]]]:
    """Returns the weight, the bias and the activation of each dense layer, in order."""
    layers: list[tuple[Tensor, Tensor | None, Literal["", "tanh", "sigmoid"]]] = []
    for module in sorted(folder.glob("[0-9]_Dense")):
        config = Fields(read_json(module / "config.json", dict[str, Any]), f"{module.name}/config.json")
        activation = config.text("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS or config.flag("use_residual"):
            raise StartupError(f"{module.name} is not supported: only a plain layer with Identity or Tanh is")
        stored = require_plain(tensors_in(module / SINGLE_FILE)) if (module / SINGLE_FILE).exists() else ()
        if "linear.weight" not in (tensors := {tensor.name: tensor for tensor in stored}):
            raise StartupError(f"{module.name} has no {SINGLE_FILE} with a linear.weight")
        layers.append((tensors["linear.weight"], tensors.get("linear.bias"), _ACTIVATIONS[activation]))
    return layers
