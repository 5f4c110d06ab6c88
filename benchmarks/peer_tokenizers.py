"""Checks GGUF vocabularies against llama.cpp: its test vectors, and how llama-server cuts words under each name."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from gguf import TokenType

from benchmarks.servers import running
from tests.tiny_models import write_gguf, write_tiny_model
from tests.vocabularies import every_stretch
from warmslot.models.loaders.files import typed
from warmslot.models.loaders.gguf.header import read_header
from warmslot.text.pre_tokenizers import PRE_TOKENIZERS
from warmslot.text.tokenizer import Tokenizer
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf

NOT_SERVED = ("bert-bge",)  # WordPiece, which only encoders use
TEXTS = (
    *("I'LL camelCase 12345!\n/x", "it's 'Tis WE'VE o'k", "HTTPServer's aB.cD", "IMGIMGABZ <sentinel:1>", "a b c d-e"),
    *("a  b   c\t\td \n e", "x \r\n\r\n  y  ", "\n\n\n     \n", "   ", "       x", "a\u00a0b\u3000 c"),
    *("1 22 333 4444 1234567", "v1.20,300x9 ½1234²", "f(x)|=~`y`$<a>^_-", "...\n\n/ !? #a @b", "😀 a😀!"),
    *("привет мир", "café naïve e\u0301s!\u0301", "中文a字。、好", "かなカナ한글 漢", "ไทย हिंदी।", "٣٤٥٦ سلام، x"),
    *("a\u200cb \uff01\uff21…”", "ПриветМир"),
)
_CASELESS = "tiny_aya cohere2moe youtu flint kimi-k2"
_ASCII_CASE = "gpt-4o llama4 kanana2 talkie minimax-m2 inkling2 granite-embed-multi-97m tekken pixtral tekken-num3"
APPROXIMATED = {
    "ПриветМир": f"{_ASCII_CASE} {_CASELESS}",
    **dict.fromkeys(("I'LL camelCase 12345!\n/x", "HTTPServer's aB.cD"), _CASELESS),
    **dict.fromkeys(("café naïve e\u0301s!\u0301", "ไทย हिंदी।"), "kimi-k2"),
    "٣٤٥٦ سلام، x": "superbpe",
}
"""Under these names, llama.cpp cuts a text otherwise than the original pattern, which Warmslot follows.

Its regular expressions know case and decimals only in ASCII, or case not at all.
"""
_SEPARATOR = "\n__ggml_vocab_test__\n"
_UNMERGED = "zq"  # a token that no merge makes, which shows whether a whole word is looked up first


def tokenizer_of(path: Path) -> Tokenizer:
    return tokenizer_from_gguf(typed(read_header(path).section("tokenizer.ggml."), GgufVocabulary, path.name))


def check_vectors(path: Path) -> bool:
    """Checks that each text gives its tokens, and that they give the text back."""
    began = time.process_time()
    tokenizer, load_s = tokenizer_of(path), time.process_time() - began
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    expected = [[int(token) for token in line.split()] for line in Path(f"{path}.out").read_text().splitlines()]
    space = tokenizer.decode(tokenizer.encode("a", add_special=False)).removesuffix("a")  # SentencePiece adds one
    wrong = [
        text
        for text, tokens in zip(texts, expected, strict=True)
        if tokenizer.encode(text, add_special=False, parse_special=False) != tokens
        or tokenizer.decode(tokens).removeprefix(space) != text
    ]
    counts = f"{len(texts) - len(wrong)} of {len(texts)} vectors; {tokenizer.size} tokens load in {load_s:.1f} s"
    print(f"{_name(path):24} {counts}", *map(ascii, wrong), flush=True)
    return bool(texts) and not wrong


def check_words(name: str, llama_server: Path, scratch: Path) -> bool:
    """Serves a vocabulary in which each word of the texts is one token, so that any other cut shows."""
    is_byte_level = PRE_TOKENIZERS[name].is_byte_level
    stretches, merges = every_stretch([*TEXTS, *_UNMERGED], is_byte_level)
    tokens = ["<s>", "</s>", _UNMERGED, *stretches]
    types = [int(TokenType.CONTROL)] * 2 + [int(TokenType.NORMAL)] * (len(tokens) - 2)
    keys = {"pre": name, "tokens": tokens, "token_type": types, "merges": merges, "bos_token_id": 0, "eos_token_id": 1}
    if not (folder := scratch / str(is_byte_level)).exists():
        write_tiny_model(folder, vocab_size=len(tokens))
    path = write_gguf(folder, scratch / "m.gguf", metadata={f"tokenizer.ggml.{key}": keys[key] for key in keys})
    tokenizer, wrong = tokenizer_of(path), []
    texts = [text for text in (*TEXTS, _UNMERGED) if name not in APPROXIMATED.get(text, "").split()]
    with running([str(llama_server), "-m", str(path), "-c", "256", "-np", "1", "-t", "1", "--no-warmup"]) as server:
        for text in texts:
            theirs = server.endpoint.json("/tokenize", {"content": text, "add_special": True})["tokens"]
            if (ours := tokenizer.encode(text, add_special=True)) != theirs:
                wrong.append([[tokenizer.decode([token]) for token in each] for each in (ours, theirs)])
    print(f"{name:24} {len(texts) - len(wrong)} of {len(texts)} texts", flush=True)
    for ours, theirs in wrong:
        print(f"    ours {ours}, llama.cpp {theirs}")
    return not wrong


def _name(path: Path) -> str:
    return path.stem.removeprefix("ggml-vocab-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("--peer", type=Path, help="llama-server, without which only the vectors are checked")
    parser.add_argument("--names", nargs="+", choices=PRE_TOKENIZERS, metavar="NAME", help="check only these")
    arguments = parser.parse_args()
    files = [inputs.with_suffix("") for inputs in sorted(arguments.source.glob("models/ggml-vocab-*.gguf.inp"))]
    if not files:
        parser.error(f"{arguments.source} has no test vectors")
    results = [check_vectors(path) for path in files if _name(path) not in NOT_SERVED and not arguments.names]
    if arguments.peer:
        with tempfile.TemporaryDirectory() as scratch:
            results += [check_words(name, arguments.peer, Path(scratch)) for name in arguments.names or PRE_TOKENIZERS]
    print(f"{sum(results)} of {len(results)} passed")
    sys.exit(not results or not all(results))


if __name__ == "__main__":
    main()
