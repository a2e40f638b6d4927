"""C generated from the graph, over the kernels in native/."""

from aotpack.runtime.targets import Target, TargetOption

TARGET = Target(
    protocol=1,
    name="cpu",
    summary="native code for x86-64 and 64-bit Arm",
    weight_formats=("f32", "bf16", "int8", "int4"),
    lowerings="aotpack.targets.cpu.build.lowerings:LOWERINGS",
    compiler="aotpack.targets.cpu.build.compiler:CpuCompiler",
    executor="aotpack.targets.cpu.run.executor:CpuExecutor",
    describer="aotpack.targets.cpu.run.describe:describe",
    unpacker="aotpack.targets.cpu.run.unpack:unpacked_files",
    source_unpacker="aotpack.targets.cpu.run.sources:source_files",
    build_needs=("ziglang",),
    requirement="aotpack[build]",
    options=(
        TargetOption(
            name="platform",
            help="linux-x86_64, linux-aarch64, macos-arm64 or windows-x86_64. "
            "Repeat it for several.",
            default="host",
            repeatable=True,
        ),
        TargetOption(
            name="kv_cache_dtype", help="auto, or int8 for half of the memory.", default="auto"
        ),
    ),
    hardware="x86-64 Linux has run on hardware (AMX in emulation), Arm Linux under qemu, "
    "Windows under Wine, and macOS never",
)
