"""Runs each task with speculation off and on in turn, and prints the ratio of the speeds.

A request is timed whole, its prompt included. The two answers must be the same.
"""

import argparse
import bisect
import inspect
import sys
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from aotpack.runtime import LLM, SamplingParams

NOTICE = (
    "The harbour office will be closed on Monday while the roof is repaired. Boats that arrive on "
    "that day should tie up at the north pier and call the duty officer on channel 12. Fuel will "
    "be sold as usual, but only by card. The showers and the laundry stay open, and the code for "
    "their door has not changed. Owners who have booked the crane will be offered a new time later "
    "in the week. We are sorry for the trouble, and we thank everyone who reported the leak during "
    "last month's storm."
)
CODE = inspect.getsource(bisect).split("\ndef ")[2].split('"""')[-1]


class Task(NamedTuple):
    question: str
    opening: str = ""  # of the answer, since a small model may not begin as it is asked to
    sampling: dict[str, Any] = {"temperature": 0}  # noqa: RUF012


TASKS = {
    "quote a text": Task(f"{NOTICE}\n\nRepeat the notice above, word for word.", "The harbour"),
    "edit a text": Task(
        f"{NOTICE}\n\nRewrite the notice above with Friday in place of Monday.",
        "The harbour office will be closed on Friday",
    ),
    "edit code": Task(
        f"```python{CODE}```\n\nRename lo to low in this code.", "```python\n\n    if low < 0:"
    ),
    "write a story": Task("Write a long story about a lighthouse.", sampling={"temperature": 0.8}),
    "noise: nothing matches": Task("Go on.", sampling={"temperature": 100}),
    "noise: drafts miss": Task(
        "Go on.", sampling={"temperature": 8, "logit_bias": dict.fromkeys(range(500, 520), 100)}
    ),
}


def run(llm: LLM, task: Task, turn: int, batch: int) -> tuple[float, list[list[int]]]:
    prompts = llm._frontend.prompts
    text = prompts.render([{"role": "user", "content": task.question}]) + task.opening
    ids = prompts.encode(text, add_special_tokens=False)
    is_greedy = not task.sampling["temperature"]
    params = SamplingParams(
        n=batch, max_tokens=128, seed=turn, top_k=0, ignore_eos=not is_greedy, **task.sampling
    )
    start = perf_counter()
    (result,) = llm.generate(ids, params)
    return perf_counter() - start, [output.token_ids for output in result.outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="a chat model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    options: Any = {"max_model_len": 1024, "enable_prefix_caching": False, "threads": args.threads}
    print("| task | tokens | drafted | accepted | off, tokens/s | on | ratio within a round |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    with (
        LLM(args.package, **options) as off,
        LLM(args.package, speculative_config={"method": "ngram"}, **options) as on,
    ):
        for name, task in TASKS.items():
            before, rounds = on.stats(), []
            for turn in range(args.rounds):
                order = (off, on) if turn % 2 else (on, off)
                runs = {llm: run(llm, task, turn, args.batch) for llm in order}
                if runs[on][1] != runs[off][1]:
                    sys.exit(f"speculation changed the answer to {name!r}")
                tokens = sum(map(len, runs[on][1]))
                rounds.append((tokens / runs[off][0], tokens / runs[on][0]))
            drafted = (on.stats().draft_tokens - before.draft_tokens) / args.rounds
            accepted = (on.stats().accepted_tokens - before.accepted_tokens) / args.rounds
            slow, fast = map(median, zip(*rounds, strict=True))
            ratios = [with_it / without for without, with_it in rounds]
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            counts = f"{tokens} | {drafted:.0f} | {accepted:.0f}"
            print(f"| {name} | {counts} | {slow:.0f} | {fast:.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
