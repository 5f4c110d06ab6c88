"""Writes grammars in llguidance's Lark syntax, in which a control token is not text and must be named by its id."""

import re
from collections.abc import Iterable, Mapping

from warmslot.structured.gbnf import quoted


class Lark:
    """Collects the rules and terminals of one grammar. Each method but `source` returns an expression to build on."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` has the id of each control token that markup may contain."""
        self._control_tokens = control_tokens
        self._splitter = re.compile("(" + "|".join([*map(re.escape, control_tokens), "(?!)"]) + ")")
        self._terminals = {"/(?s:.*)/": "TEXT", r"/[ \n]{1,4}/": "SPACE"}
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        rules = "".join(f"{name}{attributes}: {body}\n" for (attributes, body), name in self._names.items())
        terminals = "".join(f"{name}: {body}\n" for body, name in self._terminals.items())
        return f"start: {start}\n{rules}{terminals}"

    def rule(self, body: str, attributes: str = "") -> str:
        return self._names.setdefault((attributes, body), f"rule{len(self._names)}")

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choices))

    def one_of(self, texts: Iterable[str]) -> str:
        """Makes one lexeme of the texts. Unlike `either`, it costs the parser the same however many there are."""
        return self._terminal(" | ".join(map(quoted, texts)))

    def markup(self, text: str) -> str:
        """Matches exactly this text, with the control tokens in it as tokens."""
        pieces, ids = filter(None, self._splitter.split(text)), self._control_tokens
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else quoted(piece) for piece in pieces)

    def decisive(self, marker: str) -> str:
        """Matches the marker lazily, so that once it is written it cannot be the start of free text."""
        return self.markup(marker) if self._splitter.search(marker) else self.rule(quoted(marker), "[lazy]")

    def text_through(self, marker: str) -> str:
        """Matches any text up to and including the marker's first occurrence."""
        body = f"TEXT {self.markup(marker)}"
        return body if self._splitter.search(marker) else self.rule(body, "[lazy]")

    def text_without(self, marker: str) -> str:
        if self._splitter.search(marker):
            return "TEXT"
        return self._terminal(f"TEXT & ~(TEXT {quoted(marker)} TEXT)")

    def _terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"TERMINAL{len(self._terminals)}")
