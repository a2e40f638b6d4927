"""Texts a second, on texts of mixed length, for aotpack and sentence-transformers in turn."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from workers import HERE, Worker, checkpoint_folder, model_cache

DEFAULT_ENGINES = ("aotpack:int8", "torch:float32", "onnx:int8", "openvino:int8")
BACK_ENDS_PYTHON = HERE.parent / ".venv-embed-peers" / "bin" / "python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the hub id of a sentence-transformers model")
    parser.add_argument("engines", nargs="*", default=DEFAULT_ENGINES, help="ours, then the peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--texts", type=int, default=512, help="in each round")
    args = parser.parse_args()
    folder, source = model_cache(args.model), checkpoint_folder(args.model)

    def start(name: str) -> Worker:
        python = BACK_ENDS_PYTHON if name.startswith(("onnx", "openvino")) else Path(sys.executable)
        return Worker(name, "embed_worker.py", source, name, folder, python=python)

    if not (folder / "float32-embeddings.npy").exists():
        with start("torch:float32") as reference:
            reference.ask("quality")
    (folder / args.engines[0].replace(":", "-")).unlink(missing_ok=True)  # measure today's code
    with ExitStack() as stack:
        workers = [stack.enter_context(start(name)) for name in args.engines]
        batch_sizes = [worker.ask(f"tune {args.texts}") for worker in workers]
        questions = [f"speed {args.texts} {seed}" for seed in range(args.rounds)]
        rounds = [[worker.ask(question) for worker in workers] for question in questions]
        cosines = [worker.ask("quality") for worker in workers]

    print(f"| {args.model} | batch | texts a second | ours over it | cosine: mean | lowest |")
    print(f"| --- |{' ---: |' * 5}")
    for index, name in enumerate(args.engines):
        ratios = [turns[0] / turns[index] for turns in rounds]  # a shared machine's speed drifts
        cells = [
            str(batch_sizes[index] or ""),
            f"{median(turns[index] for turns in rounds):.0f}",
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if index else "",
            *(f"{cosine:.4f}" for cosine in cosines[index]),
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
