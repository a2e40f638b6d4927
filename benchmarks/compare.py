"""Runs the workloads on aotpack and on its peers in turn, and prints a Markdown table."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from workers import Worker, checkpoint_folder, model_cache

DEFAULT_ENGINES = ("aotpack:int8", "llama.cpp:Q8_0", "openvino:int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub id of a model with Llama's architecture")
    parser.add_argument("engines", nargs="*", default=DEFAULT_ENGINES, help="ours, then the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", action="store_true", help="measure at 4,096 tokens of context")
    parser.add_argument("--reuse", action="store_true", help="keep our package from the last run")
    parser.add_argument("--json", type=Path, help="add the rounds to this file, for plot.py")
    args = parser.parse_args()
    folder, source = model_cache(args.model), checkpoint_folder(args.model)

    question = "long" if args.long else "speed"

    def start(name: str) -> Worker:
        return Worker(name, "worker.py", args.model, source, name, folder, question)

    if not (folder / "float32-logits.npy").exists():
        with start("transformers:float32") as reference:
            reference.ask("quality")
    if not args.reuse:
        (folder / args.engines[0].replace(":", "-")).unlink(missing_ok=True)
    with ExitStack() as stack:
        workers = [stack.enter_context(start(name)) for name in args.engines]
        rounds = [[worker.ask(question) for worker in workers] for _ in range(args.rounds)]
        qualities = [worker.ask("quality") for worker in workers]
    if args.json:
        with args.json.open("a") as file:
            print(
                json.dumps({"model": args.model, "engines": args.engines, "rounds": rounds}),
                file=file,
            )

    workloads = list(rounds[0][0])
    print(f"| {args.model} | {' | '.join(workloads)} | KL | top-1 | MB |")
    print(f"| --- |{' ---: |' * (len(workloads) + 3)}")
    for index, (name, quality) in enumerate(zip(args.engines, qualities, strict=True)):
        cells = [f"{median(turns[index][w] for turns in rounds):.1f}" for w in workloads]
        cells += [str(quality[key]) for key in ("kl", "top1", "megabytes")]
        print(f"| {name} | {' | '.join(cells)} |")
    if len(workers) > 1:
        ratios = " | ".join(ratio(rounds, w) for w in workloads)
        print(f"| ratio to the faster peer | {ratios} | | | |")


def ratio(rounds: list[list[dict[str, float]]], workload: str) -> str:
    """Taken within each round, since a shared machine's speed drifts."""
    ratios = [ours[workload] / max(peer[workload] for peer in peers) for ours, *peers in rounds]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    main()
