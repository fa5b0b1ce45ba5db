"""Has Trino read, compact and vacuum our tables between runs, and Spark read their files. See docs/tables/engines.md.

The tables are on MinIO, since Trino does not commit to a folder.
"""

import base64
import contextlib
import io
import math
import os
import subprocess
import sys
import tempfile
import traceback
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import boto3
import pyarrow.parquet
import pytest
import trino_server
from support import every_type, readers, servers
from support.changes import change
from support.program import ROOT, Program, lines, numbered
from support.stream import Stream, next_second
from trino_server import QueryFailed, Trino

from harness.servers import BUCKET, SEALED

MIRROR = ("--cdc", "debezium", "--envelope", "keyed")


@dataclass
class Lake:
    """What a check works with. The program and its folder are the check's own."""

    alluvium: Any
    trino: Trino
    s3: Any
    kinesis_port: int

    def new_table(self) -> Any:
        options = {**SEALED, "AWS_ENDPOINT_URL": self.s3.meta.endpoint_url}
        return readers.Remote(f"s3://{BUCKET}/{uuid.uuid4().hex}", options)

    def read(self, uri: str) -> bytes:
        return bytes(self.s3.get_object(Bucket=BUCKET, Key=uri.removeprefix(f"s3://{BUCKET}/"))["Body"].read())

    def select(self, table: Any, columns: str, where: str = "true") -> list[list[Any]]:
        return self.trino.query(f"select {columns} from {self.trino.register(table)} where {where} order by id")

    def assert_rows(self, table: Any, rows: list[dict[str, Any]]) -> None:
        """Trino, delta-rs and Polars each find just these rows, in the columns that they have."""
        values = [list(row.values()) for row in rows]
        assert self.select(table, ", ".join(rows[0])) == values
        assert [[row[name] for name in rows[0]] for row in readers.rows(table)] == values

    def optimize(self, table: Any) -> None:
        self.trino.query(f"alter table {self.trino.register(table)} execute optimize")
        checkpoint = self.read(f"{table}/_delta_log/{readers.delta(table).version():020}.checkpoint.parquet")
        assert "trino" in pyarrow.parquet.read_metadata(io.BytesIO(checkpoint)).created_by

    def vacuum(self, table: Any) -> None:
        self.trino.query(f"call system.vacuum('lake', '{self.trino.register(table)}', '0s')")

    def maintain(self, table: Any, rows: list[dict[str, Any]]) -> None:
        self.assert_rows(table, rows)
        self.optimize(table)
        self.vacuum(table)
        self.assert_rows(table, rows)


def files_land_once(lake: Lake) -> None:
    table, folder = lake.new_table(), lake.alluvium.folder / "logs"
    folder.mkdir()
    # The second round passes version 100, so that each engine builds a checkpoint on the other's.
    for start, stop in (0, 20), (20, 130), (130, 150):
        with (folder / "growing.jsonl").open("ab") as growing:
            growing.write(lines(numbered(start, stop - 5)))
        (folder / f"whole-{start}.jsonl").write_bytes(lines(numbered(stop - 5, stop)))
        lake.alluvium.ingest(folder, table, "--flush-messages", 1)
        lake.maintain(table, numbered(0, stop))
        lake.alluvium.ingest(folder, table)
        lake.assert_rows(table, numbered(0, stop))


def a_replaced_file_lands_once(lake: Lake) -> None:
    """Its offset falls, and Trino's checkpoint keeps only the greatest version of a `txn`."""
    table, path = lake.new_table(), lake.alluvium.folder / "export.jsonl"
    for start, stop in (0, 40), (40, 50), (50, 53):
        path.write_bytes(lines(numbered(start, stop)))
        lake.alluvium.ingest(path, table, "--flush-messages", 2)
        lake.maintain(table, numbered(0, stop))
        lake.alluvium.ingest(path, table)
        lake.assert_rows(table, numbered(0, stop))


def kinesis_resumes(lake: Lake) -> None:
    table, stream = lake.new_table(), Stream(lake.kinesis_port, shards=2)
    command = ("ingest", stream, table, "--flush-messages", 5, "--max-records-per-fetch", 5)
    for turn, reshard in enumerate([stream.split, stream.merge, stream.split]):
        start = 60 * turn
        stream.put(numbered(start, start + 30))
        reshard(0)
        stream.put(numbered(start + 30, start + 60))
        lake.alluvium.run(*command, "--until", next_second())
        lake.maintain(table, numbered(0, start + 60))
    lake.alluvium.run(*command, "--until", next_second())
    lake.assert_rows(table, numbered(0, 180))


