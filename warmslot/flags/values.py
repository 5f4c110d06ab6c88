"""Parsers of the flags' values. Each raises ValueError with a message that follows the flag's name."""

import csv
import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from warmslot.requests import MAX_ADAPTER_SCALE
from warmslot.settings import MAX_FRONT_ENDS

_SWITCH = dict.fromkeys(("on", "true", "enabled", "1"), True) | dict.fromkeys(("off", "false", "disabled", "0"), False)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_NGRAM_NAMES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
FOREIGN_DRAFTERS = ("draft-eagle3", "draft-dflash", "draft-dspark")  # llama-server has these too
_INT_MAX = 2**31 - 1


def switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError(f"expected one of {', '.join(_SWITCH)}, got {text!r}")
    return _SWITCH[text.lower()]


def opposite_switch(text: str) -> bool:
    return not switch(text)


def switch_or_auto(text: str) -> bool | None:
    return None if text.lower() in ("auto", "-1") else switch(text)


def history_variables(text: str) -> dict[str, bool]:
    """Templates have several names for the choice to keep earlier reasoning, so each of them is set."""
    keeps = switch(text)
    dropping = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
    return {"preserve_thinking": keeps} | dict.fromkeys(dropping, not keeps)


def number(low: float | None = None, high: float = _INT_MAX, kind: type[float] = float) -> Callable[[str], float]:
    name = "an integer" if kind is int else "a number"

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            raise ValueError(f"expected {name}, got {text!r}") from None
        if low is not None and not low <= value <= high:
            raise ValueError(f"expected {name} from {low} to {high}, got {text!r}")
        return value

    return parse


integer = partial(number, kind=int)


def unless(neutral: int, parse: Callable[[str], float]) -> Callable[[str], float | None]:
    """Gives None for the number by which llama-server's flag leaves the model's own value."""
    return lambda text: None if number()(text) == neutral else parse(text)


rope_base = unless(0, number(2, 10**15))
yarn_value = unless(-1, number(1e-6, 10**6))


def inverse_scale(text: str) -> float | None:
    scale = unless(0, number(1e-6, 10**6))(text)
    return scale and 1 / scale


def choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected {' or '.join(choices)}, got {text!r}")
        return text.lower()

    return parse


def metadata(text: str) -> tuple[tuple[str, Any], ...]:
    """Parses KEY=TYPE:VALUE items. As in CSV, one that holds a comma is in double quotes."""
    try:
        [items] = csv.reader([filled(text).strip()], skipinitialspace=True)
    except csv.Error:
        raise ValueError(f"expected one line of comma-separated items, got {text!r}") from None
    return tuple(map(_metadata_item, items))


def _metadata_item(item: str) -> tuple[str, Any]:
    parsers: dict[str, Callable[[str], Any]] = {"bool": switch, "str": str}
    parsers |= {"int": integer(-(2**63), 2**63 - 1), "float": number(-1e38, 1e38)}
    if not (match := re.fullmatch(rf"([^=\s]+)=({'|'.join(parsers)}):(.*)", item, re.DOTALL)):
        raise ValueError(f"expected KEY=TYPE:VALUE with the type int, float, bool or str, got {item!r}")
    try:
        return match[1], parsers[match[2]](match[3])
    except ValueError as error:
        raise ValueError(f"{match[1]}: {error}") from None


def device(text: str) -> tuple[str, tuple[int, ...]]:
    """Returns the kind of device, and the indexes of the GPUs that are named."""
    name = text.strip().lower()
    if re.fullmatch(r"cuda[0-9]{1,3}(, *cuda[0-9]{1,3})*", name):
        return "cuda", tuple(dict.fromkeys(map(int, re.findall("[0-9]+", name))))
    if name not in ("auto", "cpu", "none", "cuda"):
        raise ValueError(f"expected auto, cpu, none, cuda or GPUs such as CUDA0,CUDA1, got {text!r}")
    return "cpu" if name == "none" else name, ()


def front_ends(text: str) -> int | tuple[str, ...]:
    """Parses a number, or a list of nodes by their addresses or host names."""
    if not re.search(r"[^\d\s+-]", text):
        return int(integer(1, MAX_FRONT_ENDS)(text))
    if len(nodes := tuple(dict.fromkeys(comma_list(text)))) not in range(1, MAX_FRONT_ENDS + 1):
        raise ValueError(f"expected a number or 1 to {MAX_FRONT_ENDS} nodes, got {text!r}")
    return nodes


def split_mode(text: str) -> str:
    """llama-server's `row` is its older form of tensor parallelism."""
    mode = choice("none", "layer", "row", "tensor")(text)
    return "tensor" if mode == "row" else mode


def shares(text: str) -> tuple[float, ...]:
    """Parses each GPU's share of the layers. As in llama-server, all zeros mean that none were given."""
    found = tuple(map(number(0), comma_list(text.replace("/", ","))))
    return found if any(found) else ()


def replicas(text: str) -> float:
    return 0 if text.strip().lower() == "auto" else integer(1, 1024)(text)


def ray_address(text: str) -> str:
    if not re.fullmatch(r"auto|[^\s/]+:[0-9]{1,5}", text):
        raise ValueError(f"expected auto, or the head's host and port as in 10.0.0.1:6379, got {text!r}")
    return text


def threads(text: str) -> float:
    return max(integer(-1, 1024)(text), 0)


