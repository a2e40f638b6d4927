"""Compiles the op cases for a target, and holds the results to the ops' references."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch

from aotpack.builder.compiler import Arithmetic, Variant
from aotpack.builder.conformance.op_case import CACHE_TOKENS, OpCase
from aotpack.builder.conformance.op_cases import CASES, OPTIONAL_CASES, make_case
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES, STATE_SLOTS
from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.graph import op_name, width_of
from aotpack.builder.lowering.backend import Backend
from aotpack.builder.ops import PAGED_ATTENTIONS
from aotpack.builder.package_writer import writing
from aotpack.builder.progress import Progress
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import FORMAT_VERSION, Manifest
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import Array, RecurrentExecutor, open_executor

# On any element's error, as a share of its size plus the result's typical size.
TOLERANCES: dict[Arithmetic, float] = {
    "float32": 2e-5,
    "float16": 1e-2,
    "bfloat16": 8e-2,
    "int8": 8e-2,
}


def check_ops(
    *, target: str, weights: str, target_options: Mapping[str, str | int] | None = None
) -> None:
    """Raises AssertionError, naming the op, unless each op equals its reference on every variant
    that runs here. An optional case is left out if the target refuses it."""
    with TemporaryDirectory(prefix="aotpack-") as folder:
        for name in CASES | OPTIONAL_CASES:
            path = Path(folder, f"{name}.pkg")
            try:
                compiled = CompiledCases(
                    [name], path, target=target, weights=weights, target_options=target_options
                )
            except UnsupportedModelError:
                if name in OPTIONAL_CASES:
                    continue
                raise
            assert compiled.variants, f"no variant of the {target} target runs on this host"
            for variant in compiled.variants:
                compiled.check(name, variant)


class CompiledCases:
    """One package with a program for each case. At most one of them should use the cache."""

    def __init__(
        self,
        names: Sequence[str],
        path: Path,
        *,
        target: str,
        weights: str,
        target_options: Mapping[str, str | int] | None = None,
    ) -> None:
        backend = Backend(target, weights, target_options or {}, Progress())
        self._weights, self._forms = weights, backend.forms
        graphs = {name: self._case(name).graph for name in names}
        implementations = backend.prepare(graphs)
        with writing(path) as writer:
            manifest: dict[str, Any] = dict.fromkeys(Manifest.__required_keys__) | {
                "format_version": FORMAT_VERSION,
                "target": target,
                "weights": weights,
                "programs": {name: graph.signature() for name, graph in graphs.items()},
                "ops": implementations,
                "target_options": backend.options,
                "target_settings": backend.compiler.compile(graphs, writer, Progress()),
                "members": writer.members,
            }
            writer.add_manifest(cast(Manifest, dict(sorted(manifest.items()))))
        self.package = Package.open(path)
        self.variants = [v for v in backend.compiler.variants(self.package) if v.device]

    def check(self, name: str, variant: Variant) -> None:
        """Raises AssertionError, naming the op, where a result is not the reference's."""
        case = self._case(name)
        executor = open_executor(self.package, EngineOptions(device=variant.device).for_executor())
        try:
            executor.allocate_cache(CACHE_TOKENS // executor.block_size)
            if name in RECURRENT_CASES:
                cast(RecurrentExecutor, executor).allocate_state(STATE_SLOTS)
            for inputs, expected in reference_steps(case, executor.block_size):
                results = executor.run(name, inputs)
                for node, result, wanted in zip(case.graph.outputs, results, expected, strict=True):
                    tolerance = TOLERANCES[variant.arithmetic]
                    np.testing.assert_allclose(
                        result,
                        wanted,
                        rtol=tolerance,
                        atol=tolerance * np.sqrt(np.square(wanted).mean() + 0.1),
                        err_msg=f"{op_name(node)} ({node.name} of {name}) on {variant.name}",
                        strict=True,
                    )
        finally:
            executor.close()

    def _case(self, name: str) -> OpCase:
        case = make_case(name, self._weights)
        self._forms.apply({name: case.graph})
        return case


def reference_steps(
    case: OpCase, block_size: int
) -> Iterator[tuple[dict[str, Array], list[Array]]]:
    layers = case.graph.calls(*PAGED_ATTENTIONS)
    width = max((width_of(cast(Any, node.kwargs["k"])) for node in layers), default=0)
    cache = torch.zeros(len(layers), 2, CACHE_TOKENS // block_size, block_size, width)
    state = case.graph.reference_state(STATE_SLOTS)
    for inputs in case.steps(block_size):
        expected = case.graph.evaluate(inputs | {"cache": cache, "state": state})
        yield {name: x.numpy() for name, x in inputs.items()}, [x.numpy() for x in expected]
