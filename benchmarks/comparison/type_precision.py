"""Measures how far a real model in each weight type is from its F16 original, in Warmslot and in llama.cpp."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from benchmarks.comparison.divergence import Chunks, Floats, divergence, help_text, logprobs, peer_divergence
from benchmarks.comparison.peers import LLAMA_CPP, program, run
from benchmarks.comparison.results import OURS
from warmslot.bench.endpoint import BenchError
from warmslot.loading.model import open_model
from warmslot.models.loaders.gguf.header import read_header
from warmslot.settings import Settings

CHUNKS, CHUNK_TOKENS = 4, 512


class Precision:
    """Keeps llama.cpp's files and figures in a folder, since they are slow to make and do not depend on our code."""

    def __init__(self, original: Path, llama_cpp: Path, work: Path, threads: int) -> None:
        self._original, self._llama_cpp, self._threads = original, llama_cpp, threads
        self._work = work / original.stem
        self._work.mkdir(parents=True, exist_ok=True)

    def measure(self, kind: TensorType) -> dict[str, Any]:
        theirs, path = self.peer_mean(kind), self._quantised(kind)
        rows = logprobs(open_model(Settings.of(model=str(path))).weights, self._chunks, self._threads)
        ours = divergence(zip(self._base, rows, strict=True)).mean
        return {OURS: ours, LLAMA_CPP: theirs, "share": _share_in(kind, path)}

    def peer_mean(self, kind: TensorType) -> float:
        model = self._quantised(kind)
        if not (path := model.with_suffix(".json")).exists():
            binary = program(self._llama_cpp, "llama-perplexity")
            found = peer_divergence(binary, self._original, model, self._chunks, self._work, self._threads)
            path.write_text(json.dumps(found._asdict()))
        return json.loads(path.read_text())["mean"]

    @cached_property
    def _chunks(self) -> Chunks:
        tokens = open_model(Settings.of(model=str(self._original))).tokenizer.encode(help_text(), add_special=False)
        return np.reshape(tokens[: CHUNKS * CHUNK_TOKENS], (CHUNKS, -1)).tolist()

    @cached_property
    def _base(self) -> list[Floats]:
        weights = open_model(Settings.of(model=str(self._original))).weights
        return list(logprobs(weights, self._chunks, self._threads))

    def _quantised(self, kind: TensorType) -> Path:
        """Gives the type to each matrix of a layer whose rows are whole blocks of it, and leaves the others in F16.

        llama-quantize would fall back to other quantised types there, whose error would hide that of this one. Where
        all layers' matrices take the type, the embeddings are in Q8_0, as llama-quantize has them for SmolLM2-135M.
        """
        if (path := self._work / f"{kind.name.lower()}.gguf").exists():
            return path
        block, types = gguf.GGML_QUANT_SIZES[kind][0], {}
        for name, tensor in read_header(self._original).tensors.items():
            if name.startswith("blk.") and len(tensor.shape) > 1:
                types[name.split(".", 2)[2]] = "F16" if tensor.shape[-1] % block else kind.name
        if kind.name not in types.values():
            raise BenchError(f"no matrix of {self._original} has rows that are whole blocks of {kind.name}")
        flags = [word for name, stored in types.items() for word in ("--tensor-type", f"{name}={stored}")]
        tables = "F16" if "F16" in types.values() else "Q8_0"
        flags += ["--token-embedding-type", tables, "--output-tensor-type", tables, "--imatrix", str(self._imatrix())]
        partial = path.with_suffix(".partial")
        run(program(self._llama_cpp, "llama-quantize"), *flags, self._original, partial, "Q8_0", self._threads)
        return partial.rename(path)

    def _imatrix(self) -> Path:
        """Returns the importance matrix, which the smallest types need. Its text is not the one that is scored."""
        if not (path := self._work / "imatrix.gguf").exists():
            (text := self._work / "calibration").write_text(help_text()[-40_000:], encoding="utf-8")
            partial = self._work / "imatrix.partial.gguf"
            sizes = "-c", CHUNK_TOKENS, "--chunks", CHUNKS, "-t", self._threads, "--no-ppl"
            run(program(self._llama_cpp, "llama-imatrix"), "-m", self._original, "-f", text, "-o", partial, *sizes)
            partial.rename(path)
        return path


def _share_in(kind: TensorType, path: Path) -> float:
    tensors = read_header(path).tensors.values()
    in_type = sum(np.prod(tensor.shape) for tensor in tensors if tensor.type == kind)
    return float(in_type / sum(np.prod(tensor.shape) for tensor in tensors))
