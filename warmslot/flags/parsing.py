"""Builds `Settings` from a command line and an environment."""

import difflib
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from warmslot.actors.ray_host.job import job_defaults
from warmslot.api.pipeline.sampling import check_sampling
from warmslot.errors import InvalidRequestError, StartupError
from warmslot.flags.foreign import IGNORED, REFUSED, stand_in
from warmslot.flags.kinds import ENV_PREFIX, Flag, Ignored, Option, Refused
from warmslot.flags.options import DEFAULT_MODEL, HISTORY_KEY, OPTIONS, RERANK_KEY
from warmslot.flags.sampling import SAMPLING
from warmslot.flags.values import FOREIGN_DRAFTERS, switch
from warmslot.kernels.kv_format import KvFormat
from warmslot.settings import Drafter, HttpSettings, RouterSettings, Settings

FLAGS = (*OPTIONS, *IGNORED, *REFUSED)
_BY_NAME = {name: flag for flag in FLAGS for name in flag.names}
_VARIABLES = {name for flag in FLAGS for name in (*flag.variables, *flag.negating_variables)}
_MODEL_FLAGS = {_BY_NAME[name] for name in ("--model", "--hf-repo")}
_BY_KEY = {
    **{name.lstrip("-"): name for name in _BY_NAME},
    **{variable: flag.long_name for flag in FLAGS for variable in flag.variables},
    **{variable: flag.negations[0] for flag in FLAGS for variable in flag.negating_variables},
}
_ROUTER_FLAGS = {_BY_NAME[name] for name in ("--models-dir", "--models-preset")}
_NAMING_FLAGS = {_BY_NAME[name] for name in ("--alias", "--tags", "--mmproj")}
_SERVER_KEYS = {
    *vars(HttpSettings()),
    *vars(RouterSettings()).keys() - {"sleep_idle_s"},
    *("ray_address", "replicas", "token_port", "web_page", "trace_path", "log_file", "verbose", "stop_on_eof"),
}
"""These options hold for a whole router, so no preset can set them."""

_KEY_VARIABLES = [name for option in OPTIONS if option.key == "api_keys" for name in option.variables]


class _Use(NamedTuple):
    flag: Flag
    name: str  # the flag or variable, as the user spelled it
    text: str


def parse_flags(
    arguments: Sequence[str], environment: Mapping[str, str], presets: Sequence[Mapping[str, str]] = ()
) -> tuple[Settings, list[str]]:
    """Returns the settings and a line to log for each ignored flag or variable. A StartupError names every fault.

    With `presets`, the settings are those of one of a router's models.
    """
    given, sampling, faults = dict[str, Any](), dict[str, Any](), list[str]()
    uses, notes = _uses(arguments, environment, presets, faults)
    for flag, name, text in uses:
        if other := stand_in(flag.long_name, text):
            notes[flag] = f"taking {name} {text!r} as {' '.join(other).removesuffix(' on')}"
            flag, text = _BY_NAME[other[0]], other[1]
        try:
            if isinstance(flag, Option) and flag in SAMPLING:
                sampling |= check_sampling({flag.key: flag.value(text, sampling.pop(flag.key, ()))})
            elif isinstance(flag, Option):
                given[flag.key] = flag.value(text, given.get(flag.key, ()))
            elif isinstance(flag, Ignored):
                notes[flag] = f"ignoring {name}: {flag.reason}"
            elif isinstance(flag, Refused):
                _require_neutral(flag, text)
        except (ValueError, InvalidRequestError) as error:
            faults.append(f"{name}: {error}")
    if faults:
        raise StartupError("; ".join(dict.fromkeys(faults)))
    if "api_keys" not in given and (empty := [name for name in _KEY_VARIABLES if name in environment]):
        raise StartupError(f"{empty[0]}: the value is empty; give it one, or unset it for a server without keys")
    drafters, left_out = _choose_drafters(given)
    given = job_defaults(environment) | given | {"sampling": sampling, "draft.drafters": drafters}
    settings = Settings()
    for key, value in _resolved(given).items():
        name, *path = key.split(".")
        settings = settings.updated(**{name: _replaced(settings.options()[name], path, value)})
    for flag, name, text in uses:
        if isinstance(flag, Option) and (reason := _why_unused(flag.key, text, settings)):
            notes.setdefault(flag, f"ignoring {name}: {reason}")
    return settings, [*left_out, *notes.values(), *_unknown_variables(environment)]


