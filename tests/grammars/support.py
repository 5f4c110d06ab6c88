"""A vocabulary of bytes, and the question whether a rule matches a text."""

import msgpack

from warmslot.grammars.matching import GrammarError, Lexicon, Matcher
from warmslot.grammars.vocabulary import Vocabulary
from warmslot.jobs import Grammar


def vocabulary_of(pieces, special_tokens=()):
    return Vocabulary(msgpack.packb(pieces), frozenset(special_tokens))


BYTES = vocabulary_of([*(bytes([byte]) for byte in range(256)), b"<|end|>"], [256])
LEXICON = Lexicon(BYTES)


def matches(rule, text):
    """A rule that does not compile raises."""
    try:
        return Matcher(LEXICON, Grammar(f"start: {rule}", text)).is_complete
    except GrammarError as error:
        if "does not match" not in str(error):
            raise
        return False