def mirror(lake: Lake, table: Any, vectors: str, between_runs: Callable[[Any, list[dict[str, Any]]], None]) -> None:
    """Deletes enough rows for their markers to need a file, and later replays the inserts."""
    options = (*MIRROR, "--deletion-vectors", vectors, "--flush-messages", 1200)
    inserts = [change("c", row, 1 + row["id"]) for row in numbered(0, 3000, turn=0)]
    deletes = [change("d", row, 5000 + row["id"]) for row in numbered(0, 1100)]
    lake.alluvium.land([*inserts, *deletes], table, *options)
    rows = {row["id"]: row for row in numbered(1100, 3000, turn=0)}
    for turn in 1, 2:
        between_runs(table, list(rows.values()))
        updated = numbered(2900 + 20 * turn, 3000 + 20 * turn, turn=turn)
        updates = [change("u", row, 10_000 * turn + row["id"]) for row in updated]
        lake.alluvium.land([*updates, *inserts], table, *options)
        rows |= {row["id"]: row for row in updated}
    lake.assert_rows(table, list(rows.values()))


def a_keyed_table_without_deletion_vectors(lake: Lake) -> None:
    mirror(lake, lake.new_table(), "off", lake.maintain)


def a_keyed_table_with_deletion_vectors(lake: Lake) -> None:
    def maintain(table: Any, rows: list[dict[str, Any]]) -> None:
        for chore in lake.optimize, lake.vacuum:
            with pytest.raises(QueryFailed, match="deletionVectors"):
                chore(table)
        lake.assert_rows(table, rows)

    mirror(lake, lake.new_table(), "on", maintain)


def with_bad_record(start: int, stop: int) -> list[object]:
    return [*numbered(start, stop), f"{{broken {start}"]


def dead_letters_outside_the_table_are_kept(lake: Lake) -> None:
    table, letters = lake.new_table(), lake.new_table()
    for start in 0, 10, 20:
        records = with_bad_record(start, start + 10)
        report = lake.alluvium.land(records, table, "--dead-letters", letters, "--flush-messages", 4)
        assert "Trino" not in report["log"], report["log"]
        lake.maintain(table, numbered(0, start + 10))
        if start:
            lake.optimize(letters)
            lake.vacuum(letters)
    kept = lake.select(letters, "from_utf8(bytes)")
    assert sorted(kept) == [["{broken 0"], ["{broken 10"], ["{broken 20"]], kept


def dead_letters_inside_the_table_are_warned_of_and_missed(lake: Lake) -> None:
    table = lake.new_table()
    lake.alluvium.land(with_bad_record(0, 10), table, "--flush-messages", 4)
    lake.optimize(table)
    warning = lake.alluvium.land(numbered(10, 20), table)["log"]
    assert "Trino" in warning and "--dead-letters" in warning, warning
    lake.vacuum(table)
    assert not readers.exists(table / "_dead_letters")
    refusal = lake.alluvium.land(with_bad_record(20, 30), table, code=1)["log"]
    assert "--dead-letters" in refusal, refusal
    assert not readers.exists(table / "_dead_letters")
    lake.assert_rows(table, numbered(0, 20))


def as_trino_sends(value: Any, kind: str) -> Any:
    match value:
        case dict() if kind.startswith("map"):
            return {key: as_trino_sends(inner, "") for key, inner in value.items()}
        case dict() | list():
            return [as_trino_sends(inner, "") for inner in (value.values() if isinstance(value, dict) else value)]
        case float() if not math.isfinite(value):
            return str(Decimal(value))
        # Trino rounds Delta's `timestamp` to milliseconds.
        case datetime() if value == datetime.max.replace(tzinfo=UTC):
            return "+10000-01-01 00:00:00.000 UTC"
        case datetime() if value.tzinfo:
            value += timedelta(microseconds=500)
            return value.replace(tzinfo=None).isoformat(" ", "milliseconds") + " UTC"
        case datetime():
            return value.isoformat(" ", "microseconds")
        case date() | Decimal():
            return str(value)
        case bytes():
            return base64.b64encode(value).decode()
    return value


def land_every_type(lake: Lake, table: Any, *options: str) -> list[dict[str, Any]]:
    numbers = range(2 * every_type.ROWS)
    records = [*every_type.records(numbers), "{broken"]
    lake.alluvium.land(records, table, "--schema", every_type.SCHEMA, "--flush-messages", every_type.ROWS, *options)
    return list(every_type.expected(numbers))