def _replaced(old: Any, path: Sequence[str], value: object) -> object:
    """Returns a copy of a dataclass with this value at a path of fields. An empty path replaces all of it."""
    return replace(old, **{path[0]: _replaced(getattr(old, path[0]), path[1:], value)}) if path else value


def _resolved(given: dict[str, Any]) -> dict[str, Any]:
    """Applies the rules by which one flag bears on another, and returns the value of each field that is set."""
    if given.get("slots") == 0:
        raise StartupError("--parallel: a server needs at least one slot")
    if given.get("slots") == -1:
        del given["slots"]
    given.setdefault("kv_unified", "slots" not in given)
    if ("ssl_cert_file" in given) != ("ssl_key_file" in given):
        raise StartupError("HTTPS needs both --ssl-cert-file and --ssl-key-file")
    if isinstance(given.get("front_ends"), tuple) and not given.get("ray_address"):
        raise StartupError("--front-ends: nodes need a cluster (--ray-address); on one machine, give a number")
    if "hf_repo" not in given:
        if "hf_file" in given:
            raise StartupError("--hf-file: needs --hf-repo")
        given.setdefault("model", DEFAULT_MODEL)
    if given.pop(RERANK_KEY, False):
        given["pooling"] = "rank"
    variables = given.pop(HISTORY_KEY, {}) | given.get("chat_template_kwargs", {})
    device, gpus = given.get("device", ("auto", ()))
    kv = {name: given.pop(key) for name in vars(KvFormat()) if (key := f"kv_format.{name}") in given}
    return given | {
        "chat_template_kwargs": variables,
        "device": "cpu" if given.get("gpu_layers") == 0 else device,
        "gpus": gpus,
        "gpu_layers": max(given.get("gpu_layers", 0), 0),
        "shifts_kv": bool(given.get("cache_reuse") or given.get("context_shift")),
        "kv_format": KvFormat.of(kv.pop("keys", KvFormat.keys), kv.pop("values", KvFormat.values), **kv),
    }


def _choose_drafters(given: Mapping[str, Any]) -> tuple[tuple[Drafter, ...], list[str]]:
    """Returns the drafters, and a line to log for each one that cannot be used. Leaving one out costs only speed.

    A draft model that is named drafts, unless the type is none or one that takes the model for a head.
    """
    named, has_model = set(given.get("draft.drafters", ())), "draft.model" in given or "draft.hf_repo" in given
    faults = {name: "Warmslot lacks this drafter" for name in FOREIGN_DRAFTERS if name in named}
    if "draft-simple" in named and ("draft-mtp" in named or not has_model):
        faults["draft-simple"] = "the MTP head drafts" if has_model else "it needs a model, given with -md or -hfd"
    if has_model and named != {"none"} and named.isdisjoint(("draft-mtp", *FOREIGN_DRAFTERS)):
        named.add("draft-simple")
    drafters = tuple(name for name in get_args(Drafter) if name in named and name not in faults)
    return drafters, [f"ignoring --spec-type {name}: {fault}" for name, fault in faults.items()]


def _why_unused(key: str, text: str, settings: Settings) -> str:
    """Returns the reason for which an option that was given has no effect, or "" if it has one."""
    if key.startswith("disk.") and not settings.disk.folder:
        return "it needs --kv-disk-dir"
    if key.startswith("kv_format.tail_") and text != "0" and not settings.cache.kv_format.tail_tokens:
        return "only a quantised cache has a tail"
    if key.startswith("draft.") and key != "draft.drafters" and not settings.draft.drafters:
        return "it needs a --spec-type"
    return ""


def _uses(
    arguments: Sequence[str], environment: Mapping[str, str], presets: Sequence[Mapping[str, str]], faults: list[str]
) -> tuple[list[_Use], dict[Flag, str]]:
    """Returns the uses that nothing overrides, and notes on those that are left out.

    The command line overrides the presets, a later preset an earlier one, and all of them the variables.
    """
    variables, typed = list(_read_environment(environment)), list(_read_arguments(deque(arguments), faults))
    notes, flags = dict[Flag, str](), {use.flag for use in variables + typed}

    def without(uses: list[_Use], unused: Collection[Flag], reason: str) -> list[_Use]:
        notes.update({use.flag: f"ignoring {use.name}: {reason}" for use in uses if use.flag in unused})
        return [use for use in uses if use.flag not in unused]

    if flags & _ROUTER_FLAGS:
        unused, reason = _NAMING_FLAGS, "it belongs in the preset of one model"
        if flags & _MODEL_FLAGS:
            unused, reason = _ROUTER_FLAGS, "a model is given, so the server has only that one"
        variables, typed = without(variables, unused, reason), without(typed, unused, reason)
    of_server = [flag for flag in OPTIONS if flag.key in _SERVER_KEYS]
    layers = [without(list(_read_preset(each, faults)), of_server, "it holds for the whole server") for each in presets]
    uses = variables
    for layer in (*layers, typed):
        overridden = {use.flag for use in layer}
        if _BY_NAME["--model"] in overridden:
            overridden.add(_BY_NAME["--hf-file"])
        if overridden & _MODEL_FLAGS:
            overridden |= _MODEL_FLAGS | ({_BY_NAME["--mmproj"]} if layer is not typed else set())
        uses = [use for use in uses if use.flag not in overridden] + layer
    return uses, notes


