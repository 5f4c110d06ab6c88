"""Wraps llguidance's matcher, which says which tokens a grammar allows next."""

import re
from collections.abc import Sequence
from copy import copy
from types import SimpleNamespace
from typing import cast

import llguidance
import numpy as np

from warmslot.errors import InvalidRequestError
from warmslot.kernels.sampler_io import Mask, mask_of
from warmslot.requests import Grammar
from warmslot.structured.schemas import MAX_OPTIONAL_PROPERTIES
from warmslot.structured.vocabulary import Vocabulary
from warmslot.text.escaping import unescaped

MAX_CAUSE_CHARS = 400
STACK_BYTES = 16 << 20  # the stack of a thread that compiles grammars

# Where a grammar leaves no choice of text, the model still picks the tokens that spell it, so no encoder is needed.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# A mask allows a whole slice of the vocabulary at once where it can. llguidance's suit JSON strings; ours suit words.
_SLICES = [*llguidance.LLTokenizer.general_slices(), "[a-zA-Z ]{1,30}", " [a-zA-Z]{1,29}", "[a-zA-Z]{1,30}"]
# A row of the parser has four items for each optional property that may come next, and a mask may make several rows.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=5 * MAX_OPTIONAL_PROPERTIES,
    step_max_items=100 * MAX_OPTIONAL_PROPERTIES,
    step_lexer_fuel=1_000_000,
    verbose_errors=False,
)
_PLAIN_CAUSES = {
    "NoExtension": "no token is allowed here, as with a rule that only ever leads back to itself",
    "Parser Error: Current row has": "it is too ambiguous, or offers too many alternatives at one place",
    "panic: assertion failed: grammar.symbols.len()": "it has over 65,000 symbols; give fewer tools or smaller schemas",
}


class GrammarError(InvalidRequestError):
    """A grammar cannot be compiled, or cannot go on."""


class GrammarTokenizer:
    """The vocabulary as llguidance sees it. Building one holds the GIL; any thread may then use it.

    llguidance is given no end token, so it adds one after the last. Masks allow a request's stop tokens in its place.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.pieces()
        self.size = len(pieces)
        self.all_tokens = mask_of(np.arange(self.size), self.size)
        self._spelled = {pieces[token].decode(errors="replace"): token for token in vocabulary.special_tokens}
        self._spelled.pop("", None)
        described = SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=pieces,
            special_token_ids=list(vocabulary.special_tokens),
            bos_token_id=None,
            eos_token_id=None,
        )
        self.ll_tokenizer = llguidance.LLTokenizer(cast(llguidance.TokenizerWrapper, described), slices=[])
        self._is_sliced = False
        # llguidance marks special tokens with a leading 0xFF, so it does not give these pieces back as they were.
        self._own_pieces = {token: piece for token, piece in enumerate(pieces) if piece[:1] == b"\xff"}
        self._own_pieces |= {token: pieces[token] for token in vocabulary.special_tokens}

    def speed_up(self) -> None:
        """Slices the vocabulary: later matchers give the same masks faster, for thrice the build time and memory."""
        if not self._is_sliced:
            self.ll_tokenizer, self._is_sliced = self.ll_tokenizer.with_slices(_SLICES), True

    def piece(self, token: int) -> bytes:
        return self._own_pieces.get(token) or self.ll_tokenizer.decode_bytes([token])

    def spell(self, text: str, whole: str = "") -> list[int]:
        """Tokenises greedily, with unescaped control tokens as tokens. No token crosses an end of `whole`."""
        controls = sorted((each for each in self._spelled if each in text), key=len, reverse=True)
        tokens, tokenize = [], self.ll_tokenizer.greedy_tokenize
        for stretch in text.partition(whole) if whole else [text]:
            for part in re.split(f"({'|'.join(map(re.escape, controls))})", stretch) if controls else [stretch]:
                tokens += [self._spelled[part]] if part in controls else tokenize(unescaped(part))
        return tokens


class GrammarMatcher:
    """Tracks one reply's position in a grammar.

    Each is compiled anew: copies would share a cache, so whether one exceeds a limit would depend on the others.
    """

    def __init__(self, tokenizer: GrammarTokenizer, grammar: Grammar) -> None:
        self._tokenizer = tokenizer
        source = grammar.source + _OPTIONS
        self._matcher = llguidance.LLMatcher(tokenizer.ll_tokenizer, source, log_level=0, limits=_LIMITS)
        self._raise_if_failed("the grammar is not usable")
        tokens = tokenizer.spell(grammar.prefix)
        if (taken := self._matcher.try_consume_tokens(tokens)) < len(tokens):
            rest = b"".join(map(tokenizer.piece, tokens[taken : taken + 8])).decode(errors="replace")
            raise GrammarError(f"the reply to continue does not match the grammar, from {rest!r} on")

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def fork(self) -> "GrammarMatcher":
        """Returns a copy for draft tokens."""
        fork = copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def mask(self, stop_tokens: Mask) -> Mask:
        """Returns a mask that allows at least one token, and the stop tokens if the reply is complete."""
        bits, end = self._matcher.compute_bitmask(), self._tokenizer.size
        mask = np.frombuffer(bits, np.int32, len(stop_tokens))
        if not bits[end >> 3] >> (end & 7) & 1:  # a matcher that has failed allows the end too
            return mask
        self._raise_if_failed("the grammar cannot go on")
        mask = mask & self._tokenizer.all_tokens | (stop_tokens if self.is_complete else 0)
        if not np.count_nonzero(mask):
            raise GrammarError("the grammar cannot go on: it allows no token of the model's")
        return mask

    def accepts(self, tokens: Sequence[int]) -> bool:
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def take(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            self._raise_if_failed("the grammar cannot go on")

    def _raise_if_failed(self, summary: str) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"{summary}: {_cause(self._matcher.get_error())}")


def _cause(message: str) -> str:
    """Returns the cause in llguidance's message, without the lines of the grammar that it quotes."""
    if plain := next((words for start, words in _PLAIN_CAUSES.items() if message.startswith(start)), None):
        return plain
    cause = re.split(r"\n\s*(?:\d+ \||<)", message)[0]
    cause = re.sub(r"^(?:(?:at )?\d+\(\d+\): )+", "", cause)  # positions in a source that the user has not seen
    return " ".join(cause.split())[:MAX_CAUSE_CHARS]
