"""A registry that is busy, and frames that name no schema which it could have. These need no broker."""

import json
import struct
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from kafka_helpers import serving

from streamgmm.connectors.codecs import avro
from streamgmm.connectors.codecs.messages import MessageDecoder
from streamgmm.errors import StreamGMMError

SCHEMAS = {1: {"type": "array", "items": "float"}, 2: {"type": "array", "items": "com.example.Elsewhere"}}


@pytest.fixture
def registry(monkeypatch):
    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            schema = SCHEMAS.get(int(self.path.rpartition("/")[2]))
            self.send_response(server.refusals.pop(0) if server.refusals else 200 if schema else 404)
            self.send_header("Retry-After", "3")
            self.end_headers()
            self.wfile.write(json.dumps({"schema": json.dumps(schema)}).encode())

        def log_message(self, *_):
            pass

    with serving(HTTPServer, Registry) as server:
        server.refusals, server.waits = [], []
        monkeypatch.setattr(avro.time, "sleep", server.waits.append)
        yield server


def decode(registry, *schema_ids):
    frames = [b"\0" + number.to_bytes(4) + b"\4" + struct.pack("<2f", 1, 2) + b"\0" for number in schema_ids]
    decoder = MessageDecoder("avro", None, 2, f"http://{registry.address}")
    return decoder.decode(frames, range(len(frames)))


def test_a_busy_registry_is_asked_again_no_sooner_than_it_says(registry):
    registry.refusals += [429, 503, 429, 429]
    assert decode(registry, 1).vectors.tolist() == [[1, 2]]
    assert registry.waits == [3, 3, 3, 4]


def test_a_registry_that_stays_busy_stops_the_run(registry):
    registry.refusals += [429] * 7
    with pytest.raises(StreamGMMError, match=r"cannot get schema 1 .* 429"):
        decode(registry, 1)


def test_an_id_out_of_range_and_a_schema_that_cannot_be_read_are_bad_rows(registry):
    assert list(decode(registry, 2**31, 1, 2**32 - 1, 2).errors) == [0, 2, 3]
