"""Reading Kinesis: how much of the quota a backlog gets, and what many idle shards cost."""

import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import data
import kinesis
import polars
import s3
from deltalake import DeltaTable
from kinesis_server import BYTES_A_SECOND, KEY_BYTES, ROUND_TRIP_SECONDS
from measure import ALLUVIUM, MIB, WORK, cpu_seconds, peak_mib, target

from harness import servers
from harness.proxy import Proxy

BODIES = 10_000
# The most records that a shard takes in a second.
FULL_RATE = 1000.0
FLUSH_INTERVAL = "1s"
WARM_UP_SECONDS = 10
STEADY_SECONDS = 30

BACKLOGGED_SHARDS = 8
BACKLOG_SECONDS = 6 * 3600
COMMIT_SECONDS = 0.5
SMALL_BUFFER_RECORDS = 1000
# What --prefetch counts for each record, beyond its bytes.
OVERHEAD_BYTES = 200

BUSY_SHARDS, IDLE_SHARDS = 5, 495
IDLE_PERIOD_SECONDS = 30
MEMORY_MIB = 128


def slow_commits(port: int) -> Proxy:
    proxy = Proxy(port, keeps_bodies=False)
    proxy.fault = lambda request: time.sleep(COMMIT_SECONDS) if request.is_commit else None
    return proxy


@dataclass(frozen=True)
class Reading:
    audit: kinesis.Audit
    landed_share: float
    """Of the quota. If this is well below the share that was read, the buffer was only filling up."""
    commits: int
    cpu_seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return (
            f"{self.audit.quota_share:6.1%} read  {self.landed_share:4.0%} landed in {self.commits:2} commits"
            f"  {self.audit.throttled:3} of {self.audit.calls['GetRecords']:4} calls throttled"
            f"  {self.cpu_seconds / self.audit.seconds:4.2f} cores  {self.peak_mib:4.0f} MiB peak"
        )


def bodies() -> Path:
    return data.file(WORK, data.clicks, BODIES)


def record_bytes() -> float:
    return statistics.mean(map(len, bodies().read_bytes().splitlines())) + KEY_BYTES


@contextlib.contextmanager
def ingesting(stream: kinesis.Stream, table: str, options: list[str], environment: dict[str, str]) -> Iterator[int]:
    """Gives the id of a process that has warmed up, and then stops it gracefully."""
    command = [str(ALLUVIUM), "ingest", kinesis.SOURCE, table, "--flush-interval", FLUSH_INTERVAL, *options]
    log = WORK / "ingest.log"
    with servers.running(command, environment | {"AWS_ENDPOINT_URL_KINESIS": servers.url(stream.port)}, log) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(WARM_UP_SECONDS)
        if process.returncode is None:
            yield process.pid
            process.terminate()
        if process.wait():
            raise SystemExit(f"alluvium failed:\n{log.read_text()}")


def rows(table: DeltaTable, version: int) -> int:
    table.load_as_version(version)
    return int(polars.DataFrame(table.get_add_actions())["num_records"].sum())


def check(table: DeltaTable, shards: int) -> None:
    """Each shard goes round the same bodies from the first, so no body can have landed more often than one before."""
    found = polars.scan_delta(table).group_by("event_id").len().collect()
    landed = dict(found.iter_rows())
    counts = [landed.get(json.loads(line)["event_id"], 0) for line in bodies().read_bytes().splitlines()]
    if counts != sorted(counts, reverse=True) or counts[0] - counts[-1] > shards:
        raise SystemExit(f"{table.table_uri} has lost or doubled records")


