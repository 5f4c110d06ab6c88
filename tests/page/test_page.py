"""The page at /, in Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.http.wire import wait_for_idle
from tests.page.browsing import REPLY
from tests.server import Server, wait_until
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

PHOTO = Path(__file__).parents[1] / "multimodal/cat.jpg"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def limit_replies(page, tokens):
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill(str(tokens))


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def reply(page, number=1):
    """Its text, once it has ended."""
    expect(page.locator(".assistant")).to_have_count(number)
    expect(button(page, "Continue")).to_be_enabled()
    return page.locator(".assistant .text").last.text_content()


def expected(server, text, tokens, start=""):
    messages = [{"role": "user", "content": text}, *[{"role": "assistant", "content": start}] * bool(start)]
    body = {"messages": messages, "max_tokens": tokens, "echo": True}
    return server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def test_a_chat_shows_text_as_text_with_its_use_of_the_cache(page, server):
    limit_replies(page, 60)
    say(page, question := "<script>alert(2)</script> &amp; <i>hi</i>")
    first = reply(page)
    assert first.startswith(REPLY) and first == expected(server, question, 60)
    assert page.locator(".user .text").text_content() == question and not page.locator("#turns :is(img, b, i)").count()
    expect(page.locator(".assistant footer")).to_contain_text(re.compile(r"tokens cached.* 60 tokens at [\d,]+/s"))

    button(page, "Regenerate").click()
    expect(page.locator(".assistant footer")).to_contain_text("the whole prompt was cached")
    assert reply(page) == first
    button(page, "Continue").click()
    expect(page.locator(".assistant .text")).to_have_text(expected(server, question, 60, first))
    reply(page)
    say(page, "And then?")
    reply(page, 2)
    expect(page.locator(".assistant footer").last).to_contain_text(re.compile(r"^[89]\d% .* is new from token"))

    expect(page.locator("#requests li").first).to_contain_text(re.compile("finished.*the prompt is new from token"))
    expect(page.locator(".slots li")).to_have_text([re.compile("Slot 0: idle"), re.compile("Slot 1: idle")])
    assert page.locator("#prefixes rect").count() and page.locator("#plots figure").count() == 4
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_a_reply_survives_a_reload(page, server):
    say(page, "Go on and on.")
    text = page.locator(".assistant .text")
    expect(text).to_contain_text(REPLY)
    page.wait_for_timeout(600)  # so that the page has saved a part of it
    length = len(text.text_content())
    with page.expect_request(re.compile(r"/v1/stream/.*from=")):
        page.reload()
    expect(text).to_contain_text(re.compile(f"^.{{{length + 100}}}"))
    button(page, "Stop").click()
    whole = reply(page)
    tokens = int(re.search(r"([\d,]+) tokens at", page.locator(".assistant footer").text_content())[1].replace(",", ""))
    assert whole == expected(server, "Go on and on.", tokens)
    page.reload()
    assert reply(page) == whole and page.locator("article").count() == 2


def test_the_keyboard_stops_and_continues_a_reply(page, server):
    page.keyboard.type("Tell me all.\n")
    expect(page.locator(".assistant .text")).to_contain_text(REPLY)
    page.keyboard.press("Escape")
    stopped = reply(page)
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    wait_for_idle(server)
    assert server.json("/overview")["requests"][0]["state"] == "cancelled"
    for name in ("Tab", "Tab", "Enter"):
        page.keyboard.press(name)
    expect(page.locator(".assistant .text")).to_have_text(re.compile(re.escape(stopped) + ".{20}"))
    page.keyboard.press("Escape")
    assert reply(page).startswith(stopped)


def test_a_stop_that_overtakes_its_request_ends_it_and_brings_the_earlier_reply_back(page, server):
    limit_replies(page, 30)
    say(page, "Go on and on.")
    first, held = reply(page), []
    footer = page.locator(".assistant footer").text_content()
    page.get_by_label("Most tokens").fill("")
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    for name in ("Regenerate", "Continue"):
        button(page, name).click()
        with page.expect_response(lambda answer: answer.request.method == "DELETE"):
            button(page, "Stop").click()
        wait_until(lambda: page.wait_for_timeout(10) or held).pop().continue_()
        assert reply(page) == first and page.locator(".assistant footer").text_content() == footer
        wait_for_idle(server)


def test_a_double_click_neither_stops_what_it_sent_nor_sends_a_draft(page):
    draft = page.get_by_label("Message", exact=True)
    draft.fill("Go on and on.")
    button(page, "Send").click()
    button(page, "Stop").dispatch_event("click", {"detail": 2})
    expect(page.locator(".assistant .text")).to_contain_text(re.compile(f"^.{{{len(REPLY) + 100}}}"))
    expect(button(page, "API key")).to_be_disabled()
    draft.fill("half a thought")
    button(page, "Stop").click()
    reply(page)
    button(page, "Send").dispatch_event("click", {"detail": 2})
    expect(draft).to_have_value("half a thought")


def test_the_panels_are_hidden_while_the_server_does_not_answer(page):
    expect(page.locator("#panels")).to_be_visible()
    page.route(re.compile("/(overview|props)$"), lambda route: route.abort())
    expect(page.locator("#panels")).to_be_hidden()
    page.unroute_all()
    expect(page.locator("#panels")).to_be_visible()


def test_an_image_reaches_the_model_and_a_refused_message_is_not_lost(page, server):
    limit_replies(page, 40)
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no image"})
    expect(page.get_by_alt_text("Remove image 1")).to_be_attached()
    say(page, "What is this?")
    expect(page.locator("#problem")).to_contain_text("invalid image")
    expect(page.get_by_label("Message", exact=True)).to_have_value("What is this?")
    page.get_by_role("button", name="Remove image 1").click()
    page.locator("#files").set_input_files(PHOTO)
    expect(page.get_by_alt_text("Remove image 1")).to_be_visible()
    button(page, "Send").click()
    assert reply(page) != expected(server, "What is this?", 40)
    page.reload()
    expect(page.locator(".user img")).to_be_visible()


def test_a_wrong_key_is_asked_for_again(page):
    button(page, "API key").click()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()


def test_it_fits_a_phone_and_follows_dark_mode(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, re.findall(r"\d+", colour)))

    light = brightness()
    page.emulate_media(color_scheme="dark")
    assert brightness() < 150 < 600 < light
    page.set_viewport_size({"width": 360, "height": 700})
    limit_replies(page, 60)
    say(page, "x" * 300)
    reply(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    expect(button(page, "Send")).to_be_in_viewport()


def test_a_routers_page_chats_with_the_chosen_model_and_loads_no_other(browser, tmp_path):
    for seed, name in enumerate(["a", "b <i>&c"]):
        write_tiny_model(tmp_path / name, seed=seed)
    flags = ["--models-dir", tmp_path, "-n", 8, "--ignore-eos", "--api-prefix", "/llm"]
    with Server(*flags, "--grammar", "root ::= [a-z]*") as router, browser.new_page() as page:
        page.goto(router.url)
        expect(page.get_by_role("status")).to_have_text("Not loaded")
        page.get_by_label("Model").select_option("b <i>&c")
        say(page, "Hi")
        assert reply(page)
        expect(page.locator("#requests li")).to_contain_text("8 generated")
        assert [each["status"]["value"] for each in router.json("/models")["data"]] == ["unloaded", "loaded"]