def gpu_layers(text: str) -> float:
    return integer()({"auto": "-1", "all": str(_INT_MAX)}.get(text.lower(), text))


def all_or_none(text: str) -> int:
    return _INT_MAX if switch(text) else 0


def tail_tokens(text: str) -> float:
    """Parses the length of the exact tail. In `full=N,swa=M` only N counts, as window layers are always exact."""
    counts = {"full": 0.0}
    for part in text.lower().split(","):
        layers, _, count = part.strip().rpartition("=")
        if layers not in ("", "full", "swa"):
            raise ValueError(f"expected a number, auto or full=N,swa=N, got {text!r}")
        counts[layers or "full"] = 1024 if count == "auto" else integer(0, 1 << 20)(count)
    return counts["full"]


def drafters(text: str) -> tuple[str, ...]:
    known = choice("none", "draft-simple", "draft-mtp", *_NGRAM_NAMES, *FOREIGN_DRAFTERS)
    names = map(known, comma_list(text.replace("_", "-")))
    return tuple("ngram-simple" if name in _NGRAM_NAMES else name for name in names)


def default_drafters(text: str) -> tuple[str, ...]:
    return ("ngram-simple" if switch(text) else "none",)


def filled(text: str) -> str:
    if not text.strip():
        raise ValueError("the value is empty")
    return text


def alignment(text: str) -> float:
    return integer(0)(text) or 1


def path(text: str) -> str:
    """Makes the path absolute, since the actors have a home and a working directory of their own."""
    return os.path.abspath(os.path.expanduser(filled(text)))  # noqa: PTH100, PTH111 - Path's raises on an unknown ~user


def folder(text: str) -> str:
    if not os.path.isdir(absolute := path(text)):  # noqa: PTH112 - Path's raises on a long name
        raise ValueError(f"{text!r} is not a folder")
    return absolute


def route_prefix(text: str) -> str:
    if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~-]+)*", prefix := f"/{text.strip('/')}".rstrip("/"), re.ASCII):
        raise ValueError(f"expected a path of letters, digits and -._~ such as /llm, got {text!r}")
    return prefix


def idle_seconds(text: str) -> float:
    if not (seconds := integer(-1)(text)):
        raise ValueError("expected at least 1, or -1 for never")
    return seconds


def loras(text: str) -> tuple[tuple[str, float], ...]:
    return tuple((path(each), 1.0) for each in comma_list(text))


def scaled_loras(text: str) -> tuple[tuple[str, float], ...]:
    pairs = [each.rpartition(":") for each in comma_list(text)]
    if not all(name for name, _, _ in pairs):
        raise ValueError(f"expected PATH:SCALE, got {text!r}")
    return tuple((path(name), number(-MAX_ADAPTER_SCALE, MAX_ADAPTER_SCALE)(scale)) for name, _, scale in pairs)


def future_folder(text: str) -> str:
    """Accepts a folder that does not exist yet, as the server will make it."""
    return folder(text) if os.path.exists(path(text)) else path(text)  # noqa: PTH110 - as above


def comma_list(text: str) -> tuple[str, ...]:
    filled(text.replace(",", ""))
    return tuple(item.strip() for item in text.split(",") if item.strip())


def hosts(text: str) -> tuple[str, ...]:
    names = [os.path.expanduser(re.sub(r"\A\[(.*)\]\Z", r"\1", name)) for name in host_names(text)]  # noqa: PTH111
    return tuple(dict.fromkeys(names))


def host_names(text: str) -> tuple[str, ...]:
    if urls := [name for name in comma_list(text) if "://" in name]:
        raise ValueError(f"expected a host, not the URL {urls[0]!r}")
    return comma_list(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"expected a JSON object: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object, got {text!r}")
    return value


def _read(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path!r} is not UTF-8 text") from None


def text_file(path: str) -> str:
    if not (text := _read(path).strip()):
        raise ValueError(f"{path!r} is empty")
    return text


def json_object_file(path: str) -> dict[str, Any]:
    return json_object(text_file(path))


def keys(text: str) -> tuple[str, ...]:
    """Quotes alone are not a key, since `docker run --env-file` passes KEY="" on with its quotes."""
    filled(re.sub("""["',]""", "", text))
    return comma_list(text)


def key_file(path: str) -> tuple[str, ...]:
    lines = (line.strip() for line in _read(path).splitlines())
    keys = tuple(line for line in lines if line and not line.startswith("#"))
    if not keys:
        raise ValueError(f"{path!r} holds no key, which would leave the server open")
    return keys


def template_file(path: str) -> str:
    """Drops blank lines before the source and after its last tag, which would end up in every prompt."""
    source = re.sub(r"\A\s*\n|(?<=[%#}]})\s+\Z", "", _read(path))
    if not source.strip():
        raise ValueError(f"{path!r} is empty")
    return source


def sampler_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(";") if name.strip()]


def sequence_breaker(text: str) -> tuple[str, ...]:
    if text == "none":
        return ()
    return (re.sub(r"""\\([nrt'"\\])""", lambda match: _ESCAPES.get(match[1], match[1]), text),)


def logit_bias(text: str) -> tuple[tuple[int, float], ...]:
    match = re.fullmatch(r"(\d+)([+-][\d.][\d.e+-]*|-inf)", text.lower())
    if not match:
        raise ValueError(f"expected a token id and a signed bias, such as 15043+1 or 15043-inf, got {text!r}")
    return ((int(match[1]), number()(match[2])),)
