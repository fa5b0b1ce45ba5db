"""Memory on inputs and tables of awkward shapes, each at two sizes."""

import json
import random
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import polars
from data import Record
from deltalake import DeltaTable
from measure import ALLUVIUM, WORK, run, target

LIMIT_MIB = 128
PLACE = WORK / "shapes"
TABLE = PLACE / "table"
MIRROR = ["--cdc", "debezium", "--key", "id"]
MEMORY = ["--memory", f"{LIMIT_MIB}MiB"]

Command = list[str | Path]
Case = Callable[[int], Command]
"""Makes what a run of a size needs, and gives the command to measure."""


def write(name: str, records: Iterable[Record]) -> Path:
    with (PLACE / name).open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return PLACE / name


def event(op: str, lsn: int, row: Record) -> Record:
    return {"op": op, "after": row, "source": {"connector": "postgresql", "db": "shop", "table": "pages", "lsn": lsn}}


def small_files(count: int) -> Command:
    (PLACE / "in").mkdir()
    for number in range(count):
        write(f"in/{number}.jsonl", [{"id": number}])
    return ["ingest", PLACE / "in", TABLE, *MEMORY]


def wide_rows(count: int) -> Command:
    rng = random.Random(1)
    ids = rng.sample(range(count), count)
    rows = (event("r", 1, {"id": id, "n": 0, "text": rng.randbytes(50_000).hex()}) for id in ids)
    run([ALLUVIUM, "ingest", write("rows.jsonl", rows), TABLE, *MIRROR, *MEMORY])
    return ["optimize", TABLE, *MEMORY]


def unchanged_values(count: int) -> Command:
    wide_rows(count)
    updates = (event("u", 2 + id, {"id": id, "n": 1, "text": "__debezium_unavailable_value"}) for id in range(count))
    return ["ingest", write("updates.jsonl", updates), TABLE, *MIRROR, *MEMORY]


def many_files(count: int) -> Command:
    """In commits of a thousand, and a checkpoint."""
    run([ALLUVIUM, "ingest", write("first.jsonl", [{"id": 0}]), TABLE])
    entry = (TABLE / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    [add] = [action["add"] for action in map(json.loads, entry) if "add" in action]
    for version, start in enumerate(range(1, count, 1000), 1):
        names = [f"{number}-{add['path']}" for number in range(start, min(start + 1000, count))]
        for name in names:
            shutil.copyfile(TABLE / add["path"], TABLE / name)
        write(f"table/_delta_log/{version:020}.json", ({"add": add | {"path": name}} for name in names))
    DeltaTable(TABLE).create_checkpoint()
    return ["optimize", TABLE, *MEMORY]


def many_files_status(count: int) -> Command:
    many_files(count)
    return ["status", TABLE]


def sparse_fields(count: int) -> Command:
    return ["ingest", write("in.jsonl", ({f"field{id % 900}": id} for id in range(count))), TABLE, *MEMORY]


def sparse_upserts(count: int) -> Command:
    records: Iterable[Record] = ({"id": id, f"field{id % 900}": id} for id in range(count))
    return ["ingest", write("in.jsonl", records), TABLE, "--key", "id", *MEMORY]


def dead_letters(count: int) -> Command:
    run([ALLUVIUM, "ingest", write("first.jsonl", [{"id": 0}]), TABLE])
    records = write("in.jsonl", ({"id": id, "new": id} for id in range(1, count)))
    run([ALLUVIUM, "ingest", records, TABLE, "--schema-changes", "reject"], code=1)
    return ["redrive", TABLE, "--schema-changes", "add", *MEMORY]


CASES: list[tuple[str, Case, int]] = [
    ("one-line files in a folder", small_files, 20_000),
    ("updates that lack a 100 KB value", unchanged_values, 3000),
    ("keyed rows of 100 KB, optimized", wide_rows, 25_000),
    ("files in a table, optimized", many_files, 150_000),
    ("files in a table, for status", many_files_status, 150_000),
    ("records with one of 900 fields", sparse_fields, 500_000),
    ("such records with --key", sparse_upserts, 100_000),
    ("dead letters, redriven", dead_letters, 1_000_000),
]


def live_rows() -> int:
    return int(polars.scan_delta(str(TABLE)).select(polars.len()).collect().item())


def memory() -> None:
    print(f"\nAwkward shapes, with --memory {LIMIT_MIB}MiB")
    for name, case, largest in CASES:
        for count in (largest // 10, largest):
            shutil.rmtree(PLACE, ignore_errors=True)
            PLACE.mkdir()
            measured = run([ALLUVIUM, *case(count)])
            if live_rows() != count:
                raise SystemExit(f"{count} {name} gave {live_rows()} rows")
            target(
                f"{count:,} {name}: {measured.peak_mib:.0f} MiB, {measured.seconds:.1f} s",
                measured.peak_mib <= LIMIT_MIB,
            )
    shutil.rmtree(PLACE)
