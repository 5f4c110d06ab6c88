"""From a command line and an environment to `Settings`."""

import difflib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, get_args

from warmslot.api.pipeline.sampling import check_sampling
from warmslot.errors import InvalidRequestError, StartupError
from warmslot.flags.foreign import IGNORED, REFUSED
from warmslot.flags.kinds import ENV_PREFIX, Flag, Ignored, Option, Refused
from warmslot.flags.options import DEFAULT_MODEL, DISK, DRAFT, KV_FORMAT, OPTIONS
from warmslot.flags.sampling import SAMPLING
from warmslot.flags.stand_ins import stand_in
from warmslot.flags.values import FOREIGN_DRAFTERS, switch
from warmslot.kernels.kv_format import KvFormat
from warmslot.settings import RAY_JOB_VARIABLE, DiskSettings, Drafter, DraftSettings, Settings

FLAGS = (*OPTIONS, *IGNORED, *REFUSED)
_BY_NAME = {name: flag for flag in FLAGS for name in flag.names}
_VARIABLES = {name for flag in FLAGS for name in (*flag.variables, *flag.negating_variables)}
_MODEL_FLAGS = {_BY_NAME[name] for name in ("--model", "--hf-repo")}
_KEY_VARIABLES = [name for option in OPTIONS if option.key == "api_keys" for name in option.variables]
_JOB_SAVE_S = 30  # of the time that Ray gives a job to stop, what is kept for saving the cache


class _Use(NamedTuple):
    flag: Flag
    name: str  # of the flag or variable, as the user gave it
    text: str


