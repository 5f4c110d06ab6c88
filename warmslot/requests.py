"""The engine's requests and outputs. Slot actors import this module, so it uses only the standard library."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

DEFAULT_SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
SAMPLERS = (*DEFAULT_SAMPLERS, "adaptive_p")
MAX_TOP_LOGPROBS = 1024
MAX_INT32 = 2**31 - 1
MAX_SEED = 2**63 - 1
MAX_ADAPTER_SCALE = 1000
MAX_FLOAT = 1e30  # leaves float32 room for sums of such values

_COUNT, _LENGTH = (0, MAX_INT32), (-1, MAX_INT32)  # a length of -1 means no limit
_REAL, _UNSIGNED, _DIVISOR = (-MAX_FLOAT, MAX_FLOAT), (0, MAX_FLOAT), (1e-6, MAX_FLOAT)

Finish = Literal["eos", "limit", "context", "halted"]
"""A sequence ends on a stop token, at `max_tokens`, with a full context, or when its receiver hangs up."""

FIRST_IMAGE_TOKEN = 2**30
"""In a prompt, ids from here on stand for parts of an image. The cache identifies the image by these ids."""

Source = Literal["slot", "shared", "ram", "disk", "replica"]
SOURCES: tuple[Source, ...] = get_args(Source)
"""These say where cached tokens came from. "shared" means the device, from a sequence other than the slot's last."""

TimePart = Literal["preparing", "waking", "queue", "restoring", "images", "prefill", "others", "preemption"]
TIME_PARTS: tuple[TimePart, ...] = get_args(TimePart)
"""These say what the time to first token was spent on."""

Pooling = Literal["none", "mean", "cls", "last", "rank"]
"""These say how a prompt's hidden states become an embedding. "rank" gives a reranker's score in its place."""


def _option(default: float, bounds: tuple[float, float] | None, flag: str = "", help: str = "", key: str = "") -> Any:
    """Declares an option with its flag (a `Flag.spec`) and its request field, whose JSON `key` defaults to its name."""
    return field(default=default, metadata={"bounds": bounds, "flag": flag, "help": help, "key": key})


@dataclass(frozen=True)
class CacheOptions:
    """The options, besides those of sampling, whose default a flag sets and a request may override."""

    cache_prompt: bool = _option(True, None, "--cache-prompt !--no-cache-prompt $", "reuse cached prefixes")
    cache_reuse: int = _option(
        0,
        _COUNT,
        "--cache-reuse N $",
        "shift runs of N or more tokens into place after an edit; not exact (default: {}, off)",
        key="n_cache_reuse",
    )
    keep_tokens: int = _option(
        0, _LENGTH, "--keep N", "first tokens that a shift keeps; -1 is the whole prompt", "n_keep"
    )


