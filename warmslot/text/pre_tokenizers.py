"""The table of pre-tokenizers, which cut text into the words that BPE merges within. A GGUF file stores only a name.

Each pattern matches what the one in the family's tokenizer.json does, in time that is linear in the text's length.
"""

from dataclasses import dataclass, replace
from typing import Literal

import tokenizers
from tokenizers import Regex, pre_tokenizers

from warmslot.errors import StartupError
from warmslot.text.tokenizer import SPACE_MARK

PrependScheme = Literal["never", "first", "always"]


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in turn; the text between two matches is a word too
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False
    is_byte_level: bool = True  # otherwise tokens are spelled as in SentencePiece, with its fallback on bytes

    def install(self, encoder: tokenizers.Tokenizer, prepend_scheme: PrependScheme = "never") -> None:
        """`prepend_scheme` says where a vocabulary that is not byte-level puts a space before a text."""
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        if self.is_byte_level:
            steps = [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        else:
            steps = [pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme, split=False), *splits]
        encoder.pre_tokenizer = pre_tokenizers.Sequence(steps)
        encoder.model.ignore_merges = self.whole_words


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_ANY_CONTRACTION = rf"(?i:{_CONTRACTION})"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOL = r"[^\s\p{L}\p{N}]"
_SYMBOLS_AND_BREAKS = rf" ?{_SYMBOL}+[\r\n]*"
_SPACES = r"\s+(?!\S)|\s+"
_BREAKS = r"\s*[\r\n]+"
_BLANKS = rf"{_BREAKS}|{_SPACES}"

_DIGIT, _DIGITS, _UP_TO_3_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_THOUSANDS = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"  # cuts 1234567 into 1, 234 and 567
_FIRST_DECIMALS = r"(?<!\d)\d{1,2}(?=(?:\d{3})*+(?!\d))"
_DECIMAL_THOUSANDS = rf"(?:{_FIRST_DECIMALS}|\d{{3}}|\D)(?:{_FIRST_DECIMALS}|\D)*"  # cuts only before three decimals

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN_AND_SYMBOLS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_PUNCTUATION = r"\p{P}$+<=>^~|"
_ASCII_SYMBOL = r"[!-/:-@\[-`{-~]"

_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?{_SYMBOL}+|{_SPACES}"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


def _llama3(
    digits: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS_AND_BREAKS, blanks: str = _BLANKS
) -> tuple[str]:
    """Returns Llama 3's pattern, of which many families have changed a part."""
    return (rf"{_ANY_CONTRACTION}|{_LEAD}{letters}|{digits}|{symbols}|{blanks}",)


def _cased(ending: str = f"{_ANY_CONTRACTION}?", upper: str = _UPPER, lower: str = _LOWER) -> str:
    """Matches a word that ends where a capital follows a small letter."""
    return rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _gpt4o(digits: str, ending: str = f"{_ANY_CONTRACTION}?") -> tuple[str]:
    return (rf"{_cased(ending)}|{digits}| ?{_SYMBOL}+[\r\n/]*|{_BLANKS}",)


def _deepseek3(symbols_and_breaks: str = rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BREAKS}") -> str:
    words = rf"{_ASCII_SYMBOL}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    return rf"{words}|{symbols_and_breaks}|{_SPACES}"


_DEEPSEEK_LLM = (
    r"[\r\n]",
    # It lists the letters that have a case, except for these ranges.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"(?<!\s)\s++$",
    _ASIAN_AND_SYMBOLS,
    _DIGITS,
)
_AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\ud7ff"
    r"\ue000-\ufaff\uff65-\uff9f]+"
)
_YOUTU_SCRIPTS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\u2014\u2018\u2019\u201c\u201d\u2026\u3001-\u303f\ufe30-\ufe4f\uff01\uff0c"
    rf"\uff1a\uff1b]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_KIMI_WORDS = _cased(upper=rf"[{_UPPER}&&\P{{Han}}]", lower=rf"[{_LOWER}&&\P{{Han}}]")
