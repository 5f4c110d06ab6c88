"""What the front end asks of the slots, and what comes back. Slot actors import this, so it stays light."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

DEFAULT_SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
SAMPLERS = (*DEFAULT_SAMPLERS, "adaptive_p")
MAX_TOP_LOGPROBS = 1024

Finish = Literal["eos", "limit", "context", "halted"]
"""A stop token, `max_tokens`, a full context, or the receiver hanging up."""

FIRST_IMAGE_TOKEN = 2**30
"""In a prompt, ids from here on stand for parts of an image. The cache knows its content by them."""

Source = Literal["slot", "shared", "ram", "disk", "replica"]
SOURCES: tuple[Source, ...] = get_args(Source)
"""Of cached tokens. "shared" ones were on the device, from another sequence than the slot's last."""

Pooling = Literal["none", "mean", "cls", "last"]


@dataclass(frozen=True)
class SamplingParams:
    """llama-server's sampling settings, under its names and with its defaults."""

    seed: int = -1  # -1 asks for a random one; the front end picks it, so a request's seed is never negative
    temperature: float = 0.8
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    min_keep: int = 0
    repeat_last_n: int = 64
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float = -1.0  # negative: adaptive_p is off, even if `samplers` names it
    adaptive_decay: float = 0.9
    samplers: tuple[str, ...] = DEFAULT_SAMPLERS
    logit_bias: tuple[tuple[int, float], ...] = ()  # -inf bans a token
    ignore_eos: bool = False  # bans the request's stop tokens


class ContextShift(NamedTuple):
    """What to drop when a reply fills the context."""

    keep_tokens: int  # at the start; at most the context less 4 are kept
    discard_tokens: int = 0  # after them; 0: half of the rest

    def cut(self, context_tokens: int) -> tuple[int, int]:
        """How many tokens a shift keeps, and how many it then drops. The one just drawn has no KV, and is neither."""
        keep = max(0, min(self.keep_tokens, context_tokens - 4))
        rest = context_tokens - 1 - keep
        return keep, min(rest, self.discard_tokens or max(1, rest // 2))

    def held_tokens(self, computed_tokens: int, context_tokens: int) -> int:
        """How many are left in the context once that many have been computed."""
        _, discard = self.cut(context_tokens)
        return computed_tokens - max(0, -((context_tokens - 1 - computed_tokens) // discard)) * discard


class Grammar(NamedTuple):
    """What a reply must match."""

    source: str  # in llguidance's Lark syntax
    prefix: str = ""  # the start of the reply, which the prompt ends with; control tokens are spelled out


class ReasoningBudget(NamedTuple):
    """Ends reasoning that goes on for too long. Control tokens in these texts are spelled out."""

    tokens: int  # that may be sampled after the opening
    opening: str  # "" if the prompt has opened it; otherwise it counts only at the start of the reply
    closing: str
    forced: str  # written once the tokens are spent; it holds `closing`
    call: str = ""  # ends the reasoning too


class ImageInput(NamedTuple):
    digest: bytes  # of its content, and of the encoder
    start: int  # the place of its first token in the prompt
    end: int  # and past its last; markup may lie between them
    data: bytes  # for the encoder


@dataclass(frozen=True)
class EngineRequest:
    """One sequence to generate. A request with `n` choices is `n` requests."""

    id: int  # unique within its front end
    prompt: list[int]  # not empty, and shorter than a slot's context
    sampling: SamplingParams
    max_tokens: int = -1  # -1: until the context is full; 0: only read the prompt
    stop_tokens: frozenset[int] = frozenset()
    dry_breakers: tuple[tuple[int, ...], ...] = ()  # `dry_sequence_breakers` as token sequences
    top_logprobs: int | None = None  # None: no logprobs at all; 0: the sampled token's alone
    post_sampling: bool = False  # report the distribution that the samplers leave, not the model's
    cache_prompt: bool = True
    slot_id: int | None = None
    tenant: bytes = b""  # a digest; requests of different tenants share nothing
    anchor_tokens: int = 0  # of a chat's prompt, those that other chats are likely to start with too
    cache_reuse: int = 0  # the shortest run of the slot's tokens to shift into place; 0: none
    context_shift: ContextShift | None = None
    grammar: Grammar | None = None
    reasoning_budget: ReasoningBudget | None = None
    pooling: Pooling | None = None  # asks for the prompt's embedding, with `max_tokens` 0 and no `cache_prompt`
    images: tuple[ImageInput, ...] = ()
    turn_ends: frozenset[int] = frozenset()  # the tokens that end a message, after which prompts tend to branch
    max_draft_tokens: int = -1  # of one draft, within the server's own limit; -1: that limit
    replied_tokens: int = 0  # the last of the prompt, which an earlier attempt at this request drew
    sampler_state: float | None = None  # `RequestSampler`'s state, where that attempt left it

    @property
    def is_guided(self) -> bool:
        return bool(self.max_tokens and (self.grammar or self.reasoning_budget))


class EngineOutput(NamedTuple):
    """What one step did for one request; each accepted draft has another. It travels as a msgpack array."""

    request_id: int
    slot_id: int
    cached_tokens: int  # of the prompt, found in the cache
    read_tokens: int  # of the prompt, cached or computed so far
    prompt_ms: float
    predicted_ms: float
    token: int | None  # None while the prompt is being read; a stop token is delivered too
    logprob: float | None
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first
    finish: Finish | None
    is_approximate: bool = False  # it has read shifted KV
    is_truncated: bool = False  # a context shift has dropped tokens
    embedding: bytes = b""  # little-endian f32: once if it is pooled, else the rows of the tokens just read
    recompute_reason: str = ""  # why cached tokens were computed again, on a model with state
    drafted_tokens: int = 0  # checked so far
    accepted_tokens: int = 0  # of those
    sampler_state: float = 0.0  # all of a sampler's state that does not follow from the tokens
    sources: tuple[int, ...] = (0,) * len(SOURCES)  # of `cached_tokens`
    pauses: int = 0  # times that it has had to wait for room in the pool
    losses: int = 0  # of its slot, device or scheduler; the front end fills it in
    exact_tokens: int = 0  # before its shifted KV, if it has read any
