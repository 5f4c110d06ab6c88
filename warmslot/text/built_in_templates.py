"""Builds the templates that --no-jinja uses. Each gives the prompt of llama.cpp's built-in one of the same name.

Under --no-jinja, llama-server does not run a model's template. It recognises the family by the markup in the source,
and writes only each message's role and text in that family's way.
"""

import json
from typing import NamedTuple

from warmslot.errors import StartupError
from warmslot.text.template import CHATML


class _Layout(NamedTuple):
    """One built-in template, as the data that `_RENDER_LAYOUT` renders."""

    forms: dict[str, str]  # each role's markup, and under "" that of any other; a role with none is left out
    reply: str = ""  # the generation prompt
    start: str = ""
    round: str = ""  # the text before a message that follows a reply
    trimmed: tuple[str, ...] = ()  # the keys of the forms that strip their text


def _uniform(form: str, *, trims: bool = False) -> _Layout:
    return _Layout({"": form}, form.partition("{text}")[0].format(role="assistant"), trimmed=("",) * trims)


def _instructed(system: str, user: str, reply: str, opening: str, trimmed: tuple[str, ...] = ()) -> _Layout:
    return _Layout({"system": system, "user": user, "": reply + "</s>"}, "", opening, opening, trimmed)


def _three_roles(system: str, user: str, assistant: str, reply: str) -> _Layout:
    return _Layout({"system": system, "user": user, "assistant": assistant}, reply)


def _mistral_v7(gap: str) -> _Layout:
    system, user = f"[SYSTEM_PROMPT]{gap}{{text}}[/SYSTEM_PROMPT]", f"[INST]{gap}{{text}}[/INST]"
    return _Layout({"system": system, "user": user, "": f"{gap}{{text}}</s>"})


_LLAMA2 = _instructed("<<SYS>>\n{text}\n<</SYS>>\n\n", "{text} [/INST]", "{text}", "[INST] ")
_VICUNA = ("USER: {text}\n", "ASSISTANT: {text}</s>\n", "ASSISTANT:")
_DEEPSEEK_USER, _DEEPSEEK_REPLY = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"

_LAYOUTS = {
    "deepseek": _three_roles(
        "{text}", "### Instruction:\n{text}\n", "### Response:\n{text}\n<|EOT|>\n", "### Response:\n"
    ),
    "deepseek2": _three_roles("{text}\n\n", "User: {text}\n\n", "Assistant: {text}" + _DEEPSEEK_END, "Assistant:"),
    "deepseek3": _three_roles(
        "{text}\n\n", _DEEPSEEK_USER + "{text}", _DEEPSEEK_REPLY + "{text}" + _DEEPSEEK_END, _DEEPSEEK_REPLY
    ),
    "falcon3": _uniform("<|{role}|>\n{text}\n"),
    "gpt-oss": _Layout(
        {"assistant": "<|start|>assistant<|message|>{text}<|return|>", "": "<|start|>{role}<|message|>{text}<|end|>"},
        "<|start|>assistant",
    ),
    "granite": _uniform("<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n"),
    "llama2": _LLAMA2._replace(forms=_LLAMA2.forms | {"system": "{text}\n"}),
    "llama2-sys": _LLAMA2,
    "llama2-sys-bos": _LLAMA2._replace(round="<s>[INST] "),
    "llama2-sys-strip": _LLAMA2._replace(trimmed=("system", "user", "")),
    "llama3": _uniform("<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>", trims=True),
    "megrez": _uniform("<|role_start|>{role}<|role_end|>{text}<|turn_end|>"),
    "mistral-v1": _instructed("{text}\n\n", "{text} [/INST]", " {text}", " [INST] "),
    "mistral-v3": _instructed("{text}\n\n", "{text}[/INST]", " {text}", "[INST] ", trimmed=("",)),
    "mistral-v3-tekken": _instructed("{text}\n\n", "{text}[/INST]", "{text}", "[INST]"),
    "mistral-v7": _mistral_v7(" "),
    "mistral-v7-tekken": _mistral_v7(""),
    "phi3": _uniform("<|{role}|>\n{text}<|end|>\n"),
    "phi4": _uniform("<|im_start|>{role}<|im_sep|>{text}<|im_end|>"),
    "smolvlm": _Layout(
        {
            "system": "{text}\n\n",
            "user": "User: {text}<end_of_utterance>\n",
            "": "Assistant: {text}<end_of_utterance>\n",
        },
        "Assistant:",
        start="<|im_start|>",
    ),
    "vicuna": _three_roles("{text}\n\n", *_VICUNA),
    "vicuna-orca": _three_roles("SYSTEM: {text}\n", *_VICUNA),
    "zephyr": _uniform("<|{role}|>\n{text}<|endoftext|>\n"),
}

