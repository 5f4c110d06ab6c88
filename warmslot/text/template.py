"""Renders chat templates as transformers does, in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from warmslot.errors import InvalidRequestError, StartupError
from warmslot.text.escaping import unescaped
from warmslot.text.template_sandbox import TemplateSandbox, read_only

MAX_RENDER_S = 20  # CPU time

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

NO_TOOLS: dict[str, Any] = {"tools": [], "functions": "[]"}
"""The variables for a template that cannot do without a list of tools."""

_DATE_VARIABLES = {"date_string": "%d %b %Y", "datetime": "%b %d %Y", "current_date": "%Y-%m-%d"}
_DATE_BLANKS = re.compile(r"(?<!\{)\{(today|yesterday)\}")  # Mistral's system prompts leave these to the server


class _RefusalError(Exception):
    """The template called `raise_exception`."""


class ChatTemplate:
    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        self.reply_gap = ""  # the space that the template puts before a past reply only; `PartsTemplate` detects it
        self._defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        self._has_blanks = "strftime_now" not in source and bool(_DATE_BLANKS.search(source))
        self.shows_date = self._has_blanks or any(name in source for name in ("strftime_now", *_DATE_VARIABLES))
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"line {error.lineno}: {error.message}") from error
        except (SyntaxError, RecursionError) as error:  # from compiling the Python that Jinja generates
            raise StartupError(str(error)) from error

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        add_generation_prompt: bool = True,
        variables: dict[str, Any] | None = None,
        day: date | None = None,
    ) -> str:
        """Returns the prompt. The template's date is `day`, by default today in the server's time zone."""
        now = datetime.combine(day, datetime.now().time()) if day else datetime.now()
        dates = {name: now.strftime(pattern) for name, pattern in _DATE_VARIABLES.items()}
        defaults = self._defaults | dates | {"strftime_now": now.strftime}
        template = _with_blanks_filled(self.source, now.date()) if self._has_blanks else self._template
        conversation = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return _in_time(template.generate(read_only(defaults | (variables or {}) | conversation)))
        except _RefusalError as error:
            raise InvalidRequestError(f"the chat template rejects these messages: {unescaped(str(error))}") from error
        except Exception as error:  # a template can fail in any way on data that it does not expect
            cause = unescaped(str(error))
            raise InvalidRequestError(f"the chat template cannot render these messages: {cause}") from error

    def probe(self, messages: list[dict[str, Any]], variables: dict[str, Any], opens_reply: bool = True) -> str:
        """Returns the prompt, or "" if the template refuses the messages."""
        with suppress(InvalidRequestError):
            return self.render(messages, add_generation_prompt=opens_reply, variables=variables)
        return ""

    def check(self, variables: dict[str, Any]) -> None:
        """Raises StartupError if the simplest conversation crashes the template. It may reject it on purpose."""
        try:
            self.render([{"role": "user", "content": "Hello"}], variables=NO_TOOLS | variables)
        except InvalidRequestError as error:
            if not isinstance(error.__cause__, _RefusalError):
                hint = "; --chat-template-kwargs sets variables" * isinstance(error.__cause__, jinja2.UndefinedError)
                raise StartupError(f"it fails on a single user message: {error.__cause__}{hint}") from error


@lru_cache(maxsize=4)
def _with_blanks_filled(source: str, today: date) -> jinja2.Template:
    days = {"today": today, "yesterday": today - timedelta(days=1)}
    return _environment().from_string(_DATE_BLANKS.sub(lambda blank: days[blank[1]].isoformat(), source))


def _in_time(pieces: Iterator[str]) -> str:
    """Joins a template's output under a deadline. Some take quadratic time, and nothing else can stop the thread."""
    text, deadline = [], time.thread_time() + MAX_RENDER_S
    while some := list(islice(pieces, 64)):
        text += some
        if time.thread_time() > deadline:
            raise TimeoutError(f"it takes over {MAX_RENDER_S} s")
    return "".join(text)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> TemplateSandbox:
    environment = TemplateSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = _refuse
    return environment


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Stands in for Jinja's `tojson`, which escapes HTML and sorts keys, unlike what models were trained on."""
    value = list(value) if isinstance(value, Iterator) else value  # as from the `map` filter
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return encoder.encode(value) if isinstance(value, str) else "".join(encoder.iterencode(value))  # yields the GIL


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)
