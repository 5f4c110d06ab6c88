"""Writes grammars in llguidance's Lark syntax, in which a control token is not text and must be named by its id."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from warmslot.structured.gbnf import quoted


class Lark:
    """Collects the rules and terminals of one grammar. Each method but `source` returns an expression to build on."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` has the id of each control token that markup may contain."""
        self._control_tokens = control_tokens
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._splitter = re.compile("(" + "|".join([*map(re.escape, longest_first), "(?!)"]) + ")")
        self._terminals = {"/(?s:.*)/": "TEXT", r"/[ \n]{1,4}/": "SPACE"}
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: dict[str, str] = {}
        self._recursive_rules: list[str] = []

    def source(self, start: str) -> str:
        rules = "".join(f"{name}{attributes}: {body}\n" for (attributes, body), name in self._names.items())
        terminals = "".join(f"{name}: {body}\n" for body, name in self._terminals.items())
        return f"start: {start}\n{rules}{''.join(self._recursive_rules)}{terminals}"

    def rule(self, body: str, attributes: str = "") -> str:
        return self._names.setdefault((attributes, body), f"rule{len(self._names)}")

    def recursive(self, key: str, body: Callable[[], str]) -> str:
        """Makes one rule for each key. While `body` runs, this method returns the rule's name for the same key."""
        if key not in self._recursive:
            self._recursive[key] = name = f"recursive{len(self._recursive)}"
            self._recursive_rules.append(f"{name}: {body()}\n")
        return self._recursive[key]

    def sequence(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Matches the items in order, with the separator between them. Each has a flag that says if it is required."""
        if not separator:
            return " ".join(f"({item}){'' if is_required else '?'}" for item, is_required in items)
        first, rest = [""], ""  # the ways to match the items so far: with no item before them, and with one
        for item, is_required in reversed(items):
            first = [f"{item} {rest}", *first * (not is_required)]
            rest = self.rule(f"({separator} {item}){'' if is_required else '?'} {rest}")
        choices = self.either(filter(None, first)) if items else ""
        return f"{choices}?" if choices and "" in first else choices

    def either(self, choices: Iterable[str]) -> str:
        return self.rule(" | ".join(choices))

    def one_of(self, texts: Iterable[str]) -> str:
        """Makes one lexeme of the texts. Unlike `either`, it costs the parser the same however many there are."""
        return self.terminal(" | ".join(map(quoted, texts)))

    def markup(self, text: str, lexeme: str = "(?s).+") -> str:
        """Matches exactly this text, with the control tokens in it as tokens. `lexeme` is a regex to split the rest."""
        ids = self._control_tokens
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else " ".join(map(quoted, re.findall(lexeme, piece)))
            for piece in filter(None, self._splitter.split(text))
        )

    def decisive(self, marker: str) -> str:
        """Matches the marker lazily, so that once it is written it cannot be the start of free text."""
        return self.markup(marker) if self._splitter.search(marker) else self.rule(quoted(marker), "[lazy]")

    def text_through(self, marker: str, text: str = "TEXT") -> str:
        """Matches text up to and including the marker's first occurrence. `text` is a terminal."""
        before = self._splitter.split(marker)[0]
        if before == marker:
            return self.rule(f"{text} {quoted(marker)}", "[lazy]")
        return f"{self.terminal(f'{text} {quoted(before)}') if before else text} {self.markup(marker[len(before) :])}"

    def text_without(self, marker: str) -> str:
        if self._splitter.search(marker):
            return "TEXT"
        return self.terminal(f"TEXT & ~(TEXT {quoted(marker)} TEXT)")

    def terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"TERMINAL{len(self._terminals)}")
