"""Seconds from an image and a question to the first token, for aotpack and its peers in turn."""

import argparse
from statistics import median

from compare import spread
from releases import pinned
from workers import ask_in_turn

DEFAULT_ENGINES = ("aotpack:int8", "llama.cpp:Q8_0", "transformers:bfloat16", "openvino:int8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub id or the folder of a vision model")
    parser.add_argument(
        "engines",
        nargs="*",
        type=pinned,
        default=DEFAULT_ENGINES,
        help="ours, then the peers and any aotpack@REVISION:FORMAT",
    )
    parser.add_argument("--size", default="1024x768")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--patience", type=int, default=3600, help="seconds before a turn is cut off"
    )
    args = parser.parse_args()
    questions = [f"{args.size} {seed}" for seed in range(args.rounds)]
    rounds = ask_in_turn(
        "first_token_worker.py", args.model, args.engines, questions, args.patience
    )

    print(f"| {args.model}, {args.size} | prompt tokens | seconds | times ours |")
    print("| --- | ---: | ---: | ---: |")
    for index, name in enumerate(args.engines):
        results = [turns[index] or {"tokens": "", "seconds": args.patience} for turns in rounds]
        over = "" if all(turns[index] for turns in rounds) else "over "
        seconds = median(result["seconds"] for result in results)
        ratio = spread(
            [r["seconds"] / turns[0]["seconds"] for r, turns in zip(results, rounds, strict=True)]
        )
        print(f"| {name} | {results[0]['tokens']} | {over}{seconds:.2f} | {over}{ratio} |")


if __name__ == "__main__":
    main()
