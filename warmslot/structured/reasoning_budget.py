"""Counts a reply's reasoning tokens against its budget."""

import codecs

from warmslot.requests import ReasoningBudget


class ReasoningCounter:
    """Watches a reply's tokens for the reasoning's markers, and says when the closing marker has to be forced."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self.is_over = False  # the reasoning has ended, or the reply has none
        self._opening, self._closing = budget.opening.lstrip().encode(), budget.closing.encode()
        self._call, self._recent = budget.call.encode(), b""
        self._left_tokens = budget.tokens
        self._is_open = not self._opening
        self._held = b""  # the start of the marker that is awaited
        self._partial_character = b""
        self._may_end_marker = self._may_end_character = True

    @property
    def is_due(self) -> bool:
        """Whether the budget is spent. A character or a closing marker that is under way may be finished first."""
        is_busy = (self._held and self._may_end_marker) or (self._partial_character and self._may_end_character)
        return self._is_open and not self.is_over and self._left_tokens <= 0 and not is_busy

    @property
    def may_fall_due(self) -> bool:
        """Whether the next token may spend the budget."""
        return not self.is_over and self._left_tokens <= 1

    def take(self, piece: bytes) -> None:
        if self.is_over:
            return
        if self._is_open:
            self._think(piece)
            self._left_tokens -= 1
            return
        start = (self._held + piece).lstrip()
        if start.startswith(self._opening):
            self._is_open, self._held = True, b""
            self._think(start.removeprefix(self._opening))
        else:
            self._held, self.is_over = start, not self._opening.startswith(start)

    def _think(self, piece: bytes) -> None:
        text, data = self._held + piece, self._partial_character + piece
        self._recent = self._recent[-len(self._call) :] + piece if self._call else b""
        self.is_over = self._closing in text or bool(self._call and self._call in self._recent)
        starts = range(max(0, len(text) - len(self._closing) + 1), len(text))
        self._held = next((text[start:] for start in starts if self._closing.startswith(text[start:])), b"")
        decoded, used_bytes = codecs.utf_8_decode(data, "replace", False)
        self._partial_character = data[used_bytes:]
        if self._left_tokens <= 0:
            self._may_end_marker &= bool(piece) and self._held == text
            self._may_end_character &= "\ufffd" not in decoded
