"""A decode step as a list of our kernels, which the builder writes and both routes run."""

from typing import TypedDict

from aotpack.runtime.package import Package
from aotpack.targets.cuda.run.steps import BOUNDS, Step

MOST_REQUESTS = 16


class Kernel(TypedDict):
    name: str  # of its source, and of its reference
    constants: dict[str, float]
    # Each is an input of the ONNX graph, a weight, or an earlier kernel's result.
    inputs: list[str | None]
    result: str
    width: int


class StoredWeight(TypedDict):
    dtype: str
    shape: list[int]
    offset: int  # in the ONNX graph's external data


class Plan(TypedDict):
    kernels: list[Kernel]  # their results are float16, but for the last one's logits
    weights: dict[str, StoredWeight]


def member_of(program: str) -> str:
    return f"cuda/{program}.decode.json"


def read_plan(package: Package, program: str) -> Plan | None:
    member = member_of(program)
    return package.json(member) if member in package else None


def is_planned(step: Step) -> bool:
    """Whether each of a few requests brings one token of text, and wants its output."""
    return bool(step.batch and step.batch <= MOST_REQUESTS and step.arrays[BOUNDS][0] == 1)
