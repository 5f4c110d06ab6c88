"""Turns Markdown into a tree of elements for the page. As a program, it does so for each line of JSON on stdin.

A node is a string, or a list of a tag, its attributes and its children. HTML in the text stays text.
"""

import json
import re
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, String
from pygments.util import ClassNotFound

Node = str | list[Any]

MAX_DEPTH = 100

_PARSER = MarkdownIt("js-default", {"maxNesting": MAX_DEPTH})
_LINK = re.compile("https?://|mailto:", re.IGNORECASE)
_CLASSES = {
    Comment: "comment",
    Keyword: "keyword",
    String: "string",
    Number: "number",
    Name.Function: "name",
    Name.Class: "name",
    Name.Builtin: "name",
    Name.Tag: "keyword",
    Generic.Inserted: "string",
    Generic.Deleted: "removed",
}


def tree(text: str) -> list[Node]:
    return _nodes(_PARSER.parse(text))


def _nodes(tokens: Sequence[Token]) -> list[Node]:
    stack: list[list[Any]] = [[]]
    for token in tokens:
        if token.hidden:  # a paragraph of a tight list
            continue
        if token.nesting > 0:
            stack[-1].append(element := _opened(token))
            stack.append(element)
            if len(stack) >= MAX_DEPTH:  # the parser drops what lies deeper
                raise RecursionError
        elif token.nesting < 0:
            stack.pop()
        else:
            stack[-1] += _leaves(token)
    return stack[0]


def _opened(token: Token) -> list[Any]:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    if style := token.attrGet("style"):
        return [token.tag, {"class": str(style).removeprefix("text-align:")}]
    return [token.tag, {"start": token.attrs["start"]} if "start" in token.attrs else {}]


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or ())
        case "fence" | "code_block":
            language = next(iter(token.info.split()), "")
            return [["pre", {"data-language": language}, *_highlighted(token.content.removesuffix("\n"), language)]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "image":  # showing it would tell another host what the model wrote
            address = str(token.attrs["src"])
            return [[*_link(address), token.content or address]]
        case "softbreak" | "hardbreak":
            return [["br", {}]]
        case "hr":
            return [["hr", {}]]
    return [token.content] if token.content else []


def _link(address: str) -> list[Any]:
    return ["a", {"href": address}] if _LINK.match(address) else ["span", {"title": address}]


def _highlighted(code: str, language: str) -> list[Node]:
    if not (lexer := _lexer(language)):
        return [code]
    nodes: list[Node] = []
    for name, run in groupby(lexer.get_tokens(code), lambda token: _class_of(token[0])):
        text = "".join(text for _, text in run)
        nodes.append(["span", {"class": name}, text] if name else text)
    is_whole = "".join(node if isinstance(node, str) else node[2] for node in nodes) == code
    return nodes if is_whole else [code]  # lexers of shell sessions drop an unfinished line


@lru_cache(256)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False) if language else None
    except ClassNotFound:
        return None


@lru_cache(1024)
def _class_of(kind: Any) -> str:
    return next((name for parent, name in _CLASSES.items() if kind in parent), "")


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        try:
            print(json.dumps(tree(json.loads(line))), flush=True)
        except RecursionError:
            print("null", flush=True)
