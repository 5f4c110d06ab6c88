"""Nothing that was typed or generated is lost."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.page.browsing import (
    CHAT,
    REPLY,
    button,
    chat,
    draft,
    enter_key,
    expect_questions,
    expected,
    limit_replies,
    reply,
    say,
)

pytestmark = pytest.mark.slow

STORE_VERSION_1 = """(entries) => new Promise((resolve) => {
  const opening = indexedDB.open("warmslot", 1);
  opening.onupgradeneeded = () => {
    const store = opening.result.createObjectStore("chat");
    for (const [name, value] of Object.entries(entries)) store.put(value, name);
  };
  opening.onsuccess = () => resolve(opening.result.close());
})"""
ALL_STORED = """async () => {
  const { read, settled } = await import("./web/storage.js");
  return JSON.stringify(await read((stores) => Promise.all(Object.values(stores).map((s) => settled(s.getAll())))));
}"""
PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


def titles(page):
    return page.get_by_role("navigation").get_by_role("link")


def import_file(page, data):
    page.locator("#import-file").set_input_files({"name": "a.json", "mimeType": "application/json", "buffer": data})


def sent_texts(page, action):
    with page.expect_request(CHAT) as sent:
        action()
    return [message["content"] for message in sent.value.post_data_json["messages"]]


def test_chats_are_listed_searched_renamed_and_deleted_with_undo(page):
    limit_replies(page, 5)
    chat(page, "About zebras", "And their STRIPES")
    button(page, "New chat").click()
    expect_questions(page)
    chat(page, "<b>About</b> owls")
    expect(titles(page)).to_have_text(["<b>About</b> owls", "About zebras"])
    page.get_by_label("Search chats").fill("stripes")
    expect(titles(page)).to_have_text(["About zebras"])
    titles(page).click()
    expect_questions(page, "About zebras", "And their STRIPES")
    page.get_by_label("Search chats").fill("")
    expect(titles(page)).to_have_count(2)
    button(page, "Rename About zebras").click()
    page.keyboard.type("Horses\n")
    button(page, "Delete Horses").click()
    expect(titles(page)).to_have_text(["<b>About</b> owls"])
    expect_questions(page)
    button(page, "Undo").click()
    expect_questions(page, "About zebras", "And their STRIPES")
    page.reload()
    expect(titles(page)).to_have_text(["<b>About</b> owls", "Horses"])


def test_what_was_deleted_is_erased_later(page):
    limit_replies(page, 5)
    chat(page, "A secret chat")
    draft(page).fill("A secret draft")
    button(page, "Delete A secret chat").click()
    expect_questions(page)
    chat(page, "A secret turn", "Kept")
    button(page, "Delete question").first.click()
    expect_questions(page, "Kept")
    assert page.evaluate(ALL_STORED).count("secret") == 5
    page.clock.set_fixed_time(page.evaluate("Date.now()") / 1000 + 360)
    page.reload()
    expect_questions(page, "Kept")
    expect(titles(page)).to_have_text(["Kept"])
    assert "secret" not in page.evaluate(ALL_STORED)


def test_tabs_follow_each_other(page, new_tab):
    limit_replies(page, 5)
    chat(page, "one")
    other = new_tab()
    expect_questions(other, "one")
    draft(other).fill("four")
    chat(page, "two", "three")
    reply(other, 3)
    draft(other).press("Enter")
    for tab in (other, page):
        expect_questions(tab, "one", "two", "three", "four")
    page.reload()
    expect_questions(page, "one", "two", "three", "four")


def test_another_tab_takes_over_the_reply_of_a_closed_one(page, new_tab, server):
    def cut_short(route):
        route.fulfill(body=(body := route.fetch().body())[: len(body) // 2])

    limit_replies(page, 200)
    page.route(CHAT, cut_short)
    page.route("**/v1/stream/*", lambda route: route.abort())
    say(page, "Hi")
    stranger = new_tab("other")
    expect(stranger.locator(".running .text")).to_contain_text(REPLY)
    page.close()
    stranger.wait_for_timeout(5000)  # its key cannot resume the reply, so it must leave it alone
    other = new_tab()
    assert reply(other) == expected(server, "Hi", 200)


def test_regenerating_and_editing_make_branches(page):
    limit_replies(page, 50)
    chat(page, "one", "two")
    full = reply(page, 2)
    page.get_by_label("Most tokens").fill("1")
    button(page, "Regenerate").click()
    expect(page.get_by_text("2/2")).to_be_visible()
    assert reply(page, 2) == full[0]
    button(page, "Previous branch").click()
    expect(page.get_by_text("1/2")).to_be_visible()
    assert reply(page, 2) == full

    draft(page).fill("half a thought")
    button(page, "Edit question").first.click()
    expect(draft(page)).to_have_value("one")
    draft(page).fill("uno")
    page.keyboard.press("Escape")
    expect(draft(page)).to_have_value("half a thought")
    button(page, "Edit question").first.click()
    expect(draft(page)).to_have_value("uno")
    assert sent_texts(page, button(page, "Send").click) == ["uno"]
    expect_questions(page, "uno")
    expect(draft(page)).to_have_value("half a thought")
    reply(page)
    page.reload()
    button(page, "Previous branch").click()
    expect_questions(page, "one", "two")


def test_deleted_turns_leave_the_prompt_and_can_come_back(page):
    limit_replies(page, 1)
    chat(page, "one", "two", "three")
    button(page, "Delete question").first.click()
    expect_questions(page, "two", "three")
    assert sent_texts(page, button(page, "Regenerate").click) == ["two", "<", "three"]
    reply(page, 2)
    button(page, "Undo").click()
    expect_questions(page, "one", "two", "three")
    button(page, "Delete reply").first.click()
    reply(page, 2)
    assert sent_texts(page, button(page, "Regenerate").click) == ["one\n\ntwo", "<", "three"]


def test_each_chat_keeps_its_draft(page, new_tab):
    limit_replies(page, 5)
    chat(page, "one")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"pixels"})
    draft(page).fill("half a thought")
    expect(button(page, "Remove image 1")).to_be_visible()
    button(page, "New chat").click()
    expect(draft(page)).to_have_value("")
    draft(page).fill("another")
    page.reload()
    expect(draft(page)).to_have_value("another")
    page.close()
    expect(draft(page := new_tab())).to_have_value("half a thought")
    expect(button(page, "Remove image 1")).to_be_visible()


def test_a_draft_outlasts_what_another_tab_sends_or_deletes(page, new_tab):
    limit_replies(page, 5)
    chat(page, "one")
    other = new_tab()
    draft(page).fill("half a thought")
    chat(other, "two")
    button(other, "Delete one").click()
    button(page, "Undo").click()
    expect(draft(page)).to_have_value("half a thought")
    expect(draft(new_tab())).to_have_value("half a thought")


def test_an_export_restores_every_branch_and_a_bad_file_changes_nothing(page, browser, server):
    limit_replies(page, 40)
    chat(page, "zéro", "one", "two")
    button(page, "Delete question").first.click()
    button(page, "Regenerate").click()
    expect(page.get_by_text("2/2")).to_be_visible()
    last = reply(page, 2)
    with page.expect_download() as download:
        button(page, "Export").click()
    data = download.value.path().read_bytes()
    looped = json.loads(data)
    looped["chats"][0]["turns"][0]["parent"] = looped["chats"][0]["leaf"]

    with browser.new_page(permissions=["clipboard-read"]) as fresh:
        fresh.goto(server.url)
        enter_key(fresh)
        for bad, words in [
            (data[:-9], "not valid JSON"),
            (b"[]", "not an export"),
            (data.replace(b'"version":1', b'"version":2'), "has version 2"),
            (data.replace(b'"content":"two"', b'"content":2'), 'turn 3 of chat 1 has no valid "content"'),
            (json.dumps(looped).encode(), "turn 1 of chat 1 does not follow"),
        ]:
            import_file(fresh, bad)
            expect(fresh.locator("#problem")).to_contain_text(words)
        expect(titles(fresh)).to_have_count(0)
        import_file(fresh, b"\xef\xbb\xbf" + data + b"\r\n")
        expect_questions(fresh, "one", "two")
        assert reply(fresh, 2) == last and fresh.get_by_text("2/2").is_visible()
        expect(titles(fresh)).to_have_text(["zéro"])

    chat(page, "three")
    import_file(page, data)
    expect(page.locator("#import-file")).to_have_value("")
    expect_questions(page, "one", "two", "three")


def test_a_chat_of_version_1_opens_whole(context, server):
    timings = {"cache_n": 96, "prompt_n": 4, "prompt_ms": 7, "predicted_n": 3, "predicted_per_second": 50}
    earlier = {"role": "assistant", "content": "An earlier reply", "reasoning": "Hm.", "timings": timings}
    earlier |= {"sources": {"slot": 96}, "miss": {"explanation": "the prompt is new"}, "ending": "cut short"}
    running = {"id": "page-1", "sentAt": 1, "offset": 900, "replaced": earlier}
    entries = {
        "turns": [{"role": "user", "content": "An old question", "images": [PIXEL]}],
        "settings": {"system": "Be brief.", "temperature": "0.5", "maxTokens": "9"},
        "reply": running | {"turn": {"role": "assistant", "content": "Half a", "reasoning": ""}},
    }
    (page := context.new_page()).goto(f"{server.url}/health")
    page.evaluate(STORE_VERSION_1, entries)
    page.goto(server.url)
    enter_key(page)
    expect(titles(page)).to_have_text(["An old question"])
    assert reply(page) == "Half a" and page.locator(".user img").get_attribute("src") == PIXEL
    expect(page.locator(".assistant footer")).to_contain_text("the server no longer has the rest")
    button(page, "Previous branch").click()
    expect(page.locator(".assistant")).to_contain_text(re.compile("Hm.*An earlier reply.*96% cached.*short.*is new"))
    values = [page.locator(f"#{name}").input_value() for name in ("system", "temperature", "max-tokens")]
    assert values == ["Be brief.", "0.5", "9"]
