"""Counts the tasks that each op of a 2B model gives its threads."""

import json
from contextlib import closing

import pytest
from PIL import Image

from aotpack.builder import build
from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.package import Package
from aotpack.targets.cpu.build import toolchain
from aotpack.targets.cpu.run.executor import OP_LABELS
from support import full_size
from support.instruction_sets import is_x86, with_variants

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_x86(), reason="it builds for AVX2")]

THREADS = 64
# The pool prints each count, and the end of an op prints the op's number.
PRINTS = {
    "pool.c": ("  if (count <= 1 ||", '  dprintf(1, "%zu ", count);\n'),
    "session.c": ("  if (!frame->op_nanoseconds)", '  dprintf(1, "%zu\\n", op);\n'),
}


@pytest.fixture(scope="module")
def counting_package(tmp_path_factory):
    """Qwen3-VL-2B's widths, with one layer in the decoder and one in the tower."""
    folder = tmp_path_factory.mktemp("counting")
    sources = {source.name: source for source in toolchain.kernel_sources()}
    for name, (before, printing) in PRINTS.items():
        first, second = sources[name].read_text().split(before)
        sources[name] = folder / name
        sources[name].write_text(f"#include <stdio.h>\n{first}{printing}{before}{second}")
    with pytest.MonkeyPatch.context() as patch, with_variants("avx2"):
        patch.setattr(toolchain, "kernel_sources", sources.values)
        full_size.keep_one_layer(patch)
        model = full_size.write_qwen3_vl_2b(folder / "model")
        return build(model, output=folder / "counting.pkg", verify=False)


def calls(package, printed, program):
    """For each call of the program: each op's label, and the counts of its passes."""
    labels = json.loads(bytes(Package.open(package).view(OP_LABELS)))[program]
    found = []
    for line in printed.split("\n")[:-1]:
        *counts, op = map(int, line.split())
        found += [[]] if op == 0 else []
        found[-1].append(counts)
    return [list(zip(labels, call, strict=True)) for call in found if len(call) == len(labels)]


def test_every_op_has_work_for_64_threads(counting_package, capfd):
    def steps(program, run):
        capfd.readouterr()
        run()
        return calls(counting_package, capfd.readouterr().out, program)

    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    picture = [{"type": "image", "image": Image.new("RGB", (1024, 768))}]
    with closing(LLM(counting_package, threads=THREADS, max_model_len=8192)) as llm:
        (tower,) = steps("vision", lambda: llm.chat([{"role": "user", "content": picture}], params))
        prefill, *_, alone = steps("decoder", lambda: llm.generate([[7] * 4000], params))
        *_, batch = steps("decoder", lambda: llm.generate([[n] * 8 for n in range(16)], params))
    # A chunk of a prompt that yields no token leaves its last layer no rows, and so no tasks.
    for label, counts in tower + prefill:
        assert all(count >= THREADS for count in counts if count), label
    # In decode the other ops have a few rows of work, which one thread does sooner.
    for step in (alone, batch):
        heavy = [max(n) for label, n in step if label.startswith(("linear", "paged_attention"))]
        assert len(heavy) == 6 and min(heavy) >= THREADS, step
