"""Measures a server's peak memory over its file's size, with the layers of Qwen3.5-27B in IQ4_NL. Linux only.

The weights are zeros, in a sparse file: loading does with them what it does with any others.
"""

import argparse
import math
import os
import re
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks.servers import WARMSLOT, running
from tests.models.published import iq4_nl_tensors, qwen35_27b
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from warmslot.models.loaders.gguf.header import read_header
from warmslot.models.loaders.tensors import byte_count


def write_zeros(path: Path, layers: int, tiny: Path) -> Path:
    """The vocabulary is that of the file `tiny`, padded."""
    spec, small = qwen35_27b(layers), read_header(tiny)
    attention, delta, ffn = spec.attention[3], spec.layers[0].mixer, spec.layers[0].ffn
    sizes = {
        "block_count": layers,
        "context_length": spec.trained_context,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": ffn.size,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
        "rope.dimension_count": 2 * len(attention.rope.frequencies),
        "ssm.group_count": delta.key_heads,
        "ssm.state_size": delta.key_size,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_size,
        "ssm.conv_kernel": delta.taps,
    }
    vocabulary, padding = small.section("tokenizer.ggml."), range(VOCAB_SIZE, spec.vocab_size)
    vocabulary["tokens"] += [f"[PAD{token}]" for token in padding]
    vocabulary["token_type"] += [int(gguf.TokenType.UNUSED)] * len(padding)
    writer, data_bytes = gguf.GGUFWriter(path, "qwen35"), 0
    for prefix, keys in (("qwen35.", sizes), ("tokenizer.ggml.", vocabulary)):
        for key, value in keys.items():
            writer.add_key_value(prefix + key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, shape) in iq4_nl_tensors(spec).items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size := byte_count(math.prod(shape), kind), kind)
        data_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path


def peak_bytes(path: Path) -> int:
    """Returns the sum of each process's own peak, up to the end of a first request."""
    with running([*WARMSLOT, "-m", str(path), "--device", "cpu", "-c", "2048", "-np", "1"]) as server:
        server.endpoint.json("/completion", {"prompt": [5, 6, 7, 8], "n_predict": 2})
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in server.processes()]
    return 1024 * sum(int(kb) for status in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", status))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="a multiple of 4; all 64 need 19 GB of free memory")
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as name:
        tiny = write_gguf(write_tiny_model(Path(name, "tiny"), "qwen3_5"), Path(name, "tiny.gguf"))
        path = write_zeros(Path(name, "large.gguf"), layers, tiny)
        size, overhead, peak = path.stat().st_size, peak_bytes(tiny), peak_bytes(path)
    print(f"file {size / 1e6:,.0f} MB, peak {peak / 1e6:,.0f} MB, peak with a tiny model {overhead / 1e6:,.0f} MB")
    print(f"beyond that overhead: {(peak - overhead) / size:.3f} times the file")


if __name__ == "__main__":
    main()
