"""The fields that every generation route takes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from warmslot.api.http.errors import unsupported
from warmslot.api.http.tenants import Salt
from warmslot.api.pipeline.adapters import AdapterScale
from warmslot.api.pipeline.line_limits import LineLimits
from warmslot.api.pipeline.sampling import Count, CountOrAll, OptionFields
from warmslot.requests import MAX_TOP_LOGPROBS

MAX_CHOICES = 128  # the most for one request: its prompts times `n`

TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Length = Annotated[int, Meta(ge=-1)]  # clients write huge numbers for "no limit"
_ChoiceCount = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
_StopString = Annotated[str, Meta(max_length=1024)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Annotated[str, Meta(max_length=64)] | None = None
    schema: dict[str, Any] | None = None  # where llama-server takes the schema
    json_schema: JsonSchemaFormat | None = None


class GenerationFields(OptionFields, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n_predict: Length | None = None
    max_completion_tokens: Length | None = None
    max_tokens: Length | None = None
    n_cmpl: _ChoiceCount | None = None
    n: _ChoiceCount | None = None
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=256)] | None = None
    id_slot: CountOrAll | None = None
    cache_salt: Salt | None = None
    n_discard: Count | None = None
    n_probs: TopCount | None = None
    prompt_logprobs: TopCount | None = None  # vLLM's field, which OpenAI's two dialects answer
    post_sampling_probs: bool | None = None
    return_tokens: bool | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    max_draft_tokens: CountOrAll | None = msgspec.field(default=None, name="speculative.n_max")
    lora: list[AdapterScale] | None = None
    n_indent: Count | None = None
    t_max_predict_ms: float | None = None
    echo: bool | None = None
    store: bool | None = None  # if false, the reply store keeps a chat's reply off the disk
    grammar: str | None = None
    json_schema: dict[str, Any] | Literal[""] | None = None
    response_format: ResponseFormat | None = None

    # These would change the result, so `refuse_unsupported` lets only their neutral values pass.
    grammar_lazy: bool | None = None
    image_data: list[Any] | None = None
    preserved_tokens: list[Any] | None = None

    @property
    def choices_per_prompt(self) -> int:
        return self.n_cmpl or self.n or 1

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def line_limits(self) -> LineLimits | None:
        is_limited = self.n_indent or (self.t_max_predict_ms or 0) > 0
        return LineLimits(self.n_indent or 0, self.t_max_predict_ms or 0) if is_limited else None

    def top_logprobs_wanted(self) -> int | None:
        """Returns the value for `EngineRequest.top_logprobs`."""
        return self.n_probs or None

    def prompt_logprobs_wanted(self) -> int | None:
        """Returns the value for `EngineRequest.prompt_logprobs`."""
        return self.prompt_logprobs

    def unsupported_features(self) -> dict[str, object]:
        """Returns the features that this server lacks, each with a value that is true if the request asks for it."""
        return {
            "grammar_lazy": self.grammar_lazy and self.grammar,
            "image_data": self.image_data,
            "preserved_tokens": self.preserved_tokens,
        }

    def refuse_unsupported(self) -> None:
        for feature, is_asked_for in self.unsupported_features().items():
            if is_asked_for:
                raise unsupported(feature)
