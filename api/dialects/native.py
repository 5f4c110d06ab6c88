"""llama-server's own dialect: /completion."""

from typing import Annotated, Any

from msgspec import Meta

from warmslot.api.app_state import AppState
from warmslot.api.http.context import RequestContext, sse
from warmslot.api.pipeline.events import Choice, Event
from warmslot.api.pipeline.fields import GenerationFields, TopCount
from warmslot.api.pipeline.generation import generate
from warmslot.api.pipeline.prompts import Prompts, split_prompts
from warmslot.api.pipeline.request import Prompt, sampling_params
from warmslot.api.pipeline.response_writer import ResponseWriter

_STOP_TYPES = {"eos": "eos", "word": "word"}


class NativeBody(GenerationFields, kw_only=True):
    prompt: Prompts
    logprobs: TopCount | bool | None = None  # llama-server's other name for n_probs
    response_fields: Annotated[list[Annotated[str, Meta(max_length=128)]], Meta(max_length=128)] | None = None

    def top_logprobs_wanted(self) -> int | None:
        return super().top_logprobs_wanted() or int(self.logprobs or 0) or None


class NativeWriter(ResponseWriter):
    def __init__(self, app: AppState, body: NativeBody) -> None:
        body.refuse_unsupported()
        grammar = app.constraints.grammar(body)
        prompts = [Prompt(app.encoder.prompt(prompt), grammar=grammar) for prompt in split_prompts(body.prompt)]
        super().__init__(app, body, prompts)
        self._prompt_texts = [app.model.tokenizer.decode(prompt.tokens) for prompt in prompts]
        self._response_fields = body.response_fields
        self._with_new_line: set[int] = set()

    def chunks(self, event: Event) -> bytes:
        choice = event.choice
        if "\n" in event.text:
            self._with_new_line.add(choice.index)
        data = b"".join(sse(self._partial(event.emptied()) | {"prompt_progress": at}) for at in self.progress(event))
        if event.tokens:
            data += sse(self._partial(event))
        if event.finish:
            data += sse(self._final(event.emptied(), choice.index in self._with_new_line))
        return data

    def whole(self, results: list[Event]) -> object:
        finals = [self._final(result, "\n" in result.text) for result in results]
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
        if event.tokens and self.request.top_logprobs is not None:
            chunk["completion_probabilities"] = self.probabilities(event.tokens)
        if self.request.timings_per_token:
            chunk |= choice.measures()
        return chunk

    def _final(self, event: Event, has_new_line: bool) -> dict[str, Any]:
        choice, request = event.choice, self.request
        final = self._partial(event) | {
            "stop": True,
            "model": self.app.names[0],
            "prompt": self._prompt_texts[choice.index // request.choices_per_prompt],
            "generation_settings": sampling_params(choice.request.sampling, request.max_tokens)
            | {
                "stop": request.stop_strings,
                "stream": request.stream,
                "n_keep": request.keep_tokens,
                "n_discard": request.discard_tokens,
                "n_probs": request.top_logprobs or 0,
                "post_sampling_probs": request.post_sampling,
                "timings_per_token": request.timings_per_token,
            },
            "has_new_line": has_new_line,
            "truncated": event.finish == "context" or choice.latest.is_truncated,
            "approximate": choice.latest.is_approximate,
            "stop_type": _STOP_TYPES.get(event.finish or "", "limit"),
            "stopping_word": choice.text.stop_string or "",
            "tokens_cached": self._held_tokens(choice),
            **choice.measures(),
        }
        if not request.returns_tokens:
            final["tokens"] = []
        return _selected(final, self._response_fields) if self._response_fields else final

    def _held_tokens(self, choice: Choice) -> int:
        tokens, shift = len(choice.request.prompt) + max(choice.decoded_tokens - 1, 0), choice.request.context_shift
        return shift.held_tokens(tokens, self.app.limits.context_tokens) if shift else tokens


def _selected(answer: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """The values at paths such as "timings/prompt_n", under those names. Paths that lead nowhere are left out."""
    selected = {}
    for path in paths:
        value: Any = answer
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


async def completion(app: AppState, ctx: RequestContext) -> None:
    await generate(await ctx.parse(NativeBody, lambda body: NativeWriter(app, body)), ctx)
