"""Reads a model from its files. This is where a file format's loader and a model's family meet."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmslot.errors import OnlyDraftsError, StartupError
from warmslot.kernels.layouts import WeightType
from warmslot.models.assembly import assemble, check_spec, log_widening
from warmslot.models.drafter_graphs import completed_head, head_spec
from warmslot.models.families import families
from warmslot.models.family import Family
from warmslot.models.loaders.contents import Contents
from warmslot.models.loaders.files import read_json
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.loaders.gguf.reader import GgufModel, head_tensors
from warmslot.models.loaders.hf.config import CONFIG_FILE, HfConfig
from warmslot.models.loaders.hf.modules import dense_modules
from warmslot.models.loaders.hf.quantised.config import read_quantisation
from warmslot.models.loaders.hf.quantised.joining import with_joined_matrices
from warmslot.models.loaders.hf.reader import folder_contents, without_tied_output
from warmslot.models.loaders.hf.safetensors_files import find_tensors
from warmslot.models.loaders.hf.shards import split_off_tables
from warmslot.models.loaders.hf.tensors import unused_names, with_gguf_names
from warmslot.models.loaders.table import TensorTable
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.ollama import explaining_ollama, refuse_ollama_layout
from warmslot.models.overrides import NO_OVERRIDES, TOKENIZER_KEYS, Overrides
from warmslot.models.pooling_heads import chained, with_yes_or_no
from warmslot.models.spec import ModelSpec, ModelWeights

_OF_FIRST_HEAD = r"(?:model\.)?mtp\.(?!layers\.[1-9])"


class NoHeadError(StartupError):
    """A model's files hold no MTP head, although its family has one."""


def read_model(path: Path, quantize: WeightType | None, overrides: Overrides = NO_OVERRIDES) -> Contents:
    if path.is_dir():
        contents = read_folder(path, quantize, overrides=overrides)
    else:
        with explaining_ollama(path):
            contents = read_gguf(read_joined_header(path), quantize, overrides)
    for key, token in overrides.metadata(TOKENIZER_KEYS).items():
        if key.endswith("_token_id") and not (type(token) is int and 0 <= token < contents.tokenizer.size):
            raise StartupError(f"{TOKENIZER_KEYS}{key} must be an int from 0 to {contents.tokenizer.size - 1}")
    log_widening(contents.weights)
    return _with_reranking(contents)


def _with_reranking(contents: Contents) -> Contents:
    """A classifier makes a model a reranker. A decoder without one can be asked for a yes or a no instead."""
    weights = contents.weights
    prompt = contents.rerank_prompt or families()[weights.spec.architecture].rerank_prompt
    if weights.heads.classifier and (weights.spec.encoder or prompt):
        return contents._replace(pooling="rank", rerank_prompt=prompt)
    answers = [contents.tokenizer.encode(answer, add_special=False) for answer in ("yes", "no")] if prompt else []
    if list(map(len, answers)) == [1, 1]:
        return contents._replace(weights=with_yes_or_no(weights, answers[0][0], answers[1][0]), rerank_prompt=prompt)
    return contents._replace(weights=replace(weights, heads=weights.heads._replace(classifier=())))


def read_gguf(header: GgufHeader, quantize: WeightType | None, overrides: Overrides = NO_OVERRIDES) -> Contents:
    refuse_ollama_layout(header)
    _refuse_assistant(header.metadata.get("general.architecture"))
    file = GgufModel(header, families(), overrides)
    if holds_only_a_head(header):
        raise OnlyDraftsError("it holds only an MTP head, which drafts for a model: pass it with -md")
    check_spec(spec := families()[file.architecture].from_gguf(file.config))
    return file.contents(assemble(spec, arranged_gguf(spec, file.tensors()), quantize))


def assisted_family(kind: object) -> Family | None:
    """Returns the family that a GGUF architecture or a model_type drafts for, if it is that of an assistant."""
    return next((family for family in families().values() if kind in family.assistants), None)


def _refuse_assistant(kind: object) -> None:
    if family := assisted_family(kind):
        raise OnlyDraftsError(
            f"it holds an assistant, which drafts for a {family.architecture} model: pass it with -md"
        )


