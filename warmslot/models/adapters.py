"""Reads LoRA adapters from GGUF files and PEFT folders, and fits them to a model."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from warmslot.errors import StartupError
from warmslot.kernels.low_rank import MAX_ADAPTERS
from warmslot.kernels.ops import Matmul
from warmslot.models.architecture import block_of, build_ops, expected_tensors
from warmslot.models.families import families
from warmslot.models.loaders.fields import Fields
from warmslot.models.loaders.files import read_json
from warmslot.models.loaders.gguf.header import read_header
from warmslot.models.loaders.hf.safetensors_files import require_plain, tensors_in
from warmslot.models.loaders.hf.tensors import with_gguf_names
from warmslot.models.loaders.table import TensorTable
from warmslot.models.loaders.tensors import Tensor
from warmslot.models.spec import Adapter, LinearAttentionSpec, LowRankChange, ModelSpec, ModelWeights

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_GGUF_NAME = re.compile(r"(?P<module>.+)\.weight\.lora_(?P<half>[ab])")
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.default)?\.weight")
_OTHER_METHODS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "use_bdlora")
_RESIDUAL_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")  # these change the model's own weights too
_LARGEST_F16 = float(np.finfo(np.float16).max)


class _Pair(NamedTuple):
    down: Tensor  # (rank, columns)
    up: Tensor  # (rows, rank)
    factor: float


def with_adapter(weights: ModelWeights, path: Path) -> ModelWeights:
    """Adds an adapter. It reads all of it once, to hash and check it."""
    if len(weights.adapters) == MAX_ADAPTERS:
        raise StartupError(f"a model takes at most {MAX_ADAPTERS} adapters")
    if not path.exists():
        raise StartupError("no such file or folder")
    is_gguf = path.is_file() and path.name not in (PEFT_CONFIG, PEFT_WEIGHTS)
    spec, expected = weights.spec, expected_tensors(weights.spec)
    changes: dict[str, LowRankChange] = {}
    digest = xxh3_128()
    for stored, pair in (_gguf_pairs(path, spec) if is_gguf else _peft_pairs(path)).items():
        for name, up in _arranged(spec, stored, pair.up, is_gguf).items():
            if name not in expected or not expected[name].is_matrix:
                raise StartupError(f"it changes {stored}, which is no matrix of this {spec.architecture} model")
            if len(expected[name].shape) > 2:
                raise StartupError(f"it changes {stored}, and a matrix for each head or expert takes no adapter")
            if (shape := (up.shape[0], pair.down.shape[1])) != expected[name].shape:
                raise StartupError(f"it is for another model: its {stored} is {shape}, and not {expected[name].shape}")
            _require_same_head_order(spec, name, is_gguf)
            changes[name] = LowRankChange(pair.down.shape[0], partial(_read, pair._replace(up=up)))
    for name, change in sorted(changes.items()):
        for part in name.encode(), *(half.tobytes() for half in change.read()):
            digest.update(part)
    weights = replace(weights, adapters=(*weights.adapters, Adapter(digest.digest(), changes, _size(changes, weights))))
    applied = {part.read for op in build_ops(weights) if isinstance(op, Matmul) for part in op.adapters}
    if unused := sorted(name for name, change in changes.items() if change.read not in applied):
        raise StartupError(f"adapters of embeddings are not supported, and it changes {unused[0]}")
    return weights


def _size(changes: dict[str, LowRankChange], weights: ModelWeights) -> int:
    expected = expected_tensors(weights.spec)
    return sum(2 * change.rank * sum(expected[name].shape) for name, change in changes.items())


def _gguf_pairs(path: Path, spec: ModelSpec) -> dict[str, _Pair]:
    header = read_header(path)
    general = Fields(header.metadata, "the metadata")
    if (general.text("general.type", "model"), general.text("adapter.type", "")) != ("adapter", "lora"):
        raise StartupError("it holds no LoRA adapter")
    if (architecture := general.text("general.architecture")) != spec.architecture:
        raise StartupError(f"it is for a {architecture} model, and this is a {spec.architecture} model")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise StartupError("activated LoRA adapters are not supported")
    alpha = general.number("adapter.lora.alpha", 0)
    halves = _paired(list(header.tensors.values()), _GGUF_NAME)
    return {name: _Pair(down, up, alpha / down.shape[0] if alpha else 1) for name, (down, up) in halves.items()}


def _peft_pairs(path: Path) -> dict[str, _Pair]:
    folder = path if path.is_dir() else path.parent
    if missing := [name for name in (PEFT_CONFIG, PEFT_WEIGHTS) if not (folder / name).exists()]:
        raise StartupError(f"the folder has no {missing[0]}")
    config = Fields(read_json(folder / PEFT_CONFIG, dict[str, Any]), PEFT_CONFIG)
    if (kind := config.text("peft_type", "LORA")) != "LORA":
        raise StartupError(f"adapters of the type {kind} are not supported (supported: LORA)")
    if others := [key for key in _OTHER_METHODS if config.values.get(key)]:
        raise StartupError(f"adapters with {others[0]} are not supported")
    if (start := str(config.values.get("init_lora_weights"))).startswith(_RESIDUAL_STARTS):
        raise StartupError(f"an adapter that was started with {start} must first be converted to a plain LoRA")
    alphas, pairs = Fields(config.section("alpha_pattern"), f"{PEFT_CONFIG}, alpha_pattern"), {}
    for module, (down, up) in _paired(list(require_plain(tensors_in(folder / PEFT_WEIGHTS))), _PEFT_NAME).items():
        own = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        alpha, rank = config.number("lora_alpha", 8) if own is None else alphas.number(own), down.shape[0]
        pairs[module] = _Pair(down, up, alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank))
    return pairs


def _paired(tensors: list[Tensor], pattern: re.Pattern[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the down and the up matrix of each module."""
    halves = {}
    for tensor in tensors:
        if not (match := pattern.fullmatch(tensor.name)) or len(tensor.shape) != 2 or ".experts." in tensor.name:
            raise StartupError(
                f"tensor {tensor.name} is not supported: an adapter may hold only low-rank changes of plain matrices, "
                "and none of embeddings or experts"
            )
        halves[match["module"], match["half"].lower()] = tensor
    pairs = {}
    for module, _ in halves:
        down, up = halves.get((module, "a")), halves.get((module, "b"))
        if not down or not up or not 0 < down.shape[0] == up.shape[1]:
            raise StartupError(f"its two matrices for {module} are not both there, with one rank")
        pairs[module] = down, up
    if not pairs:
        raise StartupError("it holds no tensors")
    return pairs


