import random
import struct
import zipfile
from pathlib import Path

import pytest

from aotpack.runtime import LLM, PackageError
from aotpack.runtime.package import Package
from support.packages import altered


def test_it_is_a_plain_zip_file_with_aligned_members_and_no_local_paths(tiny_package, store):
    whole = tiny_package.read_bytes()
    with zipfile.ZipFile(tiny_package) as archive:
        assert archive.testzip() is None
        assert {entry.compress_type for entry in archive.infolist()} == {zipfile.ZIP_STORED}
        # Offsets in the file, since a mapping's address is only a multiple of this host's page.
        for entry in archive.infolist():
            name_and_extra = struct.unpack_from("<HH", whole, entry.header_offset + 26)
            assert (entry.header_offset + 30 + sum(name_and_extra)) % 16384 == 0, entry.filename
    for path in (store, Path(__file__).parents[3]):
        assert bytes(path) not in whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: b"", "not an aotpack package"),
        (lambda whole: b"GGUF" + bytes(100), "not an aotpack package"),
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (lambda whole: whole[:-1], "truncated"),
    ],
)
def test_a_file_that_is_not_a_whole_package_is_named(content, message, tiny_package, tmp_path):
    (tmp_path / "bad.pkg").write_bytes(content(tiny_package.read_bytes()))
    with pytest.raises(PackageError, match=rf"bad\.pkg.*{message}"):
        LLM(tmp_path / "bad.pkg")


def test_one_wrong_bit_in_any_member_is_found(tiny_package, tmp_path):
    whole = tiny_package.read_bytes()
    with zipfile.ZipFile(tiny_package) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, content in members.items():
        damaged = bytearray(whole)
        damaged[whole.index(content) + len(content) // 2] ^= 1
        (tmp_path / "bad.pkg").write_bytes(damaged)
        with pytest.raises(PackageError, match="damaged") as raised:
            LLM(tmp_path / "bad.pkg")
        assert name in str(raised.value)


def test_damage_to_the_zip_directory_is_found_or_harmless(tiny_package, tmp_path):
    whole, rng, found = tiny_package.read_bytes(), random.Random(0), 0
    for index in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(whole.index(b"PK\x01\x02"), len(whole))] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{index}.pkg").write_bytes(damaged)
        try:
            Package.open(path).check_members()
        except PackageError:
            found += 1
        path.unlink()
    assert found > 50


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(format_version=99),
        lambda manifest: manifest["target_settings"].update(abi_version=99),
    ],
)
def test_a_newer_package_gives_both_versions_and_what_to_do(change, tiny_package, tmp_path):
    with pytest.raises(PackageError, match=r"version 99.*version \d\. Upgrade"):
        LLM(altered(tiny_package, tmp_path / "new.pkg", change))
