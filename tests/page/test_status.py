"""The page tells the truth about the server, and waits for it."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.page.browsing import (
    CHAT,
    button,
    chat,
    dictate,
    draft,
    enter_key,
    expect_questions,
    expected,
    limit_replies,
    reply,
    say,
)
from tests.server import Server
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

API = re.compile("/(health|props|overview|v1/.*)$")


def test_a_frozen_server_is_not_ready(page, server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("status")).to_have_text("The server does not answer", timeout=10_000)
        expect(page.locator("#panels")).to_be_hidden()
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.locator("#panels")).to_be_visible()


def test_the_page_works_while_the_model_loads(page, server):
    limit_replies(page, 5)
    chat(page, "one")
    page.route(API, lambda route: route.fulfill(status=503, json={"error": {"message": "Loading model"}}))
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Loading model")
    expect_questions(page, "one")
    limit_replies(page, 7)
    say(page, "two")
    expect(page.locator(".assistant footer").last).to_have_text("Waiting for the server")
    page.unroute_all()
    assert reply(page, 2) and page.get_by_label("Most tokens").input_value() == "7"
    expect(page.locator(".assistant footer").last).to_contain_text("7 tokens at")


def test_a_message_sent_in_an_outage_survives_it_and_a_reload(page, server):
    limit_replies(page, 50)
    page.route(API, lambda route: route.abort())
    say(page, "Hi")
    expect(page.locator(".assistant footer")).to_have_text("Waiting for the server")
    page.reload()
    expect_questions(page, "Hi")
    page.unroute_all()
    assert reply(page) == expected(server, "Hi", 50)


def test_a_restart_leaves_nothing_red_and_a_full_context_is_no_dead_end(context, tmp_path):
    flags = ["-m", write_tiny_model(tmp_path), "-c", 512, "-np", 1, "-n", 8, "--grammar", "root ::= [a-z]{8}"]
    with Server(*flags) as first:
        (page := context.new_page()).goto(first.url)
        chat(page, "7" * 300)
    say(page, "8" * 300)
    expect(page.locator(".trouble")).to_be_visible()
    with Server(*flags, "--port", first.url.rpartition(":")[2]):
        expect(page.locator(".assistant .problem").last).to_contain_text("Delete some turns")
        expect(page.locator("#requests li")).to_contain_text(re.compile("refused.*the context holds 512"))
        button(page, "Delete question").first.click()
        expect(page.locator(".assistant")).to_have_count(1)
        button(page, "Regenerate").click()
        expect(page.locator(".assistant .text")).to_have_text(re.compile("^[a-z]{8}$"))
        expect(page.locator(".trouble, .problem").locator("visible=true")).to_have_count(0)


def test_a_wrong_key_can_be_cancelled_by_touch_and_a_message_waits_for_the_right_one(page, server):
    limit_replies(page, 50)
    button(page, "API key").click()
    enter_key(page, "wrong")
    expect(page.get_by_text("The server refused that key.")).to_be_visible()
    button(page, "Cancel").tap()
    say(page, "Hi")
    expect(page.locator(".assistant footer")).to_have_text("Waiting for an API key")
    button(page, "API key").click()
    enter_key(page)
    assert reply(page) == expected(server, "Hi", 50)
    expect(page.locator(".trouble, .problem").locator("visible=true")).to_have_count(0)


def test_the_key_dialog_closes_when_no_key_is_wanted_any_more(page):
    page.route("**/overview", lambda route: route.fulfill(status=401, json={"error": {"message": "Invalid API Key"}}))
    expect(page.get_by_role("dialog")).to_be_visible()
    page.unroute_all()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_many_replies_leave_the_browser_connections_for_the_rest(page):
    dictate(page, "a", "[a-z ]*")
    for number in range(5):
        button(page, "New chat").click()
        expect_questions(page)
        say(page, f"Chat {number}")
        expect_questions(page, f"Chat {number}")
    expect(page.locator(".assistant footer")).to_have_text("Waiting for the replies in other chats")
    for number in range(4):
        button(page, f"Delete Chat {number}").dispatch_event("click")
    expect(page.locator(".assistant .text")).to_contain_text("a")


def test_bad_settings_are_named_as_they_are_typed_and_nothing_is_sent(page):
    limit_replies(page, 2.5)
    expect(page.get_by_role("alert")).to_contain_text("must be a whole number")
    page.get_by_label("Most tokens").fill("2")
    page.get_by_label("Temperature").fill("-1")
    expect(page.get_by_role("alert")).to_have_text("The temperature must be a number of 0 or more, such as 0.7.")
    say(page, "Hi")
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.get_by_label("Temperature").fill("0,5")
    with page.expect_request(CHAT) as sent:
        draft(page).press("Enter")
    assert sent.value.post_data_json["temperature"] == 0.5 and reply(page)
