"""Avro as its producers write it, and a schema registry."""

import base64
import io
import json
import struct
import threading
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import fastavro
import pyarrow
import zstandard

PASSWORD = "hunter2-s3cret"
SYNC = bytes(range(16))
CODECS = {
    "null": bytes,
    "deflate": lambda data: zlib.compress(data, wbits=-15),
    "snappy": lambda data: pyarrow.compress(data, "snappy", asbytes=True) + struct.pack(">I", zlib.crc32(data)),
    "zstandard": zstandard.compress,
}


def record(name, /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def datum(schema, value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def header(schema, codec="null"):
    entries = {"avro.schema": json.dumps(schema).encode(), "avro.codec": codec.encode()}
    return b"Obj\x01" + datum({"type": "map", "values": "bytes"}, entries) + SYNC


def block(schema, records, codec="null"):
    data = CODECS[codec](b"".join(datum(schema, each) for each in records))
    return datum("long", len(records)) + datum("bytes", data) + SYNC


def container(schema, *blocks, codec="null"):
    return header(schema, codec) + b"".join(block(schema, records, codec) for records in blocks)


def framed(id, body):
    return struct.pack(">xI", id) + body


def from_connect(schema, named):
    """A Kafka Connect schema as Confluent's Avro converter spells it. `named` gathers the records defined so far."""
    kind, name = schema["type"], schema.get("name")
    notes = {f"connect.{key}": schema[key] for key in ("name", "version", "parameters") if key in schema}
    if kind == "struct" and name in named:
        spelled = name
    elif kind == "struct":
        named.add(name)
        spelled = record(name, **{field["field"]: from_connect(field, named) for field in schema["fields"]}) | notes
    elif kind == "array":
        spelled = {"type": "array", "items": from_connect(schema["items"], named)}
    else:
        if name == "org.apache.kafka.connect.data.Decimal":
            precision, scale = (int(schema["parameters"][key]) for key in ("connect.decimal.precision", "scale"))
            notes |= {"logicalType": "decimal", "precision": precision, "scale": scale}
        kind = {"int8": "int", "int16": "int", "int32": "int", "int64": "long"}.get(kind, kind)
        spelled = {"type": kind, **notes} if notes else kind
    return ["null", spelled] if schema.get("optional") else spelled


def connect_value(schema, value):
    """Undoes the JSON converter's base64."""
    if value is None:
        return None
    if schema["type"] == "struct":
        return {field["field"]: connect_value(field, value.get(field["field"])) for field in schema["fields"]}
    if schema["type"] == "array":
        return [connect_value(schema["items"], item) for item in value]
    return base64.b64decode(value) if schema["type"] == "bytes" else value


class Registry(ThreadingHTTPServer):
    """While `outage` is a status, that is every answer. `asked` counts the requests for each id.

    `subjects` has the id of each subject's one version.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://reader:{PASSWORD}@127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.asked, self.outage = [], {}, Counter(), None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def register(self, schema, **more):
        entry = {"schema": json.dumps(schema), **more}
        if entry not in self.schemas:
            self.schemas.append(entry)
        return self.schemas.index(entry) + 1

    def encode(self, schema, values):
        return [framed(self.register(schema), datum(schema, value)) for value in values]

    def convert(self, text):
        """A key or value from Debezium's JSON converter, as its Avro converter would have sent it."""
        if text is None:
            return None
        schema, payload = map(json.loads(text).get, ("schema", "payload"))
        return self.encode(from_connect(schema, set()), [connect_value(schema, payload)])[0]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, answer = self.answer(self.server, self.path.partition("?")[0].removeprefix("/schemas/ids/"))
        body = json.dumps(answer).encode()
        self.send_response_only(status)
        self.send_header("content-type", "application/vnd.schemaregistry.v1+json")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def answer(self, registry, id):
        registry.asked[id] += 1
        if registry.outage:
            return registry.outage, {"error_code": registry.outage, "message": "injected"}
        if self.headers["authorization"] != "Basic " + base64.b64encode(f"reader:{PASSWORD}".encode()).decode():
            return 401, {"error_code": 401, "message": "Unauthorized"}
        if id.startswith("/subjects/"):
            id = str(registry.subjects.get(unquote(id.split("/")[2])))
        if id.isdigit() and 0 < int(id) <= len(registry.schemas):
            return 200, registry.schemas[int(id) - 1]
        return 404, {"error_code": 40403, "message": "Schema not found"}
