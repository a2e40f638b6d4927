"""Packages by URL, by digest and by signature, against servers of our own on loopback."""

import asyncio
import base64
import hashlib
import itertools
import json
import logging
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from model_signing import signing

from aotpack.cli.download_display import download_status
from aotpack.cli.main import main
from aotpack.runtime import LLM, AsyncLLM, OptionError, PackageError
from aotpack.runtime.package import Package
from support.package_host import CHUNK, hosting, write_certificate, write_key_pair
from support.server import COMMAND, serving, wait_until

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.pkg"
CONTENT = FIXTURE.read_bytes()
DIGEST = hashlib.sha256(CONTENT).hexdigest()
OTHER_DIGEST = "0" * 64
ON_THE_HUB = "/us/models/resolve/main/m.pkg"


def aotpack(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def failure(*arguments):
    """The one message of a command that fails."""
    result = aotpack(*arguments)
    (message,) = (x for x in result.stderr.splitlines() if not x.startswith("Downloading: "))
    assert (result.exit_code, result.stdout) == (1, "")
    return message


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "aotpack"


@pytest.fixture
def host(own_hub):
    own_hub.files = {"/m.pkg": CONTENT, ON_THE_HUB: CONTENT}
    return own_hub


@pytest.fixture
def signed(tmp_path):
    """The author's file, with its signature beside it."""
    (path := tmp_path / "author.pkg").write_bytes(CONTENT)
    write_key_pair(private := tmp_path / "key", public := tmp_path / "key.pub")
    signer = signing.Config().use_elliptic_key_signer(private_key=private)
    signer.sign(path, signature := tmp_path / "author.pkg.sig")
    return SimpleNamespace(path=path, signature=signature, key=public, signer=signer)


def test_a_package_is_downloaded_once_whatever_its_url(host, cache, tiny_package):
    host.files["/tiny.pkg"] = content = tiny_package.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    flags = ("Hello", "--temperature=0", "--max-tokens=4", "--json")
    first = aotpack("generate", f"{host.url}/tiny.pkg", *flags, "--sha256", digest.upper())
    again = aotpack("generate", "hf://us/elsewhere/a.pkg", *flags, "--sha256", digest)
    assert first.stdout == again.stdout == aotpack("generate", tiny_package, *flags).stdout != ""
    assert "/s, 0:00:00 left" in first.stderr and "Downloading" not in again.stderr
    assert len(host.requests) == 1
    assert [(x.name, x.read_bytes()) for x in cache.iterdir()] == [(f"{digest}.pkg", content)]


@pytest.mark.parametrize(
    "command", ["run --port=0", "generate a", "chat", "embed a", "bench", "verify", "unpack out"]
)
def test_no_command_takes_a_url_on_trust_or_a_file_of_another_digest(command, host, cache):
    name, *rest = command.split()
    url = f"{host.url}/m.pkg"
    assert "holds native code, so it needs --sha256" in failure(name, url, *rest)
    assert not host.requests
    for file in (url, FIXTURE):
        message = failure(name, file, *rest, "--sha256", OTHER_DIGEST)
        assert f"{file} is not the file" in message and f"{DIGEST}, not {OTHER_DIGEST}" in message
    assert not list(cache.iterdir())


def test_python_and_verify_take_a_url_with_a_digest_or_a_key(host, signed, tiny_package):
    url, digest = f"{host.url}/tiny.pkg", Package.open(tiny_package).sha256
    signed.signer.sign(tiny_package, signed.signature)
    host.files |= {
        "/tiny.pkg": tiny_package.read_bytes(),
        "/tiny.pkg.sig": signed.signature.read_bytes(),
    }
    with LLM(url, sha256=digest) as llm:
        assert llm.tasks == ("generate",)
    asyncio.run(AsyncLLM(url, public_key=signed.key).close())
    assert "recorded logits" in aotpack("verify", url, "--public-key", signed.key).stdout
    with pytest.raises(OptionError, match="holds native code"):
        LLM(url)
    with pytest.raises(PackageError, match="pinned or signed"):
        AsyncLLM(FIXTURE, public_key=signed.key, signature=signed.signature)
    with pytest.raises(OptionError, match="go with a path or a URL"):
        LLM(Package.open(tiny_package), sha256=OTHER_DIGEST)


def test_inspect_needs_no_digest_and_saves_the_next_download(host, tmp_path):
    assert DIGEST in aotpack("inspect", "hf://us/models/m.pkg").stdout
    assert aotpack("unpack", "hf://us/models/m.pkg", tmp_path / "out", "--sha256", DIGEST).stdout
    assert len(host.requests) == 1 and (tmp_path / "out" / "manifest.json").exists()
    assert "is not the file" in failure("inspect", FIXTURE, "--sha256", OTHER_DIGEST)


def test_a_page_that_is_no_package_is_not_kept(host, cache):
    host.files["/m.pkg"] = b"<html>Please log in</html>"
    assert "m.pkg is not an aotpack package" in failure("inspect", f"{host.url}/m.pkg")
    assert not list(cache.iterdir())


def test_the_digest_is_checked_before_parsing_and_on_the_bytes_that_are_used(tmp_path, monkeypatch):
    (path := tmp_path / "m.pkg").write_bytes(CONTENT)
    package = Package.open(path, sha256=DIGEST)
    path.write_bytes(bytes(len(CONTENT)))
    package.check_members()
    monkeypatch.setattr("zipfile.ZipFile", None)
    for content in (CONTENT[:-1], b""):
        path.write_bytes(content)
        with pytest.raises(PackageError, match=hashlib.sha256(content).hexdigest()):
            Package.open(path, sha256=DIGEST)


def test_a_damaged_copy_in_the_cache_is_replaced(host, cache):
    cache.mkdir(parents=True)
    (cache / f"{DIGEST}.pkg").write_bytes(CONTENT[:-1] + b"!")
    Package.open(f"{host.url}/m.pkg", sha256=DIGEST)
    assert (cache / f"{DIGEST}.pkg").read_bytes() == CONTENT


@pytest.mark.parametrize("resumes", [True, False])
def test_a_dropped_download_goes_on_and_the_library_is_quiet(resumes, host, capfd, caplog):
    host.drops, host.resumes = iter([2 * CHUNK + 5, 9 * CHUNK]), resumes
    with caplog.at_level(logging.INFO):
        assert Package.open(f"{host.url}/m.pkg", sha256=DIGEST).size == len(CONTENT)
    ranges = [headers["Range"] for _, headers in host.requests]
    assert ranges == [None, f"bytes={2 * CHUNK}-", f"bytes={9 * CHUNK}-"]
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"drops": itertools.repeat(3 * CHUNK)}, "peer closed connection"),
        ({"drops": itertools.repeat(3 * CHUNK), "resumes": False}, "the server cannot resume"),
        ({"files": {}}, "the server answered 404 Not Found"),
        ({"files": {"/m.pkg": (403, {})}}, "the server answered 403 Forbidden"),
    ],
)
def test_a_broken_download_leaves_nothing_and_shows_no_secret(fault, reason, host, cache, caplog):
    vars(host).update(fault)
    url = host.url.replace("//", "//me:secret@") + "/m.pkg?token=secret"
    message = failure("inspect", url, "--sha256", DIGEST)
    assert f"cannot download {host.url}/m.pkg: " in message and reason in message
    assert "secret" not in message + caplog.text and not list(cache.iterdir())
    path, headers = host.requests[0]
    assert path.endswith("?token=secret")
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:secret').decode()}"


