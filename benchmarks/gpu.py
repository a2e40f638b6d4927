"""Checks the cuda target on a GPU, measures it beside its peers, and writes one report.

It needs no network. `make test-gpu` runs it, with tests/ on the path.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch
import transformers
from compare import spread
from workers import CACHE, HERE, Worker

from aotpack.builder import build
from aotpack.builder.conformance import check_model
from aotpack.runtime.bench.cost import cost_of
from aotpack.runtime.package import Package
from aotpack.targets.cuda.run.driver import Driver
from aotpack.targets.cuda.run.executor import CudaExecutor
from aotpack.targets.cuda.run.gpu import ort
from support import full_size
from support.checkpoints import write_text_model
from support.vision_checkpoints import write_vision_model

OURS = "aotpack:int8"
WORKLOADS = ("prefill", "decode", "serve")
IMAGE = "1024x768"
# Each of these runs on the GPU if there is one.
TESTS = [f"test_cuda_{name}.py" for name in ("decode", "device", "ops", "package", "sampler")]

Writer = Callable[[Path], Path]
FULL_SIZE: dict[str, Writer] = {
    "Qwen3-0.6B": full_size.write_qwen3_0_6b,
    "Qwen3-VL-2B": full_size.write_qwen3_vl_2b,
}
TINY: dict[str, Writer] = {
    "tiny Qwen3": partial(write_text_model, "qwen3", max_position_embeddings=1024),
    "tiny Qwen3-VL": partial(write_vision_model, "qwen3_vl"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--report", type=Path, default=Path("artifacts", "gpu-report.md"))
    parser.add_argument(
        "--check-route", action="store_true", help="rehearse with tiny models and no GPU"
    )
    args = parser.parse_args()
    if not (args.check_route or (CudaExecutor.find_device() and torch.cuda.is_available())):
        raise SystemExit("This needs an NVIDIA GPU, onnxruntime-gpu, and a torch built for CUDA.")
    device, models = ("cpu", TINY) if args.check_route else ("cuda", FULL_SIZE)
    CACHE.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, args.report.open("w") as report:
        for line in run(models, Path(scratch), device, args.rounds):
            print(line, flush=True)
            print(line, file=report, flush=True)
        print(f"\nAll passed, in {time.perf_counter() - start:.0f} s.", file=report)
    print(f"\nWrote {args.report}")


def run(models: dict[str, Writer], scratch: Path, device: str, rounds: int) -> Iterator[str]:
    """Tests, builds and the peers' compilers run side by side. Timing begins when all are done."""
    yield describe_host(device)
    text, vision = (scratch / name for name in models)
    scripts = {text: "gpu_engines.py", vision: "first_token_worker.py"}
    with ExitStack() as stack:

        def start(script: str, folder: Path, name: str, python: Path | None = None) -> Worker:
            arguments = (folder / "source", name, folder, device)
            return stack.enter_context(Worker(name, script, *arguments, python=python))

        def prepare(folder: Path) -> tuple[str, list[Worker]]:
            processes.submit(models[folder.name], folder / "source").result()
            checked = processes.submit(build_and_check, folder, device)
            peers = [start(scripts[folder], folder, *peer) for peer in peers_on(device)]
            return checked.result(), peers

        with (
            ProcessPoolExecutor(2, get_context("spawn"), share_the_cores) as processes,
            ThreadPoolExecutor() as threads,
        ):
            tests = threads.submit(run_tests)
            prepared = list(threads.map(prepare, (text, vision)))
        yield f"\n- Tests: {tests.result().stdout.splitlines()[-1]}"
        yield from (f"- {checked}" for checked, _ in prepared)

        text_peers, vision_peers = (peers for _, peers in prepared)
        bandwidth = Driver(0).bandwidth() if device == "cuda" else None
        # The larger model's text has no peer, since compiling it would take minutes more.
        for folder, peers in ((text, text_peers), (vision, [])):
            with start(scripts[text], folder, OURS) as ours:
                yield from compare_workloads(folder, [ours, *peers], rounds, bandwidth)
        ours = start(scripts[vision], vision, OURS)
        yield from compare_first_token(vision, [ours, *vision_peers], rounds)
    if tests.result().returncode:  # only now, so that one run on a new device tells all
        raise SystemExit("The tests failed.")


