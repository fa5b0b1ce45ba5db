"""Many small commits in one process, with upkeep on: neither their time nor the memory may grow."""

import itertools
import json
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import data
import polars
from deltalake import DeltaTable
from measure import ALLUVIUM, WORK, resident_mib, target

from harness import servers

COMMITS = 20_000
MESSAGES = 10
"""In each commit."""
TRIAL_COMMITS = 500
# The default periods, counted in commits at the default flush interval of a minute.
HOUR, DAY, WEEK = 60, 24 * 60, 7 * 24 * 60
SAMPLE_SECONDS = 0.05
MOST_GROWTH = 1.5
LANDING = "STREAMING UPDATE"


def ingest(table: Path, commits: int, options: list[str]) -> list[tuple[float, float]]:
    """Gives samples of the time and the resident memory."""
    clicks, log, samples = data.file(WORK, data.clicks, commits * MESSAGES), WORK / "ingest.log", []
    command: list[str | Path] = [ALLUVIUM, "ingest", clicks, table, "--flush-messages", str(MESSAGES), *options]
    with servers.running(command, {}, log) as process:
        while process.poll() is None:
            samples.append((time.time(), resident_mib(process.pid)))
            time.sleep(SAMPLE_SECONDS)
    # Upkeep that fails only warns.
    if process.returncode or "warning:" in log.read_text():
        raise SystemExit(f"alluvium failed:\n{log.read_text()}")
    return samples


def history(table: Path) -> defaultdict[str, list[float]]:
    """The times of the commits, by operation."""
    times = defaultdict(list)
    for entry in sorted((table / "_delta_log").glob("*.json")):
        actions = map(json.loads, entry.read_bytes().splitlines())
        info = next(action["commitInfo"] for action in actions if "commitInfo" in action)
        times[info["operation"]].append(info["timestamp"] / 1000)
    return times


def check(table: Path, commits: int) -> None:
    ids = polars.scan_delta(table).select("event_id").collect()["event_id"]
    if commits != COMMITS or not len(ids) == ids.n_unique() == COMMITS * MESSAGES:
        raise SystemExit(f"{table} has {len(ids)} rows from {commits} commits, not {MESSAGES} from each of {COMMITS}")


def fortnight() -> None:
    print(f"\n{COMMITS:,} commits of {MESSAGES} clicks to a local table, with upkeep on", flush=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        trial, table = Path(folder, "trial"), Path(folder, "table")
        ingest(trial, TRIAL_COMMITS, [])
        first, *_, last = history(trial)[LANDING]
        hour, day, week = ((last - first) / (TRIAL_COMMITS - 1) * commits for commits in (HOUR, DAY, WEEK))
        retention = {"delta.deletedFileRetentionDuration": f"interval {max(2, round(week))} seconds"}
        DeltaTable.create(table, DeltaTable(trial).schema(), configuration=retention)
        periods = f"--optimize-every {hour * 1000:.0f}ms --vacuum-every {day * 1000:.0f}ms"
        print(f"  {periods}, and replaced files are kept for {max(2, round(week))} s", flush=True)
        samples = ingest(table, COMMITS, periods.split())
        times = history(table)
        check(table, len(times[LANDING]))
        live, stored = len(DeltaTable(table).file_uris()), len(list(table.glob("*.parquet")))

    means, memory = [], []
    for quarter in range(4):
        landed = times[LANDING][quarter * COMMITS // 4 : (quarter + 1) * COMMITS // 4]
        start, end, gaps = landed[0], landed[-1], [later - earlier for earlier, later in itertools.pairwise(landed)]
        resident = [mib for when, mib in samples if start <= when <= end]
        done = Counter(operation for operation in times for when in times[operation] if start <= when <= end)
        means.append(statistics.mean(gaps))
        memory.append(statistics.median(resident))
        print(
            f"  quarter {quarter + 1}  {means[-1] * 1000:5.2f} ms a commit ({max(gaps) * 1000:4.0f} at most)"
            f"  {memory[-1]:4.0f} MiB resident ({max(resident):4.0f} at most)"
            f"  {done['OPTIMIZE']:3} optimizes  {done['VACUUM START']:2} vacuums"
        )
    print(f"  at the end, {live:,} data files are live, and {stored - live:,} wait for a vacuum")
    if not times["OPTIMIZE"] or not times["VACUUM START"]:
        raise SystemExit("upkeep did not run")
    for name, (before, *_, after) in {"the commit time": means, "the memory": memory}.items():
        claim = f"the last quarter has {after / before:.2f}x {name} of the first (at most {MOST_GROWTH}x)"
        target(claim, after <= MOST_GROWTH * before)
