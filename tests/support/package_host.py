"""A loopback HTTPS server of files, which also answers as the hub does."""

import datetime
import ipaddress
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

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
        self._begin(*((206, part) if asked else (200, {})), length=len(content) - start)
        return self.wfile.write(content[start : next(host.drops, None)])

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
