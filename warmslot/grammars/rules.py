"""Expressions in llguidance's Lark syntax. Each can be the whole right side of a rule."""

import json
from typing import Any


def json_rule(schema: dict[str, Any], *, strict: bool) -> str:
    """Unless `strict`, keywords that llguidance cannot enforce are passed over."""
    return f"%json {json.dumps(schema | {'x-guidance': {'lenient': not strict, 'coerce_one_of': True}})}"
