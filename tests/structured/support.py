"""A vocabulary of bytes, and the question whether a rule matches a text."""

import msgpack

from warmslot.requests import Grammar
from warmslot.structured.matcher import GrammarError, GrammarMatcher, GrammarTokenizer
from warmslot.structured.vocabulary import Vocabulary


def vocabulary_of(pieces, special_tokens=()):
    return Vocabulary(msgpack.packb(pieces), frozenset(special_tokens))


BYTES = vocabulary_of([*(bytes([byte]) for byte in range(256)), b"<|end|>"], [256])
TOKENIZER = GrammarTokenizer(BYTES)


def matches(rule, text):
    """A rule that does not compile raises."""
    try:
        return GrammarMatcher(TOKENIZER, Grammar(f"start: {rule}", text)).is_complete
    except GrammarError as error:
        if "does not match" not in str(error):
            raise
        return False
