"""The cpu target's `Compiler`."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aotpack.builder.compiler import Arithmetic, Lowering, Variant
from aotpack.builder.graph import Graph
from aotpack.builder.package_writer import PackageWriter
from aotpack.builder.progress import Progress
from aotpack.runtime.errors import OptionError
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build.attention import BLOCK_SIZE
from aotpack.targets.cpu.build.codegen import generate
from aotpack.targets.cpu.build.library import add_c_library
from aotpack.targets.cpu.build.lowerings import LOWERINGS
from aotpack.targets.cpu.build.sources import add_sources
from aotpack.targets.cpu.build.tables.members import add_tables
from aotpack.targets.cpu.build.toolchain import (
    PLATFORMS,
    InstructionSet,
    compile_library,
    compiler_flags,
)
from aotpack.targets.cpu.run.executor import OP_LABELS, WEIGHTS
from aotpack.targets.cpu.run.libraries import TWIN, Library, host_platform, missing_features
from aotpack.targets.cpu.run.native import ABI_VERSION


class CpuCompiler:
    def __init__(
        self, weights: str, options: Mapping[str, Any], lowerings: Mapping[str, Lowering]
    ) -> None:
        self._lowerings = lowerings
        self._weights = weights
        self._platforms = _platforms(str(options["platform"]))
        self._cache_bits = _cache_bits(options["kv_cache_dtype"], weights)
        # A plugin's lowering gets the plain form.
        self.rotated_for = {op for op, lower in LOWERINGS.items() if lowerings.get(op) is lower}

    def check(self, graphs: Mapping[str, Graph]) -> None:
        generate(graphs, self._lowerings, self._cache_bits)

    def takes_cache_groups(self, decoder: Graph) -> bool:
        return True

    def cache_bytes_per_token(self, graphs: Mapping[str, Graph]) -> int:
        return generate(graphs, self._lowerings, self._cache_bits).block_bytes // BLOCK_SIZE

    def compile(
        self, graphs: Mapping[str, Graph], package: PackageWriter, progress: Progress
    ) -> dict[str, Any]:
        generated = generate(graphs, self._lowerings, self._cache_bits)
        builds = [(p, isa) for p in self._platforms for isa in PLATFORMS[p].instruction_sets]
        settings = {
            "abi_version": ABI_VERSION,
            "programs": list(graphs),
            "block_size": BLOCK_SIZE,
            "block_bytes": generated.block_bytes,
            "state_bytes": generated.state_bytes,
            "libraries": [_library(*build) for build in builds],
        }
        if (host := host_platform()) in PLATFORMS and host not in self._platforms:
            builds.append((host, PLATFORMS[host].instruction_sets[-1]))
            settings["twin"] = _library(*builds[-1]) | {"variant": TWIN}

        with ThreadPoolExecutor(os.cpu_count()) as compilers:
            flags = (compiler_flags(PLATFORMS[p], isa, self._cache_bits) for p, isa in builds)
            compiling = [compilers.submit(compile_library, generated.source, f) for f in flags]
            progress.stage(f"Packing {self._weights} weights", total=generated.weights.size)
            package.add(WEIGHTS, generated.weights.chunks(progress))
            package.add_json("cpu/weights.json", list(generated.weights.layouts.values()))
            package.add_json(OP_LABELS, generated.labels)
            add_sources(package, generated.source, self._cache_bits)
            progress.stage("Compiling", total=len(compiling))
            for build, library in zip(builds, compiling, strict=True):
                package.add(_library(*build)["member"], library.result())
                progress.advance()
        return settings

    def finish(self, package: Package, writer: PackageWriter) -> None:
        add_tables(package, writer)
        add_c_library(writer, self._platforms)

    def variants(self, package: Package) -> list[Variant]:
        """This host's come first. Another platform's has this host's fastest for its proxy."""
        settings, missing = package.manifest["target_settings"], missing_features(package)

        def variant(name: str, device: str | None, by_proxy: bool = False) -> Variant:
            return Variant(
                name=name,
                arithmetic=self._arithmetic(),
                device=device,
                by_proxy=by_proxy,
                runs_on=device and f"the host's CPU ({device})",
            )

        own = [variant(name, None if lacking else name) for name, lacking in missing.items()]
        has_twin = "twin" in settings and settings["twin"]["platform"] == host_platform()
        proxy = next((each.device for each in own if each.device), TWIN if has_twin else None)
        others = (x["variant"] for x in settings["libraries"] if x["variant"] not in missing)
        return own + [variant(name, proxy, by_proxy=True) for name in others]

    def _arithmetic(self) -> Arithmetic:
        if self._weights in ("int8", "int4") or self._cache_bits == 8:
            return "int8"
        return "float32" if self._weights == "f32" else "float16"


def _platforms(option: str) -> list[str]:
    names = [host_platform() if name == "host" else name for name in option.split(",")]
    if unknown := [name for name in names if name not in PLATFORMS]:
        raise OptionError(f"--platform {unknown[0]} is not among: {', '.join(PLATFORMS)}")
    return [name for name in PLATFORMS if name in names]


def _cache_bits(option: str, weights: str) -> int:
    if option not in ("auto", "int8"):
        raise OptionError(f"--kv-cache-dtype {option} is not among: auto, int8")
    if option == "int8" and weights == "f32":
        raise OptionError("--kv-cache-dtype int8 does not go with --weights f32, the exact mode")
    return 8 if option == "int8" else 32 if weights == "f32" else 16


def _library(platform: str, isa: InstructionSet) -> Library:
    member = f"cpu/{platform}/{isa.name}{PLATFORMS[platform].library_suffix}"
    return Library(platform=platform, variant=isa.name, member=member, features=list(isa.features))