_JAIS2_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")) + r"|\s"
_CHAMELEON = (r"<sentinel:[0-9]+>", r"IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, rf"\p{{P}}|{_ASCII_SYMBOL}")

_LLAMA3 = PreTokenizer(_llama3(_UP_TO_3_DIGITS))
_GPT4O = PreTokenizer(_gpt4o(_UP_TO_3_DIGITS))
_LINES = PreTokenizer((r"[^\n]+|\n+",), is_byte_level=False)

_BY_NAMES = {
    "default": PreTokenizer((rf"[{_PUNCTUATION}]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": PreTokenizer((rf"[{_PUNCTUATION}`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "chameleon": PreTokenizer((*_CHAMELEON, _GPT2), adds_bos=True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    # Llama 3 and its relatives
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": replace(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _LLAMA3,
    "glm4 glm5": replace(_LLAMA3, whole_words=True),
    "jais-2": PreTokenizer(_llama3(_UP_TO_3_DIGITS, blanks=f"{_BREAKS}|{_JAIS2_SPACES}")),
    "k2-horizon": PreTokenizer(_llama3(_UP_TO_3_DIGITS, r"[\p{L}\p{M}\u200c\u200d]+")),
    "minicpm5": PreTokenizer((_UP_TO_3_DIGITS, *_llama3(_DIGITS)), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez stablelm2 hunyuan solar-open grok-2 kormo f2llmv2 domyn-edge bailingmoe "
    "bailingmoe2 llada-moe": PreTokenizer(_llama3(_DIGIT)),
    "qwen35": PreTokenizer(_llama3(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": PreTokenizer(_llama3(_DIGIT, symbols=f" ?{_SYMBOL}+")),
    "laguna": PreTokenizer((*_LINES.patterns, *_llama3(_DIGIT))),
    "exaone-moe": PreTokenizer(_llama3(_DIGIT, r"\p{L}(?:\p{M}| ?\p{L})*", rf" ?{_SYMBOL}+[\r\n/]?")),
    "ufakzeka": PreTokenizer((rf"{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS_AND_BREAKS}|{_BLANKS}",)),
    # Families whose words end at a capital
    "gpt-4o llama4 kanana2 talkie minimax-m2": _GPT4O,
    "inkling2 granite-embed-multi-97m": replace(_GPT4O, whole_words=True),
    "tiny_aya cohere2moe": PreTokenizer((_THOUSANDS, *_GPT4O.patterns)),
    "tekken pixtral": PreTokenizer(_gpt4o(_DIGIT, ending=""), whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer(_gpt4o(_THOUSANDS, ending=""), whole_words=True, adds_bos=True),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, *_gpt4o(_DIGIT)), whole_words=True),
    "flint": PreTokenizer((_UP_TO_3_DIGITS, _HAN_AND_KANA, rf"{_cased()}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}")),
    "kimi-k2": PreTokenizer((rf"\p{{Han}}+|{_KIMI_WORDS}|{_UP_TO_3_DIGITS}|{_SYMBOLS_AND_BREAKS}|{_BLANKS}",)),
    # DeepSeek and its relatives
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_AND_SYMBOLS, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((_UP_TO_3_DIGITS, _HAN_AND_KANA, _deepseek3())),
    "spark2_5": PreTokenizer((_UP_TO_3_DIGITS, _HAN_AND_KANA, _deepseek3(r" ?[\p{P}\p{S}]+|[\r\n]"), _DIGIT)),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, _deepseek3())),
    # Families whose tokens may span words
    "superbpe": PreTokenizer((_DIGITS, _DECIMAL_THOUSANDS)),
    "zonos3": PreTokenizer((rf"{_UP_TO_3_DIGITS}| ?{_SYMBOL}{{2,}}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m": replace(_LINES, adds_bos=True),
    "sarvam-moe domyn-small": _LINES,
}

PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}


def pre_tokenizer_named(name: str) -> PreTokenizer:
    if not name:
        raise StartupError(
            "it names no pre-tokenizer; convert it again, or name the right one, "
            "as in --override-kv tokenizer.ggml.pre=str:llama-bpe"
        )
    if name not in PRE_TOKENIZERS:
        raise StartupError(f"the pre-tokenizer {name!r} is not supported")
    return PRE_TOKENIZERS[name]
