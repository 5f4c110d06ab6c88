"""llama.cpp's GBNF as Lark.

llguidance's converter parses it. Its own output would misread some escapes and character classes, and would cut a
grammar without recursion into lexemes, each of which takes all that it can: `[a-z]+` would leave no "s" to follow it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    GbnfToLarkError,
    GrammarParser,
    LiteralNode,
    RegexNode,
    RepetitionNode,
    RuleNode,
    RuleRefNode,
)

from warmslot.errors import InvalidRequestError

_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\.|.", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_CLASS_ITEM = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)


def gbnf_to_lark(text: str) -> str:
    """Raises InvalidRequestError."""
    try:
        return _Grammar(GrammarParser().parse(_ESCAPE.sub(_simplified_escape, text))).lark()
    except (GbnfToLarkError, ValueError) as error:
        raise InvalidRequestError(f"invalid grammar: {str(error)[:400]}") from None
    except IndexError:
        raise InvalidRequestError("invalid grammar: it ends in the middle of an escape") from None
    except RecursionError:
        raise InvalidRequestError("invalid grammar: it is nested too deeply") from None


class _Grammar:
    """The rules that `root` uses, as a graph in which a reference leads to its rule. Nodes go by their `id`."""

    def __init__(self, rules: dict[str, RuleNode]) -> None:
        if "root" not in rules:
            raise ValueError("it has no rule named root")
        self._rules = rules
        self._nodes: dict[int, ASTNode] = {}
        self._users: defaultdict[int, list[int]] = defaultdict(list)
        unvisited: list[ASTNode] = [rules["root"]]
        while unvisited:
            if id(node := unvisited.pop()) not in self._nodes:
                self._nodes[id(node)] = node
                for part in self._parts(node):
                    self._users[id(part)].append(id(node))
                    unvisited.append(part)
        self._regular = self._holding(lambda node: len(self._parts(node)))
        self._used = [rule for rule in rules.values() if id(rule) in self._nodes]

    def lark(self) -> str:
        self._refuse_left_recursion()
        finite = self._holding(self._parts_to_match)
        if endless := next((rule for rule in reversed(self._used) if id(rule) not in finite), None):
            raise ValueError(f"nothing can match the rule {endless.name}, since it never ends")
        names = {
            rule.name: f"T{index}" if id(rule) in self._regular else f"r{index}"
            for index, rule in enumerate(self._used)
        }
        lines = [f"{names[rule.name]}: {_expression(rule.alternatives, names)}" for rule in self._used]
        return "\n".join([f"start: {names['root']}", *lines])

    def _parts(self, node: ASTNode) -> list[ASTNode]:
        if not isinstance(node, RuleRefNode):
            return node.children()
        if node.name not in self._rules:
            raise ValueError(f"the rule {node.name} is not defined")
        return [self._rules[node.name]]

    def _parts_to_match(self, node: ASTNode) -> int:
        if isinstance(node, RepetitionNode):
            return min(node.min_times, 1)
        return 1 if isinstance(node, AlternativeNode) else len(self._parts(node))

    def _holding(self, parts_needed: Callable[[ASTNode], int]) -> set[int]:
        """The nodes with a property that each has as soon as so many of its parts do."""
        needed = {key: parts_needed(node) for key, node in self._nodes.items()}
        found = [key for key, count in needed.items() if not count]
        for key in found:
            for user in self._users[key]:
                needed[user] -= 1
                if not needed[user]:
                    found.append(user)
        return set(found)

    def _refuse_left_recursion(self) -> None:
        may_be_empty = self._holding(lambda node: 1 if _is_text(node) else self._parts_to_match(node))
        first_parts: dict[int, list[int]] = {}
        for key in self._nodes.keys() - self._regular:
            first_parts[key] = []
            for part in self._parts(node := self._nodes[key]):
                first_parts[key].append(id(part))
                if id(part) not in may_be_empty and not isinstance(node, AlternativeNode):
                    break
        try:
            TopologicalSorter(first_parts).prepare()
        except CycleError as error:
            cycle = set(error.args[1])
            name = next(rule.name for rule in self._used if id(rule) in cycle)
            raise ValueError(f"the rule {name} has left recursion: it can start with itself") from None


def _is_text(node: ASTNode) -> bool:
    return isinstance(node, RegexNode) or (isinstance(node, LiteralNode) and bool(node.value))


def _expression(node: ASTNode, names: dict[str, str]) -> str:
    match node:
        case LiteralNode():
            return json.dumps("".join(map(_unescaped, _CHARACTER.findall(node.value))), ensure_ascii=False).replace(
                "\x7f", r"\u007f"
            )
        case RegexNode():
            return f"/{_character_class(node.rx)}/"
        case RuleRefNode():
            return names[node.name]
        case RepetitionNode():
            if node.max_times is not None and node.max_times < node.min_times:
                raise ValueError(f"the repetition {{{node.min_times},{node.max_times}}} is backwards")
            most = "" if node.max_times is None else node.max_times
            return '""' if most == 0 else f"{_expression(node.node, names)}{{{node.min_times},{most}}}"
        case AlternativeNode():
            return f"({' | '.join(_expression(part, names) for part in node.alternatives)})"
    return " ".join(_expression(part, names) for part in node.children()) or '""'


def _character_class(spelling: str) -> str:
    if spelling in (".", "[^]"):
        return "(?s:.)"
    negation = "^" if spelling[1] == "^" else ""
    items = _CLASS_ITEM.findall(spelling[1 + len(negation) : -1])
    ranges = ("-".join(rf"\x{{{ord(_unescaped(end)):x}}}" for end in item if end) for item in items)
    return f"[{negation}{''.join(ranges)}]"


def _unescaped(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    return _CONTROLS.get(character[1], character[1]) if len(character) == 2 else character


def _simplified_escape(match: re.Match[str]) -> str:
    """Leaves only those that the parser keeps intact."""
    if match[3] not in (None, "-"):
        return match[0]
    code = ord("-") if match[3] else int(match[1] or match[2], 16)
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise ValueError(f"{match[0]} is no character")
    return chr(code) if code > 0xFF else rf"\x{code:02x}"
