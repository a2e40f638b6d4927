"""Keys, names, CORS, metrics, the log, and the process's start and end."""

import json
import socket
import subprocess
import sys

import httpx
import openai
import pytest

from support import puppet
from support.server import COMMAND, send_only, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

ORIGIN = "https://app.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
SLOW = {"prompt": "Hi", "ignore_eos": True, "cache_salt": "slow"}
HELD = SLOW | {"cache_salt": "hold"}


@pytest.fixture(scope="module")
def guarded(tiny_package):
    flags = ["--api-key", "first-key", "--api-key", "second-key", "--log-stats-interval", 1]
    flags += ["--served-model-name", 'team/"a"', "--served-model-name", "alias"]
    with serving(tiny_package, *flags, "--allowed-origins", json.dumps([ORIGIN])) as server:
        yield server


def test_it_listens_on_loopback_by_default(server):
    assert server.address[0] == "127.0.0.1"


def test_every_route_but_the_probes_and_the_page_needs_a_key(guarded):
    document = guarded.http.get("/openapi.json", headers={"Authorization": "Bearer second-key"})
    routes = [(method, path) for path, item in document.json()["paths"].items() for method in item]
    assert ("post", "/tokenize") in routes
    for method, path in [*routes, ("get", "/"), ("get", "/openapi.json")]:
        for header in (None, "Bearer", "Bearer first", "first-key", b"Bearer \xff"):
            headers = {"Authorization": header} if header else {}
            status = guarded.http.request(method, path, headers=headers).status_code
            assert status == (200 if path in ("/health", "/metrics", "/") else 401)
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()


def test_served_names(guarded):
    assert [model.id for model in guarded.client.models.list()] == ['team/"a"', "alias"]
    assert guarded.client.models.retrieve('team/"a"').id == 'team/"a"'
    assert guarded.client.completions.create(model="alias", prompt="Hi").model == "alias"
    assert guarded.metric("vllm:prompt_tokens_total", model_name='team/"a"') > 0


def test_cors_is_off_unless_an_origin_is_named(server, guarded):
    def allowed(server, origin):
        response = server.http.options("/v1/completions", headers=PREFLIGHT | {"Origin": origin})
        return response.headers.get("Access-Control-Allow-Origin")

    assert allowed(server, ORIGIN) is None
    assert allowed(guarded, ORIGIN) == ORIGIN
    assert allowed(guarded, "https://other.example") is None


def test_metrics_count_what_happened(server):
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prefill_time_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_max_num_generation_tokens_sum": 10,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
    }
    before = {name: server.metric(f"vllm:{name}") for name in expected}
    gaps = server.metric("vllm:inter_token_latency_seconds_sum")
    for stream in (False, True):
        body = SLOW | {"prompt": [9] * 40, "max_tokens": 5, "stream": stream}
        server.http.post("/v1/completions", json=body)
    assert {name: server.metric(f"vllm:{name}") - before[name] for name in expected} == expected
    assert server.metric("vllm:inter_token_latency_seconds_sum") - gaps >= 8 * 0.02


def test_a_requests_time_is_split_into_queue_prefill_and_decode(tiny_package):
    flags = ("--max-num-seqs", 1, "--threads", 1)
    with serving(tiny_package, *flags, command=puppet.command()) as server:
        server.http.post("/v1/completions", json=SLOW | {"n": 2, "max_tokens": 4})
        queue, prefill, decode, inference = (
            server.metric(f"vllm:request_{name}_time_seconds_sum")
            for name in ("queue", "prefill", "decode", "inference")
        )
        whole = server.metric("vllm:e2e_request_latency_seconds_sum")
        assert server.metric("vllm:request_max_num_generation_tokens_sum") == 4
    # A token takes at least 0.02 s, and the second completion waits for all of the first's.
    assert queue >= 4 * 0.02 and prefill >= 2 * 0.02 and decode >= 6 * 0.02
    assert inference == pytest.approx(prefill + decode) and queue + inference <= whole


def test_the_log_has_throughput_and_no_prompt_or_key(guarded):
    client = guarded.client.with_options(default_query={"q": "PRIVATE"})
    messages = [{"role": "user", "content": "PRIVATE"}]
    wanted = {"structured_outputs": {"choice": ["PRIVATE"]}}
    client.chat.completions.create(model="alias", messages=messages, extra_body=wanted)
    for wrong in ({"n": "PRIVATE"}, {"structured_outputs": {"regex": "(PRIVATE"}}):
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(model="alias", messages=messages, extra_body=wrong)
    wait_until(lambda: "generation throughput" in guarded.log)
    assert "POST /v1/chat/completions" in guarded.log
    assert "PRIVATE" not in guarded.log and "first-key" not in guarded.log


def refuses_connections(server):
    try:
        server.http.get("/health")
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)


def test_sigterm_lets_open_requests_finish(tiny_package):
    with (
        serving(tiny_package, "--max-num-seqs", 1, command=puppet.command()) as server,
        send_only(server, HELD | {"max_tokens": 80, "stream": True}) as running,
        send_only(server, HELD | {"max_tokens": 5}) as queued,
    ):
        server.wait_for(running=1, waiting=1)
        server.process.terminate()
        wait_until(lambda: refuses_connections(server))
        puppet.release(server)
        assert running.getresponse().read().count(b'"choices"') == 80
        assert json.load(queued.getresponse())["usage"]["completion_tokens"] == 5
        assert server.process.wait(60) == 0


def test_what_outlasts_the_shutdown_timeout_gets_an_error(tiny_package):
    with (
        serving(tiny_package, "--shutdown-timeout", 0, command=puppet.command()) as server,
        socket.create_connection(server.address) as unfinished,
        send_only(server, HELD) as running,
    ):
        unfinished.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
            b"Content-Type: application/json\r\nContent-Length: 99\r\n\r\n{"
        )
        server.wait_for(running=1)
        server.process.terminate()
        assert running.getresponse().status == 503
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_failure_to_start_is_one_line(server, tiny_package):
    for arguments, words in (
        ([tiny_package, "--port", server.address[1]], "already in use"),
        ([tiny_package, "--port", 0, "--max-model-len", 9999], "--max-model-len"),
        ([tiny_package, "--port", 0, "--api-key", ""], "--api-key"),
        (["missing.pkg", "--port", 0], "missing.pkg"),
    ):
        command = [*COMMAND, "run", *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
        (line,) = ended.stderr.splitlines()
        assert (ended.returncode, words in line) == (1, True)


def test_other_commands_do_not_load_the_servers_libraries():
    code = "import sys, aotpack.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "aotpack.cli.run" in loaded
    assert not {"fastapi", "pydantic", "uvicorn", "llguidance", "prometheus_client"} & set(loaded)


def test_a_forwarded_address_reaches_the_log_as_plain_text(server):
    with socket.create_connection(server.address) as client:
        forwarded = b'X-Forwarded-For: \x1b[2J\x9b" 200 forged'
        client.sendall(b"GET /forwarded HTTP/1.1\r\nHost: a\r\n" + forwarded + b"\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 404"
    (line,) = [line for line in server.log.splitlines() if "/forwarded" in line]
    assert line.isprintable() and "%1B[2J" in line and line.count('"') == 2
