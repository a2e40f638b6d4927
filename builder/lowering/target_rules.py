"""Applies a target's own rules, such as its fusions, just before it lowers a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aotpack.builder.compiler import Lowering
from aotpack.builder.graph import Graph
from aotpack.builder.passes.dump import dump_graph
from aotpack.builder.passes.patterns import Rule, rewrite


@dataclass(frozen=True, kw_only=True)
class TargetRules:
    built_in: Mapping[str, Lowering]  # the target's own, with those of the ops that its rules make
    fusions: Sequence[Rule] = ()  # these leave alone an op that a plugin overrides
    legalizations: Sequence[Rule] = ()  # these do not, as an override may call the built-in one

    def apply(
        self, program: str, graph: Graph, lowerings: Mapping[str, Lowering]
    ) -> tuple[Graph, dict[str, Lowering]]:
        """A rewritten copy, and a lowering for each of its ops."""
        graph = graph.clone()
        rewrite(graph, self.fusions, keep=self.overridden(lowerings))
        rewrite(graph, self.legalizations)
        graph.prune()
        dump_graph(program, "target_rules", graph)
        return graph, {**self.built_in, **lowerings}

    def overridden(self, lowerings: Mapping[str, Lowering]) -> set[str]:
        return {name for name in lowerings if lowerings[name] is not self.built_in.get(name)}
