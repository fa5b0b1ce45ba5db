"""Runs Debezium's embedded engine in a process of its own. It appends each event to a file, as `--envelope keyed`."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from harness.servers import SEALED

from .program import ROOT, lines, wait_until
from .servers import require


def of_postgres(port, db):
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1",
        "database.port": port,
        "database.user": "postgres",
        "database.dbname": db,
    }


class Capture:
    def __init__(self, folder, process):
        self.events, self.log, self.process = folder / "events.jsonl", folder / "debezium.log", process

    def has(self, text):
        assert self.process.poll() is None, self.log.read_text()
        return self.events.exists() and text.encode() in self.events.read_bytes()

    def wait_for(self, text):
        wait_until(lambda: self.has(text), f"Debezium to deliver {text!r}; see {self.log}")


@contextlib.contextmanager
def capture(folder, connector):
    properties = {
        "name": "live",
        "topic.prefix": "live",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "poll.interval.ms": "20",
        **connector,
    }
    java = Path(require("java", "live", "Java 17")).resolve()
    env = {"PATH": os.environ["PATH"], "JAVA_HOME": str(java.parents[1]), "PYTHONPATH": f"{ROOT}:{ROOT}/tests"}
    command = [sys.executable, "-m", __name__, json.dumps(properties)]
    with (folder / "debezium.log").open("wb") as out:
        process = subprocess.Popen(command, env=env | SEALED, cwd=folder, stdout=out, stderr=out)
    try:
        yield Capture(folder, process)
    finally:
        process.kill()
        process.wait()


class Appender:
    def handleJsonBatch(self, records):
        events = ({"topic": record.destination(), "key": record.key(), "value": record.value()} for record in records)
        with open("events.jsonl", "ab") as file:
            file.write(lines({name: None if text is None else str(text) for name, text in e.items()} for e in events))


if __name__ == "__main__":
    from pydbzengine import DebeziumJsonEngine

    # It lives for seconds, so starting fast matters more than running fast.
    DebeziumJsonEngine(json.loads(sys.argv[1]), Appender(), jvm_opts=["-XX:TieredStopAtLevel=1"]).run()
