"""A real `aotpack run` process on a free loopback port."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

COMMAND = (sys.executable, "-c", "from aotpack.cli.main import main; main()")


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Server:
    """`client` is OpenAI's own, `http` a plain one, and `model` the name that is served."""

    def __init__(self, process, log_path, api_key):
        self.process = process
        self._log_path = log_path
        self.model, self.url = wait_until(self._announcement, 120).groups()
        self.address = httpx.URL(self.url).host, httpx.URL(self.url).port
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"there is no metric {name}"
        return sum(values)

    @contextmanager
    def memory_growth(self):
        """Afterwards, its `peak` is the most MiB that the process had beyond those at the start."""
        process = Path(f"/proc/{self.process.pid}")
        if not process.exists():
            pytest.skip("it reads a process's peak memory from /proc")

        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024

        (process / "clear_refs").write_text("5")  # which brings the peak down to the present
        growth, before = SimpleNamespace(), peak()
        yield growth
        growth.peak = peak() - before

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(self.metric(f"vllm:{name}") for name in gauges)

    def wait_for(self, running, waiting=0):
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        wait_until(lambda: [self.metric(name) for name in names] == [running, waiting])

    def _announcement(self):
        assert self.process.poll() is None, f"the server ended:\n{self.log}"
        return re.search(r"Serving (.+?) on .+ at (http://\S+)\n", self.log)


def send_only(server, body, path="/v1/completions"):
    """Sends a request and reads nothing. Leaving the block closes the connection."""
    connection = http.client.HTTPConnection(*server.address, timeout=120)
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, content, {"Content-Type": "application/json"})
    return closing(connection)


def named_events(response):
    """The data of each server-sent event, whose name must be its type."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


@contextmanager
def serving(package_path, *flags, command=COMMAND):
    flags = [str(flag) for flag in flags]
    api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else "unused"
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
    with tempfile.NamedTemporaryFile() as log:
        arguments = [*command, "run", str(package_path), "--port", "0", *flags]
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=environment)
        try:
            server = Server(process, Path(log.name), api_key)
            with server.client, server.http:
                yield server
        finally:
            process.kill()
            process.wait()
