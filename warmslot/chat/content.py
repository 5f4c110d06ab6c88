"""Gives each message's content the form that its template wants: a string, or a list of parts.

Until then an image is a placeholder in a turn's text. Placeholders hold a secret, so no client can write one.
"""

import re
import secrets
from typing import Any

from warmslot.errors import InvalidRequestError
from warmslot.text.template import ChatTemplate

Message = dict[str, Any]

_PROBE = "Probe-text"
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {}}}
_BEFORE: dict[str, list[Message]] = {
    "user": [],
    "tool": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}],
}


class PartsTemplate(ChatTemplate):
    """A chat template that takes content as strings with image placeholders, whichever form its source expects.

    In the prompt, each placeholder follows `marker`, which is what the model's own template writes for an image.
    """

    def __init__(self, source: str, marker: str = "", variables: dict[str, Any] | None = None, **tokens: str) -> None:
        """Probes the template, with the server's `variables`, for the forms of content that it takes."""
        super().__init__(source, **tokens)
        self._marker, self._secret = marker, secrets.token_hex(16)
        self._placeholders = re.compile(rf"({self._secret}p\d+p)")
        self._images = re.compile(rf"{re.escape(marker)}{self._secret}p(\d+)p")
        self._padded = re.compile(rf"({re.escape(marker)})(\n+)({self._secret}p\d+p)")
        self._reshapes = False  # the probes must reach the template as they are
        text, variables = {"type": "text", "text": _PROBE}, {"tools": []} | (variables or {})
        takes_strings = _PROBE in self._probe_content("user", _PROBE, variables)
        self._needs_parts = not takes_strings and _PROBE in self._probe_content("user", [text], variables)
        image = {"type": "image"}
        shown = {role: self._probe_content(role, [image, text], variables) for role in _BEFORE if marker}
        before_text = re.compile(rf"{re.escape(marker)}\n*{_PROBE}")
        self._roles_with_images = {role for role, prompt in shown.items() if before_text.search(prompt)}
        text_first = self._probe_content("user", [text, image], variables) if marker else ""
        self._puts_image_first = bool(before_text.search(text_first))  # Mistral's do, given one text and one image
        self.reply_gap = self._find_gap(variables) if marker or self._needs_parts else ""
        self._reshapes = bool(marker) or self._needs_parts

    def placeholder(self, index: int) -> str:
        return f"{self._secret}p{index}p"

    def is_placeholder(self, text: str) -> bool:
        return bool(self._placeholders.fullmatch(text))

    def split(self, prompt: str) -> list[str | int]:
        """Splits a rendered prompt into its texts and, between them, the indexes of its images."""
        if self._marker:  # some templates write line breaks after the marker
            prompt = self._padded.sub(r"\1\3\2", prompt)
        pieces = self._images.split(prompt)
        if any(self._secret in text for text in pieces[::2]):
            raise InvalidRequestError("the chat template cannot show an image where these messages have one")
        return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]

    def split_at_images(self, text: str) -> list[str]:
        return self._placeholders.split(text)[::2] if self._secret in text else [text]

    def without_placeholders(self, text: str) -> str:
        return self._placeholders.sub("", text)

    def render(self, messages: list[Message], **options: Any) -> str:
        shaped = [self._shaped(message) for message in messages] if self._reshapes else messages
        try:
            return super().render(shaped, **options)
        except InvalidRequestError as error:
            raise InvalidRequestError(self.without_placeholders(str(error))) from error.__cause__

    def _shaped(self, message: Message) -> Message:
        if not isinstance(text := message.get("content"), str):
            return message
        if message["role"] == "assistant":
            text = text.removeprefix(self.reply_gap)
        if self._secret in text and message["role"] in self._roles_with_images:
            parts, pieces = [], self._placeholders.split(text)
            if self._puts_image_first and message["role"] == "user" and pieces[2:] == [""]:
                pieces.reverse()  # the template would, but the placeholder's own part hides that there are only two
            for at, piece in enumerate(pieces):
                parts += [{"type": "image"}] * (at % 2) + [{"type": "text", "text": piece}] * bool(piece)
            return message | {"content": parts}
        text = self._placeholders.sub(lambda placeholder: self._marker + placeholder[0], text)
        return message | {"content": [{"type": "text", "text": text}] if self._needs_parts else text}

    def _find_gap(self, variables: dict[str, Any]) -> str:
        """Returns " " if, like SmolVLM's, the template puts a space before a past reply but not before a new one."""
        question, answer = ([{"type": "text", "text": text}] if self._needs_parts else text for text in ("Go.", _PROBE))
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        opened = self.probe(chat[:1], variables)
        return " " if self.probe(chat, variables).startswith(f"{opened} {_PROBE}") else ""

    def _probe_content(self, role: str, content: str | list[dict[str, str]], variables: dict[str, Any]) -> str:
        last = {"role": role, "content": content, "tool_call_id": _CALL["id"]}
        return self.probe([*_BEFORE[role], last], variables)
