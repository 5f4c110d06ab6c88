"""The loaded model and its runtime, as the routes see them."""

import asyncio
import dataclasses
import logging
import time
from typing import Any, TypeVar

from warmslot.actors.supervision.runtime import Runtime
from warmslot.api.monitoring.activity import Activities
from warmslot.api.monitoring.metrics import Metrics
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.pipeline.breakers import BreakerIndex
from warmslot.api.pipeline.constraints import Constraints
from warmslot.api.pipeline.fields import MAX_CHOICES, GenerationFields
from warmslot.api.pipeline.images import Images
from warmslot.api.pipeline.prompts import PromptEncoder
from warmslot.api.pipeline.request import GenerationRequest, Prompt
from warmslot.api.pipeline.sampling import MAX_BIASES, MAX_INT32, check_sampling, given_sampling
from warmslot.cache.blobs import can_shift
from warmslot.cache.misses import Sequences
from warmslot.chat.renderer import ChatRenderer
from warmslot.chat.replay import ReplyStore
from warmslot.chat.tenant_cache import TenantCache
from warmslot.errors import InvalidRequestError
from warmslot.kernels.interface import EngineLimits
from warmslot.models.architecture import kv_shape
from warmslot.models.model import Model
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.settings import Settings
from warmslot.speculative.building import with_drafter
from warmslot.version import VERSION

log = logging.getLogger("warmslot.server")

MAX_BIAS_TEXT_CHARS = 2**16
MAX_UNSTREAMED_SHIFTED_TOKENS = 2**20  # of one choice, which is held in memory and has no context to end it
STORED_RESPONSES_BYTES = 256 << 20
_UNTIL_CONTEXT_IS_FULL = -2  # a value of -n

Value = TypeVar("Value")


