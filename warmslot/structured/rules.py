"""Turns a JSON schema or a client's grammar into a Lark expression that can be the whole right side of a rule."""

import json
from functools import lru_cache
from typing import Any

from warmslot.errors import InvalidRequestError
from warmslot.structured.gbnf import gbnf_to_lark
from warmslot.structured.schemas import enforceable

MAX_GRAMMAR_CHARS = 2**19

_WHITESPACE = r"[ \t]{1,4}|[ \t]?(\r?\n){1,2}[ \t]{0,80}"
"""The whitespace allowed between JSON's symbols. It is bounded, or a small model might never write anything else."""


def json_rule(schema: dict[str, Any], *, strict: bool) -> str:
    """Unless `strict`, the rule ignores keywords that llguidance cannot enforce. Raises InvalidRequestError."""
    options = {
        "lenient": not strict,
        "coerce_one_of": True,
        "whitespace_pattern": _WHITESPACE,
        "json_allow_general_unicode_escapes": True,
    }
    return f"%json {json.dumps(enforceable(schema, strict=strict) | {'x-guidance': options})}"


@lru_cache(maxsize=16)
def grammar_rule(grammar: str) -> str:
    """Takes GBNF, or Lark that starts with `%llguidance`. Raises InvalidRequestError."""
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(
            f"invalid grammar: it has {len(grammar)} characters; the limit is {MAX_GRAMMAR_CHARS}"
        )
    return f"%lark {{\n{grammar if grammar.lstrip().startswith('%llguidance') else gbnf_to_lark(grammar)}\n}}"
