"""What the C library promises its host: clear errors, and no trace of itself."""

import ctypes
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xxhash

from aotpack.targets.cpu.run.sections import pack_sections
from support.c_library import LibraryError, Model, Options, run_tool, unpack


@pytest.fixture
def folder(tiny_package, unpacked):
    return unpacked(tiny_package)


@pytest.fixture
def copy(tiny_package, tmp_path):
    return unpack(tiny_package, tmp_path / "copy")


def read_files(folder):
    return [folder / "model.bin", *folder.glob("cpu/*.bin"), *folder.glob("cpu/*/*.so")]


def test_each_missing_short_or_altered_file_is_named(copy):
    files = read_files(copy)
    assert len(files) >= 4
    for file in files:
        whole = file.read_bytes()
        file.unlink()
        with pytest.raises(LibraryError, match=f"UNREADABLE: cannot read {file}: No such file"):
            Model(copy)
        file.write_bytes(whole[:-8])
        with pytest.raises(LibraryError, match=f"DAMAGED: {file} is damaged"):
            Model(copy)
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(LibraryError, match=f"DAMAGED: {file} .* checksum is wrong"):
            Model(copy, verify_checksums=True)
        file.write_bytes(whole)
    with Model(copy, verify_checksums=True) as model:
        assert model.generate("a", max_tokens=1).token_ids


def test_a_package_is_told_from_its_folder(tiny_package, folder):
    message = r"UNREADABLE: .* is not a folder. Give the one that `aotpack unpack`"
    with pytest.raises(LibraryError, match=message):
        Model(tiny_package, folder / "libaotpack.so")


def test_the_checksum_is_xxh64_at_every_length(copy):
    head = pack_sections({})[:16]
    for length in range(70):
        body = bytes(range(150, 150 + length))
        (copy / "model.bin").write_bytes(head + xxhash.xxh64_digest(body)[::-1] + body)
        with pytest.raises(LibraryError, match="the model's sizes"):  # the check after that one
            Model(copy)


def test_a_later_version_is_refused_with_both(copy):
    with (copy / "model.bin").open("r+b") as file:
        file.seek(8)
        file.write(struct.pack("<I", 7))
    with pytest.raises(LibraryError, match=r"UNSUPPORTED: .* version 7, .* reads version 1"):
        Model(copy)


@pytest.mark.parametrize("kept", [1, 0], ids=["other weights", "emptied"])
def test_overwritten_weights_fail_the_call_and_touched_ones_do_not(copy, kept):
    weights = copy / "cpu/weights.bin"
    with Model(copy) as model:
        expected = model.generate("a", max_tokens=4).token_ids
        weights.touch()
        assert model.generate("a", max_tokens=4).token_ids == expected
        weights.write_bytes(bytes(kept * weights.stat().st_size))
        with pytest.raises(LibraryError, match=r"DAMAGED: .* overwritten"):
            model.generate("a", max_tokens=4)


def test_weights_that_give_nan_fail_the_call(copy):
    weights = copy / "cpu/weights.bin"
    weights.write_bytes(b"\xff" * weights.stat().st_size)
    with Model(copy) as model, pytest.raises(LibraryError, match=r"FAILED: .* not finite"):
        model.generate("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "options.size is 0"),
        ({"threads": 5000}, "threads must be at most"),
        ({"max_model_len": 513}, "the model's own is 512"),
        ({"variant": b"abacus"}, "no variant abacus, only .+, (portable|neon)"),
    ],
)
def test_a_bad_option_is_named(folder, options, message):
    with pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: .*{message}"):
        Model(folder, **options)


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ("", {}, "the prompt is empty"),
        (None, {}, "either text or token_ids"),
        ([1, 475], {}, "holds 475"),
        ([-1], {}, "holds -1"),
        *(
            (b"ab" + bad, {}, "not UTF-8 at byte 2")
            for bad in (b"\xc3", b"\xc0\x80", b"\xed\xa0\x80")
        ),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
    ],
)
def test_a_bad_request_is_named_and_does_no_harm(folder, prompt, sampling, message):
    with Model(folder) as model:
        with pytest.raises(LibraryError, match=f"INVALID_ARGUMENT: .*{message}"):
            model.generate(prompt, **sampling)
        assert model.generate("a", max_tokens=1).token_ids


