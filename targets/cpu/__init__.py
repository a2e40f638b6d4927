"""C generated from the graph, over the kernels in native/."""

from aotpack.runtime.targets import Target

TARGET = Target(
    protocol=1,
    name="cpu",
    summary="native code for AVX-512 VNNI, AVX2 and any other CPU",
    weight_formats=("f32", "bf16", "int8"),
    lowerings="aotpack.targets.cpu.build.lowerings:LOWERINGS",
    compiler="aotpack.targets.cpu.build.compiler:CpuCompiler",
    executor="aotpack.targets.cpu.run.executor:CpuExecutor",
    build_needs=("ziglang",),
    hardware="AVX2 and portable have run on hardware; AVX-512 has run with emulated instructions",
)
