"""The state that the routes of a loaded model share: the model, its runtime and the front end's caches."""

import dataclasses
import logging
import time
from functools import lru_cache
from typing import Any, cast

from warmslot.actors.supervision.request_runner import RequestRunner
from warmslot.actors.supervision.runtime import Runtime
from warmslot.api.monitoring.activity import Activity, Overview
from warmslot.api.monitoring.metrics import Metrics
from warmslot.api.monitoring.sequences import Sequences
from warmslot.api.monitoring.trace_file import TraceFile
from warmslot.api.pipeline.adapters import AdapterScales
from warmslot.api.pipeline.breakers import BreakerIndex
from warmslot.api.pipeline.constraints import Constraints
from warmslot.api.pipeline.images import Images
from warmslot.api.pipeline.prompts import PromptEncoder
from warmslot.api.pipeline.sampling import check_sampling
from warmslot.cache.blobs import can_shift
from warmslot.chat.renderer import ChatRenderer
from warmslot.chat.replay import ReplyStore
from warmslot.chat.tenant_cache import TenantCache
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.model import Model
from warmslot.models.architecture import kv_shape
from warmslot.multimodal.numerics import encoder_digest
from warmslot.requests import SamplingParams
from warmslot.settings import Settings
from warmslot.speculative.building import with_drafter
from warmslot.version import VERSION

log = logging.getLogger("warmslot.server")

BUILD = f"warmslot-{VERSION}"
MAX_ACTIVE_TENANTS = 256  # the web page has the latest requests of this many
STORED_RESPONSES_BYTES = 256 << 20


class SharedState:
    """What all the models of a server have in common, and what outlasts any of them.

    With several front ends the driver holds it, and `api/front_ends/` has a subclass for each side.
    """

    def __init__(self, trace: TraceFile) -> None:
        self.trace, self.responses, self.created = trace, TenantCache(STORED_RESPONSES_BYTES), int(time.time())

    def new_replies(self, settings: Settings, model: Model) -> ReplyStore:
        return ReplyStore(model.template.source, settings.disk.folder)

    def new_sequences(self) -> Sequences:
        return Sequences()

    async def settle(self) -> None:
        """Waits until all that this front end has stored or released is there for a request to any other."""

    async def gather_metrics(self) -> None:
        """Brings the other front ends' counts into this process."""

    async def activities(self, app: "AppState", tenant: bytes) -> list[Overview]:
        """Returns each front end's part of a tenant's activity."""
        return [app.activity_of(tenant).overview()]


class AppState:
    """The server builds one when a model has loaded, and passes it to the handlers of that model's requests."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        limits: EngineLimits,
        requests: RequestRunner,
        shared: SharedState | None = None,
    ) -> None:
        self.shared = shared = shared or SharedState(TraceFile(settings.status.trace_path))
        self.settings = settings
        self.model = model
        self.limits = limits
        self.requests = requests
        self.names = settings.status.aliases or (model.name,)
        self.created = int(time.time())
        self.context_tokens = limits.context_tokens  # the most that one prompt and its reply may have
        if model.weights.spec.encoder:  # whose requests pack several inputs
            self.context_tokens = min(model.weights.spec.trained_context, limits.context_tokens - 1)
        self.encoder = PromptEncoder(model, self.context_tokens)
        self.adapters = AdapterScales(settings.adapters, model.weights.adapters)
        vision = model.weights.vision
        self.images = Images(settings.media, model, vision, encoder_digest(vision, settings)) if vision else None
        self.default_sampling = self.overridden(
            SamplingParams(**model.sampling_defaults), check_sampling(settings.defaults.sampling)
        )
        self.constraints = Constraints(settings.defaults, model.tokenizer)
        self.renderer = ChatRenderer(model.template, model.tokenizer.escaper, settings)
        self.replies = shared.new_replies(settings, model) if settings.chat.replay_replies else None
        self.responses, self.trace = shared.responses, shared.trace
        self.sequences, self.metrics = shared.new_sequences(), Metrics()
        self.activity_of = lru_cache(MAX_ACTIVE_TENANTS)(lambda tenant: Activity())
        self.breakers = BreakerIndex(model.tokenizer)
        self._can_shift = can_shift(with_drafter(kv_shape(model.weights.spec), model.weights))
        self._has_warned_of_shifts = False
        self.shifts_context = settings.defaults.context_shift and self._can_shift
        if settings.defaults.context_shift or settings.defaults.cache_reuse:
            self.grants_shift()

    @property
    def runtime(self) -> Runtime:
        """Only the driver has one, so the other front ends forward the routes that use it."""
        return cast(Runtime, self.requests)

    def overridden(self, sampling: SamplingParams, given: dict[str, Any]) -> SamplingParams:
        """Returns `sampling` with the options that a request or the flags give."""
        if "logit_bias" in given:
            given = given | {"logit_bias": self.encoder.token_biases(given["logit_bias"])}
        return dataclasses.replace(sampling, **given)

    def grants_shift(self) -> bool:
        """Says whether the model's KV can be shifted, and logs the first refusal."""
        if not self._can_shift and not self._has_warned_of_shifts:
            self._has_warned_of_shifts = True
            log.warning(
                "--cache-reuse, n_cache_reuse and --context-shift are off: this model's state cannot be shifted"
            )
        return self._can_shift