def test_a_certificate_that_is_not_trusted_is_refused(host, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(write_certificate(tmp_path)))
    assert "CERTIFICATE_VERIFY_FAILED" in failure("inspect", f"{host.url}/m.pkg")


def test_a_cache_that_cannot_be_written_is_named(host, cache):
    cache.parent.touch()
    assert f"cannot keep a package in {cache}" in failure("inspect", f"{host.url}/m.pkg")


def test_the_token_goes_to_the_hub_alone_and_nothing_else_is_told(host, certificate):
    with hosting(certificate) as other:
        other.files["/blob"] = CONTENT
        path = "/us/models/resolve/refs%2Fpr%2F1/in/a%20b.pkg"
        host.files[path] = 302, {"Location": f"{other.url}/blob"}
        for url in ("hf://us/models/in/a b.pkg@refs/pr/1", f"{other.url}/blob"):
            assert DIGEST in aotpack("inspect", url).stdout
    ((asked, headers),) = host.requests
    assert (asked, headers["Authorization"]) == (path, "Bearer hf_ours")
    assert headers["User-Agent"] == "aotpack"
    assert [headers["Authorization"] for _, headers in other.requests] == [None, None]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("GatedRepo", "it is gated"),
        ("RepoNotFound", "no such repository"),
        ("RevisionNotFound", "no such revision"),
        ("EntryNotFound", "no such file"),
    ],
)
def test_each_refusal_by_the_hub_has_its_own_message(code, reason, host):
    host.files[ON_THE_HUB] = 404, {"X-Error-Code": code}
    assert reason in failure("inspect", "hf://us/models/m.pkg")


