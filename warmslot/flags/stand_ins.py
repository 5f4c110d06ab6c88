"""Translates some values of llama-server's flags into the nearest that Warmslot supports."""

import re

_FINER_KV = ("q4_1", "iq4_nl", "q5_0", "q5_1")
_KV_FLAGS = ("--cache-type-k", "--cache-type-v", "--spec-draft-type-k", "--spec-draft-type-v")
_LAYERS = 256
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_OTHERS = ("attn_q", "attn_qkv", "attn_output", "ffn_up", "ffn_down", "ffn_gate_inp")


def stand_in(long_name: str, text: str) -> tuple[str, str] | None:
    """Returns the flag and the value to use instead, if there are any."""
    if long_name in _KV_FLAGS and text.lower() in _FINER_KV:
        return long_name, "q8_0"
    if long_name == "--override-tensor" and (layers := _expert_layers(text)):
        return ("--cpu-moe", "on") if layers == _LAYERS else ("--n-cpu-moe", str(layers))
    return None


def _expert_layers(override: str) -> int:
    """Returns N if the override sends exactly the experts of the first N layers to the CPU, and otherwise 0."""
    pattern, _, device = override.rpartition("=")
    try:
        search = re.compile(pattern).search
    except re.error:
        return 0
    matched = [[bool(search(f"blk.{layer}.{name}.weight")) for name in _EXPERTS + _OTHERS] for layer in range(_LAYERS)]
    just_experts = [True] * len(_EXPERTS) + [False] * len(_OTHERS)
    layers = matched.count(just_experts)
    return layers if device == "CPU" and not any(map(any, matched[layers:])) else 0
