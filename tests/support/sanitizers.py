"""How the C library's test programs are built under AddressSanitizer and UBSan, and fuzzed."""

from support.c_library import Status, run_tool

SANITIZER_FLAGS = (
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    *("-g1", "-Wall", "-Wextra", "-Werror"),
)
FUZZER_LINKING = ("-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc",)


def run_fuzzer(program, mode, folder, rounds):
    """The statuses that came back. See fuzzing.h."""
    counts = run_tool(program, mode, folder, str(rounds), env={"ASAN_OPTIONS": "detect_leaks=1"})
    return {status for status, count in zip(Status, counts.split(), strict=True) if int(count)}
