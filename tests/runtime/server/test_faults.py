"""Limits, clients that misbehave, and an engine that fails."""

import http.client
import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

from support import puppet
from support.packages import altered
from support.server import send_only, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

JSON = {"Content-Type": "application/json"}
HELD = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "cache_salt": "hold"}
QUICK = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(tiny_package):
    """It runs one request, and two more may wait."""
    flags = ("--max-num-seqs", 1, "--max-num-queued-reqs", 2, "--max-body-size", "1M")
    with serving(tiny_package, "--threads", 1, *flags, command=puppet.command()) as server:
        yield server


def post(server, body):
    return server.http.post("/v1/completions", json=body)


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
        (b'{"prompt": "a\\\\", "x": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested more than 64"),
        (b"[" * 500_000, 400, "nested more than 64"),
        (b'{"prompt": [' + b"1," * 1_000_000 + b"1]}", 413, "1000000 JSON values"),
        (b'{"prompt": "%s"}' % (b"a" * 40_000_000), 400, "too long"),
        (b'{"prompt": "a", "structured_outputs": {"regex": "%s"}}' % (b"a" * 2**19), 400, "262144"),
        (json.dumps({"prompt": ["a"] * 9, "n": 128}).encode(), 400, "1152 sequences"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_body_is_refused_in_openais_shape(server, content, status, words):
    response = server.http.post("/v1/completions", content=content, headers=JSON)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in response.json()["error"]["message"]


def test_brackets_in_a_string_are_not_nesting(server):
    assert post(server, QUICK | {"prompt": '\\"' + "[" * 100}).status_code == 200


def test_other_refusals_have_the_shape_too(server):
    for response, status in (
        (server.http.get("/docs"), 404),
        (server.http.get("/v1/completions"), 405),
        (server.http.post("/v1/completions", content=json.dumps(QUICK)), 415),
    ):
        assert (response.status_code, "message" in response.json()["error"]) == (status, True)


def test_a_large_body_is_refused_before_it_is_sent(narrow):
    with closing(http.client.HTTPConnection(*narrow.address, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", headers=JSON | {"Content-Length": 2**20 + 1})
        assert connection.getresponse().status == 413


def test_a_large_body_of_unstated_length_is_refused(narrow):
    pieces = (b" " * 2**16 for _ in range(17))
    assert narrow.http.post("/v1/completions", content=pieces, headers=JSON).status_code == 413


def test_large_bodies_share_a_budget(tiny_package):
    padded = {"padding": "x" * 127_000}
    flags = ("--max-body-size", "128K", "--max-num-seqs", 1)
    with serving(tiny_package, *flags, command=puppet.command()) as server:
        with ExitStack() as clients:
            for _ in range(16):
                clients.enter_context(send_only(server, HELD | padded))
            server.wait_for(running=1, waiting=15)
            assert post(server, QUICK | padded).status_code == 429
            assert server.http.post("/tokenize", json=QUICK).status_code == 200
        wait_until(server.is_idle)
        assert post(server, QUICK | padded).status_code == 200


def test_only_a_messages_images_are_left_out_of_the_limit_on_text(server):
    part = {"type": "image_url", "image_url": {"url": "x" * 100_000}}
    for fields, words in (({"content": [part]}, "only text"), ({"name": part}, "characters")):
        body = {"messages": [{"role": "user", "content": "Hi"} | fields]}
        assert words in server.http.post("/tokenize", json=body).json()["error"]["message"]


def test_a_full_queue_refuses_and_then_recovers(narrow):
    with send_only(narrow, HELD | {"n": 3}):
        narrow.wait_for(running=1, waiting=2)
        with pytest.raises(openai.RateLimitError) as raised:
            narrow.client.completions.create(model=narrow.model, prompt="Hi")
        assert raised.value.response.headers["Retry-After"] == "1"
    wait_until(narrow.is_idle)
    assert post(narrow, QUICK | {"n": 3}).status_code == 200


def test_priority_goes_first(narrow):
    longer = HELD | {"priority": 5}
    with ThreadPoolExecutor() as threads, send_only(narrow, HELD) as first:
        narrow.wait_for(running=1)
        with send_only(narrow, longer):
            narrow.wait_for(running=1, waiting=1)
            urgent = threads.submit(post, narrow, QUICK | {"priority": -1})
            narrow.wait_for(running=1, waiting=2)
            ended = narrow.metric("vllm:request_success_total", finished_reason="length")
            first.close()
            assert urgent.result().status_code == 200
            after = narrow.metric("vllm:request_success_total", finished_reason="length")
            assert after == ended + 1
    wait_until(narrow.is_idle)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_gone_whether_queued_or_running(narrow, stream):
    def counts():
        total = "vllm:request_success_total"
        return [narrow.metric(total, finished_reason=reason) for reason in ("abort", "length")]

    aborted, finished = counts()
    tokens = narrow.metric("vllm:generation_tokens_total")
    with send_only(narrow, HELD | {"stream": stream}):
        narrow.wait_for(running=1)
        with send_only(narrow, HELD | {"stream": stream}):
            narrow.wait_for(running=1, waiting=1)
        narrow.wait_for(running=1, waiting=0)
        assert narrow.metric("vllm:kv_cache_usage_perc") > 0
    wait_until(narrow.is_idle)
    assert counts() == [aborted + 2, finished]
    assert narrow.metric("vllm:generation_tokens_total") == tokens


def test_a_client_that_leaves_mid_body_is_no_error(narrow):
    with socket.create_connection(narrow.address) as client:
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
            b"Content-Type: application/json\r\nContent-Length: 99\r\n\r\n{"
        )
    assert post(narrow, QUICK).status_code == 200
    assert "ERROR" not in narrow.log


def test_a_client_that_stops_reading_holds_up_nobody(server):
    # About 10 MB of events, which is more than the sockets' buffers hold.
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 16, "max_tokens": 400}
    body |= {"ignore_eos": True, "stream": True, "logprobs": True, "top_logprobs": 20}
    tokens = server.metric("vllm:generation_tokens_total")
    with send_only(server, body, "/v1/chat/completions") as stalled:
        wait_until(lambda: server.metric("vllm:generation_tokens_total") == tokens + 6400)
        wait_until(server.is_idle)
        assert post(server, QUICK).status_code == 200
        assert stalled.getresponse().read().count(b'"content":[{') == 6400


def test_one_bad_request_does_not_fail_its_batch(server):
    good = HELD | {"max_tokens": 40, "temperature": 0}
    with send_only(server, good) as neighbour:
        server.wait_for(running=1)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.client.completions.create(
                model=server.model, prompt="Hi", n=2, extra_body={"cache_salt": "nan"}
            )
        puppet.release(server)
        answer = json.load(neighbour.getresponse())
    assert answer["choices"] == post(server, good | {"cache_salt": ""}).json()["choices"]
    assert server.http.get("/health").status_code == 200
    assert server.is_idle()


def test_a_grammar_that_would_take_gigabytes_is_refused(server):
    response = post(server, QUICK | {"structured_outputs": {"regex": "a?" * 50_000}})
    assert response.status_code == 400 and "too complex" in response.json()["error"]["message"]


def test_others_are_served_while_a_grammar_compiles(server):
    known = QUICK | {"structured_outputs": {"regex": "[ab]+"}}
    post(server, known)
    held = [QUICK | {"structured_outputs": {"regex": f"hold{c}"}} for c in "ab"]
    with ThreadPoolExecutor() as threads:
        compiling = [threads.submit(post, server, body) for body in held]
        wait_until(lambda: server.log.count("Holding hold") == 2)  # on every thread that compiles
        assert [post(server, body).status_code for body in (QUICK, known)] == [200, 200]
        assert not any(future.done() for future in compiling)
        puppet.release(server)
    assert [future.result().status_code for future in compiling] == [200, 200]


def test_when_the_engine_dies_health_fails_and_open_requests_get_an_error(tiny_package):
    with (
        serving(tiny_package, command=puppet.command()) as server,
        send_only(server, HELD) as whole,
    ):
        stream = server.client.completions.create(
            model=server.model, prompt="Hi", stream=True, extra_body=HELD
        )
        server.wait_for(running=2)
        assert server.http.get("/health").status_code == 200
        assert post(server, QUICK | {"cache_salt": "die"}).status_code == 500
        with pytest.raises(openai.APIError, match="engine stopped"):
            list(stream)
        assert whole.getresponse().status == 500
        assert server.http.get("/health").status_code == 503
        assert post(server, QUICK).status_code == 503
        server.process.terminate()
        server.process.wait(60)


def test_a_grammar_that_overflows_its_trials_stack_is_refused(server):
    rules = "".join(f"r{i}: r{i + 1}\n" for i in range(9000))
    wanted = {"grammar": f'start: r0\n{rules}r9000: "a"'}
    reply = post(server, QUICK | {"structured_outputs": wanted})
    assert reply.status_code == 400 and "too deep" in reply.text
    assert post(server, QUICK).status_code == 200


def test_health_fails_while_the_engine_fails_one_request_after_another(narrow):
    def health_after(count, body):
        for _ in range(count):
            post(narrow, body)
        return narrow.http.get("/health").status_code

    failing = QUICK | {"cache_salt": "nan", "n": 3}
    assert health_after(1, QUICK) == health_after(4, failing) == 200
    assert health_after(5, QUICK | {"n": 0}) == 200  # a refusal is no failure
    assert health_after(1, failing) == 503
    assert "/health now fails" in narrow.log
    assert health_after(1, QUICK) == 200


def test_uploads_that_stall_or_drip_are_timed_out_and_free_the_budget(narrow):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    with ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(narrow.address, 30)) for _ in range(16)
        ]
        for client in clients:
            client.sendall(head + b"Content-Length: 1048576\r\n\r\n" + b" " * 1_045_000)

        def drips_until_answered():
            return select.select(clients[:1], [], [], 0.1)[0] or clients[0].sendall(b" ")

        wait_until(drips_until_answered, 30)
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 408"}
        assert post(narrow, QUICK | {"padding": "x" * 127_000}).status_code == 200


