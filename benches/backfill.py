"""Backfills: CSV and Parquet beside the peers, many small objects far away, and a folder that has mostly landed."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import append
import boto3
import data
import peers
import polars
import s3
from append import CLICKS, TABLE
from measure import ALLUVIUM, MIB, WORK, Run, compare, run, target

from harness import servers
from harness.proxy import Proxy
from harness.servers import BUCKET, SEALED

OBJECTS, CLICKS_AN_OBJECT, DELAY = 10_000, 20, 0.05
NEW_FILES = 1_000


def clicks_as(suffix: str) -> Path:
    """In CSV the struct's fields are columns, and the list is one text."""
    path = WORK / f"clicks-{CLICKS}.{suffix}"
    if not path.exists():
        clicks = polars.read_ndjson(data.file(WORK, data.clicks, CLICKS))
        if suffix == "csv":
            clicks.unnest("device").with_columns(polars.col("tags").list.join(",")).write_csv(path)
        else:
            clicks.with_columns(polars.col("ts").str.to_datetime(time_zone="UTC")).write_parquet(path)
    return path


def race(suffix: str, least: float) -> None:
    source = clicks_as(suffix)
    runs: list[Run] = []

    def ours() -> Run:
        runs.append(append.land([ALLUVIUM, "ingest", source, TABLE], CLICKS))
        return runs[-1]

    def peer(name: str) -> Run:
        return append.land([sys.executable, peers.__file__, name, source, TABLE], CLICKS)

    ways = {
        "Alluvium": ours,
        "pyarrow + deltalake": lambda: peer("pyarrow + deltalake"),
        "Polars": lambda: peer("Polars"),
    }
    seconds = compare(f"{source.name}: {source.stat().st_size / MIB:.0f} MiB", ways)
    ratio = min(seconds[name] for name in peers.PEERS) / seconds["Alluvium"]
    target(f"{ratio:.2f}x the faster peer (at least {least}x)", ratio >= least)
    target("within 512 MiB", max(measured.peak_mib for measured in runs) <= 512)


def csv() -> None:
    race("csv", 1.5)


def parquet() -> None:
    race("parquet", 1)


def objects() -> None:
    clicks = list(data.clicks(OBJECTS * CLICKS_AN_OBJECT))
    with s3.minio() as port, Proxy(port, keeps_bodies=False) as proxy:
        client = boto3.client("s3", endpoint_url=servers.url(port), region_name="us-east-1")

        def put(number: int) -> None:
            lines = (json.dumps(click) + "\n" for click in clicks[number::OBJECTS])
            client.put_object(Bucket=BUCKET, Key=f"in/{number:05}.jsonl", Body="".join(lines).encode())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, range(OBJECTS)))
        proxy.fault = lambda _: time.sleep(DELAY)
        gets: list[int] = []

        def land() -> Run:
            table = s3.Table(port, f"table-{len(gets)}")
            command: list[str | Path] = [ALLUVIUM, "ingest", f"s3://{BUCKET}/in", table.uri, "--drain"]
            measured = run(command, SEALED | {"AWS_ENDPOINT_URL": proxy.url})
            kinds = Counter(request.kind for request in proxy.take() if request.path.startswith(f"/{BUCKET}/in/"))
            gets.append(kinds.total())
            table.check("event_id", [str(click["event_id"]) for click in clicks])
            if measured.peak_mib > 512:
                target(f"it held {measured.peak_mib:.0f} MiB (at most 512)", False)
            return measured

        title = f"{OBJECTS:,} objects of {CLICKS_AN_OBJECT} clicks, {DELAY * 1000:.0f} ms away"
        rate = OBJECTS / compare(title, {"Alluvium": land}, rounds=3)["Alluvium"]
    target(f"{rate:.0f} objects a second (at least 500)", rate >= 500)
    target(f"{max(gets) / OBJECTS:.3f} requests an object (one GET)", max(gets) == OBJECTS)


def landed_files() -> None:
    folder, count, peaks = WORK / "landed", 0, []
    for place in (folder, TABLE):
        shutil.rmtree(place, ignore_errors=True)

    def grow(by: int) -> Run:
        nonlocal count
        for number in range(count, count + by):
            os.makedirs(folder / f"{number // 10_000}", exist_ok=True)
            (folder / f"{number // 10_000}/{number}.jsonl").write_text(f'{{"id":{number}}}\n')
        count += by
        measured = run([ALLUVIUM, "ingest", folder, TABLE, "--memory", "128MiB"])
        found = polars.scan_delta(str(TABLE)).select(polars.len(), polars.col("id").n_unique()).collect().row(0)
        if found != (count, count):
            raise SystemExit(f"{count} files gave {found[0]} rows, of {found[1]} ids")
        peaks.append(measured.peak_mib)
        return measured

    seconds = []
    for landed in (30_000, 300_000):
        while count < landed:
            grow(min(30_000, landed - count))
        title = f"{NEW_FILES:,} new files beside {landed:,} that have landed"
        seconds.append(compare(title, {"Alluvium": lambda: grow(NEW_FILES)}, rounds=3)["Alluvium"])
    target(
        f"ten times the files take {seconds[1] / seconds[0]:.1f}x as long (at most 10x)", seconds[1] <= 10 * seconds[0]
    )
    target(f"the most held is {max(peaks):.0f} MiB (at most 128)", max(peaks) <= 128)
    shutil.rmtree(folder)
