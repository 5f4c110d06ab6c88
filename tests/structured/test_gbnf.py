import itertools
import random

import pytest

from tests.structured.support import TOKENIZER, matches
from warmslot.errors import InvalidRequestError
from warmslot.requests import Grammar
from warmslot.structured.matcher import GrammarMatcher
from warmslot.structured.rules import MAX_GRAMMAR_CHARS, grammar_rule

SUMS = 'root ::= term ws "\\n"\nterm ::= [0-9]+ ws | "(" ws term ("+" ws term)* ")" ws\nws ::= [ \\n]*'


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no" # a comment }', ["yes", "no"], ["", "yesno"]),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["s", "cat"]),
        (SUMS, ["1\n", "(1 +\n23) \n\n"], ["1", "(1\n"]),
        ('root ::= "a" "bc" root? | "ab" "d" root?', ["abc", "abdabc"], ["ab"]),
        (r'root ::= "\u00e9a\x00\[\"\\\U0001F600\x7f"', ['éa\0["\\😀\x7f'], ["é"]),
        (r"root ::= [a&&b\]\-/^[~]+ [^\n\u3041-\u309f] .", ["&]-/^[~aア\n"], ["c..", "aあ.", "a\n."]),
        ('root ::= "a"{2} "b"{1,2} "c"{2,} "d"{0} ("e" | )', ["aabcc", "aabbccce"], ["abcc", "aabbbcc", "aabccd"]),
        ("root ::= a-b a_b aB start\na-b ::= [1]\na_b ::= [2]\naB ::= [3]\nstart ::= [4]", ["1234"], ["1134"]),
        ('root ::= "(" root ")"' + "".join(f' | "w{n}"' for n in range(3000)), ["((w2999))", "w1"], ["(w3000)"]),
        ("root ::= " + '("a" ' * 40 + ")?" * 40, ["", "a" * 40], ["a" * 41]),
        ('%llguidance {}\nstart: "a" /b+/ <|end|> // Lark\n%ignore " "', ["a bb<|end|>"], ["a bb"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_it_matches_what_it_says(grammar, good, bad):
    rule = grammar_rule(grammar)
    assert [text for text in good + bad if matches(rule, text)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= list\nlist ::= " "? list "x" | "y"', "rule list has left recursion"),
        ('root ::= "a" tail\ntail ::= "b" tail', "rule tail, since it never ends"),
        ("root ::= other", "rule other is not defined"),
        ('other ::= "a"', "no rule named root"),
        ('root ::= "a"\nb = "c"', "Expected ::= at line 2"),
        ('root ::= "a\\', "middle of an escape"),
        (r'root ::= "\ud800"', "no character"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "backwards"),
        ("root ::= " + "(" * 2000 + ")" * 2000, "nested too deeply"),
        ("#" * (MAX_GRAMMAR_CHARS + 1), f"the limit is {MAX_GRAMMAR_CHARS}"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_cause(grammar, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        grammar_rule(grammar)


def test_a_string_stays_one_lexeme_when_only_its_trailing_space_is_too_greedy():
    """Character by character, its masks would cost a hundred times as much."""
    rule = grammar_rule('root ::= "[" (text | root) ws "]"\ntext ::= "\\"" [^"]* "\\"" ws\nws ::= " "*')
    [name] = [line.split(":")[0] for line in rule.splitlines() if r"/[^\x{22}" in line]
    assert name.startswith("T") and matches(rule, '[["a b"  ]]')
    assert not any(line.startswith("r") and name in line.split() for line in rule.splitlines())


LONGEST = 5
TEXTS = ["".join(text) for length in range(LONGEST + 1) for text in itertools.product("aéè", repeat=length)]


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def random_expression(rng, depth):
    """Returns an expression's GBNF, and a function that gives its short texts from those of `root`."""
    kind = rng.choice(["text", "class", "root"] + ["sequence", "sequence", "choice", "repeat"] * depth)
    if kind == "text":
        text = "".join(rng.choices("aéè", k=rng.randrange(4)))
        return f'"{text}"', lambda root: {text}
    if kind == "class":
        spelling, members = rng.choice([("[aé]", "aé"), ("[^a$]", "éè"), ("[è-é]", "éè")])
        return spelling, lambda root: set(members)
    if kind == "root":
        return '("a" root)', lambda root: joined({"a"}, root)
    (a, first), (b, second) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if kind == "sequence":
        return f"({a} {b})", lambda root: joined(first(root), second(root))
    if kind == "choice":
        return f"({a} | {b})", lambda root: first(root) | second(root)
    suffix, least, most = rng.choice([("?", 0, 1), ("*", 0, LONGEST), ("+", 1, LONGEST), ("{2,3}", 2, 3)])

    def repeated(root):
        powers = list(itertools.accumulate([first(root)] * most, joined, initial={""}))
        return set().union(*powers[least:])

    return f"({a}{suffix})", repeated


def test_random_grammars_allow_exactly_their_texts():
    """The two letters share their first byte, on which the lexer must not commit itself."""
    recursive = 0
    for seed in range(150):
        spelling, texts_of = random_expression(random.Random(seed), 4)
        expected = {"è"}
        for _ in range(LONGEST + 1):
            expected |= texts_of(expected)
        matcher = GrammarMatcher(TOKENIZER, Grammar("start: " + grammar_rule(f'root ::= "è" | {spelling}') + ' "$"'))
        assert {text for text in TEXTS if matcher.accepts(f"{text}$".encode())} == expected, spelling
        recursive += "root" in spelling
    assert recursive > 50
