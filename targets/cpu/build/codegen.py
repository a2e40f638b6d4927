"""Generates the one C file that holds a package's programs."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import fx

from aotpack.builder.compiler import Lowering
from aotpack.builder.graph import Graph, Rows, matrix_of, op_name, value_of
from aotpack.builder.passes.dump import dump_text
from aotpack.targets.cpu.build.columns import copy
from aotpack.targets.cpu.build.emitter import Emitter
from aotpack.targets.cpu.build.loop_fusion import fuse_loops
from aotpack.targets.cpu.build.lowerings import RULES
from aotpack.targets.cpu.build.packing import ALIGNMENT, PackedWeights

_PAGE = 4096


@dataclass(frozen=True)
class Generated:
    source: str
    weights: PackedWeights
    block_bytes: int
    state_bytes: int
    labels: dict[str, list[str]]  # of each program's ops


def generate(
    graphs: Mapping[str, Graph], lowerings: Mapping[str, Lowering], cache_bits: int
) -> Generated:
    weights = PackedWeights()
    programs = {
        name: _lower(name, *RULES.apply(name, graph, lowerings), weights, cache_bits)
        for name, graph in graphs.items()
    }
    block_bytes = _padded_block(max(c.block_bytes for c in programs.values()))
    state_bytes = max(c.state_bytes for c in programs.values())
    lines = ['#include "program.h"', ""]
    lines += dict.fromkeys(source for c in programs.values() for source in c.definitions)
    for name, c in programs.items():
        lines += _functions(name, c, {"cache": block_bytes, "state": state_bytes})
    lines.append("const Program PROGRAMS[] = {")
    for name, c in programs.items():
        sizes = f"{len(c.inputs) + len(c.outputs)}, {c.workspace.size}"
        lines.append(f"  {{{sizes}, tallest_in_{name}, check_{name}, run_{name}}},")
    lines += [
        "};",
        f"const size_t PROGRAM_COUNT = {len(programs)}, WEIGHTS_BYTES = {weights.size};",
    ]
    labels = {name: c.labels for name, c in programs.items()}
    source = "\n".join(lines) + "\n"
    dump_text("programs.c", lambda: source)
    return Generated(source, weights, block_bytes, state_bytes, labels)


def _padded_block(size: int) -> int:
    """An odd number of units, or one head's keys in every block would share a few cache sets."""
    unit = _PAGE if size >= 32 * _PAGE else ALIGNMENT  # whole pages would swell a small block
    return size and (-(-size // unit) | 1) * unit


def _lower(
    program: str,
    graph: Graph,
    lowerings: Mapping[str, Lowering],
    weights: PackedWeights,
    cache_bits: int,
) -> Emitter:
    overridden = {name for name in lowerings if lowerings[name] is not RULES.built_in.get(name)}
    fuse_loops(graph, keep=overridden)
    c = Emitter(program, graph, weights, cache_bits)
    done: set[fx.Node] = set()
    for node in graph.calls():
        lowerings[str(op_name(node))](c, node, **node.kwargs)
        c.labels += [_label(node)] * (len(c.statements) - len(c.labels))
        done.add(node)
        c.release(done)
    for index, node in enumerate(c.outputs):
        if c.view(node) != c.output(index):
            copy(c, node, c.output(index), c.rows(node))
            c.labels.append("copy")
    return c


def _label(node: fx.Node) -> str:
    name = str(op_name(node)).partition("_with_")[0]  # a fused op goes by its main part
    if name == "pointwise_loop":
        return str(node.meta["label"])
    if name != "linear":
        return name
    matrix = matrix_of(node)
    return f"linear {matrix.shape[0]}x{matrix.shape[1]} {matrix.format}"


def _functions(name: str, c: Emitter, opaque_widths: Mapping[str, int]) -> list[str]:
    tallest = [f"rows = max_size(rows, {c.count(Rows(size))});" for size in c.sizes_in_workspace]
    checks = ["const char *fault = NULL;", *_shape_checks(c, opaque_widths), *c.checks]
    bodies = {
        f"size_t tallest_in_{name}(const aot_tensor *t)": [
            "size_t rows = 0;",
            *tallest,
            "return rows;",
        ],
        f"const char *check_{name}(const aot_tensor *t)": [*checks, "return fault;"],
        f"void run_{name}(const Frame *f)": [
            "const aot_tensor *t = f->tensors;",
            "uint64_t time = now_ns();",
            *(f"{call} time = lap(f, {n}, time);" for n, call in enumerate(c.statements)),
        ],
    }
    return [
        line
        for head, body in bodies.items()
        for line in (f"static {head} {{", *(f"  {statement}" for statement in body), "}", "")
    ]


def _shape_checks(c: Emitter, opaque_widths: Mapping[str, int]) -> list[str]:
    checks = []
    for index, node in enumerate([*c.inputs, *c.outputs]):
        value, tensor = value_of(node), f"t[{index}]"
        name = node.name if index < len(c.inputs) else "an output"
        width = opaque_widths.get(value.dtype, value.width)
        faults = [
            f"{tensor}.columns < 0" if width is None else f"{tensor}.columns != {width}",
            f"{tensor}.rows % {value.rows.multiple}" if value.rows.multiple > 1 else "",
            f"{tensor}.rows != {c.rows(node)}" if c.rows(node) != f"{tensor}.rows" else "",
        ]
        checks.append(
            f'if ({" || ".join(filter(None, faults))}) return "{name} has the wrong shape";'
        )
        if value.limit:
            checks.append(
                f'if (!all_below({tensor}, {value.limit})) return "{name} is out of range";'
            )
    return checks
