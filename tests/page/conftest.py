import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.multimodal.models import write_vision_model
from tests.page.browsing import BROWSER_FLAGS, KEY, REPLY, enter_key
from tests.server import Server

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Its replies begin with markup, and go on for minutes."""
    model = write_vision_model(tmp_path_factory.mktemp("page"), "smol")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 1 << 17
    (model / "config.json").write_text(json.dumps(config))
    grammar = f'root ::= "{REPLY}" [a-z ]*'
    with Server(
        "-m", model, "-np", 2, "-t", 1, "--api-key", f"{KEY},other", "--grammar", grammar, "--ignore-eos", "--seed", 1
    ) as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        yield server


@pytest.fixture(scope="package")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@pytest.fixture
def context(browser, server):
    """Its pages may throw nothing, and ask no other host for anything. Their replies end with the test."""
    faults, streams = [], set()
    viewport, permissions = {"width": 1280, "height": 800}, ["clipboard-read"]
    with browser.new_context(viewport=viewport, permissions=permissions, has_touch=True) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        context.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent))
        context.on("request", lambda sent: streams.add(sent.headers.get("x-conversation-id")))
        yield context
    for stream in filter(None, streams):
        server.status(f"/v1/stream/{stream}", "DELETE", None)
    assert faults == []


@pytest.fixture
def new_tab(context, server):
    def open_tab(key=KEY):
        page = context.new_page()
        page.goto(server.url)
        enter_key(page, key)
        expect(page.get_by_role("status")).to_have_text("Ready")
        return page

    return open_tab


@pytest.fixture
def page(new_tab):
    return new_tab()
