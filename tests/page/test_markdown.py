"""The trees that the server makes of Markdown."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmslot.api.page import renderer
from warmslot.api.page.markdown import tree

TAGS = "p h1 h2 h3 h4 h5 h6 ul ol li blockquote table thead tbody tr th td pre code em strong s a span br hr"
PIECES = [
    *"\n\n *_`>#|[]()!<-\\:",
    "```py\n",
    "1. ",
    "~~",
    "|-|\n",
    "](",
    "<img src=x>",
    "javascript:",
    "http://a",
    "b",
]


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node[2:])


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2:]) for node in nodes)


def test_any_text_gives_only_harmless_elements():
    rng, seen = random.Random(0), set()
    for _ in range(3000):
        for tag, attributes, *_ in elements(tree("".join(rng.choices(PIECES, k=30)))):
            seen.add(tag)
            assert set(attributes) <= {"class", "start", "title", "href", "data-language"}
            assert attributes.get("href", "http://").startswith("http://")
    assert {"a", "pre", "li", "em"} <= seen <= set(TAGS.split())


@pytest.mark.parametrize("address", ["/slots", "//host/a", "ftp://host", "data:image/png;base64,AA"])
def test_only_web_and_mail_addresses_become_links(address):
    assert tree(f"[a]({address})") == tree(f"![a]({address})") == [["p", {}, ["span", {"title": address}, "a"]]]


@pytest.mark.parametrize("language", ["python", "console", "pycon", "diff", "html", "no-such", ""])
def test_code_keeps_every_character_even_in_an_open_fence(language):
    code = "\n$ echo '<a>'\n>>> \tx = 1 # é\n\n+ unfinished"
    assert text_of(tree(f"```{language}\n{code}")) == code


def test_deep_nesting_drops_no_text():
    for depth in (5, 49, 50, 51, 99, 100, 101):
        for mark in ("> ", "- "):
            try:
                assert text_of(tree(mark * depth + "deep")) == "deep"
            except RecursionError:
                assert depth >= 49


def test_a_slow_deep_or_cancelled_text_costs_the_next_nothing(monkeypatch):
    with ThreadPoolExecutor() as pool:  # Playwright runs a loop of its own on this thread
        pool.submit(asyncio.run, render_in_turn(monkeypatch)).result()


async def render_in_turn(monkeypatch):
    markdown, slow = renderer.MarkdownRenderer(), "```python\n" + "f(1, 'a')\n" * 100_000
    try:
        assert await markdown.render(">" * 500 + " a") == b"null\n"
        with monkeypatch.context() as patch:
            patch.setattr(renderer, "TIMEOUT_S", 0.01)
            assert await markdown.render(slow) == b"null"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(markdown.render(slow), 0.05)
        assert json.loads(await markdown.render("*é*\nb")) == [["p", {}, ["em", {}, "é"], ["br", {}], "b"]]
    finally:
        await markdown.close()
