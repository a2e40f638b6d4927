"""Runs each task with speculation off and on in turn, and prints the ratio of the speeds.

With `--draft` the tasks are chat questions, one at a time and then in a batch. Without it they
are for prompt lookup. A request is timed whole, with its prompt, which a salt keeps out of the
prefix cache. The two answers must be the same.
"""

import argparse
import bisect
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple
from uuid import uuid4

from aotpack.runtime import LLM, CompletionOutput, SamplingParams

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
QUESTIONS = (
    "How do vaccines work?",
    "What are some good ways to save money?",
    "Write a Python function that reverses the words in a sentence.",
    "Why do we have seasons?",
    "Write a short note to thank a neighbour for watering my plants.",
    "How do I make pancakes?",
    "What is the difference between a list and a tuple in Python?",
    "Tell me about the history of the bicycle.",
    "Suggest a plan for learning to play the guitar.",
    "What is inflation?",
    "How does a refrigerator keep food cold?",
    "Write a poem about the sea.",
    "What should I pack for a week of hiking?",
    "Explain what a database index is.",
    "How can I sleep better?",
    "Who was Marie Curie?",
)
ASKED_ALONE = 9  # of the questions, which keeps a 1.7B model's run under five minutes

# Takes an engine and the round's number, and gives the answers.
Work = Callable[[LLM, int], list[CompletionOutput]]


def do_task(task: Task, batch: int, llm: LLM, turn: int) -> list[CompletionOutput]:
    prompts = llm._frontend.prompts
    text = prompts.render([{"role": "user", "content": task.question}]) + task.opening
    ids = prompts.encode(text, add_special_tokens=False)
    is_greedy = not task.sampling["temperature"]
    params = SamplingParams(
        n=batch, max_tokens=128, seed=turn, top_k=0, ignore_eos=not is_greedy, **task.sampling
    )
    return llm.generate(ids, params, cache_salt=uuid4().hex)[0].outputs


def ask(
    questions: Sequence[str], max_tokens: int, temperature: float, llm: LLM, turn: int
) -> list[CompletionOutput]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=turn)
    return [result.outputs[0] for result in llm.chat(chats, params, cache_salt=uuid4().hex)]


def compare(name: str, work: Work, turns: range, off: LLM, on: LLM) -> float:
    """Prints a row of the table, and returns the median ratio."""
    before, rounds = on.stats(), []
    for turn in turns:
        seconds, answers = {}, {}
        for llm in (off, on) if turn % 2 else (on, off):
            start = perf_counter()
            answers[llm] = [output.token_ids for output in work(llm, turn)]
            seconds[llm] = perf_counter() - start
        if answers[on] != answers[off]:
            sys.exit(f"speculation changed the answer to {name!r}")
        tokens = sum(map(len, answers[on]))
        rounds.append((tokens / seconds[off], tokens / seconds[on]))
    drafted = (on.stats().draft_tokens - before.draft_tokens) / len(turns)
    accepted = (on.stats().accepted_tokens - before.accepted_tokens) / len(turns)
    steps = (on.stats().steps - before.steps) / len(turns)
    slow, fast = map(median, zip(*rounds, strict=True))
    ratios = [with_it / without for without, with_it in rounds]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(turns) > 1 else ""
    counts = f"{tokens} | {steps:.0f} | {drafted:.0f} | {accepted:.0f}"
    speeds = f"{slow:.1f} | {fast:.1f} | {median(ratios):.2f}{spread}"
    print(f"| {name} | {counts} | {speeds} |", flush=True)
    return median(ratios)


def compare_on_chat(off: LLM, on: LLM, rounds: int, temperature: float) -> None:
    for llm in (off, on):  # brings the weights into memory
        ask(QUESTIONS[-1:], 8, temperature, llm, 0)
    ratios = [
        compare(question, partial(ask, [question], 128, temperature), range(n, n + 1), off, on)
        for n, question in enumerate(QUESTIONS[:ASKED_ALONE])
    ]
    batch = partial(ask, QUESTIONS, 32, temperature)
    together = compare(f"a batch of {len(QUESTIONS)}", batch, range(rounds), off, on)
    print(f"\nThe median question: {median(ratios):.2f}. The batch: {together:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="a chat model")
    parser.add_argument("--draft", help="a draft model, to run chat questions with")
    parser.add_argument("--temperature", type=float, default=0, help="for the chat questions")
    parser.add_argument("--rounds", type=int, help="7 of each task, or 2 of the questions' batch")
    parser.add_argument("--batch", type=int, default=1, help="for the tasks")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    options: Any = {"max_model_len": 1024, "threads": args.threads}
    config = {"method": "draft_model", "model": args.draft} if args.draft else {"method": "ngram"}
    print(
        "| task | tokens | steps | drafted | accepted | off, tokens/s | on | ratio within a round |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    with (
        LLM(args.package, **options) as off,
        LLM(args.package, speculative_config=config, **options) as on,
    ):
        if args.draft:
            compare_on_chat(off, on, args.rounds or 2, args.temperature)
            return
        for name, task in TASKS.items():
            compare(name, partial(do_task, task, args.batch), range(args.rounds or 7), off, on)


if __name__ == "__main__":
    main()
