"""Writes GGUF files with llama.cpp's own converter and quantiser."""

import subprocess
import sys
from pathlib import Path

from warmslot.bench.endpoint import BenchError

# The converter expects each family's own vocabulary, and all tiny models have the same byte-level one.
# It also reads config.json through transformers, which gives Qwen4's layers a type that the converter does not know.
_WITH_TINY_VOCABULARY = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf, conversion.base
model = conversion.base.TextModel
model.get_vocab_base_pre = lambda self, tokenizer: "smollm"
prepare_metadata = model.prepare_metadata
def prepare_tiny_metadata(self, vocab_only):
    self.set_vocab = self._set_vocab_gpt2
    prepare_metadata(self, vocab_only)
model.prepare_metadata = prepare_tiny_metadata
load_hparams = model.load_hparams
def load_as_published(*arguments, **more):
    config = load_hparams(*arguments, **more)
    if "indexed_attention" in (config.get("layer_types") or ()):
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    return config
conversion.base.ModelBase.load_hparams = staticmethod(load_as_published)
convert_hf_to_gguf.main()
"""


def convert(source: Path, folder: Path, path: Path, *options: str, is_tiny: bool = False) -> Path:
    """`source` is llama.cpp's source tree."""
    script = ("-c", _WITH_TINY_VOCABULARY, source) if is_tiny else (source / "convert_hf_to_gguf.py",)
    _run(sys.executable, *script, folder, "--outfile", path, *options)
    return path


def quantise(llama_quantize: Path, original: Path, path: Path, quant_type: str, *options: str) -> Path:
    _run(llama_quantize, *options, original, path, quant_type)
    return path


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if result.returncode:
        raise BenchError(f"{command[0]} failed:\n{result.stdout[-2000:].decode(errors='replace')}")
