"""`aotpack unpack`."""

import io
import json
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from aotpack.builder.package_writer import writing
from aotpack.cli.main import main
from aotpack.runtime.package import Package
from aotpack.runtime.package.manifest import FORMAT_VERSION, Manifest

MEMBERS = {"a.json": b"{}", "deep/er/empty": b"", "deep/code.so": b"precious bytes"}


def write_package(path, members):
    with writing(path) as writer:
        for name, content in members.items():
            writer.add(name, content)
        known = {"format_version": FORMAT_VERSION, "target": "absent", "members": writer.members}
        writer.add_manifest(dict.fromkeys(Manifest.__required_keys__) | known)
    return path


def unpack(*arguments):
    return CliRunner().invoke(main, ["unpack", *map(str, arguments)])


def tree(folder):
    paths = folder.rglob("*")
    return {p.relative_to(folder).as_posix(): p.is_file() and p.read_bytes() for p in paths}


@pytest.mark.parametrize("exists", [False, True])
def test_writes_every_member_and_the_manifest_with_no_target_installed(tmp_path, exists):
    path, folder = write_package(tmp_path / "m.pkg", MEMBERS), tmp_path / "new" / "out"
    if exists:
        folder.mkdir(parents=True)
    result = unpack(path, folder)
    assert (result.exit_code, result.stdout) == (0, f"{folder}\n")
    written = tree(folder)
    with zipfile.ZipFile(path) as archive:
        assert json.loads(written.pop("manifest.json")) == json.loads(archive.read("manifest.json"))
    assert written == MEMBERS | {"deep": False, "deep/er": False}
    assert not (folder / "deep/code.so").stat().st_mode & 0o111


@pytest.mark.parametrize("occupant", ["file", "link", "the folder is a file", "dangling link"])
def test_leaves_what_is_there_alone(tmp_path, occupant):
    path, folder = write_package(tmp_path / "m.pkg", MEMBERS), tmp_path / "out"
    (tmp_path / "elsewhere").mkdir()
    if occupant == "the folder is a file":
        folder.write_text("mine")
    elif occupant == "dangling link":
        folder.symlink_to(tmp_path / "nowhere")
    else:
        folder.mkdir()
        if occupant == "file":
            (folder / "a.json").write_text("mine")
        else:
            (folder / "deep").symlink_to(tmp_path / "elsewhere")
    before = tree(tmp_path)
    result = unpack(path, folder)
    assert result.exit_code == 1
    assert f"{folder}: it is not an empty folder" in result.stderr
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["../out2", "a/../../out2", "{tmp}/out2", "..\\out2", "C:out2", "a//b", "./a", "a\x1b"]
)
def test_refuses_a_name_that_could_leave_the_folder(tmp_path, name):
    path = write_package(tmp_path / "m.pkg", MEMBERS | {name.format(tmp=tmp_path): b"x"})
    result = unpack(path, tmp_path / "out")
    assert result.exit_code == 1
    assert "is not a safe name" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_failure_halfway_leaves_nothing(tmp_path):
    path = write_package(tmp_path / "m.pkg", MEMBERS | {"a.json/under a file": b"x"})
    result = unpack(path, tmp_path / "new" / "out")
    assert result.exit_code == 1
    assert "cannot unpack into" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_refuses_a_damaged_package(tmp_path):
    path = write_package(tmp_path / "m.pkg", MEMBERS)
    path.write_bytes(path.read_bytes().replace(b"precious", b"spurious"))
    result = unpack(path, tmp_path / "out")
    assert result.exit_code == 1
    assert "the checksum of deep/code.so is wrong" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_platform_that_the_package_lacks_is_refused(tiny_package, tmp_path):
    result = unpack(tiny_package, tmp_path / "out", "--platform", "abacus")
    assert result.exit_code == 1
    assert "was not built for abacus. Give --platform one of: " in result.stderr
    result = unpack(write_package(tmp_path / "m.pkg", MEMBERS), tmp_path / "out", "--platform", "a")
    assert "--platform is not an option for a package of the absent target" in result.stderr
    assert not (tmp_path / "out").exists()


def with_sources(source, destination, archive):
    package = Package.open(source)
    with writing(destination) as writer:
        for name in package.manifest["members"]:
            writer.add(name, archive if name == "cpu/sources.zip" else [package.view(name)])
        writer.add_manifest(package.manifest | {"members": writer.members})
    return destination


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, "int x;")
    return buffer.getvalue()


def test_sources_hold_what_cmake_names_and_no_compiled_code(tiny_package, tmp_path):
    assert unpack(tiny_package, tmp_path, "--sources").exit_code == 0
    files = tree(tmp_path)
    named = files["generated/targets.cmake"].decode().replace(")", " ").split()
    assert {x for x in named if x.endswith(".c")} == {x for x in files if x.endswith(".c")}
    assert {"CMakeLists.txt", "aotpack.h", "generated/program.c"} <= files.keys()
    assert files["model.data"].endswith(Package.open(tiny_package).view("cpu/weights.bin"))
    assert not [name for name in files if name.endswith((".so", ".zip"))]


def test_sources_are_refused_with_the_reason(tiny_package, tmp_path):
    released = Path(__file__).parents[1] / "fixtures" / "format-1.pkg"
    for path, flags, reason in [
        (released, (), "holds no sources, since an older aotpack built it. Build it again."),
        (tiny_package, ("--platform", "linux-x86_64"), "takes no --platform"),
        (write_package(tmp_path / "a.pkg", MEMBERS), (), "not an option for a package of the"),
        (with_sources(tiny_package, tmp_path / "b.pkg", b"junk"), (), "cannot read the sources"),
        (with_sources(tiny_package, tmp_path / "c.pkg", zipped("../x.c")), (), "not a safe name"),
    ]:
        result = unpack(path, tmp_path / "out", "--sources", *flags)
        assert result.exit_code and reason in result.stderr
        assert not (tmp_path / "out").exists()
