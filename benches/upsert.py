"""Scattered updates to a local table: beside MERGE, each on a table that it loaded, and at ten times the rows."""

import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import changes
import data
import delta_merge
import polars
from changes import COMMITS, UPDATES
from deltalake import DeltaTable
from measure import ALLUVIUM, MIB, WORK, Run, run, target

from harness.proxy import Proxy
from harness.servers import BUCKET, SEALED, client, minio

ROUNDS = 3
ROWS = 5_000_000
MEMORY_MIB = 512
TABLE = WORK / "table"


@dataclass(frozen=True, order=True)
class Updating:
    run: Run
    written_mib: float
    """Every new file in the table's folder, the log's too."""
    commit_seconds: float
    """The median time from one commit to the next, which leaves out the index build."""

    def __str__(self) -> str:
        return (
            f"{self.run.seconds:6.2f} s  {self.run.cpu_seconds:6.2f} s CPU  {self.run.peak_mib:5.0f} MiB peak"
            f"  {self.written_mib:7.1f} MiB written  {self.commit_seconds * 1000:5.0f} ms a commit"
        )


def commit_times(entries: list[Path]) -> list[float]:
    """Of the log entries that add files."""
    commits = [[json.loads(line) for line in entry.read_bytes().splitlines()] for entry in sorted(entries)]
    adding = [actions for actions in commits if any("add" in action for action in actions)]
    return [
        action["commitInfo"]["timestamp"] / 1000 for actions in adding for action in actions if "commitInfo" in action
    ]


def update(name: str, command: list[str | Path], base: Path, rows: int) -> Updating:
    shutil.rmtree(TABLE, ignore_errors=True)
    shutil.copytree(base, TABLE, copy_function=os.link)
    before = set(TABLE.rglob("*"))
    measured = run(command, {**os.environ, **SEALED})
    written = [path for path in TABLE.rglob("*") if path.is_file() and path not in before]
    times = commit_times([path for path in written if path.parent == TABLE / "_delta_log" and path.suffix == ".json"])
    if len(times) != COMMITS:
        raise SystemExit(f"{name} made {len(times)} commits, not {COMMITS}")
    changes.check_orders(name, polars.scan_delta(str(TABLE)), rows, changes.updated_orders(range(rows)))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return Updating(measured, sum(path.stat().st_size for path in written) / MIB, statistics.median(gaps))


def loaded_table(rows: int) -> Path:
    """From a snapshot, with the default options."""
    path, events = WORK / "loaded", data.file(WORK, changes.order_snapshot, rows)
    shutil.rmtree(path, ignore_errors=True)
    run([ALLUVIUM, "ingest", events, path, "--cdc", "debezium", "--key", "id"])
    return path


def by_alluvium(base: Path, rows: int, *more: str | Path) -> Updating:
    options = f"--cdc debezium --key id --deletion-vectors on --flush-messages {UPDATES} --memory {MEMORY_MIB}MiB"
    events = data.file(WORK, changes.order_updates, rows)
    return update("Alluvium", [ALLUVIUM, "ingest", events, TABLE, *options.split(), *more], base, rows)


def by_merge(rows: int, base: Path | None = None) -> Updating:
    events = data.file(WORK, changes.order_updates, rows)
    return update(
        "MERGE",
        [sys.executable, delta_merge.__file__, events, TABLE, str(UPDATES)],
        base or changes.base_table(rows),
        rows,
    )


