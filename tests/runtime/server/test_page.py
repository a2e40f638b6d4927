"""The page at `/`, in headless Chromium. Screenshots are left in each test's temporary folder."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support import puppet
from support.server import serving, wait_until

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> & </div>'


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH; on Debian, `apt-get install chromium`")
    # No name resolves, so the browser can reach nothing but the server.
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def visit(browser, server, screenshot):
    with browser.new_context(viewport={"width": 1200, "height": 760}) as context:
        page, problems, fetched = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(server.url)
        yield page
        page.screenshot(path=screenshot)
    assert not problems
    assert all(url.startswith((server.url, "data:")) for url in fetched)


def direct(page, order):
    """Adds the puppet's order to what the page sends from now on."""

    def add_order(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | order))

    page.route("**/v1/chat/completions", add_order)


def send(page, text):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#message", text)
    with page.expect_request("**/completions") as sent:
        page.press("#message", "Enter")
    return sent.value.post_data_json


def test_a_conversation_with_a_real_model(browser, smollm_package, tmp_path):
    with serving(smollm_package) as server, visit(browser, server, tmp_path / "page.png") as page:
        expect(page.locator("#build")).to_contain_text("LlamaForCausalLM")
        expect(page.locator("#verification")).to_contain_text(re.compile(r"KL divergence0\.\d"))
        expect(page.locator("#verification")).to_contain_text("executed on the host's CPU")
        expect(page.locator("#attach")).to_be_hidden()
        page.fill("#temperature", "0")
        page.fill("#max-tokens", "80")
        send(page, "What is the capital of France?")
        expect(page.locator(".assistant .text")).to_contain_text("Paris")
        expect(page.locator(".speed")).to_contain_text(re.compile(r"[\d.]+ tokens/s"))
        expect(page.locator("#send")).to_be_visible()
        messages = send(page, "Name three things to see there.")["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant", "user"]
        expect(page.locator("#send")).to_be_visible()


def test_text_stays_text_and_a_key_unlocks_the_page(browser, tiny_package, tmp_path):
    flags = ("--api-key", "secret", "--served-model-name", MARKUP)
    with (
        serving(tiny_package, *flags, command=puppet.command("json")) as server,
        visit(browser, server, tmp_path / "page.png") as page,
    ):
        expect(page.locator("#error")).to_contain_text("needs an API key")
        page.fill("#key", "secret")
        page.press("#key", "Enter")
        direct(page, {"cache_salt": f"say:<think>{MARKUP}</think>{MARKUP}"})
        send(page, MARKUP)
        for selector in ("#name", ".user .text", ".reasoning", ".assistant .text"):
            expect(page.locator(selector)).to_have_text(MARKUP)
        assert page.locator("img, b").count() == 0

        expect(page.locator("#send")).to_be_visible()
        send(page, "x" * 600)
        expect(page.locator("#error")).to_contain_text("too long")
        expect(page.locator("#message")).to_have_value("x" * 600)


def test_an_answer_streams_until_it_is_stopped(browser, server, tmp_path):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with visit(browser, server, tmp_path / "page.png") as page:
        direct(page, {"cache_salt": "slow", "ignore_eos": True})
        send(page, "Hi")
        expect(page.locator(".speed")).to_contain_text("tokens/s")
        page.click("#stop")
        wait_until(server.is_idle)
        assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1
        expect(page.locator("#error")).to_be_hidden()


def test_an_image_can_be_attached_when_the_model_takes_one(browser, package, tmp_path):
    Image.radial_gradient("L").resize((112, 56)).save(tmp_path / "picture.png")
    with (
        serving(package("qwen2_vl")) as server,
        visit(browser, server, tmp_path / "page.png") as page,
    ):
        page.fill("#max-tokens", "8")
        with page.expect_file_chooser() as chooser:
            page.click("#attach")
        chooser.value.set_files(tmp_path / "picture.png")
        expect(page.locator("#attachments img")).to_be_visible()
        image, text = send(page, "What is this?")["messages"][0]["content"]
        assert image["image_url"]["url"].startswith("data:image/png;base64,")
        assert text == {"type": "text", "text": "What is this?"}
        expect(page.locator(".speed")).to_contain_text("tokens")
        expect(page.locator(".user img")).to_be_visible()


def test_a_package_that_cannot_generate_shows_its_routes(browser, package, tmp_path):
    with (
        serving(package("bert_embedder")) as server,
        visit(browser, server, tmp_path / "embedder.png") as page,
    ):
        expect(page.locator("#turns")).to_contain_text("embed (POST /v1/embeddings)")
        expect(page.locator("#verification")).to_contain_text("Lowest cosine")
        expect(page.locator("#composer")).to_be_hidden()
