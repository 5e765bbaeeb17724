"""What the tests of remote stores talk to."""

import re
import ssl
import subprocess
import sys
import threading
import time
import zlib
from dataclasses import dataclass
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

DROP, CUT = "hang up without an answer", "hang up in the middle of the body"
STALL = "send half of the body, and then nothing"
_PAUSE = timedelta(milliseconds=1)
IMPATIENT = {
    "retry_config": {
        "max_retries": 2,
        "retry_timeout": timedelta(seconds=60),
        "backoff": {"init_backoff": _PAUSE, "max_backoff": 2 * _PAUSE, "base": 2},
    }
}


@dataclass
class Bucket:
    endpoint: str
    name: str

    def url(self, prefix):
        return f"s3://{self.name}/{prefix}"

    def client(self, prefix=None):
        from obstore.store import S3Store

        return S3Store(
            self.name,
            prefix=prefix,
            endpoint=self.endpoint,
            region="us-east-1",
            access_key_id="dummy",
            secret_access_key="dummy",
            client_options={"allow_http": True},
        )

    def store(self, prefix):
        """For zarr-python."""
        from zarr.storage import ObjectStore

        return ObjectStore(self.client(prefix))

    def make_folder(self, key):
        """Create an empty object under a key that obstore cannot name, such as ``a/``."""
        import boto3

        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, **keys)
        client.put_object(Bucket=self.name, Key=key)

    def listing(self):
        """The checksum of each object."""
        return {entry["path"]: entry["e_tag"] for entry in self.client().list().collect()}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, key = self.server, unquote(self.path.partition("?")[0]).lstrip("/")
        path, wanted = server.folder / key, self.headers.get("Range")
        server.requests.append((key, wanted))
        server.seen.append(seen := f"{self.path}\n{self.headers}")
        status, body, headers = server.fault(key, wanted) or 200, b"", {}
        is_cut, is_stalled = status in (CUT, STALL), status == STALL
        status = 200 if is_cut else status
        self.close_connection |= is_cut or status == DROP
        if status == DROP:
            return
        if status == 200 and not path.is_file():
            status = 404
        if status in (400, 403):
            body = (
                f"<Error><Code>Refused</Code>{seen}</Error>".encode()
            )  # S3 quotes the request too.
        if status == 200:
            body = path.read_bytes()
            headers["Last-Modified"] = self.date_time_string(path.stat().st_mtime)
            headers |= {"ETag": f'"{zlib.crc32(body)}"'} if server.gives_etags else {}
            if wanted and server.gives_ranges:
                first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", wanted).groups()
                size = len(body)
                start = int(first) if first else max(size - int(last), 0)
                stop = min(int(last) + 1, size) if first and last else size
                status, body = 206 if start < size else 416, body[start:stop]
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        status, headers, body = server.rewrite(self, status, headers, body)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.close_connection |= headers.get("Content-Length", 0) is None
        self.end_headers()
        if self.command == "GET":
            server.sent.append(len(body))
            body = body[: len(body) // 2] if is_cut else body
            step = len(body) // 10 + 1 if server.pause else len(body) + 1
            for start in range(0, len(body), step):
                time.sleep(server.pause)
                self.wfile.write(body[start : start + step])
        if is_stalled:
            self.rfile.read()  # Until the client hangs up.

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class WebServer(ThreadingHTTPServer):
    """``fault(key, range)`` sees every request, and may give a status, `DROP`, `CUT` or `STALL`.

    ``rewrite(request, status, headers, body)`` may change the answer; a header of None is left out.
    `pause` is the time in seconds before each tenth of a body.
    """

    request_queue_size, pause = 128, 0

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder, self.url = (
            folder,
            f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}",
        )
        self.requests, self.sent, self.gives_ranges = [], [], True
        self.seen, self.gives_etags = [], True
        self.fault = lambda key, wanted: None
        self.rewrite = lambda request, *answer: answer

    def handle_error(self, request, client_address):
        """A client hangs up on an answer that it does not want."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def self_signed(folder):
    """A server's TLS context for loopback, and the certificate that a client must trust."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    arguments = [*command.split(), "-keyout", key, "-out", certificate]
    subprocess.run(arguments, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate.read_text()
