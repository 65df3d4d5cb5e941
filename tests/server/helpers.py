"""The real command, a tunnel to it, a page's side of its socket, and runs to serve."""

import base64
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from nbmonitor.records import Entry
from tests.store.helpers import ROOT, status, writer_at
from tests.view.frames import clock, scalars, unpack

COMMAND = [sys.executable, "-m", "nbmonitor", "serve"]
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
}


def environment(**more):
    cache = str(Path(".cache").absolute())
    return os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": cache} | more


class Served:
    """`nbmonitor serve` on a free port, for the length of a block."""

    def __init__(self, path, options=("--no-browser",), **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*COMMAND, str(path), "--port", "0", *options]
        self.process = subprocess.Popen(command, env=environment(**variables), **pipes)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.communicate()[1]
        self.port, self.token = urlsplit(self.url).port, self.url.partition("token=")[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.process.kill()
            assert "Traceback" not in self.process.communicate()[1]

    def request(self, target, method="GET", **headers):
        """The response, with its `body`."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, target, headers=headers)
            response = connection.getresponse()
            response.body = response.read().decode()
        return response


class Viewer:
    """Asks for news as a page does, and keeps the latest `frames` and `pulse`."""

    def __init__(self, server, run=""):
        self._socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self._stream = self._socket.makefile("rb")
        headers = {"Host": f"127.0.0.1:{server.port}", **UPGRADE}
        lines = [f"GET /socket?token={server.token}&run={run} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._socket.sendall("\r\n".join([*lines, "", ""]).encode())
        assert b" 101 " in self._stream.readline()
        while self._stream.readline().strip():
            pass
        self.frames, self.pulse, self.received = {}, None, []

    def ask(self, question):
        """The data and arrays of the next message. None if the server closes the socket."""
        self._send(question)
        return self._next()

    def _send(self, question):
        text = question if isinstance(question, bytes) else json.dumps(question).encode()
        size = [0x80 | len(text)] if len(text) < 126 else [0xFE, *len(text).to_bytes(2, "big")]
        self._socket.sendall(bytes([0x81, *size, 0, 0, 0, 0]) + text)

    def _next(self):
        while True:
            kind, length = self._stream.read(2)
            if length >= 126:
                length = int.from_bytes(self._stream.read(2 if length == 126 else 8), "big")
            payload = self._stream.read(length)
            if kind == 0x88:
                return None
            if kind == 0x82 and any(message := unpack(payload)):
                return message

    def until(self, condition):
        for _ in range(600):
            self._send({"news": "latest" if self.pulse else "all"})
            # Questions are answered in turn, so this one's reply ends the news.
            reply, frames = self.ask({"id": "end"})
            while reply is None:
                self.pulse = unpack(frames.pop("pulse"))[0]
                self.frames |= frames
                self.received += frames
                reply, frames = self._next()
            assert reply["id"] == "end", reply
            if condition():
                return
            threading.Event().wait(0.1)
        raise AssertionError(f"Gave up at {self.pulse}")

    @property
    def ids(self):
        """Of the compared runs, by name."""
        return {run["name"]: run["id"] for run in unpack(self.frames["index"])[0]["runs"]}

    def frame(self, name):
        return self.frames[f"run {self.ids[name]}"]


class Tunnel:
    """Another local port that leads to the server's, as `ssh -L` gives, and that can be cut."""

    def __init__(self, server):
        self._listener, self._to = socket.create_server(("127.0.0.1", 0)), server.port
        self._open, self.is_up = [], True
        self.origin = f"http://localhost:{self._listener.getsockname()[1]}"
        self.url = f"{self.origin}/?token={server.token}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        while self._open:
            self._end(self._open.pop())

    def close(self):
        self.cut()
        self._end(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.is_up:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._to))
                self._open += [near, far]
                for pair in [(near, far), (far, near)]:
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                target.sendall(data)
        self._end(target)

    @staticmethod
    def _end(connection):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()


def loss_at(steps, floor=0.0):
    return floor + 1 / np.sqrt(steps) + np.sin(steps) / 100


class Recording:
    """A run that is being written, whose loss is `loss_at`."""

    def __init__(self, path, floor=0.0):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        # Other weights than a run that is there ended with, so it starts afresh.
        self.writer = writer_at(Path(path).absolute(), "auto", fingerprint=lambda: "new")
        self.writer.start(lambda: None)
        self.writer.write(Entry(0, "session", {"config": {"floor": floor}}))
        self._floor, self._step = floor, 0

    def go_to(self, last):
        steps, self._step = np.arange(self._step + 1, last + 1), last
        self.writer.write(clock(steps))
        self.writer.write(scalars(steps, **{"loss/total": loss_at(steps, self._floor)}))
        self.writer.flush()
        return self

    def finish(self):
        self.writer.write(status(self._step))
        self.writer.close()


def finished(path, floor=0.0, steps=50):
    Recording(path, floor).go_to(steps).finish()
    return Path(path)
