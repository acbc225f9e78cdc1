"""The chat page, in Chromium."""

import io
import os
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.server.scripted import FAIL, HANG, scripted_server

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("page"), api_key="secret") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, server):
    page, fetched, errors = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.get_by_label("Message").focus()
    expect(page.locator("#model")).to_have_text("scripted")
    yield page
    page.close()
    assert not errors and all(url.startswith((server.url, "data:")) for url in fetched)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_reply_is_folded_formatted_and_never_html(page, server):
    markup = "<img src=x onerror=\"document.title='ran'\">"
    server.engine.default = f"<think>{markup}</think>**Hi** {markup}\n```html\n<b>x</b>\n```"
    page.get_by_label("System prompt").fill("Rhyme.")
    page.get_by_label("Temperature").fill("0.25")
    say(page, markup)
    expect(page.locator("pre")).to_have_text("<b>x</b>")
    expect(page.locator(".answer p")).to_have_text(f"Hi {markup}")
    expect(page.locator("details div")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator("details div")).to_have_text(markup)
    assert page.locator("article img, article b").count() == 0 and page.title() == "Fleetwing"
    assert server.engine.requests[-1].sampling.temperature == 0.25
    assert server.engine.last_prompt.startswith("<|im_start|>system\nRhyme.")


def test_streaming_load_and_stop(page, server):
    server.engine.default = f"So far{HANG}"
    say(page, "One")
    expect(page.locator(".answer")).to_have_text("So far")
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#cache")).to_have_text("12.5%")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#running")).to_have_text("0")
    server.engine.default = "Done."
    say(page, "Two")
    expect(page.locator(".answer").last).to_have_text("Done.")
    assert "One<|im_end|>\n<|im_start|>assistant\nSo far" in server.engine.last_prompt


def test_an_image_is_sent_and_a_failure_hands_the_message_back(page, server):
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    upload = {"name": "red.png", "mimeType": "image/png", "buffer": file.getvalue()}
    page.locator("#files").set_input_files(upload)
    expect(page.locator("#attached img")).to_have_count(1)
    server.engine.default = FAIL
    say(page, "What is it?")
    expect(page.get_by_role("alert")).to_contain_text("NaN")
    expect(page.get_by_label("Message")).to_have_value("What is it?")
    server.engine.default = "Red."
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer")).to_have_text("Red.")
    assert server.pictures.seen == [page.locator(".user img").get_attribute("src")]
