"""The translated routes keep the server's key, limits and handling of disconnects."""

from contextlib import ExitStack

import pytest
from anthropic.types import ErrorResponse

from support import puppet
from support.server import send_only, serving, wait_until

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
    "/v1/messages": {"messages": HI, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": HI},
}
GENERATING = ["/v1/responses", "/v1/messages"]
HELD = {"cache_salt": "hold"}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def narrow(tiny_package):
    """It runs one request, and one more may wait."""
    flags = ("--max-num-seqs", 1, "--max-num-queued-reqs", 1, "--max-body-size", "4M")
    with serving(tiny_package, "--threads", 1, *flags, command=puppet.command()) as server:
        yield server


def refusal(reply):
    """Its status and type, in the shape of the path's dialect."""
    if reply.url.path.startswith("/v1/messages"):
        return reply.status_code, ErrorResponse.model_validate(reply.json()).error.type
    assert reply.json().keys() == {"error"} and "param" in reply.json()["error"]
    return reply.status_code, reply.json()["error"]["type"]


@pytest.mark.parametrize("path", BODIES)
def test_a_bad_request_is_refused_in_its_dialect(narrow, path):
    http, invalid = narrow.http, "invalid_request_error"
    for content, status in (
        (b"{", 400),
        (b"[]", 400),
        (b"[" * 65, 400),
        (b"[" + b"1," * 1_000_001, 413),
        ((b" " * 2**16 for _ in range(65)), 413),
    ):
        assert refusal(http.post(path, content=content, headers=JSON)) == (status, invalid)
    assert refusal(http.post(path, content=b"{}")) == (415, invalid)
    assert refusal(http.get(path)) == (405, invalid)
    assert refusal(http.post(path, json=BODIES[path] | {"model": "x"})) == (404, "not_found_error")
    assert refusal(http.post(f"{path}/a/b", json={})) == (404, "not_found_error")


def test_thinking_is_refused_for_a_model_that_does_not_reason(narrow):
    body = BODIES["/v1/messages"] | {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    assert "does not reason" in narrow.http.post("/v1/messages", json=body).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_the_queue_is_bounded_and_a_client_that_leaves_is_dropped(narrow, path, stream):
    body = BODIES[path] | {"stream": stream}
    aborted = narrow.metric("vllm:request_success_total", finished_reason="abort")
    with send_only(narrow, body | HELD, path), send_only(narrow, body | HELD, path):
        narrow.wait_for(running=1, waiting=1)
        reply = narrow.http.post(path, json=body)
        assert (refusal(reply), reply.headers["Retry-After"]) == ((429, "rate_limit_error"), "1")
    wait_until(narrow.is_idle)
    assert narrow.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2
    assert narrow.http.post(path, json=body).status_code == 200
    assert "ERROR" not in narrow.log


@pytest.mark.slow
def test_a_key_is_taken_in_either_header(tiny_package):
    with serving(tiny_package, "--threads", 1, "--api-key", "secret") as server:
        for path, body in BODIES.items():
            for headers in ({}, {"x-api-key": ""}, {"x-api-key": "Secret"}):
                reply = server.http.post(path, json=body, headers=headers)
                assert refusal(reply) == (401, "authentication_error")
            for headers in ({"x-api-key": "secret"}, {"Authorization": "Bearer secret"}):
                assert server.http.post(path, json=body, headers=headers).status_code == 200
        for method in ("GET", "DELETE"):
            assert server.http.request(method, "/v1/responses/a").status_code == 401


@pytest.mark.slow
def test_recalled_items_draw_on_the_budget_for_bodies(tiny_package):
    path, flags = "/v1/responses", ("--max-body-size", "128K", "--max-num-seqs", 1)
    # The template leaves a call's id out, so this is large and still fits the context.
    result = {"type": "function_call_output", "call_id": "x" * 60_000, "output": "A"}
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        first = server.http.post(path, json=BODIES[path] | {"input": [result]}).json()
        body = BODIES[path] | {"previous_response_id": first["id"], "padding": "x" * 10_000}
        with ExitStack() as clients:
            for _ in range(29):
                clients.enter_context(send_only(server, body | HELD, path))
            server.wait_for(running=1, waiting=28)
            assert refusal(server.http.post(path, json=body)) == (429, "rate_limit_error")
        wait_until(server.is_idle)
        assert server.http.post(path, json=body).status_code == 200
