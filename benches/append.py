"""Appending JSON files: speed beside the peers, and memory."""

import os
import shutil
import sys
from pathlib import Path

import data
import peers
import polars
from measure import ALLUVIUM, BASELINE, MIB, WORK, Run, parquet_mib, run, target

ROUNDS = 5
TABLE = WORK / "table"
CLICKS = 2_000_000


def land(command: list[str | Path], rows: int) -> Run:
    shutil.rmtree(TABLE, ignore_errors=True)
    measured = run(command)
    found = polars.scan_delta(str(TABLE)).select(polars.len()).collect().item()
    if found != rows:
        raise SystemExit(f"{command} landed {found} rows, not {rows}")
    return measured


def race(source: Path, rows: int) -> None:
    commands: dict[str, list[str | Path]] = {"Alluvium": [ALLUVIUM, "ingest", source, TABLE]}
    commands |= {name: [sys.executable, peers.__file__, name, source, TABLE] for name in peers.PEERS}
    commands |= {"baseline": [BASELINE, "ingest", source, TABLE]} if BASELINE else {}
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    sizes: dict[str, float] = {}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            runs[name].append(land(command, rows))
            sizes[name] = parquet_mib(TABLE)

    size = source.stat().st_size
    print(f"\n{source.name}: {size / MIB:.0f} MiB, {size // rows} bytes a record; the median of {ROUNDS} rounds")
    medians = {name: sorted(measured)[ROUNDS // 2] for name, measured in runs.items()}
    for name, median in medians.items():
        print(
            f"  {name:20} {median.seconds:5.2f} s ({min(runs[name]).seconds:.2f} to {max(runs[name]).seconds:.2f})"
            f"  {median.cpu_seconds:5.2f} s CPU  {median.peak_mib:5.0f} MiB peak  {sizes[name]:6.1f} MiB of Parquet"
        )
    if BASELINE:
        print(f"  {medians['baseline'].seconds / medians['Alluvium'].seconds:.2f}x as fast as the baseline")
    ratio = min(medians[name].seconds for name in peers.PEERS) / medians["Alluvium"].seconds
    target(f"{ratio:.1f}x the faster peer (at least 2x)", ratio >= 2)
    target("files no larger than pyarrow + deltalake's", sizes["Alluvium"] <= sizes["pyarrow + deltalake"])
    target("within 512 MiB", max(measured.peak_mib for measured in runs["Alluvium"]) <= 512)


def speed() -> None:
    race(data.file(WORK, data.clicks, CLICKS), CLICKS)
    race(data.file(WORK, data.traces, 500_000), 500_000)


def memory() -> None:
    tenfold = WORK / "tenfold"
    shutil.rmtree(tenfold, ignore_errors=True)
    tenfold.mkdir()
    for copy in range(10):
        os.link(data.file(WORK, data.clicks, CLICKS), tenfold / f"{copy}.jsonl")
    tenants = data.file(WORK, data.tenant_clicks, CLICKS)
    print("\nPeak memory")
    for name, source, rows, limit, options in [
        ("20 million clicks", tenfold, 10 * CLICKS, 512, []),
        ("20 million clicks", tenfold, 10 * CLICKS, 128, []),
        ("2 million clicks in 5,000 partitions", tenants, CLICKS, 512, ["--partition-by", "tenant"]),
    ]:
        measured = land([ALLUVIUM, "ingest", source, TABLE, "--memory", f"{limit}MiB", *options], rows)
        commits = len(list((TABLE / "_delta_log").glob("*.json")))
        target(
            f"{name}: {measured.peak_mib:.0f} MiB of {limit}, {measured.seconds:.1f} s, {commits} commits",
            measured.peak_mib <= limit,
        )