class AppState:
    def __init__(self, settings: Settings, model: Model, limits: EngineLimits, runtime: Runtime) -> None:
        self.settings = settings
        self.model = model
        self.limits = limits
        self.runtime = runtime
        self.names = settings.status.aliases or (model.name,)
        self.build = f"warmslot-{VERSION}"
        self.created = int(time.time())
        self.encoder = PromptEncoder(model, limits.context_tokens)
        self.images = Images(settings, model, model.weights.vision) if model.weights.vision else None
        self.default_sampling = self._overridden(
            SamplingParams(**model.sampling_defaults), check_sampling(settings.defaults.sampling)
        )
        self.constraints = Constraints(settings, model.tokenizer)
        self.renderer = ChatRenderer(
            model.template,
            model.tokenizer.control_tokens,
            settings.template.chat_template_kwargs,
            jinja=settings.template.jinja,
            parses_chat=settings.chat.parses_chat,
        )
        self.replies = ReplyStore(model.template.source, settings.disk.folder) if settings.chat.replay_replies else None
        self.responses = TenantCache(STORED_RESPONSES_BYTES)
        self.trace = TraceFile(settings.status.trace_path)
        self.sequences, self.metrics, self.activities = Sequences(), Metrics(), Activities()
        self._breakers = BreakerIndex(model.tokenizer)
        self._has_refused_shifts = False
        may_shift = self._may_shift(settings.defaults.context_shift or settings.defaults.cache_reuse > 0)
        self._shifts_context = settings.defaults.context_shift and may_shift

    def request(self, fields: GenerationFields, prompts: list[Prompt]) -> GenerationRequest:
        choices_per_prompt = fields.n_cmpl or fields.n or 1
        if (choices := len(prompts) * choices_per_prompt) > MAX_CHOICES:
            raise InvalidRequestError(
                f"invalid n: {choices_per_prompt} for each of {len(prompts)} prompts is over {MAX_CHOICES} choices"
            )
        sampling = self._overridden(self.default_sampling, given_sampling(fields))
        if (biases := len(sampling.logit_bias)) * choices > MAX_BIASES:
            raise InvalidRequestError(
                f"invalid logit_bias: {biases} tokens times {choices} choices is over {MAX_BIASES}"
            )
        max_tokens, shifts_context = self._length(fields)
        cache_reuse = _first_given(fields.n_cache_reuse, default=self.settings.defaults.cache_reuse)
        slot_id = _first_given(fields.id_slot, default=-1)
        return GenerationRequest(
            prompts=prompts,
            choices_per_prompt=choices_per_prompt,
            sampling=sampling,
            max_tokens=max_tokens,
            stop_strings=(fields.stop,) if isinstance(fields.stop, str) else tuple(fields.stop or ()),
            top_logprobs=fields.top_logprobs_wanted(),
            post_sampling=bool(fields.post_sampling_probs),
            cache_prompt=_first_given(fields.cache_prompt, default=self.settings.defaults.cache_prompt),
            cache_salt=fields.cache_salt or "",
            cache_reuse=cache_reuse if self._may_shift(cache_reuse > 0) else 0,
            shifts_context=shifts_context,
            keep_tokens=_first_given(fields.n_keep, default=self.settings.defaults.keep_tokens),
            discard_tokens=fields.n_discard or 0,
            max_draft_tokens=_first_given(fields.max_draft_tokens, default=-1),
            slot_id=None if slot_id < 0 else slot_id % self.runtime.slot_count,
            stream=bool(fields.stream),
            returns_tokens=bool(fields.return_tokens),
            reports_progress=bool(fields.return_progress),
            timings_per_token=bool(fields.timings_per_token),
        )

    async def requests(self, request: GenerationRequest, tenant: bytes) -> list[EngineRequest]:
        for grammar in {prompt.grammar for prompt in request.prompts if prompt.grammar}:
            await self.constraints.check(grammar)
        breakers = request.sampling.dry_sequence_breakers
        sequences = await asyncio.to_thread(self._breakers.sequences, breakers) if request.uses_dry else ()
        return request.requests(self.runtime.new_request_id, self.model.tokenizer, tenant, sequences)

    def _may_shift(self, is_wanted: bool) -> bool:
        is_possible = can_shift(with_drafter(kv_shape(self.model.weights.config), self.model.weights))
        if is_wanted and not is_possible and not self._has_refused_shifts:
            self._has_refused_shifts = True
            log.warning(
                "--cache-reuse, n_cache_reuse and --context-shift are off: this model's state cannot be shifted"
            )
        return is_possible

    def _length(self, fields: GenerationFields) -> tuple[int, bool]:
        """A request's `max_tokens`, and whether it goes on when its context is full."""
        asked = _first_given(fields.n_predict, fields.max_completion_tokens, fields.max_tokens, default=-1)
        max_tokens = self.settings.defaults.max_tokens if asked < 0 else min(asked, MAX_INT32)
        if not self._shifts_context or max_tokens == _UNTIL_CONTEXT_IS_FULL:
            return max(max_tokens, -1), False
        if not fields.stream and not 0 <= max_tokens <= MAX_UNSTREAMED_SHIFTED_TOKENS:
            return MAX_UNSTREAMED_SHIFTED_TOKENS, True
        return max_tokens, True

    def _overridden(self, sampling: SamplingParams, given: dict[str, Any]) -> SamplingParams:
        if "logit_bias" in given:
            given = given | {"logit_bias": self._token_biases(given["logit_bias"])}
        return dataclasses.replace(sampling, **given)

    def _token_biases(self, biases: tuple[tuple[int | str, float], ...]) -> tuple[tuple[int, float], ...]:
        """A bias on text applies to each of its tokens."""
        if (chars := sum(len(target) for target, _ in biases if isinstance(target, str))) > MAX_BIAS_TEXT_CHARS:
            raise InvalidRequestError(
                f"invalid logit_bias: it has {chars} characters of text; the limit is {MAX_BIAS_TEXT_CHARS}"
            )
        return tuple(
            (token, bias)
            for target, bias in biases
            if target != ""
            for token in self.encoder.mixed([target], "logit_bias", add_special=False, parse_special=False)
        )


def _first_given(*values: Value | None, default: Value) -> Value:
    return next((value for value in values if value is not None), default)
