"""The cpu target's `Compiler`."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aotpack.builder.compiler import Arithmetic, Lowering, Variant
from aotpack.builder.errors import BuildError
from aotpack.builder.graph import Graph
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.progress import Progress
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.codegen import generate
from aotpack.targets.cpu.build.lowerings import BLOCK_SIZE
from aotpack.targets.cpu.build.toolchain import PLATFORMS, compile_library, compiler_flags
from aotpack.targets.cpu.run.executor import WEIGHTS
from aotpack.targets.cpu.run.libraries import Library, host_platform, missing_features
from aotpack.targets.cpu.run.native import ABI_VERSION


class CpuCompiler:
    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        self._lowerings = lowerings
        self._weights = weights
        self._cache_type, self._cache_element_bytes = ("F32", 4) if weights == "f32" else ("F16", 2)
        self._platform = host_platform()
        if self._platform not in PLATFORMS:
            raise BuildError(
                f"the cpu target builds on {', '.join(PLATFORMS)}, not {self._platform}"
            )

    def check(self, graphs: Mapping[str, Graph]) -> None:
        generate(graphs, self._lowerings, self._cache_element_bytes)

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        generated = generate(graphs, self._lowerings, self._cache_element_bytes)
        platform = PLATFORMS[self._platform]
        libraries = []
        with ThreadPoolExecutor() as compilers:
            compiling = {
                isa: compilers.submit(
                    compile_library,
                    generated.source,
                    compiler_flags(platform, isa, self._cache_type),
                )
                for isa in platform.instruction_sets
            }
            progress.stage(f"Packing {self._weights} weights", total=generated.weights.size)
            package.add(WEIGHTS, generated.weights.chunks(progress))
            package.add_json("cpu/weights.json", generated.weights.index)
            progress.stage("Compiling", total=len(compiling))
            for isa, library in compiling.items():
                member = f"cpu/{self._platform}/{isa.name}.so"
                package.add(member, library.result())
                libraries.append(
                    Library(
                        platform=self._platform,
                        variant=isa.name,
                        member=member,
                        features=list(isa.features),
                    )
                )
                progress.advance()
        return {
            "abi_version": ABI_VERSION,
            "programs": list(graphs),
            "block_size": BLOCK_SIZE,
            "block_bytes": generated.block_bytes,
            "libraries": libraries,
        }

    def variants(self, package: Package) -> list[Variant]:
        missing = missing_features(package)
        return [
            Variant(
                name=library["variant"],
                arithmetic=self._arithmetic(library),
                device=library["variant"] if missing.get(library["variant"]) == [] else None,
            )
            for library in package.manifest["target_settings"]["libraries"]
        ]

    def _arithmetic(self, library: Library) -> Arithmetic:
        if self._weights == "f32":
            return "float32"
        instruction_sets = PLATFORMS[library["platform"]].instruction_sets
        isa = next(isa for isa in instruction_sets if isa.name == library["variant"])
        return "int8" if self._weights == "int8" and isa.byte_activations else "float16"
