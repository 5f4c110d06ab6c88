"""A response's output items. Each yields its events as pairs of the type after "response." and the fields."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from warmslot.api.dialects.responses.tools import BUILT_IN, Target
from warmslot.api.dialects.tools import free_form_input
from warmslot.chat.turns import Call, decode_arguments

Events = Iterator[tuple[str, dict[str, Any]]]


class OutputItem(ABC):
    id_prefix: str

    def __init__(self, reply_id: str, index: int) -> None:
        self.id = f"{self.id_prefix}_{reply_id}{index}"
        self.index = index
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def fields(self) -> dict[str, Any]: ...

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, "status": self.status} | self.fields()

    def open(self) -> Events:
        yield "output_item.added", {"output_index": self.index, "item": self.as_json()}

    def add(self, text: str, logprobs: list[dict[str, Any]]) -> Events:
        self._pieces.append(text)
        yield from ()

    def close(self, status: str) -> Events:
        self.status = status
        yield from self.closing_events()
        yield "output_item.done", {"output_index": self.index, "item": self.as_json()}

    def closing_events(self) -> Events:
        yield from ()

    def _about(self, **fields: Any) -> dict[str, Any]:
        return {"item_id": self.id, "output_index": self.index, **fields}


class _Prose(OutputItem):
    part_type: str

    def part(self) -> dict[str, Any]:
        return {"type": self.part_type, "text": self.text}

    def content(self) -> list[dict[str, Any]]:
        return [self.part()] if self._pieces else []

    def beside_text(self, logprobs: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        return self._about(content_index=0)

    def open(self) -> Events:
        yield from super().open()
        yield "content_part.added", self._about(content_index=0, part=self.part())

    def add(self, text: str, logprobs: list[dict[str, Any]]) -> Events:
        yield from super().add(text, logprobs)
        yield f"{self.part_type}.delta", self.beside_text(logprobs) | {"delta": text}

    def closing_events(self) -> Events:
        yield f"{self.part_type}.done", self.beside_text() | {"text": self.text}
        yield "content_part.done", self._about(content_index=0, part=self.part())


class Reasoning(_Prose):
    id_prefix, part_type = "rs", "reasoning_text"
    encrypted_reply = ""

    def fields(self) -> dict[str, Any]:
        """Ends `encrypted_content` with the item's id, for the clients that return it and drop the id."""
        encrypted = f"{self.encrypted_reply}.{self.id}" if self.encrypted_reply else self.id
        return {"type": "reasoning", "summary": [], "content": self.content(), "encrypted_content": encrypted}


class EncryptedReply(Reasoning):
    """An item without text that carries the encrypted reply if the reasoning item has been sent, or there is none."""

    open, closing_events = OutputItem.open, OutputItem.closing_events  # it has no content part


class Message(_Prose):
    id_prefix, part_type = "msg", "output_text"

    def __init__(self, reply_id: str, index: int) -> None:
        super().__init__(reply_id, index)
        self._logprobs: list[dict[str, Any]] = []

    def fields(self) -> dict[str, Any]:
        return {"type": "message", "role": "assistant", "content": self.content()}

    def part(self) -> dict[str, Any]:
        return super().part() | {"annotations": [], "logprobs": self._logprobs}

    def beside_text(self, logprobs: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        return super().beside_text() | {"logprobs": self._logprobs if logprobs is None else logprobs}

    def add(self, text: str, logprobs: list[dict[str, Any]]) -> Events:
        self._logprobs += logprobs
        yield from super().add(text, logprobs)


class FunctionCall(OutputItem):
    id_prefix = "fc"

    def __init__(self, reply_id: str, index: int, target: Target) -> None:
        super().__init__(reply_id, index)
        self._target = target
        self._call_id = f"call_{reply_id}{index}"

    def fields(self) -> dict[str, Any]:
        return {"type": "function_call", **self._names(), "arguments": self.text}

    def add(self, text: str, logprobs: list[dict[str, Any]]) -> Events:
        yield from super().add(text, logprobs)
        if self._target.kind == "function":
            yield "function_call_arguments.delta", self._about(delta=text)

    def closing_events(self) -> Events:
        yield "function_call_arguments.done", self._about(name=self._target.name, arguments=self.text)

    def _names(self) -> dict[str, Any]:
        _, name, namespace = self._target
        return {"call_id": self._call_id, "name": name} | ({"namespace": namespace} if namespace else {})


class CustomCall(FunctionCall):
    """A call of a free-form tool. Its input is sent in one piece, once it can be unwrapped."""

    id_prefix = "ctc"

    def fields(self) -> dict[str, Any]:
        return {"type": "custom_tool_call", **self._names(), "input": free_form_input(self.text)}

    def closing_events(self) -> Events:
        text = free_form_input(self.text)
        yield "custom_tool_call_input.delta", self._about(delta=text)
        yield "custom_tool_call_input.done", self._about(input=text)


class BuiltInCall(FunctionCall):
    """A call of a built-in tool. It is announced only at its end, since its arguments are an object."""

    def fields(self) -> dict[str, Any]:
        kind = self._target.kind
        built_in, arguments = BUILT_IN[kind], Call("", "", decode_arguments(self.text)).argument_object
        extra = {"tool_search": {"execution": "client"}, "computer": {"pending_safety_checks": []}}.get(kind, {})
        given = {built_in.field: (built_in.implied or {}) | arguments}
        return {"type": built_in.item_type, "call_id": self._call_id, **given, **extra}  # type: ignore[dict-item]

    def open(self) -> Events:
        yield from ()

    def closing_events(self) -> Events:
        yield "output_item.added", {"output_index": self.index, "item": self.as_json() | {"status": "in_progress"}}


def call_item(reply_id: str, index: int, target: Target) -> FunctionCall:
    return {"function": FunctionCall, "custom": CustomCall}.get(target.kind, BuiltInCall)(reply_id, index, target)
