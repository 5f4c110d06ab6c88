"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmslot.errors import InvalidRequestError, StartupError

MAX_RENDER_S = 20  # of CPU time

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class _RefusalError(Exception):
    """The template called `raise_exception`."""


class ChatTemplate:
    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        self._defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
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
    ) -> str:
        conversation = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return _in_time(self._template.generate(self._defaults | (variables or {}) | conversation))
        except _RefusalError as error:
            raise InvalidRequestError(f"the chat template rejects these messages: {error}") from error
        except Exception as error:  # a template is a program, and fails in any way on data that it does not expect
            raise InvalidRequestError(f"the chat template cannot render these messages: {error}") from error

    def check(self, variables: dict[str, Any]) -> None:
        """Raises StartupError if the simplest conversation crashes the template. It may reject it on purpose."""
        try:
            self.render([{"role": "user", "content": "Hello"}], variables={"tools": []} | variables)
        except InvalidRequestError as error:
            if not isinstance(error.__cause__, _RefusalError):
                hint = "; --chat-template-kwargs sets variables" * isinstance(error.__cause__, jinja2.UndefinedError)
                raise StartupError(f"it fails on a single user message: {error.__cause__}{hint}") from error


def _in_time(pieces: Iterator[str]) -> str:
    """Some templates take quadratic time, and nothing else can stop the thread that renders."""
    text, deadline = [], time.thread_time() + MAX_RENDER_S
    while some := list(islice(pieces, 64)):
        text += some
        if time.thread_time() > deadline:
            raise TimeoutError(f"it takes over {MAX_RENDER_S} s")
    return "".join(text)


def override_source(value: str) -> str:
    """The Jinja source that a value of --chat-template stands for."""
    if "{{" in value or "{%" in value:
        return value
    if value.strip() == "chatml":
        return CHATML
    raise StartupError(f"the chat template {value[:80]!r} is not built in; pass chatml or a template's Jinja source")


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return encoder.encode(value) if isinstance(value, str) else "".join(encoder.iterencode(value))  # shares the GIL


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)
