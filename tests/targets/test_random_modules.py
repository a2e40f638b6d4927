"""Every target computes what PyTorch does, for random modules that no recognizer knows."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aotpack.builder.conformance.op_checks import TOLERANCES, CompiledCases
from aotpack.builder.passes.simplify import simplify
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.graphs import flattened
from support.no_libtpu import without_libtpu
from support.random_modules import WIDTH, RandomModule

ROWS, MARGIN = 241, 0.03


class CompiledModules(CompiledCases):
    """Each program's name is its module's seed."""

    def _case(self, name):
        graph = flattened(RandomModule(int(name.removeprefix("seed_"))), x=WIDTH, positions=1)
        simplify(name, graph)
        return SimpleNamespace(graph=graph)


@pytest.mark.parametrize(
    ("target", "weights", "seeds"),
    [
        ("cpu", "f32", range(2)),
        pytest.param("cpu", "f32", range(2, 24), marks=pytest.mark.slow),
        pytest.param("xpu", "f32", range(12), marks=pytest.mark.slow),
        pytest.param("cuda", "f16", range(12), marks=pytest.mark.slow),
        pytest.param("tpu", "f32", range(12), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_random_module_equals_pytorch(target, weights, seeds, tmp_path):
    names = [f"seed_{seed}" for seed in seeds]
    settings = {"target_options": {"token_buckets": "256"}} if target == "tpu" else {}
    with without_libtpu() if target == "tpu" else nullcontext():
        path = tmp_path / "modules.pkg"
        compiled = CompiledModules(names, path, target=target, weights=weights, **settings)
    assert compiled.variants
    for variant in compiled.variants:
        options = EngineOptions(device=variant.device).for_executor()
        executor, tolerance = (
            open_executor(compiled.package, options),
            TOLERANCES[variant.arithmetic],
        )
        executor.allocate_cache(1)
        for name, seed in zip(names, seeds, strict=True):
            random, module = torch.Generator().manual_seed(seed), RandomModule(seed)
            x = torch.randn(ROWS, WIDTH, generator=random)
            positions = torch.randint(100_000, (ROWS, 1), generator=random).float()
            expected = module(x, positions).numpy()
            (result,) = executor.run(name, {"x": x.numpy(), "positions": positions.numpy()})
            decided = (module.margins > MARGIN).numpy()
            assert decided.sum() >= 30
            np.testing.assert_allclose(
                result[decided], expected[decided], tolerance, tolerance, err_msg=name
            )
        executor.close()