def trino_reads_every_type(lake: Lake) -> None:
    table = lake.new_table()
    rows = land_every_type(lake, table, "--partition-by", "part")
    for state in "as landed", "compacted":
        for name, (kind, _) in every_type.COLUMNS.items():
            found = [value for (value,) in lake.select(table, name)]
            assert found == [as_trino_sends(row[name], kind) for row in rows], (state, name, found)
        for where, wanted in [
            ("is_nan(real64)", [0, 6]),
            ("real64 = 0", [3, 9]),
            ("real32 > 1", [1, 4, 7, 10]),
            ("day < date '1583-01-01'", [0, 2, 6, 8]),
            ("instant > timestamp '2100-01-01 00:00:00 UTC'", [1, 7]),
        ]:
            assert [number for (number,) in lake.select(table, "id", where)] == wanted, (state, where)
        lake.alluvium.run("optimize", table)


def trino_reads_scattered_integers(lake: Lake) -> None:
    table, (schema, records, rows) = lake.new_table(), every_type.scattered()
    lake.alluvium.land(records, table, "--schema", schema)
    for name in rows[0]:
        assert lake.select(table, name) == [[as_trino_sends(row[name], "")] for row in rows], name


def trino_compacts_timestamps_to_milliseconds(lake: Lake) -> None:
    """Nothing that we write can prevent this, so the docs warn of it."""
    table, time = lake.new_table(), datetime(2024, 1, 1, 0, 0, 0, 123456, UTC)
    lake.alluvium.land(numbered(0, 2, time=time.isoformat()), table, "--flush-messages", 1)
    assert readers.rows(table) == numbered(0, 2, time=time)
    lake.optimize(table)
    assert readers.rows(table) == numbered(0, 2, time=time.replace(microsecond=123000))


def spark_reads_the_files(lake: Lake) -> None:
    def gather(name: str, table: Path) -> Path:
        folder: Path = lake.alluvium.folder / name
        folder.mkdir()
        for path in map(Path, readers.delta(table).file_uris()):
            (folder / path.name).hardlink_to(path)
        return folder

    def copied(folder: Path) -> list[dict[str, Any]]:
        found = pyarrow.parquet.read_table(folder / "copy").to_pylist(maps_as_pydicts="strict")
        return sorted(found, key=lambda row: row["id"])

    table = lake.alluvium.folder / "table"
    rows = land_every_type(lake, table)
    landed = gather("landed", table)
    lake.alluvium.run("optimize", table)
    compacted, letters = gather("compacted", table), gather("letters", table / "_dead_letters")
    schema, records, scattered_rows = every_type.scattered()
    lake.alluvium.land(records, table.with_name("other"), "--schema", schema)
    scattered = gather("scattered", table.with_name("other"))
    copy_with_spark(lake.alluvium.folder, [landed, compacted, letters, scattered])
    assert copied(scattered) == scattered_rows
    for folder in landed, compacted:
        assert every_type.comparable(copied(folder)) == every_type.comparable(rows)
    assert [letter["bytes"] for letter in copied(letters)] == [b"{broken"]


def copy_with_spark(home: Path, folders: Iterable[Path]) -> None:
    packages = ROOT / ".tools/spark"
    environment = {
        **SEALED,
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(packages),
        "SPARK_HOME": str(packages / "pyspark"),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    command = [sys.executable, ROOT / "scripts/spark_copy.py", *folders]
    done = subprocess.run(list(map(str, command)), cwd=home, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


CHECKS = [
    files_land_once,
    a_replaced_file_lands_once,
    kinesis_resumes,
    a_keyed_table_without_deletion_vectors,
    a_keyed_table_with_deletion_vectors,
    dead_letters_outside_the_table_are_kept,
    dead_letters_inside_the_table_are_warned_of_and_missed,
    trino_reads_every_type,
    trino_reads_scattered_integers,
    trino_compacts_timestamps_to_milliseconds,
    spark_reads_the_files,
]


def main(words: list[str]) -> int:
    checks = [check for check in CHECKS if not words or any(word in check.__name__ for word in words)]
    if not checks:
        sys.exit(f"no check has such a name; they are {', '.join(check.__name__ for check in CHECKS)}")
    os.environ.update(SEALED)
    failures = 0
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())

        def new_folder() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        s3_url = f"http://127.0.0.1:{stack.enter_context(servers.minio(new_folder()))}"
        kinesis_port = stack.enter_context(servers.kinesis_local(new_folder()))
        trino = stack.enter_context(trino_server.serving(new_folder(), s3_url))
        s3 = boto3.client("s3", endpoint_url=s3_url)
        for check in checks:
            alluvium = Program(new_folder())
            alluvium.env["AWS_ENDPOINT_URL_S3"] = s3_url
            alluvium.env["AWS_ENDPOINT_URL_KINESIS"] = f"http://127.0.0.1:{kinesis_port}"
            try:
                check(Lake(alluvium, trino, s3, kinesis_port))
                print(f"ok      {check.__name__}", flush=True)
            except Exception:
                failures += 1
                print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
            finally:
                alluvium.stop_all()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
