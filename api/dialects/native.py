"""llama-server's own dialect: /completion."""

from typing import Annotated, Any

from msgspec import Meta

from warmslot.api.http.context import sse
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.generation import Dialect
from warmslot.api.pipeline.prompts import TextCompletionFields
from warmslot.api.pipeline.request import GenerationRequest
from warmslot.api.pipeline.response_writer import ResponseWriter
from warmslot.api.pipeline.sampling import generation_settings


class NativeBody(TextCompletionFields, kw_only=True):
    response_fields: Annotated[list[Annotated[str, Meta(max_length=128)]], Meta(max_length=128)] | None = None

    def __post_init__(self) -> None:
        self.echo = self.prompt_logprobs = None

    def top_logprobs_wanted(self) -> int | None:
        return super().top_logprobs_wanted() or int(self.logprobs or 0) or None


class NativeWriter(ResponseWriter):
    body: NativeBody

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        self._prompt_texts = [self.app.model.tokenizer.decode(prompt.tokens) for prompt in request.prompts]
        self._with_new_line: set[int] = set()

    def chunks(self, event: Event) -> bytes:
        if "\n" in event.text:
            self._with_new_line.add(event.choice.index)
        data = b"".join(sse(self._partial(event.emptied()) | {"prompt_progress": at}) for at in self.progress(event))
        if event.tokens:
            data += sse(self._partial(event))
        if event.finish:
            data += sse(self._final(event.emptied(), event.choice.index in self._with_new_line))
        return data

    def whole(self) -> object:
        finals = [self._final(result, "\n" in result.text) for result in self.results()]
        return finals if len(finals) > 1 else finals[0]

    def _partial(self, event: Event) -> dict[str, Any]:
        choice = event.choice
        chunk = {
            "index": choice.index,
            "content": event.text,
            "tokens": [sampled.token for sampled in event.tokens],
            "stop": False,
            "id_slot": choice.latest.slot_id,
            "tokens_predicted": choice.decoded_tokens,
            "tokens_evaluated": len(choice.request.prompt),
        }
        if event.tokens and self.has_logprobs:
            chunk["completion_probabilities"] = self.probabilities(event.tokens)
        if self.body.timings_per_token:
            chunk |= choice.measures()
        return chunk

    def _final(self, event: Event, has_new_line: bool) -> dict[str, Any]:
        choice, body = event.choice, self.body
        final = self._partial(event) | {
            "stop": True,
            "model": self.app.names[0],
            "prompt": self._prompt_texts[choice.index // body.choices_per_prompt],
            "generation_settings": generation_settings(choice.request.sampling, choice.request.max_tokens)
            | {
                "stop": body.stop_strings,
                "stream": bool(body.stream),
                "n_keep": self.request.cache_options.keep_tokens,
                "n_discard": body.n_discard or 0,
                "n_probs": choice.request.top_logprobs or 0,
                "post_sampling_probs": choice.request.post_sampling,
                "timings_per_token": bool(body.timings_per_token),
            },
            "has_new_line": has_new_line,
            "truncated": event.finish == "context" or choice.latest.is_truncated,
            "approximate": choice.latest.is_approximate,
            "stop_type": event.finish if event.finish in ("eos", "word") else "limit",
            "stopping_word": choice.text.stop_string or "",
            "tokens_cached": self._held_tokens(choice),
            **choice.measures(),
        }
        if not self.body.return_tokens:
            final["tokens"] = []
        return _selected(final, body.response_fields) if body.response_fields else final

    def _held_tokens(self, choice: Choice) -> int:
        tokens, shift = len(choice.request.prompt) + max(choice.decoded_tokens - 1, 0), choice.request.context_shift
        return shift.held_tokens(tokens, self.app.limits.context_tokens) if shift else tokens


def _selected(answer: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Returns the values at paths such as "timings/prompt_n", by path. Paths that lead nowhere are left out."""
    selected = {}
    for path in paths:
        value: Any = answer
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


DIALECT = Dialect(NativeBody, GenerationRequest, NativeWriter)
