"""Writes GGUF files with llama.cpp's own converter and quantiser."""

import subprocess
import sys
from pathlib import Path

from warmslot.bench.endpoint import BenchError

# The converter expects each family's own vocabulary, and all tiny models have the same byte-level one.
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
