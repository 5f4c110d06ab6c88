"""A grammar as a graph of expressions, in which a use of a rule is an edge to it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

Kind = Enum("Kind", "TEXT CLASS SEQUENCE CHOICE REPEAT RULE")


@dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    parts: Sequence["Node"] = field(default=(), repr=False)
    text: str = ""  # of a text; a rule's name
    ranges: Sequence[tuple[int, int]] = ()  # of a class: the code points at both ends
    is_negated: bool = False
    least: int = 1  # of a repeat
    most: int | None = 1


class Graph:
    """All that the root leads to. Each property takes linear time to find."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.nodes = [root]
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for part in node.parts:
                if part not in self._users and part is not root:
                    self.nodes.append(part)
                self._users[part].append(node)
        self.regular = self._holding(lambda node: len(node.parts))  # they lead to no recursion
        self.finite = self._holding(_parts_to_match)
        self.may_be_empty = self._holding(lambda node: 1 if _is_character(node) else _parts_to_match(node))

    def leading_parts(self, node: Node) -> Sequence[Node]:
        """Those that a match of it can start in."""
        if node.kind is Kind.SEQUENCE:
            for count, part in enumerate(node.parts, 1):
                if part not in self.may_be_empty:
                    return node.parts[:count]
        return node.parts

    def _holding(self, parts_needed: Callable[[Node], int]) -> set[Node]:
        """The nodes with a property that each has as soon as so many of its parts do."""
        needed = {node: parts_needed(node) for node in self.nodes}
        found = [node for node, count in needed.items() if not count]
        for node in found:
            for user in self._users[node]:
                needed[user] -= 1
                if not needed[user]:
                    found.append(user)
        return set(found)


def _parts_to_match(node: Node) -> int:
    return min(node.least, 1) if node.kind in (Kind.REPEAT, Kind.CHOICE) else len(node.parts)


def _is_character(node: Node) -> bool:
    return node.kind is Kind.CLASS or (node.kind is Kind.TEXT and bool(node.text))
