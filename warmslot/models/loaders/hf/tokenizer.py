"""Builds a folder's tokenizer from its vocabulary, the special tokens of its other files, and --override-kv."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec

from warmslot.errors import StartupError
from warmslot.models.loaders.files import read_json, read_text, typed
from warmslot.models.overrides import TOKENIZER_KEYS, Overrides
from warmslot.text.pre_tokenizers import pre_tokenizer_named
from warmslot.text.tokenizer import SpecialTokens, Tokenizer, VocabType
from warmslot.text.tokenizer_json import parse_tokenizer_json, wrapping_ids
from warmslot.text.tokenizer_tekken import Tekken, tekken_encoder

TOKENIZER_FILE = "tokenizer.json"
TEKKEN_FILE = "tekken.json"


def vocabulary_file(has_file: Callable[[str], bool]) -> str:
    return TEKKEN_FILE if has_file(TEKKEN_FILE) and not has_file(TOKENIZER_FILE) else TOKENIZER_FILE


class TokenizerOverrides(msgspec.Struct):
    """The keys under tokenizer.ggml that apply to a folder too."""

    pre: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None


def tokenizer_overrides(overrides: Overrides) -> TokenizerOverrides:
    return typed(overrides.metadata(TOKENIZER_KEYS), TokenizerOverrides, "metadata under tokenizer.ggml")


def folder_tokenizer(
    path: Path, size: int, bos: str | None, eos: str | None, stated: SpecialTokens, overrides: Overrides
) -> Tokenizer:
    """The spellings `bos` and `eos` count first, then the file's post-processor, and then the ids in `stated`."""
    if path.name == TEKKEN_FILE:
        encoder, vocab_type = tekken_encoder(read_json(path, Tekken)), VocabType.BYTE_LEVEL
    else:
        encoder, vocab_type = parse_tokenizer_json(read_text(path), size)
    prefix, suffix = wrapping_ids(encoder)  # as in transformers, these override add_bos_token and add_eos_token

    def token_id(spelling: str | None, *fallbacks: int | None) -> int | None:
        named = encoder.token_to_id(spelling) if spelling else None
        return next((found for found in (named, *fallbacks) if found is not None), None)

    bos_id, eos_id = token_id(bos, *prefix, stated.bos_id), token_id(eos, *suffix[-1:], *stated.end_ids)
    special = replace(stated, bos_id=bos_id, eos_id=eos_id, prefix=prefix, suffix=suffix)
    if (given := tokenizer_overrides(overrides)).pre is not None:
        if vocab_type != VocabType.BYTE_LEVEL or not (pre := pre_tokenizer_named(given.pre)).is_byte_level:
            raise StartupError(f"in {path.name}, only one byte-level pre-tokenizer can take the place of another")
        pre.install(encoder)
    return Tokenizer(encoder, vocab_type, size, _overridden(special, given))


def _overridden(own: SpecialTokens, given: TokenizerOverrides) -> SpecialTokens:
    special = replace(own, end_ids=[*own.end_ids, given.eot_token_id, given.eom_token_id])
    if given.bos_token_id is not None:
        special = replace(special, bos_id=given.bos_token_id, add_bos=own.add_bos or bool(own.prefix), prefix=())
    if given.eos_token_id is not None:
        ends, add_eos = [token for token in own.end_ids if token != own.eos_id], own.add_eos or bool(own.suffix)
        ends += [given.eot_token_id, given.eom_token_id]
        special = replace(special, eos_id=given.eos_token_id, add_eos=add_eos, suffix=(), end_ids=ends)
    if given.add_bos_token is not None:
        special = replace(special, add_bos=given.add_bos_token, prefix=special.prefix if given.add_bos_token else ())
    if given.add_eos_token is not None:
        special = replace(special, add_eos=given.add_eos_token, suffix=special.suffix if given.add_eos_token else ())
    return special
