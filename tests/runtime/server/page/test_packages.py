"""Which package the page shows, and which one each answer is put under."""

import shutil
import signal

import pytest
from playwright.sync_api import expect

from aotpack.runtime.package import Package
from support import puppet
from support.packages import altered
from support.page import PHONE, answer, direct, rows, send, submit
from support.server import serving, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def unverified(tiny_package, tmp_path):
    def forget(manifest):
        manifest["verification"] = {"verified": False, "variants": []}

    return altered(tiny_package, tmp_path / "unverified.pkg", forget)


def byline(name, path, verdict):
    return f"{name} ({Package.open(path).sha256[:8]}) · {verdict}"


def test_answers_keep_their_package_over_a_restart(visit, tiny_package, unverified):
    with serving(tiny_package, "--served-model-name", "old", command=puppet.command()) as server:
        page = visit(server)
        direct(page, "say:Yes.")
        send(page, "Hi")
        expect(answer(page).locator(".text")).to_have_text("Yes.")
    flags = ("--served-model-name", "new", "--port", server.address[1])
    with serving(unverified, *flags, command=puppet.command()):
        assert send(page, "Again")["model"] == "new"
        both = [byline("old", tiny_package, "verified"), byline("new", unverified, "not verified")]
        expect(page.locator(".byline summary")).to_have_text(both)
        expect(page.locator("#name")).to_have_text("new")
        expect(page.locator("#verdict")).to_have_text("not verified")
        expect(page.locator("#notice")).to_contain_text("in place of old")
        answer(page)
        page.reload()
        expect(page.locator(".byline summary")).to_have_text(both)
        page.locator(".byline summary").first.click()
        expect(page.locator(".byline dl").first).to_contain_text("compilation error")


def test_a_swap_just_before_a_request_is_noticed(visit, tiny_package, unverified, tmp_path):
    served = shutil.copy(tiny_package, tmp_path / "served.pkg")
    expected = byline("same", unverified, "not verified")
    with serving(served, "--served-model-name", "same", command=puppet.command()) as server:
        page = visit(server)

        def swap_first(route):
            unverified.replace(served)
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: "Reloaded" in server.log)
            route.fallback()

        direct(page, "say:Yes.")
        page.route("**/completions", swap_first, times=1)
        send(page, "Hi")
        expect(answer(page).locator(".text")).to_have_text("Yes.")
        expect(page.locator(".byline summary")).to_have_text([expected])
        expect(page.locator("#verdict")).to_have_text("not verified")


def test_a_message_is_kept_from_a_package_that_cannot_answer_it(visit, tiny_package, package):
    with serving(tiny_package) as server:
        page = visit(server)
        expect(page.locator("#send")).to_be_enabled()
    with serving(package("bert_embedder"), "--port", server.address[1]):
        submit(page, "Hi")
        expect(page.locator("#error")).to_contain_text("bert_embedder cannot chat")
        expect(page.locator("#message")).to_have_value("Hi")
        expect(page.locator("#send")).to_have_text("Embed")


def test_a_model_can_be_chosen_among_several(visit, tiny_package, unverified, package):
    names = [flag for name in ("a", "b & c/d", "e") for flag in ("--served-model-name", name)]
    others = (unverified, package("bert_embedder"))
    with serving(tiny_package, *others, *names) as server:
        page = visit(server)
        page.fill("#max-tokens", "20")
        assert send(page, "Hi")["model"] == "a"
        answer(page)
        page.select_option("#model", "b & c/d")
        expect(page.locator("#verdict")).to_have_text("not verified")
        assert send(page, "Hi")["model"] == "b & c/d"
        answer(page)
        page.select_option("#model", "e")
        expect(page.locator("#send")).to_have_text("Embed")
        expect(page.locator("#notice")).to_be_hidden()
        page.reload()
        expect(page.locator("#model")).to_have_value("e")
        submit(page, "A cat")
        assert rows(page)[0][:2] == ["A cat", "1.000"]
        expect(page.locator(".byline summary")).to_contain_text(["a (", "b & c/d (", "e ("])
    page.select_option("#model", "a")
    expect(page.locator("#error")).to_contain_text("Cannot reach the server")
    expect(page.locator("#model")).to_have_value("e")


def test_a_phone_shows_the_whole_verification_and_the_message_box(visit, package):
    record = Package.open(path := package("qwen3_vl")).manifest["verification"]
    with serving(path) as server:
        page = visit(server, PHONE)
        expect(page.locator("#verdict")).to_have_text("verified")
        for control in page.locator("aside summary, #send, #attach").all():
            expect(control).to_be_in_viewport(ratio=1)
        page.get_by_text("Verification").click()
        facts = page.locator("#verification")
        expect(facts).to_contain_text(f"over {record['image']['tokens']} tokens")
        ran = [variant for variant in record["variants"] if "compilation_error" in variant]
        expect(facts.get_by_text("compilation error")).to_have_count(len(ran))
        assert f"(limit {ran[0]['limit']})" in facts.text_content()
        facts.locator("dd").last.scroll_into_view_if_needed()
        expect(facts.locator("dd").last).to_be_in_viewport()
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
