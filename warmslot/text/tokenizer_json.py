"""Loads an encoder from tokenizer.json."""

import json
import re

import tokenizers

from warmslot.errors import StartupError
from warmslot.text.tokenizer import VocabType

_CONTROL_SPELLING = re.compile(r"<[|\uff5c].*[|\uff5c]>")


def parse_tokenizer_json(text: str, size: int) -> tuple[tokenizers.Tokenizer, VocabType]:
    """Drops added tokens beyond the model's `size`, such as one for images that a text-only model has no row for."""
    try:
        encoder = tokenizers.Tokenizer.from_str(text)
        if max(encoder.get_added_tokens_decoder(), default=0) >= size:
            values = json.loads(text)
            values["added_tokens"] = [entry for entry in values["added_tokens"] if entry["id"] < size]
            encoder = tokenizers.Tokenizer.from_str(json.dumps(values))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"tokenizer.json: {error}") from error
    encoder.no_truncation()
    encoder.no_padding()
    # Qwen and DeepSeek leave some control tokens unmarked. llama.cpp's converter goes by their spelling too.
    added = encoder.get_added_tokens_decoder().values()
    encoder.add_special_tokens([entry for entry in added if _CONTROL_SPELLING.fullmatch(entry.content)])
    return encoder, _vocab_type(encoder)


def wrapping_ids(encoder: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the tokens that the file's post-processor puts before a text, and those that it puts after."""
    encoding = encoder.encode("a")
    own = [at for at, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])


def _vocab_type(encoder: tokenizers.Tokenizer) -> VocabType:
    decoder = None if encoder.decoder is None else json.loads(encoder.decoder.__getstate__())  # as the file has it
    steps = [step["type"] for step in decoder.get("decoders") or [decoder]] if decoder else []
    if "ByteLevel" in steps:
        return VocabType.BYTE_LEVEL
    if isinstance(encoder.model, tokenizers.models.WordPiece):
        return VocabType.WORDPIECE
    if isinstance(encoder.model, tokenizers.models.Unigram):
        return VocabType.UNIGRAM
    if "ByteFallback" in steps or "Metaspace" in steps:
        return VocabType.SENTENCEPIECE
    raise StartupError(f"tokenizer.json: the decoder {steps} is not supported (supported: byte-level, SentencePiece)")
