"""The whole bill for scattered updates on S3, upkeep included, beside MERGE; and what they cost a reader."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import billing
import changes
import data
import delta_merge
import s3
from deltalake import write_deltalake
from measure import ALLUVIUM, MIB, WORK, run, target

from harness.proxy import Request

ROWS = 5_000_000
UPDATES = 1000
# An hour at the default flush interval, which has one optimize and this share of a vacuum.
COMMITS = 60
VACUUMS = 1 / 24
# The first is left out, with the start of the process and the opening of the table.
MERGES = 4
SCANS = 3

# List prices in us-east-1: a GB for the 7 days until its vacuum, and a second of a 2 GB function on Arm.
DOLLARS_A_KEPT_GIB = 0.023 * 7 * 24 / 730
DOLLARS_A_SECOND = 2 * 0.0000133334


@dataclass(frozen=True)
class Work:
    requests: list[Request]
    seconds: float
    commits: float
    """How many share its cost."""

    @property
    def written(self) -> int:
        """A table that does not grow has replaced as much as has been written to it."""
        return sum(request.written for request in self.requests)

    def bill(self) -> list[float]:
        """For a million commits: requests, storage and compute."""
        requests = billing.dollars_a_million(billing.tally(self.requests), 1)
        storage, compute = self.written / 2**30 * DOLLARS_A_KEPT_GIB, self.seconds * DOLLARS_A_SECOND
        return [dollars / self.commits for dollars in (requests, storage * 1e6, compute * 1e6)]

    def __str__(self) -> str:
        requests = billing.describe(billing.tally(self.requests))
        return f"{requests}; {self.written / MIB:.1f} MiB written; {self.seconds:.2f} s"


def hour_of_updates(rows: int) -> Iterator[data.Record]:
    return changes.postgres_events("u", changes.updated_orders(range(rows), COMMITS, UPDATES))


def minutes_of_updates(rows: int) -> Iterator[data.Record]:
    return changes.postgres_events("u", changes.updated_orders(range(rows), MERGES, UPDATES))


def filled(port: int, name: str) -> s3.Table:
    table = s3.Table(port, name)
    write_deltalake(table.uri, changes.order_reader(ROWS), partition_by="country", storage_options=table.environment)
    return table


def counted(table: s3.Table, command: list[str | Path], commits: float) -> Work:
    with billing.counter(table.port) as counter:
        measured = run(command, replace(table, port=counter.server_port).environment)
    return Work(counter.take(), measured.seconds, commits)


def check(table: s3.Table, commits: int) -> None:
    changes.check_orders(table.uri, table.scan(), ROWS, changes.updated_orders(range(ROWS), commits, UPDATES))


def commit_ends(table: s3.Table, work: Work, commits: int) -> list[int]:
    ends = [end for end, request in enumerate(work.requests, 1) if request.is_commit]
    if len(ends) != commits:
        raise SystemExit(f"{table.uri} took {len(ends)} commits, not {commits}")
    return ends


def by_merge(table: s3.Table) -> Work:
    events = data.file(WORK, minutes_of_updates, ROWS)
    work = counted(table, [sys.executable, delta_merge.__file__, events, table.uri, str(UPDATES)], MERGES)
    first, *_, last = commit_ends(table, work, MERGES)
    seconds = work.requests[last - 1].arrived - work.requests[first - 1].arrived
    return Work(work.requests[first:last], seconds, MERGES - 1)


def by_alluvium(table: s3.Table) -> Work:
    options = f"--cdc debezium --key id --deletion-vectors on --flush-messages {UPDATES}"
    events = data.file(WORK, hour_of_updates, ROWS)
    work = counted(table, [ALLUVIUM, "ingest", events, table.uri, *options.split()], COMMITS)
    commit_ends(table, work, COMMITS)
    return work


def scan(table: s3.Table) -> str:
    """What a new reader pays to open the table and read all of it."""
    times = []
    with billing.counter(table.port) as counter:
        for _ in range(SCANS):
            started = time.perf_counter()
            replace(table, port=counter.server_port).scan().collect()
            times.append(time.perf_counter() - started)
            requests = counter.take()
    tally, read = billing.tally(requests), sum(request.read for request in requests)
    return (
        f"{len(table.open().file_uris()):4} files {read / MIB:6.1f} MiB read {sorted(times)[SCANS // 2]:6.2f} s"
        f"  ${billing.dollars_a_million(tally, 1) / 1000:.3f} a thousand scans for {billing.describe(tally)}"
    )


def price(name: str, *works: Work) -> float:
    """Prints a line of the bill, and gives its total."""
    lines = [sum(dollars) for dollars in zip(*(work.bill() for work in works), strict=True)]
    print(f"  {name:24}" + "".join(f"{dollars:10,.2f}" for dollars in [*lines, sum(lines)]))
    return sum(lines)


def hour() -> None:
    partitions = len(changes.COUNTRIES)
    print(f"\nCommits of {UPDATES:,} scattered updates to {ROWS:,} rows in {partitions} partitions on S3", flush=True)
    with s3.minio() as port:
        merged, upserted = filled(port, "merged"), filled(port, "upserted")
        merges = by_merge(merged)
        check(merged, MERGES)
        scans = {"after MERGE": scan(merged)}
        upserts = by_alluvium(upserted)
        check(upserted, COMMITS)
        scans["before optimize"] = scan(upserted)
        optimize = counted(upserted, [ALLUVIUM, "optimize", upserted.uri], COMMITS)
        vacuum = counted(upserted, [ALLUVIUM, "vacuum", upserted.uri], COMMITS / VACUUMS)
        check(upserted, COMMITS)
        scans["after optimize"] = scan(upserted)

    parts = {f"{COMMITS} commits": upserts, "optimize": optimize, "vacuum": vacuum}
    for name, work in ({f"{MERGES - 1} MERGE commits": merges} | parts).items():
        print(f"  {name:24}{work}")
    print(
        f"  {'$ a million commits':24}" + "".join(f"{line:>10}" for line in ["requests", "storage", "compute", "all"])
    )
    theirs, ours = price("delta-rs MERGE", merges), price("Alluvium", *parts.values())
    for name, work in zip(["commits", "optimize", "vacuum"], parts.values(), strict=True):
        price(f"  {name}", work)
    print(f"  A full scan by Polars; the median of {SCANS}")
    for name, cost in scans.items():
        print(f"    {name:18}{cost}")
    target(f"a commit costs {1 - ours / theirs:.1%} less than MERGE's (at least 90%)", ours <= 0.1 * theirs)