def parse_flags(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Returns the settings and a line to log for each ignored flag or variable. Raises StartupError."""
    given: dict[str, Any] = {}
    notes: dict[Flag, str] = {}
    uses = _uses(arguments, environment)
    for flag, name, text in uses:
        if other := stand_in(flag.long_name, text):
            notes[flag] = f"taking {name} {text!r} as {' '.join(other).removesuffix(' on')}"
            flag, text = _BY_NAME[other[0]], other[1]
        try:
            if isinstance(flag, Option):
                value = flag.parse(text)
                given[flag.key] = given.get(flag.key, ()) + value if flag.repeats and value else value
                if flag in SAMPLING:
                    given |= check_sampling({flag.key: given.pop(flag.key)})
            elif isinstance(flag, Ignored):
                notes[flag] = f"ignoring {name}: {flag.reason}"
            elif isinstance(flag, Refused):
                _require_neutral(flag, text)
        except (ValueError, InvalidRequestError) as error:
            raise StartupError(f"{name}: {error}") from None
    if "api_keys" not in given and (empty := [name for name in _KEY_VARIABLES if name in environment]):
        raise StartupError(f"{empty[0]}: the value is empty; give it one, or unset it for a server without keys")
    if "folder" not in given:
        notes |= {flag: f"ignoring {name}: it needs --kv-disk-dir" for flag, name, _ in uses if flag in DISK}
    draft, left_out = _draft({key[6:]: given.pop(key) for key in list(given) if key.startswith("draft.")})
    settings = _settings(_of_ray_job(environment) | given | {"draft": draft})
    if not settings.cache.kv_format.tail_tokens:
        tails = [use for use in uses if use.flag in KV_FORMAT[2:] and use.text != "0"]
        notes |= {flag: f"ignoring {name}: only a quantised cache has a tail" for flag, name, _ in tails}
    if not settings.draft.drafters:
        drafts = [use for use in uses if use.flag in DRAFT[2:]]
        notes |= {flag: f"ignoring {name}: it needs a --spec-type" for flag, name, _ in drafts} | notes
    return settings, [*left_out, *notes.values(), *_unknown_variables(environment)]


def _of_ray_job(environment: Mapping[str, str]) -> dict[str, Any]:
    """RAY_ADDRESS alone may be meant for other programs."""
    if not environment.get(RAY_JOB_VARIABLE):
        return {}
    allowed_s = int(environment.get("RAY_JOB_STOP_WAIT_TIME_S", 0))
    return {"ray_address": environment.get("RAY_ADDRESS", "auto"), "drain_timeout_s": max(0, allowed_s - _JOB_SAVE_S)}


def _uses(arguments: Sequence[str], environment: Mapping[str, str]) -> list[_Use]:
    """The variables that the command line does not override, then the command line."""
    typed = list(_read_arguments(deque(arguments)))
    overridden = {use.flag for use in typed}
    if overridden & _MODEL_FLAGS:
        overridden |= _MODEL_FLAGS
    if _BY_NAME["--model"] in {use.flag for use in typed}:
        overridden.add(_BY_NAME["--hf-file"])
    return [use for use in _read_environment(environment) if use.flag not in overridden] + typed


def _read_environment(environment: Mapping[str, str]) -> Iterator[_Use]:
    for flag in FLAGS:
        negated = [_Use(flag, name, "off") for name in flag.negating_variables if environment.get(name)]
        yield from negated or [_Use(flag, name, environment[name]) for name in flag.variables if environment.get(name)]


def _unknown_variables(environment: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(environment):
        if name.startswith((ENV_PREFIX, "LLAMA_API_KEY")) and environment[name] and name not in _VARIABLES:
            yield f"ignoring {name!r}: no flag has this variable; see warmslot serve --help"


def _read_arguments(words: deque[str]) -> Iterator[_Use]:
    while words:
        name, attached = _split(words.popleft())
        flag = _BY_NAME.get(name)
        if flag is None:
            raise StartupError(_unknown(name))
        if attached is not None and name in flag.negations:
            raise StartupError(f"{name}: takes no value")
        if attached is not None:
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


def _settings(given: dict[str, Any]) -> Settings:
    sampling = {option.key: given.pop(option.key) for option in SAMPLING if option.key in given}
    disk = {option.key: given.pop(option.key) for option in DISK if option.key in given}
    kv_format = {option.key: given.pop(option.key) for option in KV_FORMAT if option.key in given}
    given["kv_format"] = KvFormat.of(kv_format.pop("keys", "f16"), kv_format.pop("values", "f16"), **kv_format)
    if given.get("slots") == 0:
        raise StartupError("--parallel: a server needs at least one slot")
    if given.get("slots") == -1:
        del given["slots"]
    if "hf_file" in given and "hf_repo" not in given:
        raise StartupError("--hf-file: needs --hf-repo")
    if "hf_repo" not in given:
        given.setdefault("model", DEFAULT_MODEL)
    given["chat_template_kwargs"] = given.pop("history_variables", {}) | given.get("chat_template_kwargs", {})
    given.setdefault("kv_unified", "slots" not in given)
    given["device"], given["gpus"] = given.get("device", ("auto", ()))
    if given.get("gpu_layers") == 0:
        given["device"] = "cpu"
    given["gpu_layers"] = max(given.get("gpu_layers", 0), 0)
    given["threads"] = max(given.get("threads", 0), 0)
    return Settings.of(**given, sampling=sampling, disk=DiskSettings(**disk))


def _draft(given: dict[str, Any]) -> tuple[DraftSettings, list[str]]:
    """Also gives a line to log for each drafter that cannot be used. Leaving one out costs only speed.

    A draft model that is named drafts, unless the type is none or one that takes the model for a head.
    """
    named, has_model = set(given.pop("drafters", ())), "model" in given or "hf_repo" in given
    faults = {name: "Warmslot lacks this drafter" for name in FOREIGN_DRAFTERS if name in named}
    if "draft-simple" in named and ("draft-mtp" in named or not has_model):
        faults["draft-simple"] = "the MTP head drafts" if has_model else "it needs a model, given with -md or -hfd"
    if has_model and named != {"none"} and named.isdisjoint(("draft-mtp", *FOREIGN_DRAFTERS)):
        named.add("draft-simple")
    drafters = tuple(name for name in get_args(Drafter) if name in named and name not in faults)
    kv_format = KvFormat(given.pop("keys", "f16"), given.pop("values", "f16"))
    notes = [f"ignoring --spec-type {name}: {fault}" for name, fault in faults.items()]
    return DraftSettings(drafters, kv_format=kv_format, **given), notes
