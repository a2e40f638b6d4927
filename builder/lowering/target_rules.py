"""Applies a target's own rules, such as its fusions, just before it lowers a graph."""

from collections.abc import Mapping, Sequence

from aotpack.builder.compiler import Lowering
from aotpack.builder.graph import Graph
from aotpack.builder.passes.dump import dump_graph
from aotpack.builder.passes.patterns import Rule, rewrite


class TargetRules:
    def __init__(self, rules: Sequence[Rule], built_in: Mapping[str, Lowering]) -> None:
        """`built_in` has the target's own lowerings, with those of the ops that the rules make."""
        self._rules, self._built_in = rules, dict(built_in)

    def apply(
        self, program: str, graph: Graph, lowerings: Mapping[str, Lowering]
    ) -> tuple[Graph, dict[str, Lowering]]:
        """A rewritten copy, and a lowering for each of its ops. An op that a plugin overrides in
        `lowerings` stays as it is."""
        graph = graph.clone()
        overridden = {name for name in lowerings if lowerings[name] is not self._built_in.get(name)}
        rewrite(graph, self._rules, keep=overridden)
        graph.prune()
        dump_graph(program, "target_rules", graph)
        return graph, {**self._built_in, **lowerings}
