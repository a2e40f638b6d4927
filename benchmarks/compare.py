"""Runs the workloads on aotpack and on its peers in turn, and prints a Markdown table."""

import argparse
from contextlib import ExitStack
from statistics import median

from workers import Worker, checkpoint_folder, model_cache

WORKLOADS = ("prefill", "decode", "serve")
DEFAULT_ENGINES = ("aotpack:int8", "llama.cpp:Q8_0", "openvino:int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub id of a model with Llama's architecture")
    parser.add_argument("engines", nargs="*", default=DEFAULT_ENGINES, help="ours, then the peers")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder, source = model_cache(args.model), checkpoint_folder(args.model)

    def start(name: str) -> Worker:
        return Worker(name, "worker.py", args.model, source, name, folder)

    if not (folder / "float32-logits.npy").exists():
        with start("transformers:float32") as reference:
            reference.ask("quality")
    (folder / args.engines[0].replace(":", "-")).unlink(missing_ok=True)  # measure today's code
    with ExitStack() as stack:
        workers = [stack.enter_context(start(name)) for name in args.engines]
        rounds = [[worker.ask("speed") for worker in workers] for _ in range(args.rounds)]
        qualities = [worker.ask("quality") for worker in workers]

    print(f"| {args.model} | {' | '.join(WORKLOADS)} | KL | top-1 |\n| --- |{' ---: |' * 5}")
    for index, (name, quality) in enumerate(zip(args.engines, qualities, strict=True)):
        cells = [f"{median(turns[index][w] for turns in rounds):.1f}" for w in WORKLOADS]
        print(f"| {name} | {' | '.join(cells)} | {quality['kl']} | {quality['top1']} |")
    if len(workers) > 1:
        print(
            f"| ratio to the faster peer | {' | '.join(ratio(rounds, w) for w in WORKLOADS)} | | |"
        )


def ratio(rounds: list[list[dict[str, float]]], workload: str) -> str:
    """Taken within each round, since a shared machine's speed drifts."""
    ratios = [ours[workload] / max(peer[workload] for peer in peers) for ours, *peers in rounds]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


if __name__ == "__main__":
    main()
