"""Builds small vocabularies, each as a GGUF file's keys and, where a family has one, as its tokenizer.json."""

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_BYTE_LEVEL = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

GEMMA4_CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<|tool>", "<tool|>", "<|think|>", "<|turn>", "<turn|>"]
GEMMA4_MARKUP = ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
GEMMA4_MARKUP += ["<|channel>", "<channel|>"]
PHI3_CONTROL = ["<|endoftext|>", "<|assistant|>", "<|placeholder1|>", "<|system|>", "<|end|>", "<|user|>"]
_MERGES = [("▁", "▁"), ("\n", "\n"), ("h", "e"), ("▁", "t"), ("▁t", "he"), ("<", "/"), ("</", "s"), ("</s", ">")]
_LETTERS = "▁\n</>abcdefghijklmnopqrstuvwxyz"


def every_stretch(texts, is_byte_level=True):
    """Returns tokens and merges in which every stretch of the texts is a token, so that each word is one token."""
    spelled = [_BYTE_LEVEL.pre_tokenize_str(text)[0][0] if is_byte_level else text.replace(" ", "▁") for text in texts]
    tokens = sorted({text[start:end] for text in spelled for end in range(len(text) + 1) for start in range(end)})
    return tokens, [f"{token[:cut]} {token[cut:]}" for token in tokens for cut in range(1, len(token))]


def gemma4():
    """Returns the encoder as transformers builds it, and the keys that llama.cpp's converter makes of that."""
    import transformers

    tokens = [*GEMMA4_CONTROL, *GEMMA4_MARKUP, *BYTES, *_LETTERS, *map("".join, _MERGES)]
    ids = {text: token for token, text in enumerate(tokens)}
    theirs = transformers.GemmaTokenizer(ids, _MERGES, mask_token=None, add_bos_token=True)
    theirs.add_special_tokens({"extra_special_tokens": GEMMA4_CONTROL[4:] + GEMMA4_MARKUP})
    keys = {"model": "gemma4", "merges": [" ".join(pair) for pair in _MERGES], "bos_token_id": 2, "eos_token_id": 1}
    return theirs.backend_tokenizer, keys | _typed(tokens, GEMMA4_CONTROL, GEMMA4_MARKUP)


def phi3():
    """Returns the same pair for Phi-3, whose </s> is not special and whose added tokens mostly strip to the right."""
    merges = _MERGES[2:5]
    tokens = ["<unk>", "<s>", "</s>", *BYTES, *_LETTERS.replace("\n", ""), *map("".join, merges), *PHI3_CONTROL]
    ids = {text: token for token, text in enumerate(tokens)}
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    encoder.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    encoder.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    encoder.add_special_tokens(["<unk>", "<s>", PHI3_CONTROL[0]])
    stripping = ["</s>", *PHI3_CONTROL[1:]]
    encoder.add_tokens([AddedToken(text, rstrip=True, normalized=False, special=text != "</s>") for text in stripping])
    keys = {"model": "llama", "scores": [-float(token) for token in ids.values()], "add_bos_token": False}
    keys |= {"bos_token_id": 1, "eos_token_id": ids["<|endoftext|>"]}
    return encoder, keys | _typed(tokens, ["<unk>", "<s>", *PHI3_CONTROL], ["</s>"])


def _typed(tokens, control, user_defined):
    kinds = dict.fromkeys(BYTES, "BYTE") | dict.fromkeys(control, "CONTROL")
    kinds |= dict.fromkeys(user_defined, "USER_DEFINED")
    return {"tokens": tokens, "token_type": [int(TokenType[kinds.get(text, "NORMAL")]) for text in tokens]}