def read_backlog(table: s3.Table, options: list[str]) -> Reading:
    with (
        kinesis.stream(bodies(), BACKLOG_SECONDS, [FULL_RATE] * BACKLOGGED_SHARDS) as stream,
        slow_commits(table.port) as slow,
        ingesting(stream, table.uri, options, {"AWS_ENDPOINT_URL_S3": servers.url(slow.server_port)}) as pid,
    ):
        first, before, cpu_before = table.commits() - 1, stream.audit(), cpu_seconds(pid)
        time.sleep(STEADY_SECONDS)
        last, audit, cpu = table.commits() - 1, stream.audit() - before, cpu_seconds(pid) - cpu_before
        peak = peak_mib(pid)
    check(table.open(), BACKLOGGED_SHARDS)
    landed = (rows(table.open(), last) - rows(table.open(), first)) * record_bytes()
    return Reading(audit, landed / (BACKLOGGED_SHARDS * BYTES_A_SECOND * audit.seconds), last - first, cpu, peak)


def backlogged() -> None:
    print(
        f"\nShares of the read quota of {BACKLOGGED_SHARDS} backlogged shards"
        f" ({BACKLOGGED_SHARDS * BYTES_A_SECOND // MIB} MiB a second) over {STEADY_SECONDS} s, with records of"
        f" {record_bytes():.0f} bytes, {ROUND_TRIP_SECONDS * 1000:.0f} ms to Kinesis,"
        f" {COMMIT_SECONDS * 1000:.0f} ms for each commit and --flush-interval {FLUSH_INTERVAL}"
    )
    small = f"{BACKLOGGED_SHARDS * SMALL_BUFFER_RECORDS * (record_bytes() + OVERHEAD_BYTES) / 1024:.0f}KiB"
    ways = {
        "default": [],
        "fetching in turn": ["--prefetch", "0"],
        f"{SMALL_BUFFER_RECORDS:,} records a shard": [
            *("--prefetch", small),
            *("--max-records-per-fetch", str(SMALL_BUFFER_RECORDS)),
        ],
    }
    readings = []
    with s3.minio() as port:
        for index, (name, options) in enumerate(ways.items()):
            readings.append(read_backlog(s3.Table(port, f"way-{index}"), options))
            print(f"  {name:22}{readings[-1]}", flush=True)
    audit = readings[0].audit
    target(f"{audit.quota_share:.1%} of the read quota (at least 95%)", audit.quota_share >= 0.95)
    target(f"{audit.throttled_share:.2%} of calls throttled (under 1%)", audit.throttled_share < 0.01)


def idle() -> None:
    print(
        f"\n{BUSY_SHARDS} shards with {FULL_RATE:,.0f} records a second, and {IDLE_SHARDS} with one every"
        f" {IDLE_PERIOD_SECONDS} s, over {STEADY_SECONDS} s with --flush-interval {FLUSH_INTERVAL}"
    )
    rates = [FULL_RATE] * BUSY_SHARDS + [1 / IDLE_PERIOD_SECONDS] * IDLE_SHARDS
    # At this age every shard has a record, and so a position.
    with tempfile.TemporaryDirectory(dir=WORK) as table, kinesis.stream(bodies(), IDLE_PERIOD_SECONDS, rates) as stream:
        with ingesting(stream, table, ["--memory", f"{MEMORY_MIB}MiB"], {}) as pid:
            before, cpu_before = stream.audit(), cpu_seconds(pid)
            time.sleep(STEADY_SECONDS)
            after, cpu, peak = stream.audit(), cpu_seconds(pid) - cpu_before, peak_mib(pid)
        check(DeltaTable(table), len(rates))
        sizes = [entry.stat().st_size / 1024 for entry in Path(table, "_delta_log").glob("*.json")]
    if unread := after.quota_seconds.count(0):
        raise SystemExit(f"{unread} shards were never read")
    audit = after - before
    reads = audit.calls["GetRecords"] / audit.seconds
    print(
        f"  {reads:.0f} reads a second ({reads / len(rates):.2f} a shard), {audit.throttled_share:.2%} throttled,"
        f" {cpu / audit.seconds:.2f} cores"
    )
    print(f"  a log entry: {statistics.median(sizes):.1f} KiB (the median of {len(sizes)}), {max(sizes):.1f} at most")
    target(f"{peak:.0f} MiB peak (within --memory {MEMORY_MIB}MiB)", peak <= MEMORY_MIB)