def test_an_upload_that_is_slow_and_steady_is_taken(narrow):
    def pieces():
        for _ in range(6):  # for longer than the puppet's timeout
            yield b" " * 20_000
            time.sleep(0.4)
        yield json.dumps(QUICK).encode()

    assert narrow.http.post("/v1/completions", content=pieces(), headers=JSON).status_code == 200


def test_health_answers_while_a_large_body_is_validated(server):
    with send_only(server, QUICK | {"hold": 1, "padding": "x" * 100_000}) as held:
        wait_until(lambda: "Holding a body" in server.log)
        try:
            assert server.http.get("/health", timeout=20).status_code == 200
        finally:
            puppet.release(server)
        assert held.getresponse().status == 200


def test_a_flood_of_messages_is_refused_by_their_number(server):
    body = {"messages": [{"role": "user", "content": "a"}] * 300_000}
    error = server.http.post("/v1/chat/completions", json=body).json()["error"]
    assert error["param"] == "messages" and "at most 32768" in error["message"]


def test_a_reply_full_of_logprobs_never_exists_whole_as_objects(tiny_package):
    """Encoding so many at once would hold the interpreter, and with it /health."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 40, "max_tokens": 300}
    body |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    # A shared server would reuse the memory that earlier tests freed, and show no growth.
    with serving(tiny_package, "--threads", 1) as server, server.memory_growth() as growth:
        reply = server.http.post("/v1/chat/completions", json=body)
    assert reply.content.count(b'"bytes"') == 40 * 300 * 21
    assert growth.peak < 6 * len(reply.content) / 2**20


def test_a_huge_prompt_for_a_long_context_is_refused_without_being_tokenized_whole(
    tiny_package, tmp_path
):
    def lengthen(manifest):
        manifest["model"]["max_model_len"] = 131_072

    text = "a b " * 1_000_000
    with serving(altered(tiny_package, tmp_path / "long.pkg", lengthen)) as server:
        with server.memory_growth() as growth:
            replies = [
                post(server, {"prompt": text}),
                server.http.post(
                    "/v1/chat/completions", json={"messages": [{"role": "user", "content": text}]}
                ),
            ]
        assert [r.json()["error"]["code"] for r in replies] == ["context_length_exceeded"] * 2
        assert growth.peak < 200
