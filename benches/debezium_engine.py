"""Runs Debezium's embedded engine until it has written some events to a file: `debezium_engine.py SETTINGS`."""

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any


class Writer:
    def __init__(self, file: Path, events: int) -> None:
        self.file, self.left = file.open("w"), events

    def handleJsonBatch(self, records: Any) -> None:
        self.file.writelines(f"{record.value()}\n" for record in records)
        self.left -= len(records)
        if self.left <= 0:
            self.file.close()


def main() -> None:

    settings = json.loads(sys.argv[1])
    os.environ["JAVA_HOME"] = str(Path(shutil.which("java") or "").resolve().parents[1])
    from pydbzengine import DebeziumJsonEngine

    properties = {
        "name": "bench",
        "topic.prefix": "bench",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1",
        "database.port": settings["port"],
        "database.user": "postgres",
        "database.dbname": "postgres",
        "offset.storage.file.filename": "offsets",
        "offset.flush.interval.ms": "0",
        "converter.schemas.enable": "false",
    }
    writer: Any = Writer(Path(settings["file"]), settings["events"])
    threading.Thread(target=DebeziumJsonEngine(properties, writer).run, daemon=True).start()
    while not writer.file.closed:
        time.sleep(0.1)
    # For the last offset to be stored.
    time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    main()
