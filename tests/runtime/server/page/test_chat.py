"""Chatting and continuing a text in the page."""

import re

import pytest
from playwright.sync_api import expect

from support import puppet
from support.chat_packages import remade
from support.page import MARKUP, answer, clipboard_after, direct, send, submit
from support.server import serving, wait_until

pytestmark = pytest.mark.slow


def begin_endless_answer(page):
    direct(page, "slow", ignore_eos=True, logit_bias={"70": 100})
    send(page, "Hi")
    expect(page.locator(".speed")).to_contain_text("tokens/s")


def test_a_conversation_with_a_real_model(visit, smollm_package):
    with serving(smollm_package) as server:
        page = visit(server)
        expect(page.locator("#build")).to_contain_text("LlamaForCausalLM")
        expect(page.locator("#verification")).to_contain_text(re.compile(r"KL divergence0\.\d"))
        expect(page.locator("#verification")).to_contain_text("executed on the host's CPU")
        expect(page.locator("#attach")).to_be_hidden()
        page.fill("#temperature", "0")
        page.fill("#max-tokens", "80")
        send(page, "What is the capital of France?")
        expect(answer(page).locator(".text")).to_contain_text("Paris")
        expect(page.locator(".speed")).to_contain_text(re.compile(r"[\d.]+ tokens/s"))
        messages = send(page, "Name three things to see there, as a numbered list.")["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant", "user"]
        expect(answer(page).locator("ol > li").first).to_be_visible()


def test_text_stays_text_and_a_key_unlocks_the_page(visit, tiny_package):
    flags = ("--api-key", "secret", "--served-model-name", MARKUP)
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        page = visit(server)
        expect(page.locator("#error")).to_contain_text("needs an API key")
        expect(page.locator("#key")).to_be_focused()
        page.fill("#key", "ключ")
        page.click("#unlock button")
        expect(page.locator("#error")).to_have_text("That API key is wrong.")
        page.fill("#key", "secret")
        page.click("#unlock button")
        expect(page.locator("#message")).to_be_focused()
        expect(page.locator("#error")).to_be_hidden()

        direct(page, f"say:<think>{MARKUP}</think>{MARKUP}")
        send(page, MARKUP)
        for selector in ("#name", ".user .text", ".reasoning", ".assistant .text"):
            expect(page.locator(selector)).to_have_text(MARKUP)
        expect(answer(page).locator(".byline summary")).to_contain_text(MARKUP)
        assert page.locator("img, b").count() == 0
        assert "secret" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_reasoning_is_shown_apart_and_is_not_sent_back(visit, json_server):
    page = visit(json_server)
    direct(page, "say:<think>Two and two.</think>It is **four**.")
    send(page, "What is 2+2?")
    expect(answer(page).locator(".text strong")).to_have_text("four")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.click(".thinking summary")
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".reasoning")).to_have_text("Two and two.")
    assert clipboard_after(page, page.get_by_label("Copy the answer")) == "It is **four**."

    page.fill("#max-tokens", "4")
    earlier = send(page, "Sure?")["messages"][1]
    assert earlier == {"role": "assistant", "content": "It is **four**."}
    expect(answer(page).locator(".warning")).to_contain_text("Cut off at 4 tokens")
    expect(answer(page).locator(".reasoning")).to_be_visible()


def test_a_base_model_continues_a_text(visit, tiny_package, tmp_path):
    base = remade(tiny_package, tmp_path / "base.pkg", templates={})
    with serving(base, command=puppet.command()) as server:
        page = visit(server)
        expect(page.locator("#message")).to_have_attribute("placeholder", "Text to continue")
        direct(page, "say: a *time*\n# there")
        for prompt in ("Once upon", "Twice upon"):
            assert send(page, prompt)["prompt"] == prompt
            assert answer(page).locator(".text").text_content() == " a *time*\n# there"


def test_a_double_click_on_send_sends_once_and_stops_nothing(visit, json_server):
    page = visit(json_server)
    direct(page, "slow", ignore_eos=True, logit_bias={"70": 100})
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#max-tokens", "30")
    page.fill("#message", "Hi")
    page.dblclick("#send", delay=60)
    expect(answer(page).locator(".warning")).to_contain_text("Cut off at 30 tokens")
    expect(page.locator(".user")).to_have_count(1)
    expect(page.locator("#message")).to_be_focused()


