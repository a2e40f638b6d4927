"""A stream's longest wait for a token while another client sends a photo, or a long text."""

import argparse
from statistics import median

from compare import spread
from releases import pinned
from workers import ask_in_turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub id or the folder of a vision model")
    parser.add_argument(
        "engines",
        nargs="*",
        type=pinned,
        default=["aotpack:int8"],
        help="ours, and any aotpack@REVISION:FORMAT",
    )
    parser.add_argument("--size", default="1024x768")
    parser.add_argument("--tokens", type=int, default=900, help="of the long text")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    questions = [f"{args.size} {args.tokens} {seed}" for seed in range(args.rounds)]
    rounds = ask_in_turn("stream_gap_worker.py", args.model, args.engines, questions)

    print(f"| {args.model}, {args.size} | gap under text | under a photo | ratio | photo's wait |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, results in zip(args.engines, zip(*rounds, strict=True), strict=True):
        text, photo, wait = (median(r[key] for r in results) for key in ("text", "photo", "wait"))
        ratio = spread([result["photo"] / result["text"] for result in results])
        print(f"| {name} | {text:.2f} s | {photo:.2f} s | {ratio} | {wait:.2f} s |")


if __name__ == "__main__":
    main()
