"""Attaching pictures in the page."""

import base64

import pytest
from playwright.sync_api import expect

from support import puppet
from support.documents import paged
from support.page import PHONE, answer, direct, send, submit
from support.pictures import noise, saved
from support.server import serving, wait_until

pytestmark = pytest.mark.slow

PNG = saved(noise(112, 56))


@pytest.fixture(scope="module")
def seer(package):
    with serving(package("qwen3_vl"), "--threads", 1, command=puppet.command()) as server:
        yield server


@pytest.fixture
def page(visit, seer):
    page = visit(seer)
    expect(page.locator("#attach")).to_be_visible()
    direct(page, "say:Noise.")
    return page


def attach(page, **contents):
    files = [
        {"name": f"{name}.png", "mimeType": "image/png", "buffer": content}
        for name, content in contents.items()
    ]
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files(files)


def drop(page, name):
    """Gives whether the browser was kept from opening the file."""
    script = """([name, bytes]) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type: "image/png" }));
      const options = { dataTransfer, bubbles: true, cancelable: true };
      const log = document.getElementById("turns");
      return ["dragover", "drop"].every((type) => !log.dispatchEvent(new DragEvent(type, options)));
    }"""
    return page.evaluate(script, [name, list(PNG)])


def pictures_in(message):
    urls = [part["image_url"]["url"] for part in message["content"][:-1]]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_pictures_are_chosen_dropped_pasted_and_removed(page):
    attach(page, unwanted=saved(noise(64, 64)), chosen=PNG)
    assert drop(page, "dropped.png")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    copy = """(bytes) => navigator.clipboard.write([
      new ClipboardItem({ "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }) }),
    ])"""
    page.evaluate(copy, list(PNG))
    page.press("#message", "ControlOrMeta+v")
    expect(page.locator("#attachments img")).to_have_count(4)
    page.get_by_label("Remove unwanted.png").dblclick()
    names = ["chosen.png", "dropped.png", "image.png"]
    expect(page.locator("#attachments .name")).to_have_text(names)

    (message,) = send(page, "What is this?")["messages"]
    assert len(sent := pictures_in(message)) == 3 and sent[:2] == [PNG, PNG]
    assert message["content"][-1] == {"type": "text", "text": "What is this?"}
    expect(answer(page).locator(".text")).to_have_text("Noise.")
    expect(page.locator(".user img")).to_have_count(3)
    expect(page.locator("#attachments .picture")).to_have_count(0)


def test_a_bad_file_is_refused_at_once_by_its_name(page):
    page.fill("#message", "a draft")
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"/>'
    attach(page, notes=b"no picture", good=PNG, cut=PNG[:200], empty=b"", drawing=svg)
    expect(page.locator("#attachments .name")).to_have_text(["good.png"])
    lines = page.locator("#error").text_content().splitlines()
    reasons = dict(line.split(".png: ", 1) for line in lines)
    assert reasons.keys() == {"notes", "cut", "empty", "drawing"}
    assert "SVG" in reasons["drawing"] and not any("content[" in line for line in lines)
    expect(page.locator("#message")).to_have_value("a draft")


def test_a_picture_that_cannot_fit_is_refused_at_once(visit, package):
    with serving(package("qwen3_vl"), "--max-model-len", 32, "--min-pixels", 65536) as server:
        page = visit(server)
        attach(page, large=PNG)
        expect(page.locator("#error")).to_contain_text("large.png: it is too large")
        expect(page.locator("#error")).to_contain_text("32 tokens")


def test_a_text_model_refuses_a_dropped_picture(visit, json_server):
    page = visit(json_server)
    expect(page.locator("#send")).to_be_enabled()
    assert drop(page, "photo.png")
    expect(page.locator("#error")).to_have_text(f"photo.png: {json_server.model} takes no images.")


def test_send_waits_for_a_check_and_shows_that_a_picture_is_being_read(page, seer):
    attach(page, slow=saved(noise(puppet.HELD_WIDTH, 64)))
    expect(page.locator("#attachments")).to_contain_text("Checking")
    submit(page, "What is this?")
    wait_until(lambda: seer.log.count("Holding a picture") == 1)
    expect(page.locator(".turn")).to_have_count(0)
    puppet.release(seer)
    expect(page.locator(".assistant .working")).to_contain_text("Reading 1 picture…")
    # Playwright passes the request on only while it is being called.
    wait_until(lambda: page.title() and seer.log.count("Holding a picture") == 2)
    puppet.release(seer)
    expect(answer(page).locator(".text")).to_have_text("Noise.")
    expect(page.locator(".working")).to_be_hidden()


def test_a_reload_keeps_pictures_too_large_for_a_tabs_storage(page):
    large = saved(noise(1500, 1500))
    assert len(large) > 6 << 20
    page.set_viewport_size(PHONE)
    attach(page, large=large)
    send(page, "What is this?")
    expect(answer(page).locator(".text")).to_have_text("Noise.")
    attach(page, document=(pdf := paged("PDF", noise(56, 56))))
    expect(page.locator("#attachments .picture")).to_have_text(
        ["document.png\N{MULTIPLICATION SIGN}"]
    )
    page.reload()
    expect(page.locator(".user img")).to_be_visible()
    first, _, second = send(page, "And this?")["messages"]
    assert pictures_in(first) == [large] and pictures_in(second) == [pdf]
    expect(answer(page).locator(".text")).to_have_text("Noise.")

    page.click("#clear")
    count = """async () => {
      const result = (asked) => new Promise((done) => (asked.onsuccess = () => done(asked.result)));
      const database = await result(indexedDB.open("aotpack"));
      return result(database.transaction("pictures").objectStore("pictures").count());
    }"""
    wait_until(lambda: page.evaluate(count) == 0)
