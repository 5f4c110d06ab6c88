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
    text: str = ""  # a TEXT's text, or a RULE's name
    ranges: Sequence[tuple[int, int]] = ()  # a CLASS's ranges of code points, ends included
    is_negated: bool = False
    least: int = 1  # a REPEAT's bounds; None is unbounded
    most: int | None = 1


class Graph:
    """The nodes that the root leads to, and some sets of them, each found in linear time."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.nodes = [root]
        self._users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for part in node.parts:
                if part not in self._users and part is not root:
                    self.nodes.append(part)
                self._users[part].append(node)
        self.regular = self._closure(lambda node: len(node.parts))  # the nodes that lead to no recursion
        self.finite = self._closure(_parts_to_match)
        self.may_be_empty = self._closure(lambda node: 1 if _is_character(node) else _parts_to_match(node))

    def leading_parts(self, node: Node) -> Sequence[Node]:
        """Returns the parts in which a match of the node can start."""
        if node.kind is Kind.SEQUENCE:
            for count, part in enumerate(node.parts, 1):
                if part not in self.may_be_empty:
                    return node.parts[:count]
        return node.parts

    def _closure(self, parts_needed: Callable[[Node], int]) -> set[Node]:
        """Returns the nodes with a property that a node has as soon as `parts_needed` of its parts have it."""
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
