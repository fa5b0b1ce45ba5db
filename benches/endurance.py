"""Workers under a steady load for a long time: with all well, and through an outage of S3."""

import contextlib
import itertools
import json
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import billing
import data
import polars
import s3
import sqs
from measure import ALLUVIUM, WORK, peak_mib, resident_mib, target

from harness import servers
from harness.proxy import HANG_UP

SOAK_MINUTES = 30
OUTAGE_MINUTES = 10
RECORDS_A_SECOND = 500
KEYS = 50_000
MOST_GROWTH = 1.15
MEMORY_MIB = 256


@dataclass
class Worker:
    name: str
    table: s3.Table
    process: subprocess.Popen[bytes]
    log: Path
    samples: list[float] = field(default_factory=list)

    def sample(self) -> None:
        if self.process.poll() is not None:
            raise SystemExit(f"{self.name} ended:\n{self.log.read_text()}")
        self.samples.append(resident_mib(self.process.pid))

    def send(self, records: list[data.Record]) -> None:
        if self.process.stdin:
            self.process.stdin.write("".join(json.dumps(record) + "\n" for record in records).encode())
            self.process.stdin.flush()

    def finish(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()
        else:
            self.process.send_signal(signal.SIGTERM)
        if self.process.wait():
            raise SystemExit(f"{self.name} failed:\n{self.log.read_text()}")


@contextlib.contextmanager
def worker(name: str, source: str, table: s3.Table, options: str, endpoints: dict[str, str]) -> Iterator[Worker]:
    command: list[str | Path] = [ALLUVIUM, "ingest", source, table.uri, f"--memory={MEMORY_MIB}MiB", *options.split()]
    stdin = subprocess.PIPE if source == "-" else subprocess.DEVNULL
    with tempfile.NamedTemporaryFile(dir=WORK) as log:
        environment = table.environment | endpoints
        process = subprocess.Popen(command, env=environment, stdin=stdin, stdout=log, stderr=log)
        try:
            yield Worker(name, table, process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def updates() -> Iterator[data.Record]:
    """Random updates, and one delete in twenty, as Debezium's PostgreSQL connector sends them."""
    rng = random.Random(8)
    for lsn in itertools.count(1):
        row = {"id": rng.randrange(KEYS), "version": lsn, "text": " ".join(rng.choices(data.WORDS, k=8))}
        images = {"op": "d", "before": row} if rng.random() < 0.05 else {"op": "u", "after": row}
        yield {**images, "source": {"db": "shop", "schema": "public", "table": "orders", "lsn": lsn}}


def check_mirror(table: s3.Table, count: int) -> None:
    expected = {}
    for event in itertools.islice(updates(), count):
        row = event.get("after") or event["before"]
        assert isinstance(row, dict)
        expected[row["id"]] = row["version"] if event["op"] == "u" else None
    found = table.scan().select("id", "version").collect().rows()
    if sorted(found) != sorted((id, version) for id, version in expected.items() if version):
        raise SystemExit(f"{table.uri} differs from the database that its events describe")


def check_clicks(table: s3.Table, count: int) -> None:
    rows, distinct = table.scan().select(polars.len(), polars.col("event_id").n_unique()).collect().row(0)
    if not rows == distinct == count:
        raise SystemExit(f"{table.uri} has {rows} rows, {distinct} of them distinct, and should have {count}")


def soak() -> None:
    seconds = SOAK_MINUTES * 60
    print(f"\nTwo workers for {SOAK_MINUTES} minutes, each with {RECORDS_A_SECOND} records a second", flush=True)
    often = "--flush-interval=1s --optimize-every=1m --vacuum-every=5m"
    with (
        s3.minio() as port,
        worker("appending", "-", s3.Table(port, "clicks"), often, {}) as appending,
        worker("mirroring", "-", s3.Table(port, "orders"), f"{often} --cdc=debezium --key=id", {}) as mirroring,
    ):
        feeds, started = (
            [(appending, data.clicks(seconds * RECORDS_A_SECOND)), (mirroring, updates())],
            time.monotonic(),
        )
        for second in range(seconds):
            for each, records in feeds:
                each.sample()
                each.send(list(itertools.islice(records, RECORDS_A_SECOND)))
            time.sleep(max(0, started + second + 1 - time.monotonic()))
        for each in (appending, mirroring):
            peak, step = peak_mib(each.process.pid), seconds // 6
            each.finish()
            medians = [statistics.median(each.samples[start : start + step]) for start in range(0, seconds, step)]
            sixths = " ".join(f"{mib:4.0f}" for mib in medians)
            print(f"  {each.name:10} {sixths} MiB by sixths, {peak:.0f} at most, {each.table.commits()} versions")
            growth = medians[-1] / medians[1]
            claim = f"the last sixth has {growth:.2f}x the memory of the second (at most {MOST_GROWTH}x)"
            target(claim, growth <= MOST_GROWTH and peak <= MEMORY_MIB)
        check_clicks(appending.table, seconds * RECORDS_A_SECOND)
        check_mirror(mirroring.table, seconds * RECORDS_A_SECOND)


def outage() -> None:
    count = 100_000
    print(f"\nA worker on a queue of {count:,} clicks, with S3 away for {OUTAGE_MINUTES} minutes", flush=True)
    with s3.minio() as port, billing.counter(port) as proxy, sqs.queue(data.file(WORK, data.clicks, count)) as queue:
        endpoints = {
            "AWS_ENDPOINT_URL_S3": servers.url(proxy.server_port),
            "AWS_ENDPOINT_URL_SQS": servers.url(queue.port),
        }
        options = "--flush-interval=1s --max-receivers=8"
        with worker("the worker", queue.url, s3.Table(port, "clicks"), options, endpoints) as each:

            def run_until(deleted: int) -> None:
                while len(queue.audit().deleted) < deleted:
                    each.sample()
                    time.sleep(0.2)

            run_until(count // 10)
            proxy.fault = lambda request: HANG_UP
            for _ in range(OUTAGE_MINUTES * 60):
                each.sample()
                time.sleep(1)
            deleted, back = len(queue.audit().deleted), time.monotonic()
            stored = each.table.scan().select(polars.len()).collect().item()
            proxy.fault = lambda request: None
            run_until(deleted + 1)
            resumed = time.monotonic() - back
            run_until(count)
            peak = peak_mib(each.process.pid)
            each.finish()
            warnings = [line for line in each.log.read_text().splitlines() if "nothing is lost" in line]
            check_clicks(each.table, count)
    print(f"  {len(warnings)} warnings, such as: {warnings[:1]}\n  it went on {resumed:.0f} s after S3 was back")
    target(f"during the outage, {deleted:,} messages were deleted and {stored:,} stored", deleted <= stored < count)
    target("it warned at least once a minute, and every message landed once", len(warnings) >= OUTAGE_MINUTES)
    target(f"{peak:.0f} MiB at most (within {MEMORY_MIB})", peak <= MEMORY_MIB)
