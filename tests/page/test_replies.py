"""Replies are shown as Markdown, and the model's text stays text."""

import re

import pytest
from playwright.sync_api import expect

from tests.page.browsing import CHAT, button, copied, dictate, reply, say
from tests.scripted import ScriptedServer, write_chat_model

pytestmark = pytest.mark.slow

CODE = f'def f():\n    return "<b>{"wide " * 40}"'
MARKDOWN = f"""1. **one**
2. [two](https://example.invalid/a)

| a | b |
|---|--:|
| `c` | d |

```python
{CODE}
```

<script>alert(1)</script> [x](javascript:alert(1)) ![y](https://example.invalid/y.png)"""


def test_markdown_is_shown_and_loads_nothing(page):
    dictate(page, MARKDOWN)
    say(page, "**Hi**")
    assert reply(page) == MARKDOWN
    text = page.locator(".assistant .text")
    expect(text.get_by_role("link")).to_have_text(["two", "y"])
    expect(text.locator("ol li strong")).to_have_text("one")
    expect(text.get_by_role("cell")).to_have_text(["c", "d"])
    expect(text.locator("pre .keyword")).to_have_text(["def", "return"])
    expect(text).to_contain_text("<script>alert(1)</script> [x](javascript:alert(1))")
    assert not page.locator("#turns :is(script, img, b), .user strong").count()
    assert text.locator("pre").evaluate("(pre) => (pre.scrollLeft = 50) && pre.scrollLeft") == 50
    assert page.locator("#turns").evaluate("(list) => list.scrollWidth === list.clientWidth")
    assert copied(page, button(page, "Copy code")) == CODE


@pytest.mark.parametrize(("start", "selector"), [("- *Growing* words ", "li"), ("```c\nint words ", "pre")])
def test_a_selection_in_the_growing_text_survives(page, start, selector):
    dictate(page, start, "[a-z ]*")
    say(page, "Hi")
    expect(block := page.locator(f".assistant {selector}")).to_contain_text("words ")
    block.evaluate("({ lastChild: text }) => getSelection().setBaseAndExtent(text, 1, text, 6)")
    expect(block).to_contain_text(re.compile(f".{{{len(block.text_content()) + 300}}}"))
    page.keyboard.press("Escape")
    expect(page.locator(".running")).to_have_count(0)
    assert page.evaluate("String(getSelection())") == "words"


def test_reasoning_is_folded_and_is_sent_back(context, tmp_path):
    with ScriptedServer("-m", write_chat_model(tmp_path), "-c", 2048, "-t", 1) as server:
        server.use("qwen3")
        server.say("So.", reasoning="Let <b>me</b> see.")
        (page := context.new_page()).goto(server.url)
        say(page, "Hi")
        assert reply(page) == "So."
        expect(reasoning := page.get_by_text("Let <b>me</b> see.")).to_be_hidden()
        page.locator(".assistant").get_by_text("Reasoning").click()
        server.say("Yes.")
        with page.expect_request(CHAT) as sent:
            say(page, "Sure?")
        assert reply(page, 2) == "Yes."
        assert sent.value.post_data_json["messages"][1]["reasoning_content"].strip() == "Let <b>me</b> see."
        expect(reasoning).to_be_visible()


def test_a_reply_is_plain_text_while_the_server_renders_none(page):
    page.route("**/markdown", lambda route: route.abort())
    dictate(page, "**bold**")
    say(page, "Hi")
    expect(page.locator(".assistant .text")).to_have_text("**bold**")
    page.unroute("**/markdown")
    expect(page.locator(".assistant strong")).to_have_text("bold")
