"""Asking, stopping and continuing on the page at /, in Chromium."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.http.wire import wait_for_idle
from tests.page.browsing import CHAT, KEY, REPLY, button, draft, enter_key, expected, limit_replies, reply, say
from tests.server import Server, wait_until
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

PARTS = "settings", "turns", "composer", "live"
PHOTO = Path(__file__).parents[1] / "multimodal/cat.jpg"


def test_a_chat_shows_text_as_text_with_its_use_of_the_cache(page, server):
    limit_replies(page, 60)
    say(page, question := "<script>alert(2)</script> &amp; <i>hi</i>")
    first = reply(page)
    assert first.startswith(REPLY) and first == expected(server, question, 60)
    assert page.locator(".user .text").text_content() == question and not page.locator("#turns :is(img, b, i)").count()
    expect(page.locator(".assistant footer")).to_contain_text(re.compile(r"^\d+% cached · first.* 60 tokens at"))

    button(page, "Regenerate").click()
    expect(page.locator(".assistant footer")).to_contain_text("the whole prompt was cached")
    assert reply(page) == first
    button(page, "Continue").click()
    expect(page.locator(".assistant .text")).to_have_text(expected(server, question, 60, first))
    reply(page)
    say(page, "And then?")
    reply(page, 2)
    expect(summary := page.locator(".assistant footer summary").last).to_contain_text(re.compile(r"^[89]\d% cached"))
    expect(detail := page.locator(".assistant").last.get_by_text("is new from token")).to_be_hidden()
    assert "messages[" not in page.inner_text("body")
    summary.click()
    expect(detail).to_be_visible()
    expect(page.get_by_text("Before the first token:").locator("visible=true")).to_contain_text(" ms preparing")

    expect(page.locator("#requests li").first).to_contain_text(re.compile("finished.*the prompt is new from token"))
    expect(page.locator(".slots li")).to_have_text([re.compile("Slot 0: idle"), re.compile("Slot 1: idle")])
    assert page.locator("#prefixes rect").count() and page.locator("#plots figure").count() == 4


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
    page.route(CHAT, lambda route: held.append(route))
    for name in ("Regenerate", "Continue"):
        button(page, name).click()
        with page.expect_response(lambda answer: answer.request.method == "DELETE"):
            button(page, "Stop").click()
        assert reply(page) == first and page.locator(".assistant footer").text_content() == footer
        with page.expect_response(lambda answer: answer.request.method == "DELETE"):
            wait_until(lambda: page.wait_for_timeout(10) or held).pop().continue_()
        wait_for_idle(server)


def test_a_double_click_neither_stops_what_it_sent_nor_sends_a_draft(page):
    draft(page).fill("Go on and on.")
    button(page, "Send").click()
    button(page, "Stop").dispatch_event("click", {"detail": 2})
    expect(page.locator(".assistant .text")).to_contain_text(re.compile(f"^.{{{len(REPLY) + 100}}}"))
    draft(page).fill("half a thought")
    button(page, "Stop").click()
    reply(page)
    button(page, "Send").dispatch_event("click", {"detail": 2})
    expect(draft(page)).to_have_value("half a thought")


def test_an_image_reaches_the_model_and_a_refused_message_is_not_lost(page, server):
    limit_replies(page, 40)
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no image"})
    expect(button(page, "Remove image 1")).to_be_visible()
    say(page, "What is this?")
    expect(page.locator(".assistant .problem")).to_contain_text("invalid image")
    expect(page.locator("#requests li").first).to_contain_text(re.compile("refused.*not valid"))
    button(page, "Edit question").click()
    expect(draft(page)).to_have_value("What is this?")
    button(page, "Remove image 1").tap()
    page.locator("#files").set_input_files(PHOTO)
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    button(page, "Send").click()
    expect(page.get_by_text("2/2")).to_be_visible()
    assert reply(page) != expected(server, "What is this?", 40)
    page.reload()
    expect(page.locator(".user img")).to_be_visible()


def test_it_follows_dark_mode(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, re.findall(r"\d+", colour)))

    light = brightness()
    page.emulate_media(color_scheme="dark")
    assert brightness() < 150 < 600 < light


@pytest.mark.parametrize(("width", "height"), [(320, 568), (740, 360), (900, 360)])
def test_a_small_screen_shows_messages_beside_open_settings(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    limit_replies(page, 60)
    say(page, "x" * 300)
    reply(page)
    settings, turns, composer, live = (page.locator(f"#{name}").bounding_box() for name in PARTS)
    assert settings["y"] + settings["height"] <= turns["y"] and turns["y"] + turns["height"] <= composer["y"]
    assert turns["height"] >= 72 and composer["y"] + composer["height"] <= height
    assert composer["y"] + composer["height"] <= live["y"] or composer["x"] + composer["width"] <= live["x"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    button(page, "Chats").tap()
    button(page, "New chat").tap()
    expect(page.locator("article")).to_have_count(0)
    expect(page.get_by_role("navigation")).to_be_hidden()


def test_it_works_below_a_proxys_path_that_is_typed_without_its_slash(context, server):
    def forward(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/llm/", "/").removesuffix("llm")))

    context.route("**", lambda route: forward(route) if "/llm" in route.request.url else route.abort())
    (page := context.new_page()).goto(f"{server.url}/llm")
    enter_key(page)
    limit_replies(page, 50)
    say(page, "Hi")
    assert reply(page) == expected(server, "Hi", 50)


def test_a_routers_page_chats_with_the_chosen_model_and_loads_no_other(context, tmp_path):
    for seed, name in enumerate(["a", "b <i>&c"]):
        write_tiny_model(tmp_path / name, seed=seed)
    flags = ["--models-dir", tmp_path, "-n", 8, "--ignore-eos", "--api-prefix", "/llm", "--api-key", KEY]
    with Server(*flags, "--grammar", "root ::= [a-z]*") as router, context.new_page() as page:
        router.headers = {"Authorization": f"Bearer {KEY}"}
        page.goto(router.url)
        enter_key(page)
        expect(page.get_by_role("status")).to_have_text("Not loaded")
        page.get_by_label("Model").select_option(value="b <i>&c")
        say(page, "Hi")
        assert reply(page)
        expect(page.locator("#requests li")).to_contain_text("8 generated")
        expect(page.get_by_role("option")).to_have_text(["a (not loaded)", "b <i>&c (loaded)"])
        expect(page.locator(".assistant summary").last).to_contain_text("waking the model")

        (keyless := context.new_page()).goto(router.url)
        button(keyless, "Cancel").click()
        say(keyless, "Again")
        expect(keyless.locator(".assistant footer").last).to_have_text("Waiting for an API key")
        button(keyless, "API key").click()
        enter_key(keyless)
        assert reply(keyless, 2)
        assert [each["status"]["value"] for each in router.json("/models")["data"]] == ["unloaded", "loaded"]
