"""Writes one graph as C. Only numbers and our own identifiers reach the code: no model's text."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from aotpack.builder.graph import Graph, Rows, value_of, weight_of, width_of
from aotpack.builder.lowering.weight_file import round_up
from aotpack.builder.weights import Matrix
from aotpack.targets.cpu.build.packing import ALIGNMENT, FORMATS, PackedWeights
from aotpack.targets.cpu.build.workspace import Workspace

# A column of rows this wide falls into a few sets of a cache, and evicts itself.
_ALIASING_WIDTH = 128


@dataclass(frozen=True)
class Place:
    """Where a value is: some columns of a matrix in the workspace, or of a tensor of the call."""

    base: str
    stride: int
    column: int = 0
    region: int | None = None  # its offset in the workspace

    def shifted(self, columns: int) -> "Place":
        return replace(self, column=self.column + columns)

    def __str__(self) -> str:
        start = f"(float *){self.base} + {self.column}" if self.column else self.base
        return f"{{{start}, {self.stride}}}"


@dataclass(frozen=True)
class CachedLayer:
    """What a layer must know to read the keys and values that another has stored."""

    block_offset: int
    smoothing: str | None  # the factors that its keys were stored with


def row_length(node: fx.Node) -> int:
    """Of a value, or of a constant that stands for every row."""
    return math.prod(weight_of(node).shape) if node.op == "get_attr" else width_of(node)


def float_literal(x: float) -> str:
    if math.isfinite(x):
        return f"{float(x)!r}f"
    return '__builtin_nanf("")' if math.isnan(x) else f"{'-' if x < 0 else ''}__builtin_inff()"


class Emitter:
    """What a lowering writes its kernel call with."""

    def __init__(self, program: str, graph: Graph, weights: PackedWeights, cache_bits: int) -> None:
        self.program = program
        self.weights = weights
        self.cache_bits = cache_bits
        self.workspace = Workspace()
        self.definitions: list[str] = []  # C before the programs: loops, a plugin's kernels
        self.statements: list[str] = []
        self.labels: list[str] = []  # one for each statement, for a profile
        self.checks: dict[str, None] = {}
        self.state_bytes = 0
        self._group_bytes = Counter[str]()  # by block table
        self.cached_layers: dict[Hashable, CachedLayer] = {}  # by what they hold
        self.sizes_in_workspace: dict[str, None] = {}
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._places: dict[fx.Node, Place] = {}
        self._scratch: list[int] = []
        self._regions: set[int] = set()

    @property
    def block_bytes(self) -> int:
        return max(self._group_bytes.values(), default=0)

    def call(self, kernel: str, struct: str, /, **fields: Any) -> None:
        self.statements.append(f"{kernel}(f->pool, &({struct}){self.struct(**fields)});")

    def launch(self, node: fx.Node, kernel: str, struct: str, /, **fields: Any) -> None:
        """Calls a kernel that has the fields `rows` and `out`, for the node's result."""
        self.call(kernel, struct, rows=self.rows(node), out=self.result(node), **fields)

    def struct(self, **fields: Any) -> str:
        """A C initializer. Fields that are None are left zero."""
        given = (f".{name} = {self._literal(x)}" for name, x in fields.items() if x is not None)
        return "{" + ", ".join(given) + "}"

    def require(self, condition: str, message: str) -> None:
        """Checked before any kernel runs."""
        self.checks[f'if (!({condition})) return "{message}";'] = None

    def require_below(self, indices: fx.Node, limit: int | str) -> None:
        self.require(
            f"all_below({self.tensor(indices)}, {limit})", f"{indices.name} is out of range"
        )

    def require_no_fault(self, call: str) -> None:
        self.checks[f"if ((fault = {call})) return fault;"] = None

    def tensor(self, node: fx.Node) -> str:
        return f"t[{self.inputs.index(node)}]"

    def rows(self, node: fx.Node) -> str:
        return self.count(value_of(node).rows)

    def count(self, rows: Rows) -> str:
        source = next(node for node in self.inputs if value_of(node).rows.size == rows.size)
        multiple = value_of(source).rows.multiple
        scaling = "" if multiple == rows.multiple else f" / {multiple} * {rows.multiple}"
        return f"{self.tensor(source)}.rows{scaling}"

    def view(self, node: fx.Node) -> Place:
        if node.op == "get_attr":
            return Place(f"(float *){self.floats(node)}", stride=0)
        if node.op == "placeholder":
            return Place(f"{self.tensor(node)}.data", width_of(node))
        return self._places[node]

    def result(self, node: fx.Node, gaps: bool = False) -> Place:
        """Finds room for what a kernel is about to write. With `gaps`, rows may be padded."""
        if node in self.outputs:
            self._places[node] = self.output(self.outputs.index(node))
        else:
            stride = width_of(node)
            if gaps and stride % _ALIASING_WIDTH == 0:
                stride += ALIGNMENT // 4
            region = self._allocate(value_of(node).rows, stride * 4)
            self._regions.add(region)
            self._places[node] = Place(f"planned(f, {region})", stride, region=region)
        return self._places[node]

    def output(self, index: int) -> Place:
        return Place(f"t[{len(self.inputs) + index}].data", width_of(self.outputs[index]))

    def alias(self, node: fx.Node, place: Place) -> None:
        """For a node that is a view of another, and needs no kernel."""
        self._places[node] = place

    def scratch(self, node: fx.Node, row_bytes: int) -> str | None:
        """Room that lasts for this node's kernels."""
        if not row_bytes:
            return None
        self._scratch.append(self._allocate(value_of(node).rows, row_bytes))
        return f"planned(f, {self._scratch[-1]})"

    def floats(self, node: fx.Node | None) -> str | None:
        return self.constant(self.weights.floats(weight_of(node))) if node else None

    def constant(self, offset: int) -> str:
        return f"(const float *)(f->weights + {offset})"

    def matrix(self, matrix: Matrix, gated: bool = False, stacked: int = 1) -> str:
        """The first of `stacked` equal matrices, each of which has whole panels of its own."""
        matrix = self.weights.readable(matrix)
        outputs, inputs = matrix.shape
        panels = f"f->weights + {self.weights.panels(matrix, gated, stacked)}"
        return self.struct(
            format=f"&{FORMATS[matrix.format].symbol}",
            panels=panels,
            outputs=outputs // stacked,
            inputs=inputs,
            rotated=matrix.rotated,
            smoothing=matrix.smoothing and self.constant(self.weights.floats(matrix.smoothing)),
        )

    def reserve_pages(self, size: int, block_table: str = "block_table") -> int:
        """The offset of `size` bytes for one layer, in every block of its cache group."""
        offset = self._group_bytes[block_table]
        self._group_bytes[block_table] += round_up(size, ALIGNMENT)
        return offset

    def reserve_state(self, size: int) -> int:
        """The offset, in every slot of recurrent state, of `size` bytes for one op."""
        offset, self.state_bytes = self.state_bytes, self.state_bytes + round_up(size, ALIGNMENT)
        return offset

    def release(self, done: set[fx.Node]) -> None:
        """Frees the scratch, and every region that only the nodes in `done` read."""
        self._places = {
            node: place for node, place in self._places.items() if not done.issuperset(node.users)
        }
        dead = self._regions - {place.region for place in self._places.values()}
        for region in [*dead, *self._scratch]:
            self.workspace.free(region)
        self._regions -= dead
        self._scratch = []

    def _allocate(self, rows: Rows, row_bytes: int) -> int:
        self.sizes_in_workspace[rows.size] = None
        return self.workspace.allocate(rows.multiple * row_bytes)

    def _literal(self, x: Any) -> object:
        """A node becomes a pointer to its weight or its indices, or else a view."""
        if isinstance(x, bool):
            return str(x).lower()
        if not isinstance(x, fx.Node):
            return float_literal(x) if isinstance(x, float) else x
        if x.op == "get_attr":
            return self.floats(x)
        return f"{self.tensor(x)}.data" if value_of(x).dtype == "int32" else self.view(x)
