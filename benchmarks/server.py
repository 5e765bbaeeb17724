"""A web server on loopback that is as slow as a nearby object store, and counts what it is asked.

It also answers the requests of an S3 client, for which a folder is a bucket; nothing is signed.
It runs in a process of its own, so that it never waits for the GIL of a contender.
"""

import json
import os
import re
import shutil
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

DELAY = 0.030
"""Seconds before each answer."""
RATE = 80e6
"""Bytes a second on each connection."""
_PIECE = 2**18
_COUNTS = "/.counts"
_MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"


@dataclass(frozen=True)
class Server:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def counts(self):
        """The requests answered and the bytes of their bodies since the last call."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET", _COUNTS)
        counts = json.load(connection.getresponse())
        connection.close()
        return tuple(counts)


class Traffic:
    """Notes what each contender of a race asked of the server in its last turn."""

    def __init__(self, server):
        self._server, self.counts = server, {}

    def counted(self, label, work):
        def run():
            self._server.counts()
            result = work()
            self.counts[label] = self._server.counts()
            return result

        return run

    def noted(self, row):
        """The row, with the traffic of slabio and of the fastest peer in its note."""
        counts = [self.counts[label] for label in ("slabio", row.peer)]
        ours, theirs = (f"{asked:,} requests, {n / 2**20:.1f} MiB" for asked, n in counts)
        return replace(row, note=f"{ours}; the peer: {theirs}")


@contextmanager
def serving(folder):
    """Serve the files under `folder`, with ranges and ETags."""
    command = [sys.executable, __file__, os.fspath(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Server(int(process.stdout.readline()))


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            while line := self.rfile.readline().decode():
                method, target, _ = line.split()
                headers = b"".join(iter(self._header, b"")).decode()
                length = re.search(r"(?im)^content-length: *(\d+)", headers)
                body = self.rfile.read(int(length[1])) if length else b""
                if target == _COUNTS:
                    self._counts()
                    continue
                self.server.answers.append(sent := [])
                time.sleep(DELAY + len(body) / RATE)
                url = urlsplit(target)
                path, query = self._path(unquote(url.path)), parse_qs(url.query)
                if method in ("GET", "HEAD") and "list-type" not in query:
                    self._file(method, path, headers.lower(), sent)
                else:
                    answer = self._bucket(method, path, query, headers, body).encode()
                    self._start("200 OK", len(answer), 'ETag: "1"')
                    self.wfile.write(answer)

    def _path(self, name):
        if ".." in name.split("/"):
            raise ConnectionError(f"{name} leads outside the folder")
        return self.server.folder / name.lstrip("/")

    def _bucket(self, method, path, query, headers, body):
        """Put, copy, delete or list, and return the XML of the answer."""
        if method == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            if source := re.search(r"(?im)^x-amz-copy-source: *(\S+)", headers):
                shutil.copyfile(self._path(unquote(source[1])), path)
            else:
                path.write_bytes(body)
            return ""
        if method == "POST":
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
            for key in keys:
                self._path(f"{path.name}/{key}").unlink(missing_ok=True)
            deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
            return f"<DeleteResult>{deleted}</DeleteResult>"
        prefix, entries = query.get("prefix", [""])[0], set()
        for file in filter(Path.is_file, self._path(f"{path.name}/{prefix}").rglob("*")):
            key = file.relative_to(path).as_posix()
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            entries.add(
                f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>"
                if slash and "delimiter" in query
                else f"<Contents><Key>{key}</Key><Size>{file.stat().st_size}</Size>"
                "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            )
        return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>"

    def _header(self):
        return self.rfile.readline().lstrip(b"\r\n")

    def _start(self, status, length, *headers):
        lines = [f"HTTP/1.1 {status}", f"Content-Length: {length}", *headers, "", ""]
        self.wfile.write("\r\n".join(lines).encode())

    def _counts(self):
        answers, self.server.answers = self.server.answers, []
        body = json.dumps([len(answers), sum(map(sum, answers))]).encode()
        self._start("200 OK", len(body))
        self.wfile.write(body)

    def _file(self, method, path, headers, sent):
        if not path.is_file():
            return self._start("404 Not Found", 0)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size, facts = status.st_size, [f'ETag: "{status.st_mtime_ns}"', "Accept-Ranges: bytes"]
            facts.append(f"Last-Modified: {_MODIFIED}")
            start, stop = 0, size
            if wanted := re.search(r"^range: *bytes=(\d*)-(\d*)", headers, re.MULTILINE):
                first, last = wanted.groups()
                start = int(first) if first else max(size - int(last), 0)
                stop = min(int(last) + 1, size) if first and last else size
                if start >= size:
                    return self._start("416 Range Not Satisfiable", 0)
                facts.append(f"Content-Range: bytes {start}-{stop - 1}/{size}")
            self._start("206 Partial Content" if wanted else "200 OK", stop - start, *facts)
            began = time.perf_counter()
            for offset in range(start, stop if method == "GET" else 0, _PIECE):
                sent.append(count := min(_PIECE, stop - offset))
                time.sleep(max(began + (offset + count - start) / RATE - time.perf_counter(), 0))
                self.connection.sendfile(file, offset, count)


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512


def main():
    listener = _Listener(("127.0.0.1", 0), _Handler)
    listener.folder, listener.answers = Path(sys.argv[1]), []
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    print(listener.server_address[1], flush=True)
    sys.stdin.read()  # It ends with the process that started it.


if __name__ == "__main__":
    main()