@dataclass(frozen=True)
class SamplingParams:
    """llama-server's sampling settings. /props shows their names and defaults and batch outputs hash them."""

    # The front end draws the random seed, so that of an `EngineRequest` is never negative.
    seed: int = _option(-1, (-MAX_SEED - 1, MAX_SEED), "-s --seed N", "seed; -1 draws one for each request")
    temperature: float = _option(0.8, _UNSIGNED, "--temp --temperature X $TEMPERATURE", "temperature; 0 is greedy")
    dynatemp_range: float = _option(0.0, _UNSIGNED, "--dynatemp-range X", "how far entropy moves the temperature")
    dynatemp_exponent: float = _option(1.0, _UNSIGNED, "--dynatemp-exp X", "exponent of that entropy")
    top_k: int = _option(40, _LENGTH, "--top-k N $", "keep the N likeliest tokens; 0 is off")
    top_p: float = _option(0.95, (0, 1), "--top-p X $", "keep this much probability; 1 is off")
    min_p: float = _option(0.05, (0, 1), "--min-p X $", "keep tokens at least this share as likely as the best")
    typical_p: float = _option(1.0, (0, 1), "--typical --typical-p X", "locally typical sampling; 1 is off")
    top_n_sigma: float = _option(
        -1.0, _REAL, "--top-nsigma --top-n-sigma X", "keep logits within X deviations of the best"
    )
    xtc_probability: float = _option(0.0, (0, 1), "--xtc-probability X", "chance of excluding the top choices")
    xtc_threshold: float = _option(0.1, (0, 1), "--xtc-threshold X", "probability that makes a token a top choice")
    min_keep: int = _option(0, _COUNT)
    repeat_last_n: int = _option(64, _LENGTH, "--repeat-last-n N", "tokens that penalties look back on; -1 is all")
    repeat_penalty: float = _option(1.0, _DIVISOR, "--repeat-penalty X $", "scales the logits of seen tokens; 1 is off")
    presence_penalty: float = _option(0.0, _REAL, "--presence-penalty X $", "subtracted once from a seen token")
    frequency_penalty: float = _option(
        0.0, _REAL, "--frequency-penalty X $", "subtracted for each time a token was seen"
    )
    dry_multiplier: float = _option(
        0.0, _UNSIGNED, "--dry-multiplier X", "penalty for repeated sequences (DRY); 0 is off"
    )
    dry_base: float = _option(1.75, _UNSIGNED, "--dry-base X", "its growth with each token of the repeat")
    dry_allowed_length: int = _option(2, _COUNT, "--dry-allowed-length N", "length of a repeat that goes free")
    dry_penalty_last_n: int = _option(64, _LENGTH, "--dry-penalty-last-n N", "tokens that DRY looks back on; -1 is all")
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: int = _option(0, (0, 2), "--mirostat N", "Mirostat version 1 or 2; 0 is off")
    mirostat_tau: float = _option(5.0, _UNSIGNED, "--mirostat-ent X", "its target entropy")
    mirostat_eta: float = _option(0.1, _UNSIGNED, "--mirostat-lr X", "its learning rate")
    adaptive_target: float = _option(
        -1.0,
        (-MAX_FLOAT, 1),
        "--adaptive-target X",
        "probability that adaptive_p aims at, if --samplers names it; negative is off",
    )
    adaptive_decay: float = _option(0.9, (0, 1), "--adaptive-decay X", "how slowly it forgets the tokens that it chose")
    samplers: tuple[str, ...] = DEFAULT_SAMPLERS
    logit_bias: tuple[tuple[int, float], ...] = ()  # -inf bans a token
    ignore_eos: bool = _option(False, None, "--ignore-eos", "never sample an end-of-generation token")