def test_a_double_click_on_stop_marks_the_answer_and_keeps_the_draft(visit, json_server):
    aborted = json_server.metric("vllm:request_success_total", finished_reason="abort")
    begin_endless_answer(page := visit(json_server))
    page.fill("#message", "a draft")
    page.dblclick("#stop", delay=60)
    wait_until(json_server.is_idle)
    assert json_server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 1
    expect(answer(page).locator(".warning")).to_have_text("Stopped before the end.")
    expect(page.locator(".user")).to_have_count(1)
    expect(page.locator("#message")).to_have_value("a draft")
    expect(page.locator("#message")).to_be_focused()
    expect(page.locator("#error")).to_be_hidden()


def test_a_stop_before_any_answer_gives_the_question_back(visit, json_server):
    page = visit(json_server)
    direct(page, "hold")
    send(page, "First")
    expect(page.locator(".working")).to_contain_text("Working… 1 s")
    page.fill("#message", "Second")
    page.click("#stop")
    expect(page.locator("#message")).to_have_value("First\nSecond")
    expect(page.locator(".turn")).to_have_count(0)


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(visit, json_server):
    page = visit(json_server)
    direct(page, "say:<think>Hm.</think>`One`")
    send(page, "Count")
    expect(answer(page).locator("code")).to_have_text("One")
    page.fill("#temperature", "0.25")
    page.fill("#message", "Go on")
    before = page.locator("#turns").text_content()
    page.reload()
    expect(page.locator("#turns")).to_have_text(before)
    expect(page.locator("#message")).to_have_value("Go on")
    body = send(page, "Go on")
    assert [message["content"] for message in body["messages"]] == ["Count", "`One`", "Go on"]
    assert body["temperature"] == 0.25

    answer(page)
    page.click("#clear")
    page.reload()
    assert len(send(page, "Anew")["messages"]) == 1


def test_a_reload_during_an_answer_keeps_it_and_marks_it(visit, json_server):
    begin_endless_answer(page := visit(json_server))
    so_far = page.locator(".assistant .text").text_content()
    page.reload()
    expect(answer(page).locator(".warning")).to_have_text("Broken off: the page was reloaded.")
    assert so_far and page.locator(".assistant .text").text_content().startswith(so_far)


def test_a_dead_server_is_named_and_nothing_is_lost(visit, tiny_package):
    with serving(tiny_package, command=puppet.command()) as server:
        begin_endless_answer(page := visit(server))
    expect(answer(page).locator(".warning")).to_have_text(re.compile("Broken off: .* was lost"))
    expect(answer(page).locator(".text")).not_to_be_empty()
    submit(page, "Still there?")
    expect(page.locator("#error")).to_contain_text(f"reach the server at {server.url[7:]}")
    expect(page.locator("#message")).to_have_value("Still there?")


def test_an_error_in_the_stream_is_shown(visit, json_server):
    page = visit(json_server)
    direct(page, "nan")
    send(page, "Hi")
    expect(page.locator("#error")).to_contain_text("NaN")
    expect(page.locator("#message")).to_have_value("Hi")


def test_a_full_context_is_told_from_the_token_limit(visit, tiny_package):
    with serving(tiny_package, "--max-model-len", 96, command=puppet.command()) as server:
        page = visit(server)
        send(page, "x" * 600)
        expect(page.locator("#error")).to_contain_text("too long")
        expect(page.locator("#message")).to_have_value("x" * 600)

        direct(page, "", ignore_eos=True, logit_bias={"70": 100})
        send(page, "Hi")
        expect(answer(page).locator(".warning")).to_contain_text("context of 96 tokens is full")
        send(page, "And then?")
        expect(page.locator("#error")).to_contain_text("Start a new chat")
        page.click("#clear")
        expect(page.locator(".turn")).to_have_count(0)
        expect(page.locator("#message")).to_have_value("And then?")


def test_a_bad_setting_is_named(visit, json_server):
    page = visit(json_server)
    page.fill("#max-tokens", "0")
    submit(page, "Hi")
    expect(page.locator("#error")).to_contain_text("Max tokens: ")
    expect(page.locator("#message")).to_have_value("Hi")
