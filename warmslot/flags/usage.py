"""The text of `warmslot serve --help`."""

import textwrap
from functools import reduce

from warmslot.flags.kinds import Option
from warmslot.flags.options import SECTIONS
from warmslot.flags.sampling import SAMPLING
from warmslot.requests import SamplingParams
from warmslot.settings import Settings

_COLUMN = 36
_OPENING = """usage: warmslot serve [FLAG ...]

Serves a model over llama-server's routes. A flag beats its environment variable.
--list-devices prints the names that --device takes.
llama-server's other flags are ignored with a log line, or refused if replies or safety depend on them."""


def describe(option: Option) -> str:
    """Returns an option's help with its default, which takes the place of `{}` or else is added where it is telling."""
    name, *path = option.key.split(".")
    default = reduce(getattr, path, (vars(SamplingParams()) if option in SAMPLING else Settings().options()).get(name))
    if "(default:" in option.help:
        return option.help.format(",".join(default) if isinstance(default, tuple) else default)
    if not option.placeholders:
        return f"{option.help} (default: on)" if default == option.parse("on") else option.help
    return f"{option.help} (default: {default:.10g})" if isinstance(default, int | float) else option.help


def _entry(option: Option) -> str:
    text = " ".join([describe(option), *(f"[{variable}]" for variable in option.variables)])
    indent = " " * _COLUMN
    body = textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    head = f"  {option.usage}"
    return head + body[len(head) :] if len(head) < _COLUMN - 1 else f"{head}\n{body}"


def serve_help() -> str:
    sections = ("\n".join([f"{title}:", *map(_entry, options)]) for title, options in SECTIONS.items())
    return "\n\n".join([_OPENING, *sections])
