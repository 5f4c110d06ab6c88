"""llama-server's /infill, which answers as /completion does."""

from typing import Annotated

from msgspec import Meta

from warmslot.api.dialects.native import NativeBody, NativeWriter
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.infill import ExtraFile, Infill
from warmslot.api.pipeline.prompts import Mixed
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.api.pipeline.sampling import given_options
from warmslot.requests import SamplingParams

INFILL_MIN_P = 0.3
"""This stands in for llama-server's `infill` sampler, which llama.vim asks for and which keeps only likely tokens."""


class InfillBody(NativeBody, kw_only=True):
    input_prefix: Mixed
    input_suffix: Mixed
    input_extra: Annotated[list[ExtraFile], Meta(max_length=4096)] | None = None
    prompt: str = ""  # what has been typed of the middle

    def __post_init__(self) -> None:
        super().__post_init__()
        given = given_options(self, SamplingParams)
        if isinstance(samplers := given.get("samplers"), tuple) and "infill" in samplers:
            self.samplers = tuple("min_p" if name == "infill" else name for name in samplers)
            self.min_p = given.get("min_p", INFILL_MIN_P)


class InfillRequest(GenerationRequest):
    body: InfillBody

    def prompt_tokens(self, prompt: Mixed) -> list[int]:
        body, extra = self.body, self.body.input_extra or ()
        texts = body.input_prefix, body.input_suffix, prompt
        infill = Infill(self.app, [*texts, *(each.filename + each.text for each in extra)])
        return self.app.encoder.fitting(infill.cut_to_fit(*texts, extra, self.length()[0]))


DIALECT = Dialect(InfillBody, InfillRequest, NativeWriter)
