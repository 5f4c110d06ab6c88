"""Converts llama.cpp's GBNF to llguidance's Lark syntax.

Only the parser of llguidance's converter is used. Its output would misread some escapes and character classes, and
would make lexemes that change what the grammar allows.
"""

import json
import re
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as parsing

from warmslot.errors import InvalidRequestError
from warmslot.structured.graph import Graph, Kind, Node
from warmslot.structured.lexemes import choose_lexemes

_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\.|.", re.DOTALL)
_CLASS_ITEM = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_MAX_STEPS = 30_000  # for choosing lexemes, a few microseconds each; a grammar for a subset of C takes 2,000


def gbnf_to_lark(text: str) -> str:
    """Returns an equivalent Lark grammar, or raises InvalidRequestError."""
    try:
        graph = Graph(_root(parsing.GrammarParser().parse(_ESCAPE.sub(_simplified_escape, text))))
        _check_recursion(graph)
        graph = _with_regular_choices_joined(graph)
        return _Writer(graph, choose_lexemes(graph, _MAX_STEPS)).lark()
    except (parsing.GbnfToLarkError, ValueError) as error:
        raise InvalidRequestError(f"invalid grammar: {str(error)[:400]}") from None
    except IndexError:
        raise InvalidRequestError("invalid grammar: it ends in the middle of an escape") from None
    except RecursionError:
        raise InvalidRequestError("invalid grammar: it is nested too deeply") from None


def _simplified_escape(match: re.Match[str]) -> str:
    """Rewrites an escape that llguidance's parser would mangle in a form that it keeps intact."""
    if match[3] not in (None, "-"):
        return match[0]
    code = ord("-") if match[3] else int(match[1] or match[2], 16)
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise ValueError(f"{match[0]} is no character")
    return chr(code) if code > 0xFF else rf"\x{code:02x}"


def _root(parsed: dict[str, parsing.RuleNode]) -> Node:
    if "root" not in parsed:
        raise ValueError("it has no rule named root")
    rules = {name: Node(Kind.RULE, text=name) for name in parsed}
    for name, rule in rules.items():
        rule.parts = [_node(parsed[name].alternatives, rules)]
    return rules["root"]


def _node(parsed: parsing.ASTNode, rules: dict[str, Node]) -> Node:
    parts = [_node(child, rules) for child in parsed.children()]
    match parsed:
        case parsing.LiteralNode():
            return Node(Kind.TEXT, text="".join(map(_unescaped, _CHARACTER.findall(parsed.value))))
        case parsing.RegexNode():
            return _character_class("[^]" if parsed.rx == "." else parsed.rx)
        case parsing.RuleRefNode():
            if parsed.name not in rules:
                raise ValueError(f"the rule {parsed.name} is not defined")
            return rules[parsed.name]
        case parsing.RepetitionNode(min_times=least, max_times=most):
            if most is not None and most < least:
                raise ValueError(f"the repetition {{{least},{most}}} is backwards")
            return Node(Kind.TEXT) if most == 0 else Node(Kind.REPEAT, parts, least=least, most=most)
    if len(parts) < 2:
        return parts[0] if parts else Node(Kind.TEXT)
    if isinstance(parsed, parsing.AlternativeNode):
        return Node(Kind.CHOICE, parts)
    # It is often only trailing whitespace that is too greedy, and then the rest can stay one lexeme.
    return Node(Kind.SEQUENCE, [Node(Kind.SEQUENCE, parts[:-1]), parts[-1]] if len(parts) > 2 else parts)


def _character_class(spelling: str) -> Node:
    is_negated = spelling[1] == "^"
    items = _CLASS_ITEM.findall(spelling[1 + is_negated : -1])
    ranges = [(ord(_unescaped(low)), ord(_unescaped(high or low))) for low, high in items]
    if any(low > high for low, high in ranges) or not (ranges or is_negated):
        raise ValueError(f"the class {spelling} is empty, or has a range that is backwards")
    return Node(Kind.CLASS, ranges=ranges, is_negated=is_negated)


def _unescaped(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    return _CONTROLS.get(character[1], character[1]) if len(character) == 2 else character


def _check_recursion(graph: Graph) -> None:
    recursive = [node for node in graph.nodes if node not in graph.regular]
    try:
        TopologicalSorter({node: graph.leading_parts(node) for node in recursive}).prepare()
    except CycleError as error:
        name = next(node.text for node in error.args[1] if node.kind is Kind.RULE)
        raise ValueError(f"the rule {name} has left recursion: it can start with itself") from None
    for node in reversed(recursive):
        if node.kind is Kind.RULE and node not in graph.finite:
            raise ValueError(f"nothing can match the rule {node.text}, since it never ends")


def _with_regular_choices_joined(graph: Graph) -> Graph:
    """Groups a recursive choice's other alternatives, so that they can be one lexeme. It mutates the nodes."""
    has_changed = False
    for node in graph.nodes:
        if node.kind is Kind.CHOICE and node not in graph.regular:
            regular = [part for part in node.parts if part in graph.regular]
            if len(regular) > 1:
                node.parts = [Node(Kind.CHOICE, regular), *(part for part in node.parts if part not in graph.regular)]
                has_changed = True
    return Graph(graph.root) if has_changed else graph


class _Writer:
    """Writes a graph as Lark: terminals inside lexemes, rules elsewhere. Groups get names, as Lark nests 30 deep."""

    def __init__(self, graph: Graph, lexemes: set[Node]) -> None:
        self._root, self._lexemes = graph.root, lexemes
        self._names: dict[tuple[Node, bool], str] = {}
        self._named: list[tuple[Node, bool]] = []

    def lark(self) -> str:
        lines = [f"start: {self._use(self._root, False)}"]
        for node, in_lexeme in self._named:  # the list grows during the loop
            lines.append(f"{self._names[node, in_lexeme]}: {self._expression(node, in_lexeme)}")
        return "\n".join(lines)

    def _use(self, node: Node, in_lexeme: bool) -> str:
        starts_lexeme = not in_lexeme and node in self._lexemes
        if not starts_lexeme and node.kind not in (Kind.RULE, Kind.CHOICE, Kind.REPEAT):
            return self._expression(node, in_lexeme)
        if (key := (node, in_lexeme or starts_lexeme)) not in self._names:
            self._names[key] = f"{'T' if key[1] else 'r'}{len(self._named)}"
            self._named.append(key)
        return self._names[key]

    def _expression(self, node: Node, in_lexeme: bool) -> str:
        parts = [self._use(part, in_lexeme) for part in node.parts]
        match node.kind:
            case Kind.TEXT:
                return quoted(node.text) if in_lexeme else " ".join(map(quoted, node.text))
            case Kind.CLASS:
                ranges = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges)
                return f"/[{'^' * node.is_negated}{ranges}]/" if ranges else "/(?s:.)/"
            case Kind.CHOICE:
                return " | ".join(parts)
            case Kind.REPEAT:
                return f"({parts[0]}){{{node.least},{node.most or ''}}}"
        return " ".join(parts)


def quoted(text: str) -> str:
    """Returns the text as a Lark string literal, which unlike JSON cannot hold a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
