"""The errors that clients see. Their default form is llama-server's error object, whose code is the HTTP status."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from warmslot.errors import InvalidRequestError, WarmslotError

Value = TypeVar("Value")

_TYPES = {
    401: "authentication",
    403: "permission",
    404: "not_found",
    429: "rate_limit",
    500: "server",
    501: "not_supported",
}


def _blank(kind: type["ApiError"], *arguments: object) -> "ApiError":
    return kind.__new__(kind, *arguments)


class ApiError(WarmslotError):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets it pass between processes, whatever arguments a subclass takes."""
        return _blank, (type(self), *self.args), vars(self)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "unavailable" if self.status > 500 else "invalid_request")
        return {"error": {"code": self.status, "message": str(self), "type": f"{kind}_error"}}


ErrorForm = Callable[[ApiError], dict[str, Any]]


class ContextOverflowError(ApiError):
    def __init__(
        self, prompt_tokens: int, context_tokens: int, *, is_estimate: bool = False, is_fixed: bool = False
    ) -> None:
        size = f"about {prompt_tokens}" if is_estimate else prompt_tokens
        super().__init__(
            400,
            f"request ({size} tokens) exceeds the available context size ({context_tokens} tokens): "
            + ("shorten the text or split it" if is_fixed else "shorten the prompt or raise --ctx-size"),
        )
        self._sizes = {"n_prompt_tokens": prompt_tokens, "n_ctx": context_tokens}

    def body(self) -> dict[str, Any]:
        return {"error": super().body()["error"] | {"type": "exceed_context_size_error"} | self._sizes}


def unsupported(feature: str) -> InvalidRequestError:
    return InvalidRequestError(f"{feature} is not supported by this server")


def invalid_field(error: msgspec.ValidationError, within: str = "") -> InvalidRequestError:
    """Rewords msgspec's "Expected `int` - at `$.a.b`" to lead with the field, whose path starts with `within`."""
    problem, _, path = str(error).partition(" - at `$")
    field = (within + path.removesuffix("`")).removeprefix(".")
    return InvalidRequestError(f"invalid {field or 'request'}: {problem[0].lower()}{problem[1:]}")


def validated(value: object, kind: type[Value], field: str = "", *, strict: bool = True) -> Value:
    """Converts plain JSON to `kind`, or raises InvalidRequestError."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise invalid_field(error, field) from None
