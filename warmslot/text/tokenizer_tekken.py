"""Builds an encoder from tekken.json, which some of Mistral's repositories have in place of tokenizer.json."""

import msgspec
import tokenizers
from tokenizers import processors
from tokenizers.models import BPE

from warmslot.errors import StartupError
from warmslot.text.pre_tokenizers import PreTokenizer
from warmslot.text.tokenizer import byte_level_spelling

_UNLISTED_CONTROL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
"""The first tokens of the older files, which do not list them."""


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Token(msgspec.Struct):
    token_bytes: bytes


class _ControlToken(msgspec.Struct):
    rank: int
    token_str: str


class TekkenHead(msgspec.Struct):
    config: _Config

    @property
    def template(self) -> str:
        """Names a built-in chat template, since these repositories have none."""
        return "mistral-v3-tekken" if self.config.version == "v3" else "mistral-v7-tekken"


class Tekken(TekkenHead):
    vocab: list[_Token]  # in the order of their ranks; a model uses only the first ones
    special_tokens: list[_ControlToken] | None = None


def tekken_encoder(tekken: Tekken) -> tokenizers.Tokenizer:
    """The control tokens come first. Each cut of another token is a merge, ranked as that token is."""
    config, listed = tekken.config, {each.rank: each.token_str for each in tekken.special_tokens or ()}
    count, named = config.default_num_special_tokens, listed or dict(enumerate(_UNLISTED_CONTROL.split()))
    if not 0 < count < config.default_vocab_size <= count + len(tekken.vocab) or count > 2**16:
        raise StartupError("tekken.json: its sizes do not agree with its vocabulary")
    control = [named.get(token, f"<SPECIAL_{token}>") for token in range(count)]
    texts = (byte_level_spelling(each.token_bytes) for each in tekken.vocab[: config.default_vocab_size - count])
    ids = {text: token for token, text in enumerate(texts, count)}
    cuts = ([(text[:cut], text[cut:]) for cut in range(1, len(text))] for text in ids)
    merges = [pair for pairs in cuts for pair in pairs if pair[0] in ids and pair[1] in ids]
    try:
        encoder = tokenizers.Tokenizer(BPE(ids | {text: token for token, text in enumerate(control)}, merges))
        PreTokenizer((config.pattern,), whole_words=True).install(encoder)
        encoder.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", control.index("<s>"))])
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"tekken.json: {error}") from error
    encoder.add_special_tokens(control)
    return encoder