def test_offline_mode_is_obeyed(host, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in failure("inspect", "hf://us/models/m.pkg")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["http://me:secret@127.0.0.1/m.pkg"], "http:// is not supported; give an https://"),
        (["https://me:secret/more@127.0.0.1/m.pkg"], "no valid host and port"),
        (["https:///m.pkg"], "no valid host and port"),
        (["hf://us/models"], "hf://OWNER/REPO/FILE[@REVISION]"),
        (["hf://me:secret@us/models/m.pkg"], "hf://OWNER/REPO/FILE[@REVISION]"),
        ([FIXTURE, "--sha256", DIGEST[1:]], "64 hexadecimal digits"),
        ([FIXTURE, "--sha256", ""], "64 hexadecimal digits"),
        ([FIXTURE, "--signature", "a.sig"], "--signature needs --public-key"),
        ([FIXTURE, "--public-key", ""], "cannot read --public-key"),
        ([FIXTURE, "--public-key", FIXTURE], "is not a PEM public key"),
        ([FIXTURE, "--public-key", "hf://us/models/key.pub"], "must be a local file"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, reason, host):
    message = failure("inspect", *arguments)
    assert reason in message and "secret" not in message and not host.requests


@pytest.mark.parametrize("url", ["hf://us/models/m.pkg@main", "{}/m.pkg?token=a"])
def test_the_authors_signature_checks_on_a_colleagues_copy(url, host, signed, monkeypatch):
    url = url.format(host.url)
    host.files["/m.pkg.sig"] = host.files[f"{ON_THE_HUB}.sig"] = signed.signature.read_bytes()
    assert Package.open(url, public_key=signed.key).sha256 == DIGEST
    assert len(host.requests) == 2

    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(socket, "getaddrinfo", None)
    assert Package.open(url, public_key=signed.key, signature=signed.signature).sha256 == DIGEST
    assert Package.open(signed.path, public_key=signed.key, sha256=DIGEST).sha256 == DIGEST


def test_a_signature_holds_only_for_its_key_and_its_file(host, signed, cache, tmp_path):
    def refusal(file, key=signed.key, signature=signed.signature, *more):
        return failure("inspect", file, "--public-key", key, "--signature", signature, *more)

    url, forged = f"{host.url}/m.pkg", tmp_path / "forged.sig"
    write_key_pair(tmp_path / "other", tmp_path / "other.pub")
    assert "was not made with the key" in refusal(url, tmp_path / "other.pub")
    assert "is not a signature" in refusal(url, signed.key, signed.key)
    assert "cannot read the signature" in refusal(url, signed.key, forged)
    assert "and --sha256 is" in refusal(url, signed.key, signed.signature, "--sha256", OTHER_DIGEST)
    assert not host.requests

    host.files["/m.pkg"] = tampered = CONTENT.replace(b"Qwen", b"Owen", 1)
    signed.path.write_bytes(tampered)
    assert all("not the file that was pinned or signed" in refusal(x) for x in (url, signed.path))
    assert not list(cache.iterdir())

    bundle = json.loads(signed.signature.read_text())
    payload = base64.b64decode(bundle["dsseEnvelope"]["payload"])
    payload = payload.replace(DIGEST.encode(), hashlib.sha256(tampered).hexdigest().encode())
    bundle["dsseEnvelope"]["payload"] = base64.b64encode(payload).decode()
    forged.write_text(json.dumps(bundle))
    assert "has been altered" in refusal(url, signed.key, forged)

    signed.signer.sign(tmp_path, forged)
    assert "must sign one whole file" in refusal(signed.path, signed.key, forged)


def test_a_signature_names_the_extra_that_it_needs(signed, monkeypatch):
    monkeypatch.setitem(sys.modules, "model_signing._signing", None)
    assert '".[signing]"' in failure("inspect", signed.path, "--public-key", signed.key)


def test_progress_gives_bytes_speed_and_time_left():
    expected = "10.0 MiB of 140.0 MiB, 2.0 MiB/s, 0:01:05 left"
    assert download_status(10 << 20, 140 << 20, 5) == expected
    assert download_status(10 << 20, None, 5) == "10.0 MiB, 2.0 MiB/s"


def test_the_server_takes_a_url_and_gives_its_digest(host, tiny_package, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    host.files["/tiny.pkg"] = content = tiny_package.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    with serving(f"{host.url}/tiny.pkg", "--sha256", digest) as server:
        assert server.http.get("/package").json()["sha256"] == digest


def test_sigterm_leaves_no_partial_file(host, cache, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    released, log = threading.Event(), tmp_path / "log"
    host.drops = (0 for _ in iter(released.wait, None))  # the body waits, and is then empty
    with log.open("w") as file:
        process = subprocess.Popen([*COMMAND, "inspect", f"{host.url}/m.pkg"], stderr=file)
    try:
        wait_until(lambda: "Downloading" in log.read_text())
        assert list(cache.iterdir())
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM and not list(cache.iterdir())
    finally:
        process.kill()
        released.set()


def test_a_local_package_imports_neither_the_client_nor_the_verifier():
    program = f"""
import sys
from aotpack.cli.main import main
main(["inspect", {str(FIXTURE)!r}, "--sha256", {DIGEST!r}], standalone_mode=False)
assert not {{"huggingface_hub", "model_signing"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
