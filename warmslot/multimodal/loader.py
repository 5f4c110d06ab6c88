"""Reads a vision encoder's hyperparameters and tensors from a Hugging Face folder or a projector's GGUF file."""

from pathlib import Path
from typing import Any

from warmslot.errors import StartupError
from warmslot.models.loaders.files import read_optional_json
from warmslot.models.loaders.gguf.header import GgufHeader, read_header
from warmslot.models.loaders.hf.safetensors_files import FLOAT_DTYPES, find_tensors
from warmslot.multimodal.encoder_family import EncoderSpec
from warmslot.multimodal.encoders import encoder_families


def has_encoder(folder: Path) -> bool:
    return isinstance(read_optional_json(folder / "config.json").get("vision_config"), dict)


def read_folder(folder: Path) -> EncoderSpec:
    config = read_optional_json(folder / "config.json")
    families = {model_type: family for family in encoder_families().values() for model_type in family.model_types}
    if not (family := families.get(str(config.get("model_type")))):
        raise StartupError(f"that of {config.get('model_type')!r} is not supported (supported: {', '.join(families)})")
    tower, layout = family.from_hf(config, _preprocessor_config(folder) or family.default_preprocessor(config))
    stored = find_tensors(folder, family.hf_tensors)
    if codes := next((tensor for tensor in stored if tensor.dtype not in FLOAT_DTYPES), None):
        raise StartupError(f"a quantised encoder is not supported, and {codes.name} is {codes.dtype}; use --mmproj")
    tensors = family.arrange_hf(tower, {tensor.name: tensor for tensor in stored})
    return EncoderSpec(tower, layout, tensors)


def _preprocessor_config(folder: Path) -> dict[str, Any]:
    nested = read_optional_json(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_optional_json(folder / "preprocessor_config.json")


def read_projector(path: Path) -> EncoderSpec:
    return describe_projector(read_header(path))


def describe_projector(header: GgufHeader) -> EncoderSpec:
    if (architecture := header.metadata.get("general.architecture")) != "clip":
        raise StartupError(f"it holds no projector: its architecture is {architecture!r}")
    kind = header.metadata.get("clip.projector_type") or header.metadata.get("clip.vision.projector_type")
    if not (family := encoder_families().get(str(kind))):
        supported = ", ".join(encoder_families())
        raise StartupError(f"projectors of the type {kind!r} are not supported (supported: {supported})")
    activation = {"use_gelu": header.metadata.get("clip.use_gelu", False)}
    return family.from_gguf(activation | header.section("clip.vision."), dict(header.tensors))
