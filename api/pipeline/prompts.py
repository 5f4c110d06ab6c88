"""Tokenises prompts as users write them: text, token ids, a mix of both, or a list of prompts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import msgspec

from warmslot.api.http.errors import ContextOverflowError, unsupported
from warmslot.api.pipeline.fields import MAX_CHOICES, GenerationFields, TopCount
from warmslot.chat.tenant_cache import TenantCache
from warmslot.errors import InvalidRequestError
from warmslot.loading.model import Model
from warmslot.requests import Grammar, ImageInput, ReasoningBudget

MAX_BIAS_TEXT_CHARS = 2**16
MAX_TEXT_PARTS = 4096  # the most strings in one mixed prompt
TURN_CACHE_BYTES = 64 << 20
_SLICE_CHARS = 2**16


class _Wrapped(msgspec.Struct):
    """llama-server's other form of a text."""

    prompt_string: str
    multimodal_data: list[str] | None = None

    def text(self) -> str:
        if self.multimodal_data:
            raise unsupported("multimodal_data (send images in a chat)")
        return self.prompt_string


Mixed = str | list[int | str]
Prompts = str | _Wrapped | list[int | str | _Wrapped | list[int | str]]


class TextCompletionFields(GenerationFields, kw_only=True):
    """The fields of the routes that take prompts rather than a chat."""

    prompt: Prompts
    logprobs: TopCount | bool | None = None  # llama-server's other name for n_probs


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, with what its choices share. The fields that `EngineRequest` has too mean the same."""

    tokens: list[int]
    echo: str = ""  # sent to the client ahead of the generated text
    anchor_tokens: int = 0
    grammar: Grammar | None = None
    reasoning_budget: ReasoningBudget | None = None
    images: tuple[ImageInput, ...] = ()


def split_prompts(given: Prompts, field: str = "prompt", limit: int = MAX_CHOICES) -> list[Mixed]:
    """Lists the prompts. As in llama-server, an array is one prompt if it holds a token id, and else several."""
    if not isinstance(given, list):
        return [given if isinstance(given, str) else given.text()]
    prompt = [part.text() if isinstance(part, _Wrapped) else part for part in given]
    prompts = [part for part in prompt if not isinstance(part, int)]
    if prompts and len(prompts) == len(prompt):
        if len(prompts) > limit:
            raise InvalidRequestError(f"invalid {field}: it lists {len(prompts)} prompts; the limit is {limit}")
        return prompts
    parts = [part for part in prompt if not isinstance(part, list)]
    if len(parts) < len(prompt):
        raise InvalidRequestError(f"invalid {field}: it mixes token ids with arrays")
    return [parts]


class _Turns(NamedTuple):
    """One tenant's part of the cache, so that no other can tell from a request's time what it has sent."""

    cache: TenantCache
    tenant: bytes

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.cache.get_many(self.tenant, keys)

    def put(self, key: str, packed: bytes) -> None:
        self.cache.put(self.tenant, key, packed)


class PromptEncoder:
    """Tokenises prompts, and refuses those that are empty or do not fit a slot's context."""

    def __init__(self, model: Model, context_tokens: int) -> None:
        self._model, self._turns = model, TenantCache(TURN_CACHE_BYTES)
        self._context_tokens = context_tokens
        self._most_tokens = context_tokens if model.weights.spec.encoder else context_tokens - 1  # a reply needs room

    def prompt(self, prompt: Mixed, field: str = "prompt") -> list[int]:
        text = prompt if isinstance(prompt, str) else "".join(_texts(prompt))
        self._refuse_hopeless(text, partial(self._model.tokenizer.encode, add_special=False))
        return self.fitting(self.mixed(prompt, field, add_special=True))

    def chat(self, rendered: str, tenant: bytes | None = None) -> list[int]:
        """Given a tenant, it keeps the turns' tokens for that tenant's next prompts."""
        self._refuse_hopeless(rendered, self._model.tokenizer.encode_escaped)
        return self.fitting(self._model.encode_chat(rendered, None if tenant is None else _Turns(self._turns, tenant)))

    def pair(self, first: str, second: str) -> tuple[list[int], int]:
        """Returns an encoder's input of two texts, and how many of its last tokens have the second token type."""
        self._refuse_hopeless(first + second, partial(self._model.tokenizer.encode, add_special=False))
        tokens, second_tokens = self._model.tokenizer.encode_pair(first, second)
        has_types = (encoder := self._model.weights.spec.encoder) and encoder.token_types > 1
        return self.fitting(tokens), second_tokens if has_types else 0

    def mixed(self, content: Mixed, field: str, *, add_special: bool, parse_special: bool = True) -> list[int]:
        """Tokenises text and token ids. Special tokens, such as BOS, are added only to text that comes first."""
        parts: Sequence[int | str] = [content] if isinstance(content, str) else content
        if (text_parts := len(_texts(parts))) > MAX_TEXT_PARTS:
            raise InvalidRequestError(f"invalid {field}: it has {text_parts} strings; the limit is {MAX_TEXT_PARTS}")
        self.check_ids((part for part in parts if isinstance(part, int)), field)
        tokens: list[int] = []
        encode = self._model.tokenizer.encode
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += encode(part, add_special=add_special and index == 0, parse_special=parse_special)
        return tokens

    def token_biases(self, biases: tuple[tuple[int | str, float], ...]) -> tuple[tuple[int, float], ...]:
        """Replaces each bias on a text with the same bias on each of its tokens."""
        if (chars := sum(len(target) for target, _ in biases if isinstance(target, str))) > MAX_BIAS_TEXT_CHARS:
            raise InvalidRequestError(
                f"invalid logit_bias: it has {chars} characters of text; the limit is {MAX_BIAS_TEXT_CHARS}"
            )
        return tuple(
            (token, bias)
            for target, bias in biases
            if target != ""
            for token in self.mixed([target], "logit_bias", add_special=False, parse_special=False)
        )

    def check_ids(self, tokens: Iterable[int], field: str) -> None:
        size = self._model.weights.spec.vocab_size
        for token in tokens:
            if not 0 <= token < size:
                raise InvalidRequestError(f"invalid {field}: token id {token} is outside the vocabulary of {size}")

    def fitting(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidRequestError("invalid prompt: it is empty")
        if len(tokens) > self._most_tokens:
            raise self._overflow(len(tokens))
        return tokens

    def _refuse_hopeless(self, text: str, encode: Callable[[str], list[int]]) -> None:
        """Bounds the work on a huge text by the size of the context: it is counted in slices, until far too long."""
        if len(text) <= max(4 * self._context_tokens, 4 * _SLICE_CHARS):
            return
        tokens = 0
        for end in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
            tokens += len(encode(text[end - _SLICE_CHARS : end]))
            if tokens > 2 * self._context_tokens:
                raise self._overflow(tokens * len(text) // end, is_estimate=True)

    def _overflow(self, tokens: int, is_estimate: bool = False) -> ContextOverflowError:
        is_fixed = bool(self._model.weights.spec.encoder)
        return ContextOverflowError(tokens, self._context_tokens, is_estimate=is_estimate, is_fixed=is_fixed)


def _texts(parts: Iterable[int | str]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]
