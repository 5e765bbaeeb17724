"""A web server on loopback that is as slow as a nearby object store, and counts what it is asked.

It runs in a process of its own, so that it never waits for the GIL of a contender.
"""

import json
import os
import re
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote

DELAY = 0.030
"""Seconds before each answer."""
RATE = 80e6
"""Bytes a second on each connection."""
_PIECE = 2**18
_COUNTS = "/.counts"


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
                headers = b"".join(iter(self._header, b"")).decode().lower()
                if target == _COUNTS:
                    self._counts()
                else:
                    self._file(method, unquote(target.partition("?")[0]), headers)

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

    def _file(self, method, name, headers):
        self.server.answers.append(sent := [])
        time.sleep(DELAY)
        path = self.server.folder / name.lstrip("/")
        if ".." in path.parts or not path.is_file():
            return self._start("404 Not Found", 0)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size, facts = status.st_size, [f'ETag: "{status.st_mtime_ns}"', "Accept-Ranges: bytes"]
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
