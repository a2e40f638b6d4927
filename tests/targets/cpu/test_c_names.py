"""Finding the symbols that a C file defines."""

import re

import pytest

from aotpack.targets.cpu.build.c_names import external_names
from aotpack.targets.cpu.build.toolchain import NATIVE, kernel_sources


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("int f(int x) { int local; return x; }\nchar *g(void) {}", {"f", "g"}),
        ("const size_t A = sizeof(int), B[] = {1, 2}, *C;", {"A", "B", "C"}),
        ("KERNELS(A)\nKERNELS(B)\n\nconst Format F = {a};", {"F"}),
        ("struct Pool { int x; } pool; enum { ONE };", {"pool"}),
        ("__attribute__((noinline)) void f(void (*g)(int)) {}", {"f"}),
        ("int f(int); extern int a; typedef int B; static int c; INLINE int d(void) {}", set()),
        ('// int a;\n/* int b; */\n#define C \\\n int c;\nchar *d = "}; int e;";', {"d"}),
    ],
)
def test_only_definitions_that_a_linker_sees_count(source, names):
    assert external_names(source) == names


def test_each_variable_that_the_kernels_share_is_found():
    """In a static library, all variants would take the first one's copy of one that is missed."""
    found = {name for path in kernel_sources() for name in external_names(path.read_text())}
    headers = "".join(path.read_text() for path in NATIVE.rglob("*.h"))
    lists = re.findall(r"^extern (?:const )?\w+ ([^;]+);", headers, re.M)
    declared = set(re.findall(r"\w+", " ".join(lists)))
    assert declared - found == {"PROGRAMS", "PROGRAM_COUNT", "WEIGHTS_BYTES"}  # a model's own
