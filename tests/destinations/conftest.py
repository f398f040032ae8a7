import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from destination_helpers import SECRET, STREAM
from stream_helpers import saved

from streamgmm.connectors.destinations import sender


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.awake.wait(30)
        status, answer = (server.statuses.pop(0), "") if server.statuses else server.judge(self, data)
        server.requests.append((status, json.loads(data), self.headers["Authorization"]))
        self.send_response(status)
        for name, value in server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def _quick_and_local(monkeypatch):
    monkeypatch.setattr(sender, "RETRY_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(sender, "DRAIN_SECONDS", 30)
    monkeypatch.setenv("no_proxy", "*")
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", "no test may reach a real service"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.fixture
def server():
    """Answers with `statuses`, then with the status and text from `judge`, and only while `awake`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.statuses, server.requests, server.awake = [], [], threading.Event()
        server.judge, server.headers = lambda request, data: (200, ""), {"Location": "/elsewhere"}
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}/hooks/{SECRET}"
        server.awake.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that a sender would have waited before each retry."""

    class Hurried(threading.Condition):
        def wait_for(self, predicate, timeout=None):
            if threading.current_thread() is threading.main_thread():
                return super().wait_for(predicate, timeout)
            return waits.append(timeout)

    waits = []
    monkeypatch.setattr(sender, "Condition", Hurried)
    return waits


@pytest.fixture
def command(tmp_path, known_model):
    rows = saved(tmp_path / "x.npy", STREAM)
    return "consume", rows, "--model", known_model, "--state", "state"
