"""llama-server's /infill, which answers as /completion does."""

from typing import Annotated

from msgspec import Meta

from warmslot.api.dialects.native import NativeBody, NativeWriter
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.infill import ExtraFile, Infill
from warmslot.api.pipeline.prompts import Mixed
from warmslot.api.pipeline.request import GenerationRequest


class InfillBody(NativeBody, kw_only=True):
    input_prefix: Mixed
    input_suffix: Mixed
    input_extra: Annotated[list[ExtraFile], Meta(max_length=4096)] | None = None
    prompt: str = ""  # what has been typed of the middle


class InfillRequest(GenerationRequest):
    body: InfillBody

    def prompt_tokens(self, prompt: Mixed) -> list[int]:
        body, extra = self.body, self.body.input_extra or ()
        texts = body.input_prefix, body.input_suffix, prompt
        infill = Infill(self.app, [*texts, *(each.filename + each.text for each in extra)])
        return self.app.encoder.fitting(infill.cut_to_fit(*texts, extra, self.length()[0]))


DIALECT = Dialect(InfillBody, InfillRequest, NativeWriter)
