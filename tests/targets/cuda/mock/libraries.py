"""Builds stand-ins for the CUDA libraries that ONNX Runtime's CUDA provider links to."""

import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent
SITE = SOURCES.parents[3] / ".venv-cuda-mock" / "site"
PROVIDER = SITE / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so"
DRIVER = "libcuda.so.1"  # holds the device, so the others link to it
LIBRARIES = {
    DRIVER: ["driver_api", "context", "hardware", "journal", "kernels", "memory", "streams"],
    "libcudart.so.13": ["runtime_api", "nvcc_api"],
    "libcublas.so.13": ["cublas_api"],
    "libcublasLt.so.13": [],
    "libcurand.so.10": [],
}
# These succeed and do nothing. A call of any other function that has no source is a fault.
IDLE = {
    "__cudaRegisterFatBinaryEnd",
    "__cudaRegisterVar",
    "__cudaUnregisterFatBinary",
    "cuTensorMapEncodeTiled",
    "cublasLtCreate",
    "cublasLtDestroy",
    "cublasSetMathMode",
    "cudaEventDestroy",
    "cudaEventQuery",
    "cudaEventRecord",
    "cudaGraphDestroy",
    "cudaGraphExecDestroy",
    "cudaStreamWaitEvent",
}
_FLAGS = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-isystem", SITE / "nvidia/cu13/include"]


def build_libraries(folder):
    imports = _run("nm", "--dynamic", "--undefined-only", "--just-symbols", PROVIDER).split()
    for library, sources in LIBRARIES.items():
        stubs, versions = folder / f"{library}.c", folder / f"{library}.map"
        stubs.write_text(_stubs(_wanted_from(library, imports)))
        versions.write_text(f"{library} {{ global: *; }};")
        _run(
            "gcc",
            *_FLAGS,
            f"-Wl,-soname,{library},--version-script={versions},-Bsymbolic",
            *(SOURCES / f"{name}.c" for name in sources),
            stubs,
            *([] if library == DRIVER else [folder / DRIVER]),
            *("-o", folder / library),
        )
    return folder


def _wanted_from(library, imports):
    """A symbol's version is the name of its library, except that the driver's have none."""
    symbols = (symbol.partition("@") for symbol in imports)
    return [
        name
        for name, _, version in symbols
        if name.lstrip("_").startswith("cu") and (version or DRIVER) == library
    ]


def _stubs(names):
    """Weak, so that a function with a source takes its stub's place."""
    lines = ["void record_fault(const char *format, ...);"]
    for name in names:
        body = "" if name in IDLE else f'record_fault("the mock lacks {name}");'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ {body} return 0; }}")
    return "\n".join(lines)


def _run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
