"""Reading a model from a folder in Hugging Face's layout."""

from pathlib import Path

import msgspec
import numpy as np

from warmslot.errors import StartupError
from warmslot.kernels.weights import WeightType
from warmslot.models.assembly import assemble
from warmslot.models.loaders.contents import Contents
from warmslot.models.loaders.files import read_optional_json, read_text, typed
from warmslot.models.loaders.hf.config import CONFIG_FILE, FolderConfig, model_config, read_config
from warmslot.models.loaders.hf.safetensors_files import SHARD_INDEX, find_tensors
from warmslot.models.loaders.hf.tensors import UNUSED, as_in_gguf
from warmslot.models.loaders.tensors import StoredTensor, Tensor
from warmslot.models.pooling import POOLING_FILE, folder_pooling
from warmslot.models.sampling_defaults import sampling_defaults
from warmslot.models.shapes import check_sizes
from warmslot.models.spec import ModelSpec
from warmslot.text.tokenizer import SpecialTokens, Tokenizer
from warmslot.text.tokenizer_json import parse_tokenizer_json, wrapping_ids

TOKENIZER_FILE = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_GENERATION_CONFIG = "generation_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")  # read with a vision encoder

SMALL_FILES = (
    CONFIG_FILE,
    _GENERATION_CONFIG,
    _TOKENIZER_CONFIG,
    _SPECIAL_TOKENS,
    _TEMPLATE_FILE,
    TOKENIZER_FILE,
    SHARD_INDEX,
    POOLING_FILE,
    _PROCESSOR_TEMPLATE,
    *_IMAGE_FILES,
)
"""All that is read from a folder besides the weights."""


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


class _GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def read_folder(folder: Path, quantize: WeightType | None, stored: list[StoredTensor] | None = None) -> Contents:
    """`stored` takes the place of the tensors in the folder's files."""
    config, pooling = read_config(folder), folder_pooling(folder)
    may_lack_output = config.tie_word_embeddings or pooling is not None  # an embedding model is saved without one
    sizes = model_config(config)
    weights = assemble(sizes, _tensors(folder, stored, sizes, may_lack_output), quantize)
    generation = read_optional_json(folder / _GENERATION_CONFIG)
    text_settings = read_optional_json(folder / _SPECIAL_TOKENS) | read_optional_json(folder / _TOKENIZER_CONFIG)
    text_config = typed(text_settings, _TokenizerConfig, _TOKENIZER_CONFIG)
    return Contents(
        weights,
        _tokenizer(folder, text_config, config, typed(generation, _GenerationConfig, _GENERATION_CONFIG)),
        _template_source(folder, text_config),
        sampling_defaults(generation, _GENERATION_CONFIG),
        pooling,
    )


def _tensors(folder: Path, stored: list[StoredTensor] | None, config: ModelSpec, tied: bool) -> dict[str, Tensor]:
    check_sizes(config)
    used = find_tensors(folder, UNUSED) if stored is None else [t for t in stored if not UNUSED.fullmatch(t.name)]
    tensors = as_in_gguf(config, used)
    embedding, output = tensors.get("token_embd.weight"), tensors.get("output.weight")
    if embedding and not output and not tied:
        raise StartupError("tensor lm_head.weight is missing, and tie_word_embeddings is not set")
    if tied and embedding and output and _is_copy(output, embedding):
        del tensors["output.weight"]
    return tensors


def _is_copy(a: Tensor, b: Tensor) -> bool:
    """Some tied models store the matrix twice, and some fine-tunes untie it without saying so.

    Training an output matrix changes all of its rows, so the first few tell.
    """
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    rows = min(a.shape[0], 16)
    return np.array_equal(a.read_rows(0, rows), b.read_rows(0, rows))


def _tokenizer(folder: Path, text: _TokenizerConfig, config: FolderConfig, generation: _GenerationConfig) -> Tokenizer:
    encoder, vocab_type = parse_tokenizer_json(read_text(folder / TOKENIZER_FILE))
    prefix, suffix = wrapping_ids(encoder)  # as in transformers, they beat add_bos_token and add_eos_token

    def token_id(token: str | _Token | None, *fallbacks: int | None) -> int | None:
        named = encoder.token_to_id(token.content if isinstance(token, _Token) else token) if token else None
        return next((found for found in (named, *fallbacks) if found is not None), None)

    end_ids = [*_as_list(config.eos_token_id), *_as_list(generation.eos_token_id)]
    special = SpecialTokens(
        bos_id=token_id(text.bos_token, *prefix, config.bos_token_id),
        eos_id=token_id(text.eos_token, *suffix[-1:], *end_ids),
        add_bos=bool(text.add_bos_token),
        add_eos=bool(text.add_eos_token),
        end_ids=end_ids,
        prefix=prefix,
        suffix=suffix,
    )
    return Tokenizer(encoder, vocab_type, config.vocab_size, special)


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
