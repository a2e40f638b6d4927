"""Runs the workloads on aotpack and on its peers in turn, and prints a Markdown table."""

import argparse
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from releases import pinned, revision_of
from workers import Worker, checkpoint_folder, model_cache

DEFAULT_ENGINES = ("aotpack:int8", "llama.cpp:Q8_0", "openvino:int8")
FAR_BEHIND = 2 / 3

Round = list[dict[str, float]]  # each engine's speeds, ours first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub id of a model with Llama's architecture")
    parser.add_argument(
        "engines",
        nargs="*",
        type=pinned,
        default=DEFAULT_ENGINES,
        help="ours, then the peers and any aotpack@REVISION:FORMAT",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", action="store_true", help="measure at 4,096 tokens of context")
    parser.add_argument("--reuse", action="store_true", help="keep our package from the last run")
    parser.add_argument("--json", type=Path, help="add the rounds to this file, for plot.py")
    args = parser.parse_args()
    folder, source = model_cache(args.model), checkpoint_folder(args.model)

    def start(name: str) -> Worker:
        setting = "long" if args.long else "short"
        return Worker(name, "worker.py", args.model, source, name, folder, setting)

    if not (folder / "float32-logits.npy").exists():
        with start("transformers:float32") as reference:
            reference.ask("quality")
    if not (args.reuse or revision_of(args.engines[0])):
        (folder / args.engines[0].replace(":", "-")).unlink(missing_ok=True)
    with ExitStack() as stack:
        workers = [stack.enter_context(start(name)) for name in args.engines]
        questions = ["long"] if args.long else ["prefill", "decode", "serve"]
        rounds: list[Round] = []
        for _ in range(args.rounds):
            rounds.append(one_round(workers, questions, rounds[0] if rounds else None))
        qualities = [{} if args.long else worker.ask("quality") for worker in workers]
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
        own = [turns[index] for turns in rounds]
        cells = [f"{median(turn[w] for turn in own if w in turn):.1f}" for w in workloads]
        cells += [str(quality.get(key, "")) for key in ("kl", "top1", "megabytes")]
        print(f"| {name} | {' | '.join(cells)} |")
    for label, others in baselines(args.engines).items():
        cells = [spread(ratios(rounds, w, others)) for w in workloads]
        print(f"| ratio to {label} | {' | '.join(cells)} | | | |")


def peers_among(engines: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(engines) if index and not name.startswith("aotpack")]


def baselines(engines: Sequence[str]) -> dict[str, list[int]]:
    """The engines that each ratio is taken to. Another aotpack is no peer, and has its own."""
    peers = peers_among(engines)
    ours = {name: [index] for index, name in enumerate(engines) if index and index not in peers}
    return ({"the faster peer": peers} if peers else {}) | ours


def one_round(workers: list[Worker], questions: list[str], first: Round | None) -> Round:
    """To save time, a peer that was far behind another at serving sits out its later rounds."""
    turns: Round = [{} for _ in workers]
    peers = peers_among([worker.name for worker in workers])
    for question in questions:
        for index, worker in enumerate(workers):
            if first and index in peers and question == "serve":
                best = max(first[peer][question] for peer in peers)
                if first[index][question] < FAR_BEHIND * best:
                    continue
            if question == "prefill":
                worker.ask("warm-up")
            turns[index] |= worker.ask(question)
    return turns


def ratios(rounds: list[Round], workload: str, others: list[int]) -> list[float]:
    """To the fastest of `others` within each round, since a shared machine's speed drifts."""
    return [
        turns[0][workload] / max(turns[index].get(workload, 0) for index in others)
        for turns in rounds
    ]


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    main()
