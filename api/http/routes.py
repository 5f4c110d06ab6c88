"""Maps each path to its handlers, and to the form of its errors."""

from collections.abc import Awaitable, Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple

from warmslot.api.app_state import AppState
from warmslot.api.dialects import chat, completions, native
from warmslot.api.dialects.anthropic import routes as anthropic
from warmslot.api.dialects.anthropic.writer import anthropic_error
from warmslot.api.dialects.responses import routes as responses
from warmslot.api.dialects.responses.writer import responses_error
from warmslot.api.endpoints import embeddings, slots, status, tokens
from warmslot.api.http.context import RequestContext
from warmslot.api.http.errors import ErrorForm
from warmslot.api.monitoring import routes as monitoring
from warmslot.api.pipeline.generation import generate
from warmslot.api.resumable import routes as streams

Handler = Callable[[AppState, RequestContext], Awaitable[None]]


class Route(NamedTuple):
    handlers: dict[str, Handler]  # by method
    error_form: ErrorForm = methodcaller("body")
    is_public: bool = False  # it needs no key
    is_polled: bool = False  # so it is logged only under --verbose


HEALTH = Route({"GET": status.health}, is_public=True, is_polled=True)
PAGE = Route({}, is_public=True, is_polled=True)
"""The server answers this route itself, since the page needs no model."""

_CHAT = Route({"POST": partial(generate, chat.DIALECT)})
_RESPONSES = Route({"POST": partial(generate, responses.DIALECT)}, responses_error)
_NATIVE = Route({"POST": partial(generate, native.DIALECT)})

ROUTES = {
    "/v1/chat/completions": _CHAT,
    "/chat/completions": _CHAT,
    "/v1/chat/completions/input_tokens": Route({"POST": chat.input_tokens}),
    "/chat/completions/input_tokens": Route({"POST": chat.input_tokens}),
    "/apply-template": Route({"POST": chat.apply_template}),
    "/v1/responses": _RESPONSES,
    "/responses": _RESPONSES,
    "/v1/responses/input_tokens": Route({"POST": responses.input_tokens}, responses_error),
    "/responses/input_tokens": Route({"POST": responses.input_tokens}, responses_error),
    "/v1/responses/{id}": Route({"GET": responses.retrieve, "DELETE": responses.delete}, responses_error),
    "/v1/responses/{id}/input_items": Route({"GET": responses.input_items}, responses_error),
    "/v1/messages": Route({"POST": partial(generate, anthropic.DIALECT)}, anthropic_error),
    "/v1/messages/count_tokens": Route({"POST": anthropic.count_tokens}, anthropic_error),
    "/v1/completions": Route({"POST": partial(generate, completions.DIALECT)}),
    "/completion": _NATIVE,
    "/completions": _NATIVE,
    "/v1/embeddings": Route({"POST": embeddings.openai_embeddings}),
    "/embedding": Route({"POST": embeddings.native_embeddings}),
    "/embeddings": Route({"POST": embeddings.native_embeddings}),
    "/v1/stream": Route({"GET": streams.follow, "DELETE": streams.cancel}),
    "/v1/stream/{id:.+}": Route({"GET": streams.follow, "DELETE": streams.cancel}),
    "/v1/streams/lookup": Route({"POST": streams.lookup}),
    "/tokenize": Route({"POST": tokens.tokenize}),
    "/detokenize": Route({"POST": tokens.detokenize}),
    "/health": HEALTH,
    "/v1/health": HEALTH,
    "/": PAGE,
    "/index.html": PAGE,
    "/web/{name}": PAGE,
    "/metrics": Route({"GET": monitoring.metrics}, is_polled=True),
    "/overview": Route({"GET": monitoring.overview}, is_polled=True),
    "/props": Route({"GET": status.props}),
    "/slots": Route({"GET": slots.slots}),
    "/slots/{id}": Route({"POST": slots.slot_action}),
    "/models": Route({"GET": status.models}),
    "/v1/models": Route({"GET": status.models}),
    "/v1/models/{name:.+}": Route({"GET": status.model}),
}