def _read_environment(environment: Mapping[str, str]) -> Iterator[_Use]:
    for flag in FLAGS:
        negated = [_Use(flag, name, "off") for name in flag.negating_variables if environment.get(name)]
        yield from negated or [_Use(flag, name, environment[name]) for name in flag.variables if environment.get(name)]


def _unknown_variables(environment: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(environment):
        if name.startswith((ENV_PREFIX, "LLAMA_API_KEY")) and environment[name] and name not in _VARIABLES:
            yield f"ignoring {name!r}: no flag has this variable; see warmslot serve --help"


def preset_arguments(presets: Sequence[Mapping[str, str]]) -> tuple[str, ...]:
    """Writes presets as flags that any client may see."""
    texts = {use.flag: use.text for preset in presets for use in _read_preset(preset, [])}
    shown = [flag for flag in texts if isinstance(flag, Option) and flag.key not in {*_SERVER_KEYS, "hf_token"}]
    return tuple(word for flag in shown for word in (flag.long_name, texts[flag]))


def _read_preset(preset: Mapping[str, str], faults: list[str]) -> Iterator[_Use]:
    """A key is a flag without its dashes, or a variable. A switch's value says whether it is given."""
    for key, text in preset.items():
        if not (name := _BY_KEY.get(key) or _BY_KEY.get(key.replace("_", "-"))):
            faults.append(_unknown(f"--{key}"))
        elif name not in (flag := _BY_NAME[name]).negations:
            yield _Use(flag, key, text)
        else:
            try:
                yield _Use(flag, key, "off" if switch(text) else "on")
            except ValueError as error:
                faults.append(f"{key}: {error}")


def _read_arguments(words: deque[str], faults: list[str]) -> Iterator[_Use]:
    while words:
        name, attached = _split(words.popleft())
        flag = _BY_NAME.get(name)
        if flag is None:
            faults.append(_unknown(name))
            while words and not re.match(r"--?[a-zA-Z]", words[0]):  # these may be its values
                words.popleft()
        elif attached is not None and name in flag.negations:
            faults.append(f"{name}: takes no value")
        elif attached is not None:
            yield _Use(flag, name, attached)
        elif flag.placeholders:
            yield _Use(flag, name, " ".join(_take_value(words, name, place) for place in flag.placeholders))
        else:
            yield _Use(flag, name, "off" if name in flag.negations else "on")


def _split(word: str) -> tuple[str, str | None]:
    if not word.startswith("--"):
        return word, None
    name, equals, value = word.partition("=")
    return name.replace("_", "-"), value if equals else None


def _take_value(words: deque[str], name: str, placeholder: str) -> str:
    if placeholder.startswith("["):
        return words.popleft() if words and not words[0].startswith("-") else "on"
    if not words or _split(words[0])[0] in _BY_NAME:
        raise StartupError(f"{name}: needs a value, as in {name} {placeholder}")
    return words.popleft()


def _unknown(name: str) -> str:
    if not name.startswith("-"):
        return f"unexpected argument {name!r}; a model is given with -m"
    close = difflib.get_close_matches(name, _BY_NAME, n=1, cutoff=0.75)
    return f"unknown flag {name!r}; " + (f"did you mean {close[0]}?" if close else "see warmslot serve --help")


def _require_neutral(flag: Refused, text: str) -> None:
    spellings = {text.lower()}
    with suppress(ValueError):
        spellings.add(f"{float(text):g}" if flag.placeholders else "on" if switch(text) else "off")
    if spellings.isdisjoint(flag.neutral_values):
        allowed = f"; it can only be {' or '.join(flag.neutral_values)}" if flag.neutral_values else ""
        raise ValueError(f"Warmslot does not support {flag.lacking}{allowed}")
