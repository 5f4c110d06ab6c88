"""The two limits with which an editor ends a completion at a line: `n_indent` and `t_max_predict_ms`."""


class LineLimits:
    """Follows one choice's text. A limit that is not above 0 is off."""

    def __init__(self, least_indent: int, most_ms: float) -> None:
        self._least_indent, self._most_ms = least_indent, most_ms
        self._indent: int | None = None  # so far; None in the first line, and once a line's indentation has ended

    def end_in(self, text: str, predicted_ms: float) -> int | None:
        """Takes the next piece of the text, and returns how much of it belongs to the reply if that ends in it."""
        for index, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._least_indent:
                    return index
            self._indent = 0 if character == "\n" else None
        return len(text) if 0 < self._most_ms < predicted_ms and "\n" in text else None