def _arranged(spec: ModelSpec, module: str, up: Tensor, is_gguf: bool) -> dict[str, Tensor]:
    """Renames, splits and reorders an up matrix as the family does the matrix that it changes."""
    family, name = families()[spec.architecture], f"{module}.weight"
    named = {name: up} if is_gguf else with_gguf_names([replace(up, name=name)], family.hf_names, family.plain_hf_name)
    (family.arrange_gguf if is_gguf else family.arrange_hf)(spec, table := TensorTable(named, up.shape[1]))
    return table.tensors


def _require_same_head_order(spec: ModelSpec, name: str, is_gguf: bool) -> None:
    mixer = spec.blocks[block].mixer if (block := block_of(name)) is not None and ".ffn_" not in name else None
    if not isinstance(mixer, LinearAttentionSpec) or mixer.value_heads == mixer.key_heads:
        return
    if mixer.is_tiled != (is_gguf and families()[spec.architecture].is_tiled_in_gguf):
        raise StartupError(
            "GGUF and safetensors order this model's linear attention heads differently, so the adapter and the "
            "model must both be GGUF files or both be folders"
        )


def _read(pair: _Pair) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    down, up = pair.down.read_floats(), pair.up.read_floats() * np.float32(pair.factor)
    if not all(np.abs(half).max() <= _LARGEST_F16 for half in (down, up)):
        raise StartupError(f"tensor {pair.down.name} or its partner has a value that is no number, or is too large")
    return down, up
