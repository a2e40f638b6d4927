"""C generated from the graph, over the kernels in native/."""

from aotpack.runtime.targets import Target

TARGET = Target(
    name="cpu",
    summary="native code for AVX-512 VNNI, AVX2 and any other CPU",
    weight_formats=("f32", "bf16", "int8"),
    compiler="aotpack.targets.cpu.build.compiler:CpuCompiler",
    executor="aotpack.targets.cpu.run.executor:CpuExecutor",
    build_needs=("ziglang",),
    protocol=1,
)
