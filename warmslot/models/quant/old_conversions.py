"""Records how the release that wrote slot files of versions 1 and 2 loaded each matrix, which their digests cover.

Nothing here follows the loader. A change would make users' slot files look like those of another model.
"""

from collections.abc import Iterator

Conversions = dict[str, tuple[str, str]]
"""This maps each matrix's name to its layout and to the name of the code that converted it."""

_GGUF_VERSION = "0.19.0"  # the version which that release was pinned to
_FLOATS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_COPIED = _FLOATS | {"Q8_0": "q8_0", "Q4_0": "q4_0", "Q4_1": "q4_1", "IQ4_NL": "nl4"}
_UNPACKED = {"Q6_K": "q6_h", "Q5_K": "q5_1", "Q5_1": "q5_1", "Q5_0": "q5_1", "Q4_K": "q4_1"}
_UNPACKED |= {"IQ4_XS": "nl4", "MXFP4": "fp4", "Q3_K": "q3_h", "Q2_K": "q2_h"}
_NEVER_QUANTISED = ("ffn_gate_inp", "ssm_alpha", "ssm_beta")


def old_conversions(architecture: str, types: dict[str, str], installed_gguf_version: str) -> Iterator[Conversions]:
    """Yields each way in which it may have loaded matrices of these GGUF types: with any --quantize, or none."""
    if not set(types.values()) <= {*_COPIED, *_UNPACKED}:
        return
    plain = {
        name: (_COPIED[kind], "") if kind in _COPIED else (_UNPACKED[kind], "unpacking 1")
        for name, kind in types.items()
    }
    floats = [name for name, kind in types.items() if kind in _FLOATS and not any(s in name for s in _NEVER_QUANTISED)]
    output = "output.weight" if "output.weight" in types else "token_embd.weight"
    for gguf_version in {_GGUF_VERSION, installed_gguf_version}:
        loaded = plain | dict.fromkeys(_widened(architecture, types), ("q8_0", gguf_version))
        yield loaded
        for quantize in ("q8_0", "q4_0"):
            yield loaded | {name: ("q8_0" if name == output else quantize, gguf_version) for name in floats}


def _widened(architecture: str, types: dict[str, str]) -> list[str]:
    """A few Q6_K and Q4_1 matrices of a dense model loaded as Q8_0, if all others were floats, Q8_0 or Q4_0."""
    others = [name for name, kind in types.items() if kind not in (*_FLOATS, "Q8_0", "Q4_0")]
    are_few = len(others) <= len(types) / 4 and all(types[name] in ("Q6_K", "Q4_1") for name in others)
    return others if are_few and architecture in ("llama", "qwen2", "qwen3") else []
