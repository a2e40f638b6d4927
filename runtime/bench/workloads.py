"""The lengths of the requests in each workload."""

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    prompts: list[int]
    answers: list[int]  # empty for a package that pools
    counts_prompts: bool  # its speed is in prompt tokens, and not in those of the answers

    @property
    def tokens(self) -> int:
        return sum(self.prompts if self.counts_prompts else self.answers)

    def describe(self) -> str:
        text = f"{len(self.prompts)} x {_span(self.prompts)} in"
        return f"{text}, {_span(self.answers)} out" if self.answers else text


def workloads(generates: bool, max_model_len: int) -> list[Workload]:
    """A short context shrinks them to fit."""
    half = max(1, max_model_len // 2)
    mixed = [min(64 + 37 * i % 129, half) for i in range(32)]
    if not generates:
        return [
            Workload("prefill", [min(512, max_model_len)], [], counts_prompts=True),
            Workload("serve", mixed, [], counts_prompts=True),
        ]
    answers = [min(32 + 23 * i % 65, half) for i in range(32)]
    return [
        Workload("prefill", [min(512, max(1, max_model_len - 1))], [1], counts_prompts=True),
        Workload("decode", [min(8, half)], [min(128, half)], counts_prompts=False),
        Workload("serve", mixed, answers, counts_prompts=False),
    ]


def _span(lengths: list[int]) -> str:
    low, high = min(lengths), max(lengths)
    return str(low) if low == high else f"{low}-{high}"
