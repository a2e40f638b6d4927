"""guidellm, lm-evaluation-harness, vllm-router and the agent SDKs, each as it is published."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import pytest

from aotpack.runtime import SamplingParams
from support import puppet
from support.server import serving, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated$")]

CLIENTS = Path(os.environ.get("AOTPACK_TEST_CLIENTS", Path(__file__).parents[3] / ".venv-clients"))
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a soup"], "answer": 0},
    {"text": "Two and two make", "choices": ["nine", "four"], "answer": 1},
    {"text": "Ice is", "choices": ["cold", "hot", "loud"], "answer": 0},
]


def tool(name):
    if not (path := CLIENTS / "bin" / name).exists():
        pytest.skip(f"{name} is not in {CLIENTS.name}; `make test-all` installs it")
    return path


def run(name, *arguments, folder):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
    environment |= OFFLINE | {"HF_HOME": str(folder / "hub")}
    command = [tool(name), *map(str, arguments)]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=600)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm(server, checkpoint, tmp_path, path):
    run(
        *("guidellm", "run"),
        *("--backend", f"kind=openai_http,target={server.url},request_format={path}"),
        *("--profile", "kind=concurrent,streams=4"),
        *("--constraint", "kind=max_requests,count=12"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=24"),
        *("--tokenizer", f"kind=huggingface_auto,model={checkpoint('qwen3')}"),
        folder=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (12, [])
    assert {request["output_tokens"] for request in requests["successful"]} == {24}
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])


def test_lm_eval_gets_the_python_apis_scores(server, llm, checkpoint, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "temperature": 0},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        task |= data | {"task": name, "test_split": "test", "doc_to_text": "text"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    target = f"model={server.model},base_url={server.url}/v1/completions"
    run(
        *("lm-eval", "run", "--model", "local-completions", "--batch_size", 4),
        *("--model_args", f"{target},tokenizer={checkpoint('qwen3')},max_length=512"),
        *("--include_path", tmp_path, "--tasks", ",".join(tasks)),
        *("--log_samples", "--output_path", tmp_path / "out"),
        folder=tmp_path,
    )

    def samples(task):
        (path,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        return zip(QUESTIONS, map(json.loads, path.read_text().splitlines()), strict=True)

    def logprob(text):
        (result,) = llm.generate(text, SamplingParams(max_tokens=0, prompt_logprobs=0))
        return sum(result.prompt_logprobs)

    for question, sample in samples("choose"):
        text = question["text"]
        expected = [logprob(f"{text} {choice}") - logprob(text) for choice in question["choices"]]
        assert [float(score) for score, _ in sample["filtered_resps"]] == pytest.approx(expected)
    for question, sample in samples("write"):
        (result,) = llm.generate(
            question["text"], SamplingParams(temperature=0, max_tokens=8, stop="\n")
        )
        assert sample["filtered_resps"] == [result.text]


@pytest.fixture(scope="module")
def agent_server(tiny_package):
    flags = ("--threads", 1, "--api-key", "secret", "--served-model-name", "tiny")
    with serving(tiny_package, *flags, command=puppet.command("json")) as server:
        yield server


@pytest.mark.parametrize(
    ("sdk", "path"),
    [
        ("openai_responses", "/v1/responses"),
        ("anthropic_messages", "/v1/messages"),
        ("openai_agents", "/v1/responses"),
        ("pydantic_ai_openai", "/v1/responses"),
        ("pydantic_ai_anthropic", "/v1/messages"),
        ("langchain_openai", "/v1/chat/completions"),
        ("langchain_responses", "/v1/responses"),
        ("langchain_anthropic", "/v1/messages"),
    ],
)
def test_an_agent_sdk_calls_a_tool_and_streams_the_answer(agent_server, tmp_path, sdk, path):
    """The model's second line is in the tool's result, so it must have reached the prompt."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    reasoning = "" if path == "/v1/messages" else "<think>Hm.</think>"  # there, it is off
    lines = puppet.line(reasoning + call), puppet.line("It rains in Oslo.")
    # Nothing is inherited: no key, no proxy and no profile.
    environment = NO_TRACING | {"HOME": str(tmp_path)}
    environment |= {"OPENAI_BASE_URL": f"{agent_server.url}/v1", "OPENAI_API_KEY": "secret"}
    environment |= {"ANTHROPIC_BASE_URL": agent_server.url, "ANTHROPIC_API_KEY": "secret"}
    command = [tool("python"), "-P", Path(__file__).with_name("agent_sdks.py"), sdk, *lines]
    logged = len(agent_server.log)
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=300)
    report = json.loads(output.splitlines()[-1])
    assert report["cities"] == ["Oslo"]
    assert "".join(report["pieces"]) == "It rains in Oslo." and len(report["pieces"]) > 1
    assert report["addresses"] == [list(agent_server.address)]
    requests = re.findall(r'"(\w+ [^ ?]+)\S* HTTP/1.1" (\d+)', agent_server.log[logged:])
    if sdk == "anthropic_messages":  # its runner first asks the server to hold the conversation
        assert requests.pop(0) == (f"POST {path}", "400")
    assert requests == [(f"POST {path}", "200")] * 2


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


@pytest.mark.skipif(sys.platform != "linux", reason="vllm-router has wheels only for Linux")
def test_killing_one_of_two_replicas_behind_vllm_router(tiny_package, llm):
    messages = [{"role": "user", "content": "Hello"}]
    (expected,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8))
    command = [tool("vllm-router"), "--policy", "round_robin"]
    command += ["--worker-startup-check-interval", "1", "--health-check-interval-secs", "5"]
    flags = ("--api-key", "secret")
    with serving(tiny_package, *flags) as first, serving(tiny_package, *flags) as second:
        port, metrics_port = free_ports(2)
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
        url = f"http://127.0.0.1:{port}"
        client = first.client.with_options(base_url=f"{url}/v1")

        def ask_twenty_times():
            fields = {"model": first.model, "messages": messages, "temperature": 0, "max_tokens": 8}
            for _ in range(10):
                whole = client.chat.completions.create(**fields)
                assert whole.choices[0].message.content == expected.text
                chunks = client.chat.completions.create(**fields, stream=True)
                assert "".join(c.choices[0].delta.content or "" for c in chunks) == expected.text

        with subprocess.Popen([*command, "--worker-urls", first.url, second.url]) as router:
            try:
                wait_until(lambda: is_healthy(url))
                ask_twenty_times()
                assert [s.metric("vllm:request_success_total") for s in (first, second)] == [10, 10]
                # The router writes each body anew, with defaults of its own.
                assert client.completions.create(model=first.model, prompt="Hi").choices
                wanted = {"structured_outputs": {"choice": ["yes"]}}
                reply = client.chat.completions.create(
                    model=first.model, messages=messages, extra_body=wanted
                )
                assert reply.choices[0].message.content == "yes"
                with pytest.raises(openai.BadRequestError):
                    client.chat.completions.create(model=first.model, messages=messages, top_p=7)
                second.process.kill()
                second.process.wait()
                ask_twenty_times()
            finally:
                router.kill()
