"""The same clicks from JSON and from Avro."""

from datetime import datetime
from pathlib import Path

import append
import data
import fastavro
import polars
from measure import ALLUVIUM, WORK, Run, compare, target

CLICKS = 1_000_000
DEVICE = [{"name": "os", "type": "string"}, {"name": "browser", "type": "string"}, {"name": "width", "type": "long"}]
CLICK = {
    "type": "record",
    "name": "Click",
    "fields": [
        {"name": "event_id", "type": "string"},
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "user_id", "type": ["null", "long"]},
        {"name": "kind", "type": "string"},
        {"name": "url", "type": "string"},
        {"name": "country", "type": ["null", "string"]},
        {"name": "amount", "type": "double"},
        {"name": "is_new", "type": "boolean"},
        {"name": "device", "type": {"type": "record", "name": "Device", "fields": DEVICE}},
        {"name": "tags", "type": {"type": "array", "items": "string"}},
    ],
}


def avro_clicks() -> Path:
    path = WORK / f"clicks-{CLICKS}.avro"
    if not path.exists():
        records = (click | {"ts": datetime.fromisoformat(str(click["ts"]))} for click in data.clicks(CLICKS))
        with path.with_suffix(".partial").open("wb") as out:
            fastavro.writer(out, CLICK, records)
        path.with_suffix(".partial").rename(path)
    return path


def avro() -> None:
    inputs = {"json": data.file(WORK, data.clicks, CLICKS), "avro": avro_clicks()}
    digests = set()

    def land(name: str) -> Run:
        measured = append.land([ALLUVIUM, "ingest", inputs[name], append.TABLE, "--format", name], CLICKS)
        digests.add(
            polars.scan_delta(str(append.TABLE)).select(polars.struct(polars.all()).hash().sum()).collect().item()
        )
        return measured

    seconds = compare(f"{CLICKS:,} clicks", {"JSON": lambda: land("json"), "Avro": lambda: land("avro")})
    if len(digests) != 1:
        raise SystemExit("JSON and Avro gave different rows")
    share = seconds["Avro"] / seconds["JSON"]
    target(f"Avro takes {share:.2f}x as long as JSON (at most 1x), with the same rows", share <= 1)
