import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
KEY = "sesame"
REPLY = "<img src=x onerror=alert(1)><b>é</b>"
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def draft(page):
    return page.get_by_label("Message", exact=True)


def enter_key(page, key=KEY):
    page.get_by_role("textbox", name="API key").fill(key)
    page.keyboard.press("Enter")


def limit_replies(page, tokens):
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill(str(tokens))


def say(page, text):
    draft(page).fill(text)
    draft(page).press("Enter")


def reply(page, number=1):
    """Its text as the model wrote it, once it has ended."""
    expect(page.locator(".assistant")).to_have_count(number)
    expect(page.locator(".running")).to_have_count(0)
    expect(button(page, "Continue")).to_be_enabled()
    return copied(page, button(page, "Copy reply").last)


def copied(page, pressed):
    pressed.click()
    draft(page).focus()
    return page.evaluate("navigator.clipboard.readText()")


def chat(page, *questions):
    for question in questions:
        replies = page.locator(".assistant").count()
        say(page, question)
        reply(page, replies + 1)


def expect_questions(page, *questions):
    expect(page.locator(".user .text")).to_have_text(list(questions))


def expected(server, text, tokens, start=""):
    messages = [{"role": "user", "content": text}, *[{"role": "assistant", "content": start}] * bool(start)]
    body = {"messages": messages, "max_tokens": tokens, "echo": True}
    return server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def dictate(page, text, rest=""):
    """Gives the page's requests a grammar, under which the model writes that text and then what `rest` matches."""
    fields = {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)} {rest}", "ignore_eos": bool(rest)}
    page.route(CHAT, lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)))
