import base64
import os
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote

import pytest

from aotpack.runtime import OptionError
from aotpack.runtime.inputs.images import fetch, sources
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.sources import MediaPolicy
from support.loopback import serving_http

CONTENT = bytes(range(256)) * 3 + b"x"
CLOSED, LOOPBACK = MediaPolicy([], None), MediaPolicy(["127.0.0.1"], None)


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64," + base64.b64encode(CONTENT).decode(),
        "DATA:text/plain;charset=utf-8;BASE64,"
        + base64.encodebytes(CONTENT).decode().replace("\n", "\r\n"),
        "data:;base64," + base64.urlsafe_b64encode(CONTENT).decode().rstrip("="),
        "data:image/png;base64," + quote(base64.b64encode(CONTENT)),
        "data:image/png," + quote(CONTENT),
    ],
    ids=["plain", "line breaks and a wrong type", "URL-safe and unpadded", "escaped", "no base64"],
)
def test_data_urls(url):
    assert CLOSED.read(url) == CONTENT


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data:image/png;base64,a$b", "not valid base64"),
        ("data:image/png", "no comma"),
        ("photo.jpg", "not a data:"),
        (None, "no URL"),
    ],
)
def test_a_malformed_source_is_named(source, message):
    with pytest.raises(MediaError, match=message):
        CLOSED.read(source)


@pytest.mark.parametrize("shift", range(3))
def test_a_long_data_url_of_escapes(shift):
    content = b"a" * shift + b"\xff" * 50_000
    assert CLOSED.read("data:," + quote(content)) == content


def test_files_are_read_only_under_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "media").mkdir()
    (allowed / "a b.png").write_bytes(CONTENT)
    (secret := tmp_path / "media-secret").write_bytes(CONTENT)
    (allowed / "link").symlink_to(secret)
    os.mkfifo(allowed / "pipe")
    policy = MediaPolicy([], allowed)
    assert policy.read((allowed / "a b.png").as_uri()) == CONTENT
    for path, message in {
        secret: "outside",
        allowed / "link": "outside",
        allowed / ".." / secret.name: "outside",
        allowed / "pipe": "not a regular file",
        allowed / "absent": "No such file",
    }.items():
        with pytest.raises(MediaError, match=message):
            policy.read(path.as_uri())
    with pytest.raises(MediaError, match="--allowed-local-media-path"):
        CLOSED.read((allowed / "a b.png").as_uri())


def test_a_policy_that_makes_no_sense_is_refused(tmp_path):
    for domains, folder in (
        (["http://127.0.0.1"], None),
        (["127.0.0.1:80"], None),
        ([], tmp_path / "a"),
    ):
        with pytest.raises(OptionError, match="--allowed"):
            MediaPolicy(domains, folder)


@pytest.fixture
def site():
    class Site(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            elsewhere = f"http://localhost:{self.server.server_port}/image"
            targets = {"/moved": "/image", "/loop": "/loop", "/away": elsewhere, "/file": "file:a"}
            self.send_response(
                302 if self.path in targets else 404 if "absent" in self.path else 200
            )
            self.send_header("Location", targets.get(self.path, ""))
            with suppress(ConnectionError):
                self.flush_headers()
                while self.path == "/drip":
                    self.wfile.write(b"x")
                    time.sleep(0.02)
                self.wfile.write(b"\r\n" + CONTENT)
                while self.path == "/endless":
                    self.wfile.write(CONTENT)

    paths = []
    with serving_http(Site) as url:
        yield url, paths


def test_nothing_is_fetched_by_default(site):
    url, paths = site
    with pytest.raises(MediaError, match="--allowed-media-domains"):
        CLOSED.read(f"{url}/image")
    assert not paths


def test_an_allowed_host_is_fetched_through_its_own_redirects(site):
    url, paths = site
    assert LOOPBACK.read(f"{url}/moved") == LOOPBACK.read(f"{url}/é a?b=1#c") == CONTENT
    assert paths == ["/moved", "/image", "/%C3%A9%20a?b=1"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/away", "localhost is not in"),
        ("/file", "not an http"),
        ("/loop", "redirects more than"),
        ("/absent", "HTTP 404"),
        ("/endless", "larger than the limit"),
        ("/drip", "took over"),
    ],
)
def test_a_fetch_keeps_to_its_limits(path, message, site, monkeypatch):
    url, paths = site
    monkeypatch.setattr(sources, "MAX_BYTES", 100_000)
    if path == "/drip":
        monkeypatch.setattr(fetch, "TIMEOUT_SECONDS", 0.3)
    with pytest.raises(MediaError, match=message):
        LOOPBACK.read(url + path)
    assert "/image" not in paths
