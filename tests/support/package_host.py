"""A loopback HTTPS server of files, which also answers as the hub does."""

import datetime
import hashlib
import ipaddress
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from huggingface_hub import close_session, constants, file_download, hf_api

CHUNK = 1 << 14  # what the client reads at a time, in tests
COMMIT = "c0ffee" * 6 + "0000"
PEM = serialization.Encoding.PEM


def write_key_pair(private_path, public_path):
    key = ec.generate_private_key(ec.SECP256R1())
    private_form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    private_path.write_bytes(key.private_bytes(PEM, *private_form))
    public_form = serialization.PublicFormat.SubjectPublicKeyInfo
    public_path.write_bytes(key.public_key().public_bytes(PEM, public_form))
    return key


def write_certificate(folder):
    """For 127.0.0.1, and signed by itself."""
    key = write_key_pair(folder / "key.pem", folder / "public.pem")
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(PEM))
    return folder / "certificate.pem"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, path = self.server, self.path.partition("?")[0]
        host.requests.append((self.path, self.headers))
        content = host.files.get(path, (404, {}))
        if not isinstance(content, bytes):
            return self._begin(*content, length=0)
        asked = self.headers["Range"] if host.resumes else None
        start = int(asked.removeprefix("bytes=").rstrip("-")) if asked else 0
        part = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        version = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        self._begin(*((206, part) if asked else (200, version)), length=len(content) - start)
        if self.command == "GET":
            with suppress(OSError):  # the client may have given up
                self.wfile.write(content[start : next(host.drops, None)])
        return None

    do_HEAD = do_GET

    def _begin(self, status, headers, length):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def hosting(certificate):
    """`files` maps a path to its bytes, or to a status and headers. Each answer ends at the next
    offset of `drops`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.socket = context.wrap_socket(host.socket, server_side=True)
        host.url = f"https://127.0.0.1:{host.server_port}"
        host.files, host.requests, host.drops, host.resumes = {}, [], iter(()), True
        threading.Thread(target=host.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()


def standing_for_the_hub(host, cache, monkeypatch):
    """The client reads in small chunks, and does not wait to try again."""
    monkeypatch.setenv("HF_TOKEN", "hf_ours")
    for name, value in {
        "HUGGINGFACE_CO_URL_TEMPLATE": host.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": False,
        "DOWNLOAD_CHUNK_SIZE": CHUNK,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", host.url)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    close_session()  # the next one trusts the certificate
    yield host
    close_session()
