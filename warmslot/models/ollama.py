"""Recognises Ollama's files. Some are llama.cpp's GGUF files under another name, and load like any other.

Its own converter writes other keys and tensor names, and leaves out values that its engine assumes, such as a RoPE
scale or a pre-tokenizer. Such a file is refused, since supplying those values would be guessing.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmslot.errors import StartupError
from warmslot.models.loaders.gguf.header import GgufHeader
from warmslot.text.tokenizer import Tokenizer

_INSTEAD = "use a GGUF file made for llama.cpp, as with -hf ggml-org/MODEL-GGUF, or the model's safetensors"
_OWN_TENSORS = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\..*|blk\.\d+\.ssm_dt")
_OWN_KEYS = re.compile(
    r"ssm\.v_head_reordered|rope\.((local|global)\..*|mrope_\w+|scaling_beta|scaling\.(beta_fast|mscale_all_dim))"
)
"""Ollama's keys for vision and audio are not among these, since Google's own Gemma 3 files for llama.cpp have them."""

_UNSCALED_GEMMA3_LAYERS = (18, 26)  # of 270M and 1B, which have no RoPE scale to leave out
_MODEL_LAYER = re.compile(rb'"application/vnd\.ollama\.image\.model"\s*,\s*"digest"\s*:\s*"sha256:([0-9a-f]{64})"')
_MANIFEST_BYTES = 1 << 16

NO_TEMPLATE = (
    "this is an Ollama blob, and in that layout the chat template is a separate blob, written for Go and not Jinja; "
    "start the server with --chat-template or --chat-template-file"
)
REFUSING_TEMPLATE = f"{{{{ raise_exception({NO_TEMPLATE!r}) }}}}"


class OllamaError(StartupError):
    """The message already says that the file is Ollama's."""


def is_blob(path: Path) -> bool:
    """Follows links, which people make to give a blob a name."""
    return bool(re.fullmatch(r"sha256[-:][0-9a-f]{64}", path.resolve().name))


def refuse_ollama_layout(header: GgufHeader) -> None:
    if sign := next(_signs(header), None):
        raise OllamaError(f"it has Ollama's own layout ({sign}); {_INSTEAD}")


def _signs(header: GgufHeader) -> Iterator[str]:
    metadata = header.metadata
    if (architecture := metadata.get("general.architecture")) == "clip":  # a vision encoder on its own
        return
    if architecture in ("gptoss", "qwen25vl"):
        yield f"the architecture {architecture}"
    yield from (f"the tensor {name}" for name in header.tensors if _OWN_TENSORS.fullmatch(name))
    keys = header.section(f"{architecture}.")
    yield from (f"the key {architecture}.{key}" for key in keys if _OWN_KEYS.fullmatch(key))
    if keys.get("norm_top_k_prob") is False:  # llama.cpp's layout has no such key, and always normalises
        yield f"the key {architecture}.norm_top_k_prob"
    if architecture == "gemma3" and "rope.scaling.factor" not in keys:
        has_ollamas_keys = "tokenizer.ggml.add_padding_token" in metadata or "mm.tokens_per_image" in keys
        if has_ollamas_keys and keys.get("block_count") not in _UNSCALED_GEMMA3_LAYERS:
            yield "a Gemma 3 without its RoPE scale"
    if architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        yield "a BPE vocabulary that is marked as SentencePiece"


@contextmanager
def explaining_ollama(path: Path) -> Iterator[None]:
    """Says what a file of Ollama's is if it cannot be read."""
    try:
        yield
    except OllamaError:
        raise
    except StartupError as error:
        if not path.is_file():
            raise
        with path.open("rb") as file:
            start = file.read(_MANIFEST_BYTES)
        if not start.startswith(b"GGUF") and b'"application/vnd.ollama.image.' in start:
            layer = _MODEL_LAYER.search(start)
            advice = f"pass its model, blobs/sha256-{layer[1].decode()}" if layer else _INSTEAD
            raise OllamaError(f"it is an Ollama manifest, which holds no weights; {advice}") from error
        if not is_blob(path):
            raise
        if start.startswith(b"GGUF"):
            raise OllamaError(f"{error}. It is an Ollama blob, and may have Ollama's layout; {_INSTEAD}") from error
        raise OllamaError(
            "it is an Ollama blob that holds no GGUF model, such as a template or a licence; "
            "pass the blob that `ollama show --modelfile NAME` prints after FROM"
        ) from error


def needs_own_template(path: Path, tokenizer: Tokenizer) -> bool:
    """Other files without a template get ChatML. A blob's model has one elsewhere, so ChatML must at least fit it."""
    return is_blob(path) and b"<|im_start|>" not in tokenizer.pieces
