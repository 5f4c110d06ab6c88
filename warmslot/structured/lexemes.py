"""Chooses the parts of a grammar that llguidance's lexer may match whole.

Masks are a hundred times cheaper inside a lexeme than character by character. But the lexer takes all that it can and
never backs up, so `[ \\n]*` would leave no "\\n" to follow it. A part that could do that is split, down to characters.

Sets of characters are integers: a bit for each ASCII character, and one for all others, which may share a first byte.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from warmslot.structured.graph import Graph, Kind, Node

_OTHERS = 128
_ASCII = (1 << _OTHERS) - 1

Rest = tuple[Node | str, ...]
"""The parts of a lexeme that are still to be matched, with the next one last."""


class _TooMuchWorkError(Exception):
    pass


def choose_lexemes(graph: Graph, max_steps: int) -> set[Node]:
    """Returns the lexemes. If `max_steps` runs out, they may refuse some of the grammar's texts, but add none."""
    if graph.root in graph.regular:
        return {graph.root}
    lexer, split = _Lexer(graph, max_steps), set(graph.nodes) - graph.regular
    while True:
        lexemes = {part for node in split for part in node.parts} - split
        try:
            if not (greedy := lexer.too_greedy(lexemes, {node for node in split if node.kind is Kind.TEXT})):
                return lexemes
        except _TooMuchWorkError:
            return lexemes
        split |= greedy


class _Lexer:
    """Simulates all lexemes at once. It errs towards splitting: any may start anywhere, and repeats are not counted."""

    def __init__(self, graph: Graph, max_steps: int) -> None:
        self._steps_left = max_steps
        self._own = {node: _own_characters(node) for node in graph.nodes}
        leading = ((part, node) for node in graph.nodes for part in graph.leading_parts(node))
        self._followers = _followers(graph, _propagate(dict(self._own), leading))
        self._moves: dict[Rest, tuple[list[tuple[int, Rest]], bool]] = {}

    def too_greedy(self, lexemes: set[Node], split_texts: set[Node]) -> set[Node]:
        """Returns the lexemes that could swallow a character which may follow a lexeme that has just ended."""
        greedy: set[Node] = set()
        after_character = defaultdict[int, int](int)
        for node in split_texts:
            for index, character in enumerate(node.text, 1):
                after_character[_bit(character)] |= _bit(node.text[index : index + 1]) or self._followers[node]
        start = frozenset[tuple[Node, Rest]]((node, (node,)) for node in lexemes)
        states = list(self._successors(self._heads(start)))
        for characters, state in list(states):
            ended = 0
            for bit, followers in after_character.items():
                ended |= followers if bit & characters else 0
            greedy |= {node for node, wanted, _ in self._heads(state) if wanted & ended}
        seen = {state for _, state in states}
        unvisited = list(seen)
        for state in unvisited:
            heads, ended = self._heads(state), 0
            for node, rest in state:
                ended |= self._followers[node] if self._moves[rest][1] else 0
            greedy |= {node for node, wanted, _ in heads if wanted & ended}
            new = {successor for _, successor in self._successors(heads)} - seen
            seen |= new
            unvisited += new
        return greedy

    def _heads(self, state: Iterable[tuple[Node, Rest]]) -> list[tuple[Node, int, Rest]]:
        """Returns the state's moves: a lexeme, the characters that it takes next, and what is left of it then."""
        heads = [(node, wanted, after) for node, rest in state for wanted, after in self._moves_from(rest)]
        self._spend(len(heads))
        return heads

    def _successors(self, heads: list[tuple[Node, int, Rest]]) -> Iterator[tuple[int, frozenset[tuple[Node, Rest]]]]:
        """Yields the next state for each set of characters that the heads cannot tell apart."""
        takers: defaultdict[int, list[tuple[Node, Rest]]] = defaultdict(list)
        for node, wanted, after in heads:
            takers[wanted].append((node, after))
        classes = [(1 << _OTHERS + 1) - 1]
        for wanted in takers:
            classes = [part for whole in classes for part in (whole & wanted, whole & ~wanted) if part]
        self._spend(len(classes) * len(takers) // 8)
        for characters in classes:
            yield characters, frozenset(head for wanted in takers if wanted & characters for head in takers[wanted])

    def _moves_from(self, start: Rest) -> list[tuple[int, Rest]]:
        """Returns the characters that can come next, each with what is then left. Also caches whether it can end."""
        if start not in self._moves:
            moves, unvisited, seen = [], [start], set()
            while unvisited:
                if (rest := unvisited.pop()) in seen:
                    continue
                seen.add(rest)
                self._spend(1 + len(rest) // 16)
                if not rest:
                    continue
                part, after = rest[-1], rest[:-1]
                if isinstance(part, str):
                    self._spend(len(part) // 256)
                    moves.append((_bit(part[0]), (*after, part[1:]) if part[1:] else after))
                elif part.kind is Kind.CLASS:
                    moves.append((self._own[part], after))
                else:
                    unvisited += [after + way for way in _ways(part)]
            self._moves[start] = moves, () in seen
        return self._moves[start][0]

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _TooMuchWorkError


def _ways(node: Node) -> list[Rest]:
    """Returns each way to expand the node by one level."""
    match node.kind:
        case Kind.TEXT:
            return [(node.text,) if node.text else ()]
        case Kind.CHOICE:
            return [(part,) for part in node.parts]
        case Kind.REPEAT:
            once: Rest = (node.parts[0],)
            return [once, *[()] * (node.least == 0), *[(node, *once)] * (node.most != 1)]
    return [tuple(reversed(node.parts))]


def _bit(character: str) -> int:
    return 1 << min(ord(character), _OTHERS) if character else 0


def _own_characters(node: Node) -> int:
    """Returns the characters that a TEXT or a CLASS starts with, and none for other nodes."""
    characters = _bit(node.text[:1]) if node.kind is Kind.TEXT else 0
    for low, high in node.ranges:
        characters |= (2 << min(high, _OTHERS)) - (1 << min(low, _OTHERS))
    return ~characters & _ASCII | 1 << _OTHERS if node.is_negated else characters


def _followers(graph: Graph, first: dict[Node, int]) -> dict[Node, int]:
    """Returns the characters that can come right after each node."""
    followers, trailing = dict.fromkeys(graph.nodes, 0), []
    for node in graph.nodes:
        later, is_last = first[node] if node.kind is Kind.REPEAT and node.most != 1 else 0, True
        for part in reversed(node.parts):
            followers[part] |= later
            if is_last:
                trailing.append((node, part))
            if node.kind is Kind.SEQUENCE:
                is_last &= part in graph.may_be_empty
                later = first[part] | (later if part in graph.may_be_empty else 0)
    return _propagate(followers, trailing)


def _propagate(characters: dict[Node, int], edges: Iterable[tuple[Node, Node]]) -> dict[Node, int]:
    """Propagates characters along the edges until no node's set grows."""
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    changed = list(targets)
    for source in changed:
        for target in targets[source]:
            if characters[source] & ~characters[target]:
                characters[target] |= characters[source]
                changed.append(target)
    return characters
