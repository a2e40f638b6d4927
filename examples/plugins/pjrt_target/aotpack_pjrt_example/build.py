"""The build half. The base class writes the weights, and a StableHLO module for each bucket."""

from aotpack.builder.compiler import Variant
from aotpack.runtime.package import Package
from aotpack.targets.tpu.build.stablehlo import StableHloCompiler
from aotpack_pjrt_example import PLATFORM
from aotpack_pjrt_example.run import ExampleExecutor


class ExampleCompiler(StableHloCompiler):
    def variants(self, package: Package) -> list[Variant]:
        """A host with no such device verifies the same modules on its CPU."""
        device = ExampleExecutor.find_device()
        return [
            Variant(
                name=PLATFORM,
                arithmetic=self.arithmetic,
                device=device or "cpu",
                by_proxy=device is None,
            )
        ]
