"""Prints how much of a decode step is spent outside the model: in Python, and in sampling.

It takes cpu packages. With --widen it first builds one more, the first one's model with a
vocabulary of Qwen's size, which needs the build extra.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package

WIDE_VOCABULARY = 151_936
PROMPT = "Write a long story about a lighthouse keeper who has {} cats."
STEPS = 64
SAMPLERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 1, "top_k": 0, "top_p": 0.9},
}


class TimedLibrary:
    """Stands in for the executor's library, and notes when each native step begins and ends."""

    def __init__(self, library: Any) -> None:
        vars(self).update({name: f for name, f in vars(library).items() if name != "aot_run"})
        self._run = library.aot_run
        self.spans: list[tuple[float, float]] = []

    def aot_run(self, *arguments: Any) -> Any:
        start = perf_counter()
        fault = self._run(*arguments)
        self.spans.append((start, perf_counter()))
        return fault


def measure(llm: LLM, timed: TimedLibrary, batch: int, sampler: str) -> tuple[float, float]:
    """The seconds of a step, and those of them outside the model."""
    params = SamplingParams(max_tokens=STEPS + 8, ignore_eos=True, **SAMPLERS[sampler])
    timed.spans.clear()
    llm.generate([PROMPT.format(index + 2) for index in range(batch)], params)
    spans = timed.spans[4 : 4 + STEPS + 1]  # every request is decoding in these
    whole = spans[-1][0] - spans[0][0]
    return whole / STEPS, (whole - sum(end - start for start, end in spans[:-1])) / STEPS


def widen(source: str, output: Path) -> None:
    """Each new token is a copy of an old one, so that the distributions keep their shape."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from aotpack.builder import build

    model: Any = AutoModelForCausalLM.from_pretrained(source)
    known = model.config.vocab_size
    table = model.resize_token_embeddings(WIDE_VOCABULARY, mean_resizing=False).weight.data
    table[known:] = table[torch.arange(known, WIDE_VOCABULARY) % known]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        file = Path(folder, "tokenizer.json")
        tokenizer = json.loads(file.read_text("utf-8"))
        tokenizer["model"]["vocab"] |= {f"Ġw{i}": i for i in range(known, WIDE_VOCABULARY)}
        file.write_text(json.dumps(tokenizer), "utf-8")
        build(folder, weights="int8", output=output, verify=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="+", type=Path)
    parser.add_argument("--widen", type=Path, metavar="FILE", help="built unless it exists")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.widen and not args.widen.exists():
        widen(Package.open(args.packages[0]).manifest["source"]["model"], args.widen)
    print("| vocabulary | batch | sampling | step, ms | outside the model, ms | share |")
    print("| ---: | ---: | --- | ---: | ---: | ---: |")
    for path in args.packages + ([args.widen] if args.widen else []):
        vocabulary = Package.open(path).manifest["model"]["vocab_size"]
        with LLM(path, max_model_len=256, threads=args.threads) as llm:
            executor: Any = llm._frontend.engine.executor
            executor._library = timed = TimedLibrary(executor._library)
            for batch in (1, 16):
                for sampler in SAMPLERS:
                    rounds = [measure(llm, timed, batch, sampler) for _ in range(args.rounds)]
                    step, outside = (1000 * median(each) for each in zip(*rounds, strict=True))
                    share = median(outside / step for step, outside in rounds)
                    figures = f"{step:.2f} | {outside:.3f} | {share:.1%}"
                    print(f"| {vocabulary:,} | {batch} | {sampler} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
