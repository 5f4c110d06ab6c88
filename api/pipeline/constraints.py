"""Finds the grammar that a request asks for, and checks in a sandbox that it can be met."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from typing import Any

from warmslot.api.pipeline.fields import GenerationFields, ResponseFormat
from warmslot.errors import InvalidRequestError, StartupError
from warmslot.requests import Grammar
from warmslot.settings import RequestDefaults
from warmslot.structured.rules import grammar_rule, json_rule
from warmslot.structured.sandbox import GrammarSandbox
from warmslot.structured.vocabulary import Vocabulary
from warmslot.text.tokenizer import Tokenizer

MAX_SOURCE_CHARS = 2**22
MAX_CHECKS_AT_ONCE = 2
REMEMBERED_CHECKS = 1024


class Constraints:
    def __init__(self, defaults: RequestDefaults, tokenizer: Tokenizer) -> None:
        self._default_rule = _flags_rule(defaults)
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(MAX_CHECKS_AT_ONCE, "warmslot-grammars")
        self._idle: list[GrammarSandbox] = []
        self._errors: dict[bytes, str] = {}  # by grammar digest, "" if it is valid; least recently used first

    def rule(self, fields: GenerationFields) -> str | None:
        """Returns the right side of a Lark rule for the request's constraint, or else for that of the flags."""
        form = fields.response_format or ResponseFormat()
        given = {
            "grammar": bool(fields.grammar),
            "json_schema": isinstance(fields.json_schema, dict),
            "response_format": form.type not in (None, "", "text"),
        }
        if len(names := [name for name, is_given in given.items() if is_given]) > 1:
            raise InvalidRequestError(f"{' and '.join(names)} conflict: give only one of them")
        if fields.grammar:
            return grammar_rule(fields.grammar)
        if isinstance(fields.json_schema, dict):
            return _schema_rule(fields.json_schema)
        return _format_rule(form) if names else self._default_rule

    async def check(self, grammar: Grammar) -> None:
        """Raises InvalidRequestError unless a request can run under the grammar."""
        if (chars := len(grammar.source)) > MAX_SOURCE_CHARS:
            raise InvalidRequestError(
                f"the grammar is too large: it comes to {chars} characters; the limit is {MAX_SOURCE_CHARS}"
            )
        key = b"".join(hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in grammar)
        if (error := self._errors.pop(key, None)) is None:
            error = await asyncio.get_running_loop().run_in_executor(self._threads, self._find_error, grammar)
        self._errors[key] = error
        if len(self._errors) > REMEMBERED_CHECKS:
            del self._errors[next(iter(self._errors))]
        if error:
            raise InvalidRequestError(error)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self._tokenizer)

    def _find_error(self, grammar: Grammar) -> str:
        try:
            sandbox = self._idle.pop()
        except IndexError:
            sandbox = GrammarSandbox(self._vocabulary)
        try:
            return sandbox.find_error(grammar)
        finally:
            self._idle.append(sandbox)


def check_flags(defaults: RequestDefaults, vocabulary: Vocabulary) -> None:
    """Raises StartupError unless requests can run under the flags' constraint."""
    if rule := _flags_rule(defaults):
        with closing(GrammarSandbox(vocabulary)) as sandbox:
            if error := sandbox.find_error(Grammar(f"start: {rule}")):
                raise StartupError(f"{_flag(defaults)}: {error}")


def _flags_rule(defaults: RequestDefaults) -> str | None:
    if defaults.grammar and defaults.json_schema is not None:
        raise StartupError("--grammar and --json-schema conflict: give only one of them")
    try:
        if defaults.grammar:
            return grammar_rule(defaults.grammar)
        return None if defaults.json_schema is None else _schema_rule(defaults.json_schema)
    except InvalidRequestError as error:
        raise StartupError(f"{_flag(defaults)}: {error}") from None


def _flag(defaults: RequestDefaults) -> str:
    return "--grammar" if defaults.grammar else "--json-schema"


def _format_rule(form: ResponseFormat) -> str:
    if form.type not in ("json_object", "json_schema"):
        raise InvalidRequestError(
            f"invalid response_format: its type is {form.type!r}, not one of text, json_object and json_schema"
        )
    if form.json_schema and form.json_schema.schema is not None:
        return _schema_rule(form.json_schema.schema, strict=bool(form.json_schema.strict))
    return _schema_rule(form.schema)


def _schema_rule(schema: dict[str, Any] | None, *, strict: bool = False) -> str:
    return json_rule(schema or {"type": "object"}, strict=strict)