def holds_only_a_head(header: GgufHeader) -> bool:
    names = header.tensors
    return any("nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)


def read_folder(
    folder: Path,
    quantize: WeightType | None,
    stored: list[StoredTensor] | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> Contents:
    """`stored` takes the place of the tensors in the folder's files, which may not be downloaded yet."""
    config, spec = read_config(folder, overrides)
    unused = unused_names(families()[spec.architecture].hf_skipped)
    used = [t for t in (find_tensors(folder) if stored is None else stored) if not unused.fullmatch(t.name)]
    tensors = arranged_hf(spec, _joined(folder, spec, used))
    if (classifier := tensors.get("cls.output.weight")) and classifier.rows != 1:
        raise StartupError(f"it classifies texts by {classifier.rows} labels, and a reranker has one")
    weights = assemble(spec, tensors if spec.encoder else without_tied_output(folder, config, tensors), quantize)
    heads = weights.heads._replace(projection=chained(spec.hidden_size, dense_modules(folder)))
    return folder_contents(folder, config, replace(weights, heads=heads))


def read_config(folder: Path, overrides: Overrides = NO_OVERRIDES) -> tuple[HfConfig, ModelSpec]:
    """Reads only config.json, and refuses a model that cannot be served."""
    outer = read_json(folder / CONFIG_FILE, dict[str, Any])
    _refuse_assistant(outer.get("model_type"))
    by_type = {name: family for family in families().values() for name in family.hf_defaults}
    wrappers = {name: inner for family in families().values() for name, inner in family.hf_wrappers.items()}
    values = _text_values(outer, wrappers)
    if not isinstance(model_type := values.get("model_type"), str) or not (family := by_type.get(model_type)):
        supported = ", ".join(sorted(name for name in (*by_type, *wrappers) if not name.endswith("_text")))
        raise StartupError(f"the model_type {model_type!r} is not supported (supported: {supported})")
    read_quantisation(folder, family.hf_quant_methods, files={})
    renamed = {new: values[old] for old, new in family.hf_aliases.items() if old in values}
    config = HfConfig({**family.hf_defaults[model_type], **renamed, **values}, family.architecture, overrides)
    check_spec(spec := family.from_hf(config))
    return config, spec


def _text_values(values: dict[str, Any], wrappers: Mapping[str, str]) -> dict[str, Any]:
    """Returns the keys of the text model, which a vision model has under text_config, and those about its images."""
    if not (text_type := wrappers.get(str(values.get("model_type")))):
        return values
    if not isinstance(text := values.get("text_config"), dict):
        return values | {"model_type": text_type}
    tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
    return (
        {"model_type": text_type} | {key: values.get(key) for key in ("vision_config", "image_token_id")} | text | tied
    )


def read_head(path: Path, model: ModelWeights, quantize: WeightType | None) -> ModelWeights:
    """Reads the model's MTP head from the model's own file or folder, or from one that holds only the head."""
    if (own := families()[model.spec.architecture]).assistants:
        raise NoHeadError(f"{path.name} is not its assistant, which -md names")
    if not own.has_mtp_head:
        names = ", ".join(name for name, family in families().items() if family.has_mtp_head or family.assistants)
        raise StartupError(f"it is supported only in {names} models, and this is a {model.spec.architecture} model")
    spec = head_spec(model.spec)
    if path.is_dir():
        tensors = arranged_hf(spec, _joined(path, spec, find_tensors(path, _OF_FIRST_HEAD)))
    else:
        tensors = arranged_gguf(spec, head_tensors(read_joined_header(path), len(model.spec.layers)))
    if not tensors:
        raise NoHeadError(f"{path.name} holds none")
    log_widening(head := assemble(spec, tensors, quantize))
    return completed_head(head, model)


def _joined(folder: Path, spec: ModelSpec, stored: list[StoredTensor]) -> list[Tensor]:
    tables, others = split_off_tables(stored)
    return [*tables, *with_joined_matrices(folder, others, families()[spec.architecture].hf_quant_methods)]


def arranged_hf(spec: ModelSpec, stored: Iterable[Tensor]) -> dict[str, Tensor]:
    family = families()[spec.architecture]
    named = with_gguf_names(stored, family.hf_names, family.plain_hf_name)
    family.arrange_hf(spec, table := TensorTable(named, spec.hidden_size))
    return table.tensors


def arranged_gguf(spec: ModelSpec, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    families()[spec.architecture].arrange_gguf(spec, table := TensorTable(stored, spec.hidden_size))
    return table.tensors