def describe_host(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "the check route, on a CPU"
    versions = [f"{x.__name__} {x.__version__}" for x in (ort, torch, transformers)]
    python = platform.python_version()
    return f"# The cuda target on {name}\n\nPython {python}, {', '.join(versions)}."


def peers_on(device: str) -> list[tuple[str, Path | None]]:
    """Each with its interpreter: vLLM pins its own torch, so it may be in another environment."""
    peers: list[tuple[str, Path | None]] = [("transformers:bfloat16", None)]
    if device == "cuda" and (vllm := shutil.which("vllm")):
        peers.append(("vllm:bfloat16", Path(vllm).with_name("python")))
    return peers


def quarter_of_the_cores() -> int:
    return max(1, len(os.sched_getaffinity(0)) // 4)


def share_the_cores() -> None:
    torch.set_num_threads(quarter_of_the_cores())


def run_tests() -> subprocess.CompletedProcess[str]:
    files = [HERE.parent / "tests" / "targets" / "cuda" / name for name in TESTS]
    options = ["-q", "-m", "not slow", f"--numprocesses={2 * quarter_of_the_cores()}"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files], stdout=subprocess.PIPE, text=True
    )
    if result.returncode:
        print(result.stdout, file=sys.stderr)
    return result


def package_in(folder: Path) -> Path:
    return folder / OURS.replace(":", "-")


def build_and_check(folder: Path, device: str) -> str:
    path = build(folder / "source", target="cuda", output=package_in(folder))
    manifest = Package.open(path).manifest
    if "vision" not in manifest["model"]:
        check_model(path, folder / "source", device=device)
    (variant,) = manifest["verification"]["variants"]
    return (
        f"{folder.name}, with random weights: {variant['status']}, {variant['compilation_error']} "
        f"from transformers in float32 (limit {variant['limit']})"
    )


def compare_workloads(
    folder: Path, workers: Sequence[Worker], rounds: int, bandwidth: float | None
) -> Iterator[str]:
    speeds = {w: [[worker.ask(w) for worker in workers] for _ in range(rounds)] for w in WORKLOADS}
    yield f"\n| {folder.name}, tokens/s | {' | '.join(WORKLOADS)} |"
    yield f"| --- |{' ---: |' * len(WORKLOADS)}"
    for index, worker in enumerate(workers):
        cells = [f"{median(turns[index] for turns in speeds[w]):,.0f}" for w in WORKLOADS]
        yield f"| {worker.name} | {' | '.join(cells)} |"
    for index, peer in enumerate(workers[1:], 1):
        cells = [spread([turns[0] / turns[index] for turns in speeds[w]]) for w in WORKLOADS]
        yield f"| ratio to {peer.name} | {' | '.join(cells)} |"
    if bandwidth:
        steps = median(turns[0] for turns in speeds["decode"])
        read = steps * cost_of(Package.open(package_in(folder))).step_bytes
        yield (
            f"\nDecode reads weights at {read / 1e9:,.0f} GB/s: {read / bandwidth:.0%} of the "
            f"{bandwidth / 1e9:,.0f} GB/s that a copy on the device moves."
        )


def compare_first_token(folder: Path, workers: Sequence[Worker], rounds: int) -> Iterator[str]:
    _, *turns = [[w.ask(f"{IMAGE} {seed}") for w in workers] for seed in range(1 + rounds)]
    yield f"\n| {folder.name}, {IMAGE} | prompt tokens | first token, ms | times ours |"
    yield "| --- | ---: | ---: | ---: |"
    for index, worker in enumerate(workers):
        seconds = median(turn[index]["seconds"] for turn in turns)
        ratio = spread([turn[index]["seconds"] / turn[0]["seconds"] for turn in turns])
        yield f"| {worker.name} | {turns[0][index]['tokens']} | {seconds * 1e3:,.0f} | {ratio} |"


if __name__ == "__main__":
    main()
