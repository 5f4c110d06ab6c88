"""Reading Qwen3.5's multi-token prediction head, as a model of one block."""

import re
from pathlib import Path

from warmslot.errors import StartupError
from warmslot.kernels.weights import WeightType
from warmslot.models.architecture import completed_head, head_config
from warmslot.models.assembly import assemble, log_widening
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.loaders.gguf.reader import as_expected
from warmslot.models.loaders.hf.safetensors_files import find_tensors
from warmslot.models.loaders.hf.tensors import as_in_gguf
from warmslot.models.loaders.tensors import Tensor
from warmslot.models.shapes import ARCHITECTURES
from warmslot.models.spec import ModelSpec, ModelWeights

_NOT_OF_FIRST_HEAD = re.compile(r"(?!(?:model\.)?mtp\.).*|.*mtp\.layers\.[1-9].*")
_OUTSIDE_THE_BLOCK = {
    "nextn.embed_tokens.weight": "token_embd.weight",
    "nextn.shared_head_norm.weight": "output_norm.weight",
    "nextn.shared_head_head.weight": "output.weight",
}


def read_head(path: Path, model: ModelWeights, quantize: WeightType | None) -> ModelWeights:
    """From the model's own file or folder, or from one that holds only its head."""
    if not ARCHITECTURES[model.spec.architecture].hybrid:
        raise StartupError(f"only Qwen3.5 and its successors have one, and this is a {model.spec.architecture} model")
    config = head_config(model.spec)
    if path.is_dir():
        tensors = as_in_gguf(config, find_tensors(path, _NOT_OF_FIRST_HEAD))
    else:
        tensors = _gguf_tensors(path, config, f"blk.{model.spec.layers}.")
    if not tensors:
        raise StartupError(f"{path.name} holds none")
    log_widening(head := assemble(config, tensors, quantize))
    return completed_head(head, model)


def _gguf_tensors(path: Path, config: ModelSpec, block: str) -> dict[str, Tensor]:
    stored = read_joined_header(path).tensors
    own = {name.removeprefix(block): tensor for name, tensor in stored.items() if name.startswith(block)}
    return as_expected(config, {_OUTSIDE_THE_BLOCK.get(name, f"blk.0.{name}"): tensor for name, tensor in own.items()})
