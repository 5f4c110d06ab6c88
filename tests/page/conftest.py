import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.multimodal.models import write_vision_model
from tests.page.browsing import BROWSER_FLAGS, KEY, REPLY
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
        "-m", model, "-np", 2, "-t", 1, "--api-key", KEY, "--grammar", grammar, "--ignore-eos", "--seed", 1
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
def page(browser, server):
    """It has been given the key. It may throw nothing, and ask no other server for anything."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((server.url, "data:")) or faults.append(request.url))
        page.goto(server.url)
        page.get_by_role("textbox", name="API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("Ready")
        yield page
    assert faults == []
