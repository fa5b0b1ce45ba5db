"""A mirror's other shapes of work: its first snapshot, a few rows that change all the time, and many tables."""

import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import append
import changes
import data
import polars
import s3
from append import TABLE
from data import Record
from measure import ALLUVIUM, WORK, Run, compare, run, target

from harness.proxy import Proxy
from harness.servers import SEALED

SNAPSHOT_ROWS = 5_000_000
CHANGES = 1_000_000
HOT_KEYS = 100
TABLES = 100
TABLE_ROWS = 1_000
DELAY = 0.1
CDC = ["--cdc", "debezium", "--key", "id"]


def snapshot() -> None:
    events = data.file(WORK, changes.order_snapshot, SNAPSHOT_ROWS)

    def load() -> Run:
        measured = append.land([ALLUVIUM, "ingest", events, TABLE, *CDC], SNAPSHOT_ROWS)
        changes.check_orders("the snapshot", polars.scan_delta(str(TABLE)), SNAPSHOT_ROWS, changes.orders([], 0))
        return measured

    ways = {"as changes": load, "appended": lambda: append.land([ALLUVIUM, "ingest", events, TABLE], SNAPSHOT_ROWS)}
    seconds = compare(f"A snapshot of {SNAPSHOT_ROWS:,} events", ways)
    share = seconds["as changes"] / seconds["appended"]
    target(f"{share:.2f}x as long as appending the same file (at most 1.5x)", share <= 1.5)


def hot_orders(count: int, keys: int) -> polars.DataFrame:
    rng = random.Random(7)
    return changes.orders(range(count), 1).with_columns(id=polars.Series([rng.randrange(keys) for _ in range(count)]))


def hot_updates(keys: int) -> Iterator[Record]:
    return changes.postgres_events("u", hot_orders(CHANGES, keys))


def hot_keys() -> None:
    def land(keys: int) -> Run:
        last = hot_orders(CHANGES, keys).unique("id", keep="last").sort("id")
        measured = append.land([ALLUVIUM, "ingest", data.file(WORK, hot_updates, keys), TABLE, *CDC], last.height)
        if not polars.scan_delta(str(TABLE)).select(last.columns).sort("id").collect().equals(last):
            raise SystemExit(f"updates to {keys:,} keys ended with the wrong rows")
        return measured

    seconds = compare(f"{CHANGES:,} updates", {"hot keys": lambda: land(HOT_KEYS), "scattered": lambda: land(CHANGES)})
    share = seconds["hot keys"] / seconds["scattered"]
    target(f"{HOT_KEYS} keys take {share:.2f}x as long as {CHANGES:,} (at most 1x)", share <= 1)


def changes_to_tables(count: int) -> Iterator[Record]:
    for index, event in enumerate(changes.postgres_events("c", changes.orders(range(count), 0))):
        yield event | {"source": cast(Record, event["source"]) | {"table": f"orders{index % TABLES}"}}


def many_tables() -> None:
    events = data.file(WORK, changes_to_tables, TABLES * TABLE_ROWS)
    print(f"\n{TABLES * TABLE_ROWS:,} changes to {TABLES} new tables on MinIO; the median of 3 rounds", flush=True)
    with s3.minio() as port, Proxy(port, keeps_bodies=False) as proxy:

        def land(delay: float, round: int) -> float:
            proxy.fault, prefix = lambda request: time.sleep(delay), s3.Table(port, f"lake-{delay}-{round}")
            command: list[str | Path] = [ALLUVIUM, "ingest", events, prefix.uri + "/{table}", *CDC]
            seconds = run(command, SEALED | {"AWS_ENDPOINT_URL_S3": proxy.url}).seconds
            for table in range(TABLES):
                found = s3.Table(port, f"{prefix.name}/orders{table}").scan().select("id").collect()["id"].sort()
                if found.to_list() != list(range(table, TABLES * TABLE_ROWS, TABLES)):
                    raise SystemExit(f"orders{table} has the wrong rows")
            return seconds

        near, far = (statistics.median(land(delay, round) for round in range(3)) for delay in (0, DELAY))
    print(f"  {near:.2f} s with no delay, {far:.2f} s with {DELAY * 1000:.0f} ms for each request")
    target(f"it waits {(far - near) / DELAY:.0f} round trips (at most 25)", (far - near) / DELAY <= 25)
