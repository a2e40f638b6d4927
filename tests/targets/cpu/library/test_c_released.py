"""Programs and folders from the first release, with today's library, and the reverse."""

import json
import shutil
from pathlib import Path

import pytest

from aotpack.targets.cpu.run.libraries import host_platform
from support.c_examples import example_for
from support.c_library import LibraryError, Model, unpack

FIXTURES = Path(__file__).parents[3] / "fixtures"

pytestmark = pytest.mark.skipif(host_platform() != "linux-x86_64", reason="they hold x86 code")


@pytest.mark.parametrize("name", ["format-1", "format-1-cpu-recurrent"])
def test_a_released_program_and_folder_take_the_new_library(name, tiny_package, unpacked, tmp_path):
    folder, library = unpack(FIXTURES / f"{name}.pkg", tmp_path), unpacked(tiny_package)
    generate = example_for("linux-x86_64", folder)  # with the release's header and library
    answer = generate(folder, "What is it?", "12")
    assert answer.strip()
    # The rest of the folder is the package's own members. This is what the release wrote.
    shutil.copy(FIXTURES / f"{name}.model.bin", folder / "model.bin")
    assert generate(folder, "What is it?", "12") == answer
    shutil.copy(library / "libaotpack.so", folder)
    assert generate(folder, "What is it?", "12") == answer


def test_the_new_library_gives_a_released_packages_recorded_tokens(
    tiny_package, unpacked, tmp_path
):
    path = FIXTURES / "format-1-cpu-recurrent.pkg"
    expected = json.loads(path.with_suffix(".json").read_text())
    with Model(unpack(path, tmp_path), unpacked(tiny_package) / "libaotpack.so") as model:
        answer = model.generate(expected["prompt_token_ids"], max_tokens=4)
        assert answer.token_ids == expected["token_ids"]
        assert (model.info.takes_text, model.info.takes_messages) == (1, 0)


def test_the_released_library_takes_a_new_folders_token_ids_and_refuses_its_text(
    tiny_package, unpacked, tmp_path
):
    released = unpack(FIXTURES / "format-1.pkg", tmp_path) / "libaotpack.so"
    folder = unpacked(tiny_package)
    with Model(folder) as new, Model(folder, released) as old:
        ids = new.tokenize("What is it?")
        before, now = (model.generate(ids, max_tokens=8) for model in (old, new))
        assert before.token_ids == now.token_ids
        assert (old.info.takes_text, before.text) == (0, "")
        with pytest.raises(LibraryError, match="UNSUPPORTED"):
            old.generate("What is it?")