class ContextShift(NamedTuple):
    """Says which tokens to drop when a reply fills the context."""

    keep_tokens: int  # the tokens kept at the start, at most the context less 4
    discard_tokens: int = 0  # the tokens dropped after the kept ones; 0: half of the rest

    def cut(self, context_tokens: int) -> tuple[int, int]:
        """Returns how many tokens a shift keeps and drops. The token just sampled has no KV, so neither counts it."""
        keep = max(0, min(self.keep_tokens, context_tokens - 4))
        rest = context_tokens - 1 - keep
        return keep, min(rest, self.discard_tokens or max(1, rest // 2))

    def held_tokens(self, computed_tokens: int, context_tokens: int) -> int:
        """Returns how many tokens are left in the context once `computed_tokens` have been computed."""
        _, discard = self.cut(context_tokens)
        return computed_tokens - max(0, -((context_tokens - 1 - computed_tokens) // discard)) * discard


class Grammar(NamedTuple):
    """A grammar that a reply must match."""

    source: str  # in llguidance's Lark syntax
    prefix: str = ""  # the start of the reply, which the prompt ends with; control tokens are spelled out


class ReasoningBudget(NamedTuple):
    """Ends reasoning that goes on for too long. Control tokens in these texts are spelled out."""

    tokens: int  # how many tokens may be sampled after the opening
    opening: str  # "" if the prompt has opened it; otherwise it counts only at the start of the reply
    closing: str
    forced: str  # written once the tokens are spent; it holds `closing`
    call: str = ""  # the opening of a tool call, which ends the reasoning too


class ImageInput(NamedTuple):
    digest: bytes  # a hash of the image's content and of the encoder
    start: int  # the index of the image's first token in the prompt
    end: int  # the index past its last token; markup may lie in between
    data: bytes  # the encoder's input


class EncoderInput(NamedTuple):
    """One of the inputs whose tokens follow each other in the prompt of an encoder's request."""

    tokens: int
    second_tokens: int = 0  # how many of its last tokens have the second token type


class Adapters(NamedTuple):
    """The LoRA adapters under which a request is computed. The default is none."""

    scales: tuple[float, ...] = ()  # for each of the server's adapters
    digest: bytes = b""  # of the adapters in use and their scales; it is part of every page hash


@dataclass(frozen=True)
class EngineRequest:
    """One sequence to generate. An API request with `n` choices becomes `n` of these."""

    id: int  # unique within its front end
    prompt: list[int]  # not empty, and shorter than a slot's context
    sampling: SamplingParams
    max_tokens: int = -1  # -1: until the context is full; 0: only read the prompt
    stop_tokens: frozenset[int] = frozenset()
    dry_breakers: tuple[tuple[int, ...], ...] = ()  # `dry_sequence_breakers` as token sequences
    top_logprobs: int | None = None  # None: no logprobs at all; 0: the sampled token's alone
    prompt_logprobs: int | None = None  # as `top_logprobs`, for the prompt's tokens; not with images or `cache_reuse`
    post_sampling: bool = False  # report the distribution that the samplers leave, not the model's
    cache_prompt: bool = True
    slot_id: int | None = None
    tenant: bytes = b""  # a digest; requests of different tenants share nothing
    anchor_tokens: int = 0  # the length of the prompt's prefix that other chats are likely to share
    cache_reuse: int = 0  # the shortest chunk of the slot's tokens to reuse by KV shift; 0: none
    context_shift: ContextShift | None = None
    grammar: Grammar | None = None
    reasoning_budget: ReasoningBudget | None = None
    pooling: Pooling | None = None  # asks for the prompt's embedding, with `max_tokens` 0
    inputs: tuple[EncoderInput, ...] = ()  # an encoder gives an embedding for each
    adapters: Adapters = Adapters()  # noqa: RUF009 (it is immutable)
    images: tuple[ImageInput, ...] = ()
    turn_ends: frozenset[int] = frozenset()  # the tokens that end a message, after which prompts tend to branch
    max_draft_tokens: int = -1  # the longest draft, within the server's own limit; -1: that limit
    replied_tokens: int = 0  # how many of the prompt's last tokens an earlier attempt at this request sampled
    sampler_state: float | None = None  # `RequestSampler`'s state, where that attempt left it

    @property
    def is_guided(self) -> bool:
        return bool(self.max_tokens and (self.grammar or self.reasoning_budget))


class EngineOutput(NamedTuple):
    """One step's result for one request. Each accepted draft token adds another. It travels as a msgpack array."""

    request_id: int
    slot_id: int
    cached_tokens: int  # the prompt tokens that were found in the cache
    read_tokens: int  # the prompt tokens that are cached or computed so far
    prompt_ms: float
    predicted_ms: float
    token: int | None  # None during prefill; a stop token is delivered too
    logprob: float | None
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first
    finish: Finish | None
    is_approximate: bool = False  # the sequence has attended to shifted KV
    is_truncated: bool = False  # a context shift has dropped tokens
    embedding: bytes = b""  # little-endian f32: once if it is pooled, else the rows of the tokens just read
    recompute_reason: str = ""  # why cached tokens were computed again, on a model with state
    drafted_tokens: int = 0  # the draft tokens verified so far
    accepted_tokens: int = 0  # the draft tokens accepted so far
    sampler_state: float = 0.0  # all of a sampler's state that does not follow from the tokens
    sources: tuple[int, ...] = (0,) * len(SOURCES)  # `cached_tokens`, split by SOURCES
    preemptions: int = 0
    losses: int = 0  # how often it lost its slot, device or scheduler; the front end fills this in
    exact_tokens: int = 0  # the tokens that precede the shifted KV, if there is any
    scores: bytes = b""  # the prompt's logprobs, as `cache/scores.py` has them, once it has been read
    time_parts_ms: tuple[float, ...] = ()  # by TIME_PARTS, as the slot and the device saw them; with the first token
