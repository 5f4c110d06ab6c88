"""Records what the server left out of a chat request, for the response's `warnings`, the log and the trace."""

from typing import Literal

NoteKind = Literal[
    "tools_skipped", "items_skipped", "parts_replaced", "schemas_not_enforced", "fields_ignored", "items_truncated"
]

_MAX_NOTED_NAMES = 32
_NOTE_TEXTS: dict[NoteKind, str] = {
    "tools_skipped": "tools that this server cannot offer were skipped",
    "items_skipped": "history that this server cannot show to the model was skipped",
    "parts_replaced": "the model cannot read these parts, so placeholders stand for them",
    "schemas_not_enforced": "the tools' schemas are not enforced",
    "fields_ignored": "these fields have no effect on this server",
    "items_truncated": "the number of old items that were dropped to fit the context",
}


class Notes:
    def __init__(self) -> None:
        self.by_kind: dict[NoteKind, dict[str, None]] = {}

    def add(self, kind: NoteKind, name: str) -> None:
        if len(names := self.by_kind.setdefault(kind, {})) < _MAX_NOTED_NAMES:
            names[name] = None

    def messages(self) -> list[str]:
        return [f"{_NOTE_TEXTS[kind]}: {', '.join(names)}" for kind, names in self.by_kind.items()]

    def counts(self) -> list[str]:
        """Returns only counts, for the log, which takes no text from a client."""
        return [f"{kind.replace('_', ' ')}: {len(names)}" for kind, names in self.by_kind.items()]
