"""Checks that an encoder is whole and fits its text model."""

import dataclasses
import hashlib

from warmslot.errors import StartupError
from warmslot.models.loaders.hash_cache import tensor_hashes
from warmslot.models.quant import is_supported, unsupported
from warmslot.models.spec import ModelSpec
from warmslot.models.vision import VisionModel
from warmslot.multimodal.encoder_family import EncoderFamily, EncoderSpec, Shapes, required
from warmslot.multimodal.encoders import encoder_families
from warmslot.multimodal.ids import MAX_VOCAB_WITHOUT_OPENING
from warmslot.text.tokenizer import Tokenizer


def could_read_images(model: ModelSpec, tokenizer: Tokenizer) -> bool:
    """Says whether any supported encoder could fit the model."""
    return any(not _misfit(family, model, tokenizer) for family in encoder_families().values())


def assemble(spec: EncoderSpec, model: ModelSpec, tokenizer: Tokenizer) -> VisionModel:
    tower, layout, tensors = spec
    family = encoder_families()[tower.family]
    if misfit := _misfit(family, model, tokenizer):
        raise StartupError(misfit)
    if (width := family.out_width(tensors)) != model.hidden_size:
        raise StartupError(f"it is for a model of width {width}, and this one has {model.hidden_size}")
    if (count := len(tower.deepstack)) != model.deepstack_layers:
        raise StartupError(f"it has {count} DeepStack layers, and this model has {model.deepstack_layers}")
    check_encoder(spec)
    opening = tokenizer.encode(layout.opening, add_special=False)[0] if layout.opening else None
    pad = tokenizer.encode(layout.pad, add_special=False)[0]
    return VisionModel(tower, layout, tensors, opening, pad, _digest(spec))


def check_encoder(spec: EncoderSpec) -> None:
    """Makes the checks that need neither the text model nor the tensors' values."""
    tensors, shapes = spec.tensors, _shapes(spec)
    if unknown := tensors.keys() - shapes.keys():
        raise StartupError(f"it has the unknown tensor {min(unknown)}")
    for name, shape in shapes.items():
        tensor = required(tensors, name)
        tensor.require_shape(shape)
        if not is_supported(tensor.type):
            raise StartupError(f"tensor {tensor.name}: {unsupported(tensor.type.name)}")
        tensor.require_whole_blocks()


def _shapes(spec: EncoderSpec) -> Shapes:
    return encoder_families()[spec.tower.family].shapes(spec)


def _misfit(family: EncoderFamily, model: ModelSpec, tokenizer: Tokenizer) -> str | None:
    if model.architecture not in family.architectures:
        return f"its type, {family.projector}, does not fit a model of the architecture {model.architecture}"
    if not family.layout.opening and model.vocab_size > MAX_VOCAB_WITHOUT_OPENING:
        return f"its type, {family.projector}, needs a vocabulary of at most {MAX_VOCAB_WITHOUT_OPENING} tokens"
    for text in filter(None, (family.layout.opening, family.layout.pad)):
        if len(tokenizer.encode(text, add_special=False)) != 1:
            return f"its type, {family.projector}, needs the token {text}, which the model lacks"
    return None


def _digest(spec: EncoderSpec) -> bytes:
    """Hashes the tower and its weights. Stored pages depend on the exact text, so no field may be renamed."""
    fields = [each.name for each in dataclasses.fields(spec.tower) if getattr(spec.tower, each.name) != each.default]
    tower = ", ".join(f"{name}={getattr(spec.tower, name)!r}" for name in fields)
    stored = [spec.tensors[name] for name in _shapes(spec)]
    tensors = [(tensor.type.name, digest) for tensor, digest in zip(stored, tensor_hashes(stored), strict=True)]
    return hashlib.sha256(f"[Tower({tower}), {tensors!r}]".encode()).digest()