_SIGNS = (
    ("phi4", "<|im_start|>", "<|im_sep|>"),
    ("smolvlm", "<|im_start|>", "<end_of_utterance>"),
    ("chatml", "<|im_start|>"),
    ("mistral-v7", "[INST]", "[SYSTEM_PROMPT]"),
    ("mistral-v1", "' [INST] ' + system_message"),
    ("mistral-v1", " [INST]", "[AVAILABLE_TOOLS]"),
    ("mistral-v3-tekken", '"[INST]"', "[AVAILABLE_TOOLS]"),
    ("mistral-v3", "[INST]", "[AVAILABLE_TOOLS]"),
    ("llama2-sys-strip", "[INST]", "content.strip()"),
    ("llama2-sys-bos", "bos_token + '[INST]"),
    ("llama2-sys", "[INST]", "<<SYS>>"),
    ("llama2", "[INST]"),
    ("phi3", "<|assistant|>", "<|end|>"),
    ("falcon3", "<|assistant|>", "<|user|>", "</s>"),
    ("glmedge", "<|assistant|>", "<|user|>"),
    ("zephyr", "<|user|>", "<|endoftext|>"),
    ("vicuna-orca", "USER: ", "ASSISTANT: ", "SYSTEM: "),
    ("vicuna", "USER: ", "ASSISTANT: "),
    ("deepseek", "### Instruction:", "<|EOT|>"),
    ("llama3", "<|start_header_id|>", "<|end_header_id|>"),
    ("deepseek2", "'Assistant: ' + message['content'] + eos_token"),
    ("deepseek3", _DEEPSEEK_USER, _DEEPSEEK_REPLY, _DEEPSEEK_END),
    ("granite", "<|start_of_role|>"),
    ("megrez", "<|role_start|>"),
    ("gpt-oss", "<|start|>", "<|channel|>"),
)
"""A source belongs to the first family whose signs it all holds. GLM-Edge is listed so as not to pass for Zephyr."""

_RENDER_LAYOUT = r"""
{{- layout.start }}
{%- for message in messages %}
    {%- set key = message.role if message.role in layout.forms else "" %}
    {%- set before, _, after = layout.forms.get(key, "").partition("{text}") %}
    {%- set text = message.content or "" %}
    {%- if not loop.first and loop.previtem.role not in ("system", "user") %}{{ layout.round }}{% endif %}
    {%- if key in layout.forms %}
        {{- before.replace("{role}", message.role) }}
        {{- (text.strip(" \t\n\r\f\v") if key in layout.trimmed else text) ~ after }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ layout.reply }}{% endif %}"""

_SOURCES = {"chatml": CHATML} | {
    name: f"{{% set layout = {json.dumps(layout._asdict(), ensure_ascii=False)} %}}{_RENDER_LAYOUT}"
    for name, layout in _LAYOUTS.items()
}


def template_source(given: str | None, models_own: str | None, *, jinja: bool) -> str:
    """Returns the Jinja source that chats are rendered with. `given` is the value of --chat-template, if any."""
    source = given or models_own or "chatml"
    if source.strip() in _SOURCES:
        return _SOURCES[source.strip()]
    if jinja:
        return source
    name = next((name for name, *signs in _SIGNS if all(sign in source for sign in signs)), "")
    if name not in _SOURCES:
        raise StartupError(
            "--no-jinja: the chat template is like none that is built in; "
            f"drop the flag, or give --chat-template one of {', '.join(_SOURCES)}"
        )
    return _SOURCES[name]


def check_given_template(given: str | None) -> None:
    """Raises StartupError for a name that is not built in. It needs no model, so it can run before a download."""
    if given and "{{" not in given and "{%" not in given and given.strip() not in _SOURCES:
        raise StartupError(
            f"the chat template {given[:80]!r} is not built in; pass Jinja source or one of {', '.join(_SOURCES)}"
        )