def report(name: str, rounds: tuple[Updating, ...]) -> Updating:
    """Prints and gives the median round."""
    median = sorted(rounds)[len(rounds) // 2]
    spread = f"{min(rounds).run.seconds:.2f} to {max(rounds).run.seconds:.2f} s" if len(rounds) > 1 else "one round"
    print(f"  {name:16} {median}  ({spread})", flush=True)
    return median


def check_memory(rounds: tuple[Updating, ...]) -> None:
    peak = max(updating.run.peak_mib for updating in rounds)
    target(f"{peak:.0f} MiB in the worst round (at most {MEMORY_MIB})", peak <= MEMORY_MIB)


def speed() -> None:
    print(f"\n{COMMITS} commits of {UPDATES:,} updates to {ROWS:,} rows; the median of {ROUNDS} rounds", flush=True)
    loaded = loaded_table(ROWS)
    upserts = tuple(by_alluvium(loaded, ROWS) for _ in range(ROUNDS))
    ours, theirs = report("Alluvium", upserts), report("delta-rs MERGE", (by_merge(ROWS),))
    faster, fewer = theirs.run.seconds / ours.run.seconds, theirs.written_mib / ours.written_mib
    target(f"{faster:.1f}x as fast as MERGE (at least 50x), with the same rows", faster >= 50)
    target(f"{fewer:.0f}x fewer bytes written (at least 100x)", fewer >= 100)
    check_memory(upserts)


def downstream() -> None:
    print(f"\nThe same updates with the feed or a history; the median of {ROUNDS} rounds", flush=True)
    history, begun, first = WORK / "history", WORK / "history-begun", WORK / "first.jsonl"

    def with_option(base: Path, *option: str | Path) -> Updating:
        shutil.rmtree(history, ignore_errors=True)
        if "--history" in option:
            shutil.copytree(begun, history, copy_function=os.link)
        return by_alluvium(base, ROWS, *option, "--report", WORK / "report.json")

    loaded, medians = loaded_table(ROWS), {}
    options = {"neither": [], "the feed": ["--change-feed", "on"], "a history": ["--history", str(history)]}
    for name, option in options.items():
        if name == "a history":
            # It begins with the table's rows, once.
            for folder in (history, begun):
                shutil.rmtree(folder, ignore_errors=True)
            with data.file(WORK, changes.order_snapshot, ROWS).open("rb") as events:
                first.write_bytes(events.readline())
            run([ALLUVIUM, "ingest", first, loaded, "--cdc", "debezium", "--key", "id", *option])
            history.rename(begun)
        rounds = tuple(with_option(loaded, *option) for _ in range(ROUNDS))
        medians[name] = report(name, rounds)
        check_memory(rounds)
    merged = WORK / "merged"
    shutil.rmtree(merged, ignore_errors=True)
    shutil.copytree(changes.base_table(ROWS), merged, copy_function=os.link)
    DeltaTable(merged).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    faster = report("MERGE, its feed on", (by_merge(ROWS, merged),)).run.seconds / medians["the feed"].run.seconds
    target(f"{faster:.1f}x as fast as MERGE, each with its feed (at least 10x)", faster >= 10)
    requests(loaded_table(ROWS))


def requests(loaded: Path) -> None:
    """On S3, where each run starts from a table of its own."""
    events = data.file(WORK, changes.order_updates, ROWS)
    with tempfile.TemporaryDirectory(dir=WORK) as folder, minio(Path(folder)) as port, Proxy(port, False) as proxy:
        environment = {**os.environ, **SEALED, "AWS_ENDPOINT_URL_S3": proxy.url}
        for name, option in [
            ("neither", []),
            ("feed", ["--change-feed", "on"]),
            ("history", ["--history", "s3://lake/past"]),
        ]:
            for path in (path for path in loaded.rglob("*") if path.is_file()):
                client("s3", port).upload_file(str(path), BUCKET, f"{name}/{path.relative_to(loaded)}")
            words = [f"s3://lake/{name}", "--cdc", "debezium", "--key", "id", "--flush-messages", str(UPDATES), *option]
            run([ALLUVIUM, "ingest", events, *words], environment)
            made = proxy.take()
            kinds = dict(sorted(Counter(request.kind for request in made).items()))
            print(f"  {name:8} {kinds}, {sum(request.read for request in made) / MIB:.0f} MiB read")


def scale() -> None:
    print(f"\n{COMMITS} commits of {UPDATES:,} updates as the table grows; the median of {ROUNDS} rounds", flush=True)
    turns = [[by_alluvium(changes.base_table(rows), rows) for rows in (ROWS, 10 * ROWS)] for _ in range(ROUNDS)]
    small, large = zip(*turns, strict=True)
    report(f"{ROWS:,} rows", small)
    report(f"{10 * ROWS:,} rows", large)
    before, after = (statistics.median(updating.commit_seconds for updating in rounds) for rounds in (small, large))
    target(f"a commit takes {after / before:.2f}x as long at ten times the rows (at most 2x)", after <= 2 * before)
    check_memory(large)
