"""The memory that a program's values take while it runs, read from its graph."""

from collections.abc import Iterator, Mapping
from typing import Any

from aotpack.runtime.package.reader import Package

_ELEMENT_BYTES = 4


def working_bytes(package: Package, program: str, rows: Mapping[str, int]) -> int:
    """Its inputs, its outputs, and the most other values that are alive at once.

    `rows` gives the named sizes, and any other counts as 0. It is an estimate: fusing ops saves
    some, and a kernel's scratch takes more.
    """
    graph = package.json(f"graphs/{program}.json")
    nodes = graph["nodes"]
    last_use = {name: n for n, node in enumerate(nodes) for name in _operands(node["arguments"])}
    outputs = [node for node in nodes if node["name"] in graph["outputs"]]

    def size(value: Mapping[str, Any]) -> int:
        count: int = rows.get(value["rows"], 0) * value["multiple"] * (value["width"] or 0)
        return count * _ELEMENT_BYTES

    peak, alive = 0, dict[str, int]()
    for number, node in enumerate(nodes):
        alive[node["name"]] = 0 if node in outputs else size(node)
        peak = max(peak, sum(alive.values()))
        alive = {name: each for name, each in alive.items() if last_use.get(name, 0) > number}
    return peak + sum(map(size, [*graph["inputs"], *outputs]))


def _operands(argument: Any) -> Iterator[str]:
    if isinstance(argument, dict) and isinstance(argument.get("value"), str):
        yield argument["value"]
    elif isinstance(argument, dict | list):
        for part in argument.values() if isinstance(argument, dict) else argument:
            yield from _operands(part)
