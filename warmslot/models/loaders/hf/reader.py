"""Reads what a folder in Hugging Face's layout holds beside the weights: tokenizer, template and defaults."""

from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from warmslot.errors import StartupError
from warmslot.models.loaders.contents import Contents
from warmslot.models.loaders.files import read_json, read_optional_json, read_text, typed
from warmslot.models.loaders.hf.config import CONFIG_FILE, HfConfig
from warmslot.models.loaders.hf.modules import POOLING_FILE, dense_files, folder_pooling
from warmslot.models.loaders.hf.quantised.config import QUANTISER_FILES
from warmslot.models.loaders.hf.safetensors_files import SHARD_INDEX
from warmslot.models.loaders.hf.tokenizer import TEKKEN_FILE, folder_tokenizer, vocabulary_file
from warmslot.models.loaders.sampling_defaults import sampling_defaults
from warmslot.models.loaders.tensors import Tensor
from warmslot.models.quant import Scheme
from warmslot.models.spec import ModelWeights
from warmslot.text.tokenizer import SpecialTokens
from warmslot.text.tokenizer_tekken import TekkenHead

_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_GENERATION_CONFIG = "generation_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")  # the vision encoder's loader reads these

_SMALL_FILES = (
    CONFIG_FILE,
    _GENERATION_CONFIG,
    _TOKENIZER_CONFIG,
    _SPECIAL_TOKENS,
    _TEMPLATE_FILE,
    SHARD_INDEX,
    POOLING_FILE,
    _PROCESSOR_TEMPLATE,
    *_IMAGE_FILES,
    *QUANTISER_FILES,
)


class _Token(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _TokenIds(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    suppress_tokens: list[int] | None = None


def small_files(present: Collection[str]) -> list[str]:
    """Lists all the files that would be read, besides the weights, from a folder that has these."""
    return [*_SMALL_FILES, vocabulary_file(present.__contains__), *dense_files(present)]


def folder_contents(folder: Path, config: HfConfig, weights: ModelWeights) -> Contents:
    generation = read_optional_json(folder / _GENERATION_CONFIG)
    text_settings = read_optional_json(folder / _SPECIAL_TOKENS) | read_optional_json(folder / _TOKENIZER_CONFIG)
    text, ids = typed(text_settings, _TokenizerConfig, _TOKENIZER_CONFIG), typed(config.values, _TokenIds, CONFIG_FILE)
    more_ids = typed(generation | {"bos_token_id": None}, _TokenIds, _GENERATION_CONFIG)
    end_ids = [*_as_list(ids.eos_token_id), *_as_list(more_ids.eos_token_id)]
    bos, eos = (each.content if isinstance(each, _Token) else each for each in (text.bos_token, text.eos_token))
    stated = SpecialTokens(
        ids.bos_token_id,
        None,
        bool(text.add_bos_token),
        bool(text.add_eos_token),
        end_ids,
        suppressed=more_ids.suppress_tokens or (),
    )
    vocabulary = folder / vocabulary_file(lambda name: (folder / name).exists())
    tokenizer = folder_tokenizer(vocabulary, weights.spec.vocab_size, bos, eos, stated, config.overrides)
    defaults = sampling_defaults(generation, _GENERATION_CONFIG)
    if not (template := _template_source(folder, text)) and vocabulary.name == TEKKEN_FILE:
        template = read_json(vocabulary, TekkenHead).template
    return Contents(weights, tokenizer, template, defaults, folder_pooling(folder))


def without_tied_output(folder: Path, config: HfConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops an output matrix that only repeats the embeddings, and refuses a model that needs one and has none.

    An embedding model or a reranker is saved without one.
    """
    is_tied = config.flag("tie_word_embeddings") or folder_pooling(folder) or "cls.output.weight" in tensors
    embedding, output = tensors.get("token_embd.weight"), tensors.get("output.weight")
    if embedding and not output and not is_tied:
        raise StartupError("tensor lm_head.weight is missing, and tie_word_embeddings is not set")
    is_copy = is_tied and embedding and output and _is_copy(output, embedding)
    return {name: tensor for name, tensor in tensors.items() if not (is_copy and tensor is output)}


def _is_copy(a: Tensor, b: Tensor) -> bool:
    """Some tied models store the matrix twice, and some fine-tunes untie it without saying so.

    Training an output matrix changes all of its rows, so the first few tell.
    """
    if a.shape != b.shape or len(a.shape) != 2 or isinstance(a.type, Scheme) or isinstance(b.type, Scheme):
        return False
    rows = min(a.shape[0], 16)
    return np.array_equal(a.read_rows(0, rows), b.read_rows(0, rows))


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _template_source(folder: Path, text: _TokenizerConfig) -> str | None:
    if (folder / _TEMPLATE_FILE).exists():
        return read_text(folder / _TEMPLATE_FILE)
    if text.chat_template is None:
        text = typed(read_optional_json(folder / _PROCESSOR_TEMPLATE), _TokenizerConfig, _PROCESSOR_TEMPLATE)
    if isinstance(text.chat_template, list):
        return next((named.template for named in text.chat_template if named.name == "default"), None)
    return text.chat_template
