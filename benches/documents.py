"""Mirroring MongoDB, with its server on the same two cores: the copy, partial updates, and what those read from S3."""

import json
import os
import random
import shutil
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import polars
from append import TABLE
from bson import ObjectId
from measure import ALLUVIUM, MIB, ROOT, WORK, Run, compare, parquet_mib, run, target
from pymongo import UpdateOne

from harness import servers
from harness.mongo import Client, replica_set
from harness.proxy import Proxy

DOCUMENTS, UPDATES = 1_000_000, 200_000
MOST_MIB = 512
CITIES = ["Lima", "Paris", "Oslo", "Cairo", "Seoul", "Perth"]


def key(number: int) -> ObjectId:
    return ObjectId(f"65a0{number:020x}")


def user(number: int, rng: random.Random) -> dict[str, Any]:
    return {
        "_id": key(number),
        "name": f"user {number}",
        "email": f"{rng.randbytes(6).hex()}@example.com",
        "visits": rng.randrange(1000),
        "score": round(rng.random() * 100, 2),
        "joined": datetime(2026, 1, 1) + timedelta(seconds=number * 7),
        "address": {"city": rng.choice(CITIES), "zip": f"{rng.randrange(100_000):05}"},
        "tags": rng.sample(["new", "gold", "mobile", "trial", "staff"], rng.randrange(4)),
    }


def update(client: Client) -> None:
    """The step shares no factor with the count of documents, so none is met twice."""
    change = {"$inc": {"visits": 1}, "$set": {"address.city": "Quito"}}
    for start in range(0, UPDATES, 10_000):
        numbers = (number * 2654435761 % DOCUMENTS for number in range(start, start + 10_000))
        client.shop.users.bulk_write([UpdateOne({"_id": key(number)}, change) for number in numbers])


def check(client: Client, measured: Run) -> Run:
    sums = client.shop.users.aggregate([{"$group": {"_id": 0, "n": {"$sum": 1}, "visits": {"$sum": "$visits"}}}]).next()
    found = polars.scan_delta(str(TABLE)).select(polars.len(), polars.col("visits").sum()).collect().row(0)
    if found != (sums["n"], sums["visits"]):
        raise SystemExit(f"the table has {found}, and the database {sums}")
    return measured


def ingest(client: Client, url: str) -> Run:
    measured = run([ALLUVIUM, "ingest", url, TABLE, "--drain"])
    if measured.peak_mib > MOST_MIB:
        target(f"it held {measured.peak_mib:.0f} MiB (at most {MOST_MIB})", False)
    return measured


def queries(client: Client) -> int:
    return int(client.admin.command("top")["totals"]["shop.users"]["queries"]["count"])


def copying(client: Client, url: str) -> None:
    def pymongo() -> Run:
        shutil.rmtree(TABLE, ignore_errors=True)
        return check(client, run([sys.executable, ROOT / "benches/peers.py", "PyMongo", url, TABLE]))

    def alluvium() -> Run:
        shutil.rmtree(TABLE, ignore_errors=True)
        return check(client, ingest(client, url))

    seconds = compare(f"A copy of {DOCUMENTS:,} documents", {"PyMongo + deltalake": pymongo, "Alluvium": alluvium}, 3)
    times = seconds["PyMongo + deltalake"] / seconds["Alluvium"]
    target(f"{times:.2f}x as fast as PyMongo into write_deltalake (at least 3x)", times >= 3)


def streaming(client: Client, url: str) -> None:
    before = WORK / "before"
    shutil.rmtree(before, ignore_errors=True)
    shutil.copytree(TABLE, before)
    start = client.admin.command("ping")["operationTime"]
    update(client)

    def only_read() -> Run:
        return run(
            [sys.executable, ROOT / "benches/peers.py", "change stream", url, f"{start.time},{start.inc + 1},{UPDATES}"]
        )

    def land() -> Run:
        shutil.rmtree(TABLE)
        shutil.copytree(before, TABLE)
        earlier, measured = queries(client), ingest(client, url)
        if queries(client) != earlier:
            raise SystemExit("the collection was read")
        return check(client, measured)

    seconds = compare(f"{UPDATES:,} scattered partial updates", {"only reading": only_read, "Alluvium": land})
    share = seconds["only reading"] / seconds["Alluvium"]
    target(f"{share:.0%} of the rate of a reader that keeps nothing (at least 70%)", share >= 0.7)


def fetched(url: str, folder: Path) -> None:
    with servers.minio(folder) as port, Proxy(port) as proxy:
        for path in (path for path in (WORK / "before").rglob("*") if path.is_file()):
            servers.client("s3", port).upload_file(str(path), servers.BUCKET, f"t/{path.relative_to(WORK / 'before')}")
        environment = os.environ | servers.SEALED | {"AWS_ENDPOINT_URL_S3": proxy.url}
        run(
            [ALLUVIUM, "ingest", url, "s3://lake/t", "--drain", "--flush-messages", "10000", "--report", folder / "r"],
            environment,
        )
        report = json.loads((folder / "r").read_text())
        print(
            f"  On S3, in {report['commits']} commits, they read {sum(it.read for it in proxy.take()) / MIB:.0f} MiB in"
            f" {report['requests']['s3']['get']} GETs, of a table of {parquet_mib(WORK / 'before'):.0f} MiB"
        )


def speed() -> None:
    with (
        tempfile.TemporaryDirectory(dir=WORK) as folder,
        replica_set(Path(folder), "--oplogSize", "4096") as hosts,
        Client(hosts) as client,
    ):
        rng, url = random.Random(1), f"mongodb://{hosts}/shop"
        for start in range(0, DOCUMENTS, 50_000):
            client.shop.users.insert_many([user(number, rng) for number in range(start, start + 50_000)])
        client.admin.command("fsync")
        copying(client, url)
        streaming(client, url)
        fetched(url, Path(folder))