def test_a_struct_from_a_later_header_serves_unless_it_uses_a_new_field(folder):
    size, handle = ctypes.sizeof(Options) + 8, ctypes.c_void_p()
    later = struct.pack("<I", size).ljust(size, b"\0")
    with Model(folder) as model:
        model.call("open", bytes(folder), later, ctypes.byref(handle))
        model.library.aotpack_close(handle)
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: .* too old"):
            model.call("open", bytes(folder), later[:-1] + b"\1", ctypes.byref(handle))
        with pytest.raises(LibraryError, match=r"UNSUPPORTED: prompt .* too old"):
            model.tokenize("a", reserved=1)
    assert not handle


def test_a_handle_takes_one_call_at_a_time(folder):
    errors = []

    def reset_meanwhile(answer):
        with pytest.raises(LibraryError) as caught:
            model.reset()
        errors.append(str(caught.value).partition(":")[0])

    with Model(folder) as model:
        model.generate("a", reset_meanwhile, max_tokens=1)
    assert errors == ["BUSY"]


def test_one_library_runs_several_models_at_once(folder, package, unpacked):
    def answer(model_folder):
        with Model(model_folder, folder / "libaotpack.so", threads=2) as model:
            return model.generate([5, 6, 7], max_tokens=100, ignore_eos=True).token_ids

    folders = [folder, unpacked(package("phi3"))]
    alone = list(map(answer, folders))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, folders * 4)) == alone * 4


def test_a_model_may_take_the_place_of_one_that_is_open(copy, folder, package, unpacked):
    def answer(model):
        return model.generate([5, 6, 7], max_tokens=8, ignore_eos=True).token_ids

    library, other = folder / "libaotpack.so", package("phi3")
    with Model(copy, library) as old, Model(unpacked(other), library) as elsewhere:
        before = answer(old)
        copy.rename(copy.with_name("old"))
        with Model(unpack(other, copy), library) as new:
            assert (answer(new), answer(old)) == (answer(elsewhere), before)


@pytest.mark.parametrize("offset", ["", "a", "aa"])
def test_a_long_path_leaves_the_reason_and_whole_characters(folder, offset):
    missing = Path("/", offset, *["模型" * 20] * 8, offset)
    with pytest.raises(LibraryError, match=r"cannot read /.*\.\.\..*: No such file or directory$"):
        Model(missing, folder / "libaotpack.so")


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("3:memory:/\n2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_the_default_threads_keep_to_a_quota(sanitized, tmp_path, membership, files, threads):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    program = sanitized("count_cores", "-Wl,--wrap=sched_getaffinity")
    assert int(run_tool(program, tmp_path)) == threads


def test_closing_leaves_no_thread_descriptor_or_mapping(copy):
    def held():
        mapped = f"{copy}/cpu" in Path("/proc/self/maps").read_text()
        threads, descriptors = (set(Path("/proc/self", name).iterdir()) for name in ("task", "fd"))
        return threads, len(descriptors), mapped

    threads, descriptors, _ = held()
    with Model(copy, threads=4) as model:
        model.generate("a", max_tokens=2)
        started = held()[0] - threads
        assert (len(started), held()[2]) == (3, True)
    assert held()[1:] == (descriptors, False)
    # The kernel lists a thread for a moment after it has been joined.
    assert any(not held()[0] & started for _ in range(1000))


def test_it_needs_only_libc_and_can_neither_print_nor_exit(folder):
    library = folder / "libaotpack.so"
    for file in (library, *folder.glob("cpu/*/*.so")):
        needed = re.findall(r"NEEDED.*\[(\w+)", run_tool("readelf", "-d", file).decode())
        assert {"libc"} <= set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld"}
        imported = run_tool("nm", "-Duj", file).decode()
        assert not re.search(r"^v?[fd]?printf|put[sc]|write|exit|abort|perror", imported, re.M)
    declared = re.findall(r"AOTPACK_API .*\b(aotpack_\w+)\(", (folder / "aotpack.h").read_text())
    assert run_tool("nm", "-Dj", "--defined-only", library).decode().split() == sorted(declared)


def test_it_has_no_variable_outside_a_handle(sanitized):
    objects = sanitized("tokenize").parent.glob("*.o")
    table = run_tool("objdump", "-t", *objects).decode()
    places = dict(re.findall(r" O (\S+)\s+\w+ (?!__odr_asan)(\S+)$", table, re.M))
    assert places
    assert all(place.startswith((".rodata", ".data.rel.ro")) for place in places), places
