"""Checks the loaders against llama-server's logprobs, on files that llama.cpp wrote."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.peer_files import convert, quantise
from benchmarks.servers import WARMSLOT, running
from tests.logits import any_draw
from tests.tiny_checkpoints import as_published
from tests.tiny_models import FAMILIES as TINY_FAMILIES
from tests.tiny_models import VOCAB_SIZE, write_tiny_model
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.paging import pages_for
from warmslot.kernels.reference.weights import as_floats, dequantise
from warmslot.loading.model import open_model
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.loaders.gguf.parts import read_joined_header
from warmslot.models.spec import ModelWeights
from warmslot.settings import Settings

_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}  # K-quants need rows of 256
_DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}  # two key heads for four value heads
# llama.cpp rounds YaRN's ramp to whole frequencies, whatever the file says. GPT-OSS itself does not.
_TRUNCATED_YARN = TINY_FAMILIES["gpt_oss"]["rope_parameters"] | {"truncate": True}
IN_EVERY_TYPE: dict[str, dict[str, Any]] = {
    "qwen3_5": _WIDE | _DELTA | {"tied": True},
    "qwen3_5_moe": _WIDE | _DELTA | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    "qwen3_moe": _WIDE | {"moe_intermediate_size": 256},
    "gpt_oss": _WIDE | {"rope_parameters": _TRUNCATED_YARN},
}
"""These families also go through split files and every weight type, with changes to their tiny configurations."""

CHANGES = IN_EVERY_TYPE | {
    "qwen4_exp": {"hidden_size": 128},  # llama.cpp takes the n-gram embeddings to be as wide as the model
    "mistral": {"sliding_window": None},  # the converter leaves that window out
    "gemma3": {"num_hidden_layers": 6, "layer_types": None},  # llama.cpp takes every sixth layer to have no window
}
FUSIONS = dict.fromkeys(("qwen3_5", "qwen3_5_moe"), ("--fuse-qkv", "--fuse-gate-up-exps"))  # the converter's own
PURE_TYPES = ("F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS")
PURE_TYPES += ("Q3_K", "Q2_K")
MIXES = ("Q4_K_M", "Q3_K_M", "MXFP4_MOE")

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 100).tolist()
ENDS = [1, 2, 3, 5, 9, 16, 23, 24, 25, 26, 33, 48, 57, 63, 64, 65, 70, 85, 99, 100]  # prompt sizes; the window is 24

MAX_MEDIAN_ERROR = 0.001  # not the worst: the least rounding can make a token choose other experts
MAX_WEIGHT_ERROR = 0.002  # for one matrix; where a type scales in two steps, their product is rounded at load
MAX_NOISE_RATIO = 2.5

Logprobs = NDArray[np.float64]  # (prompts, vocabulary), each row less its mean


class Answers(NamedTuple):
    """A quantised matmul rounds its input, each runner in its own way, and random weights amplify that.

    So each also answers from the floats that llama.cpp unpacks them to, where the two must agree closely.
    """

    as_stored: Logprobs
    as_floats: Logprobs


class Comparison(NamedTuple):
    case: str
    ours: Answers
    theirs: Answers
    weight_error: float  # the worst difference between a matrix as we unpack it and as llama.cpp does
    types: set[str]  # the types of the file's tensors


def comparisons(family: str, source: Path, binaries: Path, scratch: Path) -> Iterator[Comparison]:
    llama_server, llama_quantize = [str(binaries / "llama-server"), "--flash-attn", "off"], binaries / "llama-quantize"

    def against_peer(case: str, path: Path) -> Comparison:
        widened = quantise(llama_quantize, path, scratch / "floats.gguf", "F32", "--allow-requantize")
        theirs = Answers(served(llama_server, path), served(llama_server, widened))
        types = {tensor.type.name for tensor in read_joined_header(path).tensors.values()}
        stored, unpacked = weights_of(path), weights_of(widened)
        ours = Answers(computed(stored), computed(unpacked))
        return Comparison(case, ours, theirs, weight_error(stored, unpacked), types)

    folder = as_published(write_tiny_model(scratch / "model", family, **CHANGES.get(family, {})))
    original = convert(source, folder, scratch / "f32.gguf", "--outtype", "f32", is_tiny=True)
    yield (converted := against_peer("converted", original))
    weights = weights_of(folder)
    floats = {name: as_floats(matrix) for name, matrix in weights.matrices.items()}
    yield converted._replace(
        case="safetensors", ours=Answers(computed(weights), computed(replace(weights, matrices=floats)))
    )

    if family not in IN_EVERY_TYPE:
        yield against_peer("Q8_0", quantise(llama_quantize, original, scratch / "q.gguf", "Q8_0"))
        return

    fusions = FUSIONS.get(family, ())
    options = "--outtype", "f32", "--split-max-tensors", "16", "--no-tensor-first-split", *fusions
    convert(source, folder, scratch / "split.gguf", *options, is_tiny=True)
    first = min(scratch.glob("split-*.gguf"))
    split = against_peer("split, over HTTP", first)
    yield split._replace(ours=split.ours._replace(as_stored=served([*WARMSLOT, "--device", "cpu"], first)))

    for quant_type in (*PURE_TYPES, *MIXES):
        flags = ["--allow-requantize", *["--pure"] * (quant_type in PURE_TYPES)]
        yield against_peer(quant_type, quantise(llama_quantize, original, scratch / "q.gguf", quant_type, *flags))


def served(command: list[str], path: Path) -> Logprobs:
    logprobs = np.full((len(ENDS), VOCAB_SIZE), np.nan)
    with running([*command, "-m", str(path), "-c", "512", "-np", "1", "-t", "1"]) as server:
        for row, end in zip(logprobs, ENDS, strict=True):
            body = {"prompt": TOKENS[:end], "n_predict": 1, "n_probs": VOCAB_SIZE, "cache_prompt": False}
            # llama-server reports no logprobs for a token that is half a character.
            reply = server.endpoint.json("/completion", body | {"logit_bias": [[VOCAB_SIZE - 1, 100]]})
            for entry in reply["completion_probabilities"][0]["top_logprobs"]:
                row[entry["id"]] = entry["logprob"]
    return _centred(logprobs)


def weights_of(path: Path) -> ModelWeights:
    return open_model(Settings.of(model=str(path), uses_vision=False)).weights


def weight_error(found: ModelWeights, expected: ModelWeights) -> float:
    pairs = ((dequantise(found.matrices[name]), dequantise(matrix)) for name, matrix in expected.matrices.items())
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def computed(weights: ModelWeights) -> Logprobs:
    """Computes the logprobs with the CPU kernels, without the seconds that a server takes to start."""
    *ops, sample = build_ops(weights)
    pages, draw, logits = list(range(pages_for(len(TOKENS)))), any_draw(VOCAB_SIZE), []
    limits = EngineLimits(32, 1, len(TOKENS), len(pages), states=1)
    with closing(CpuRunner(ops, kv_shape(weights.spec), limits, 1)) as runner:
        for start, end in pairwise([0, *ENDS]):
            runner.run([SequenceChunk(TOKENS[start:end], start, pages, draw)])
            logits.append(runner.read(sample.logits, 1))
    return _centred(np.concatenate(logits).astype(np.float64))


def _centred(values: Logprobs) -> Logprobs:
    return values - values.mean(axis=1, keepdims=True)


def judge(family: str, comparison: Comparison) -> bool:
    ours, theirs = comparison.ours, comparison.theirs
    errors, our_noise, their_noise = (
        (found - theirs.as_floats).std(axis=1) / theirs.as_floats.std(axis=1)
        for found in (ours.as_floats, ours.as_stored, theirs.as_stored)
    )
    error, noise, allowed = np.median([errors, our_noise, their_noise], axis=1)
    is_same_model = comparison.weight_error < MAX_WEIGHT_ERROR and error < MAX_MEDIAN_ERROR
    passed = bool(is_same_model and noise < MAX_MEDIAN_ERROR + MAX_NOISE_RATIO * allowed)
    figures = f"weights {comparison.weight_error:.5f}  as floats {error:.5f} (worst {errors.max():.5f})"
    figures += f"  as stored {noise:.5f} (llama.cpp {allowed:.5f})"
    print(f"{family:12} {comparison.case:17} {figures}  {'ok' if passed else 'FAILED'}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source tree")
    parser.add_argument("binaries", type=Path, help="the folder with llama-server and llama-quantize")
    parser.add_argument("--families", nargs="+", choices=TINY_FAMILIES, default=list(TINY_FAMILIES))
    arguments = parser.parse_args()
    results = []
    unseen = {*PURE_TYPES, "F32", "MXFP4"}
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as scratch:
            for comparison in comparisons(family, arguments.source, arguments.binaries, Path(scratch)):
                results.append(judge(family, comparison))
                unseen -= comparison.types
    print(f"{sum(results)} of {len(results)} passed; types in no file: {', '.join(sorted(unseen)) or 'none'}")
    sys.exit(not all(results) or (bool(unseen) and set(arguments.families) >= IN_EVERY_TYPE.keys()))


if __name__ == "__main__":
    main()
