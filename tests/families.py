"""Model families' real chat templates, and the replies that their models write."""

import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

TEMPLATES = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))

CONTROL_TOKENS = [
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
    *("[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "[TOOL_RESULTS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
]
GEMMA4_TOKENS = [
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>"),
]
TEXT_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# trl has no template of Mistral's older models. These two write calls as those do, and are as strict about ids.
_OLDER_MISTRAL = """{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for m in messages %}
{% for id in (m.tool_calls or []) | map(attribute="id") | list + ([m.tool_call_id] if m.role == "tool" else []) %}
{% if id | length != 9 %}{{ raise_exception("an id has nine characters") }}{% endif %}
{% endfor %}
{% if m.tool_calls %}CALLS{{ eos_token }}
{%- elif m.role == "assistant" %}{{ m.content + eos_token }}
{%- elif m.role == "tool" %}[TOOL_RESULTS]{{ m.tool_call_id }}: {{ m.content }}[/TOOL_RESULTS]
{%- else %}[INST]{{ m.content }}[/INST]{% endif %}
{% endfor %}"""
_WITH_IDS = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
_LISTED = (
    "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}]"
)


class Family(NamedTuple):
    template: str
    tool_parser: str
    calls: Callable  # the text of a list of (name, arguments)
    reasoning_tags: str = ""  # with {} for the reasoning
    parallel: bool = True
    has_preamble: bool = True

    def write(self, content="", calls=(), reasoning="Let me see."):
        """What the model samples, without the token that ends it."""
        reasoned = self.reasoning_tags.format(reasoning)
        if self.tool_parser == "harmony":
            channel = "commentary" if calls else "final"
            said = f"<|channel|>{channel}<|message|>{content}" + "<|end|><|start|>assistant" * bool(calls)
            return reasoned + said * bool(content) + self.calls(calls)
        gap = "\n" if content and calls and self.tool_parser in ("hermes", "generic", "qwen-xml") else ""
        return reasoned + content + gap + self.calls(calls)

    def stop(self, text):
        if self.tool_parser == "harmony":
            return "<|call|>" if "to=functions" in text else "<|return|>"
        return "<|eot_id|>" if self.tool_parser == "llama3" else "<|im_end|>"


def real(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def odd_json(arguments):
    """Returns JSON that is spaced as no template or client would space it."""
    return json.dumps(arguments, separators=(" ,  ", " : "), ensure_ascii=False)


def _hermes(calls):
    return "\n".join(
        f'<tool_call>\n{{"name": "{name}", "arguments": {odd_json(a)}}}\n</tool_call>' for name, a in calls
    )


def _xml(calls):
    def parameters(arguments):
        texts = {key: value if isinstance(value, str) else odd_json(value) for key, value in arguments.items()}
        return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())

    return "\n".join(f"<tool_call>\n<function={name}>\n{parameters(a)}</function>\n</tool_call>" for name, a in calls)


def _llama(calls):
    return "; ".join(f'{{"name": "{name}", "parameters": {odd_json(a)}}}' for name, a in calls)


def _mistral(calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{odd_json(a)}" for name, a in calls)


def _mistral_with_ids(calls):
    return "".join(f"[TOOL_CALLS]{name}[CALL_ID]ownid{n:04}[ARGS]{odd_json(a)}" for n, (name, a) in enumerate(calls))


def _mistral_list(calls):
    each = [
        f'{{"name": "{name}", "arguments": {odd_json(a)}, "id": "ownid{n:04}"}}' for n, (name, a) in enumerate(calls)
    ]
    return f"[TOOL_CALLS][{', '.join(each)}]" if calls else ""


def _harmony(calls):
    return "".join(
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{odd_json(a)}" for name, a in calls
    )


FAMILIES = {
    "qwen2.5": Family(real("qwen2_5"), "hermes", _hermes),
    "qwen3": Family(real("qwen3"), "hermes", _hermes, "<think>\n{}\n</think>\n\n"),
    "qwen3-coder": Family(real("qwen3_coder"), "qwen-xml", _xml),
    "qwen3.5": Family(real("qwen3_5_think"), "qwen-xml", _xml, "{}\n</think>\n\n"),
    "qwen3.8": Family(real("qwen3_8"), "qwen-xml", _xml, "{}\n</think>\n\n"),
    "llama3.1": Family(real("llama3_1"), "llama3", _llama, parallel=False, has_preamble=False),
    "mistral": Family(real("mistral_medium_3_5"), "mistral", _mistral, "[THINK]{}[/THINK]"),
    "mistral-ids": Family(_OLDER_MISTRAL.replace("CALLS{{", _WITH_IDS + "{{"), "mistral", _mistral_with_ids),
    "mistral-list": Family(_OLDER_MISTRAL.replace("CALLS{{", _LISTED + "{{"), "mistral-list", _mistral_list),
    "gpt-oss": Family(
        real("gptoss"), "harmony", _harmony, "<|channel|>analysis<|message|>{}<|end|><|start|>assistant", parallel=False
    ),
    "smollm2": Family(real("smollm2"), "generic", _hermes),
}


def function(name, description, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": description, "parameters": parameters}


READ = function(
    "read", "Reads a file.", {"path": {"type": "string"}, "lines": {"type": "integer", "minimum": 1}}, ["path"]
)
EDIT = function(
    "edit",
    "Replaces text in a file.",
    {
        "path": {"type": "string"},
        "text": {"type": "string", "description": "The new text"},
        "mode": {"type": "string", "enum": ["append", "replace"]},
        "spans": {"type": "array", "items": {"type": "integer"}},
        "everywhere": {"type": "boolean", "default": False},
    },
    ["path", "text"],
)
READ_CALL = ("read", {"path": "src/é.py", "lines": 20})
EDIT_CALL = (
    "edit",
    {"path": "42", "text": ' if a < b:\n\tsay("}\\") # </parameter> 🙂\n', "mode": "append", "spans": [1, 2]},
)
