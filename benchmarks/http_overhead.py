"""Runs the workloads through the Python API and over streamed HTTP in turn, and prints the ratio.

The client shares the server's cores, so it is a light one. It still parses every event.
"""

import argparse
import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from workload import CONCURRENCY, Generate, Text, speed

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package

MAX_MODEL_LEN = 1024


@contextmanager
def python_api(package: str) -> Iterator[Generate]:
    with LLM(package, max_num_seqs=CONCURRENCY, max_model_len=MAX_MODEL_LEN) as llm:

        def generate(prompts: Sequence[list[int]], counts: Sequence[int]) -> None:
            params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in counts]
            llm.generate(prompts, params)

        yield generate


@contextmanager
def http(package: str) -> Iterator[Generate]:
    command = [str(Path(sys.executable).with_name("aotpack")), "run", package, "--port", "0"]
    command += ["--max-num-seqs", str(CONCURRENCY), "--max-model-len", str(MAX_MODEL_LEN)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            line = server.stderr.readline()
            if not (port := re.search(r"Serving .*:(\d+)$", line)):
                sys.exit(f"the server did not start: {line}")
            subprocess.Popen(["cat"], stdin=server.stderr, stdout=subprocess.DEVNULL)  # its log

            async def generate(prompts: Sequence[list[int]], counts: Sequence[int]) -> None:
                pairs = zip(prompts, counts, strict=True)
                await asyncio.gather(*(stream(int(port[1]), *pair) for pair in pairs))

            yield lambda prompts, counts: asyncio.run(generate(prompts, counts))
        finally:
            server.terminate()


async def stream(port: int, prompt: list[int], count: int) -> None:
    fields = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    events = [json.loads(line[6:]) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    if sum("choices" in event for event in events) != count:
        sys.exit(f"a stream of {count} tokens had {len(events)} events")


def speeds(generate: Generate, text: Text) -> dict[str, float]:
    speed(generate, text, "warm-up")
    return {name: speed(generate, text, name) for name in ("prefill", "decode", "serve")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="built from a hub id")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    tokens = Text.of(Package.open(args.package).manifest["source"]["model"]).tokens
    with python_api(args.package) as direct, http(args.package) as served:
        # Both get the same prompts, from a place that no earlier round has cached.
        rounds = [
            [speeds(way, Text(tokens, cursor=turn)) for way in (direct, served)]
            for turn in range(args.rounds)
        ]
    print("| tokens/s | Python API | HTTP | ratio within a round |\n| --- | ---: | ---: | ---: |")
    for name in rounds[0][0]:
        api, over_http = (median(pair[side][name] for pair in rounds) for side in (0, 1))
        ratios = [served[name] / direct[name] for direct, served in rounds]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {api:.1f} | {over_http:.1f} | {spread} |")


if __name__ == "__main__":
    main()
