"""Mirroring PostgreSQL, with its server on the same two cores: the copy, the stream, and both through Debezium."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import polars
from append import TABLE
from measure import ALLUVIUM, ROOT, WORK, Run, compare, peak_mib, run, target

from harness.postgres import Postgres, postgres

ROWS = 5_000_000
UPDATES, TRANSACTIONS = 1_000_000, 1_000
MOST_MIB = 512
DB = "postgres"
ORDERS = f"""
    create table orders (
        id bigint, customer integer, status text, total numeric(12, 2), placed timestamptz, note text
    );
    insert into orders select n, hashint8(n) & 1048575, (array['new', 'paid', 'shipped', 'returned'])[n % 4 + 1],
        (hashint8(-n) & 1048575) / 100.0, '2026-01-01Z'::timestamptz + n * interval '1.37 s', md5(n::text)
    from generate_series(1::int8, {ROWS}) n;
    alter table orders add primary key (id);
"""
# The step shares no factor with the count of rows, so no row is met twice.
UPDATE = f"""
    update orders set status = 'changed', total = total + 1
    where id in (select n * 2654435761 %% {ROWS} + 1 from generate_series(%s::int8, %s::int8) n)
"""
SUMS = "select count(*), sum(id), sum(customer), sum(total), count(*) filter (where status = 'changed') from orders"
SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "20GB", "autovacuum": "off"}


def execute(server: Postgres, *statements: str) -> None:
    with server.connect() as connection:
        for statement in statements:
            connection.execute(statement)


def update(server: Postgres) -> str:
    """Gives the position after it."""
    each = UPDATES // TRANSACTIONS
    with server.connect() as connection:
        for start in range(0, UPDATES, each):
            connection.execute(UPDATE, [start, start + each - 1])
        return str(connection.execute("select pg_current_wal_lsn()").fetchall()[0][0])


def check(server: Postgres, measured: Run) -> Run:
    with server.connect() as connection:
        expected = connection.execute(SUMS).fetchall()[0]
    sums = [polars.col(name).cast(polars.Decimal(38, 2)).sum() for name in ("id", "customer", "total")]
    found = polars.scan_delta(str(TABLE)).select(polars.len(), *sums, (polars.col("status") == "changed").sum())
    if found.collect().row(0) != expected:
        raise SystemExit(f"the table has {found.collect().row(0)}, and the database {expected}")
    return measured


def ingest(server: Postgres) -> Run:
    measured = check(server, run([ALLUVIUM, "ingest", server.url(), TABLE, "--drain", "--slot", "mirror"]))
    if measured.peak_mib > MOST_MIB:
        target(f"it held {measured.peak_mib:.0f} MiB (at most {MOST_MIB})", False)
    return measured


def copy(server: Postgres) -> Run:
    shutil.rmtree(TABLE, ignore_errors=True)
    execute(server, "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = 'mirror'")
    return ingest(server)


def copying(server: Postgres) -> None:
    def duckdb() -> Run:
        shutil.rmtree(TABLE, ignore_errors=True)
        command: list[str | Path] = [sys.executable, ROOT / "benches/peers.py", "DuckDB", server.url(), TABLE]
        return check(server, run(command, os.environ | {"PYTHONPATH": str(ROOT / ".tools/duckdb")}))

    ways = {
        "psql, only reading": lambda: run(server.client("psql", DB, "-c", "copy orders to stdout")),
        "DuckDB + deltalake": duckdb,
        "Alluvium": lambda: copy(server),
    }
    seconds = compare(f"A copy of {ROWS:,} rows of six columns", ways)
    times = seconds["DuckDB + deltalake"] / seconds["Alluvium"]
    target(f"{times:.2f}x as fast as DuckDB's scanner into write_deltalake (at least 1.1x)", times >= 1.1)


def verifying(server: Postgres) -> None:
    ways = {"the copy": lambda: copy(server), "verify": lambda: run([ALLUVIUM, "verify", server.url(), TABLE])}
    seconds = compare(f"Verifying {ROWS:,} rows", ways, rounds=3)
    times = seconds["verify"] / seconds["the copy"]
    target(f"{times:.2f}x as long as their copy (at most 1.5x)", times <= 1.5)


def streaming(server: Postgres) -> None:
    before = WORK / "before"
    shutil.rmtree(before, ignore_errors=True)
    shutil.copytree(TABLE, before)
    execute(
        server, "create publication every for all tables", "select pg_copy_logical_replication_slot('mirror', 'start')"
    )
    end = update(server)

    def rewind() -> None:
        drop, again = "pg_drop_replication_slot('mirror')", "pg_copy_logical_replication_slot('start', 'mirror')"
        execute(server, f"select {drop}", f"select {again}")

    def only_read() -> Run:
        rewind()
        options = ["-o", "proto_version=1", "-o", "publication_names=every", "-F", "0", "-f", os.devnull]
        return run(server.client("pg_recvlogical", DB, "-S", "mirror", "--start", "-E", end, *options))

    def land() -> Run:
        rewind()
        shutil.rmtree(TABLE)
        shutil.copytree(before, TABLE)
        return ingest(server)

    title = f"{UPDATES:,} scattered updates in {TRANSACTIONS:,} transactions"
    seconds = compare(title, {"pg_recvlogical": only_read, "Alluvium": land})
    share = seconds["pg_recvlogical"] / seconds["Alluvium"]
    target(f"{share:.0%} of the rate of pg_recvlogical, which only reads (at least 80%)", share >= 0.8)


def speed() -> None:
    with postgres(**SETTINGS) as server:
        execute(server, ORDERS, "vacuum freeze analyze orders", "checkpoint")
        copying(server)
        verifying(server)
        streaming(server)


def through_debezium() -> None:
    """Debezium's embedded engine writes its events to a file, with no Kafka in between, and Alluvium lands that."""
    print(f"\nThe copy of {ROWS:,} rows and {UPDATES:,} updates through Debezium; one round", flush=True)
    folder = WORK / "debezium"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(TABLE, ignore_errors=True)
    folder.mkdir()
    with postgres(**SETTINGS) as server:
        execute(server, ORDERS, "vacuum freeze analyze orders", "checkpoint")
        for name, events in [("copy", ROWS), ("updates", UPDATES)]:
            if name == "updates":
                update(server)
            settings = json.dumps({"port": server.port, "events": events, "file": f"{name}.jsonl"})
            started, peak = time.perf_counter(), 0.0
            with (folder / "log").open("ab") as log:
                command: list[str | Path] = [sys.executable, ROOT / "benches/debezium_engine.py", settings]
                engine = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            while engine.poll() is None:
                peak = max(peak, peak_mib(engine.pid))
                time.sleep(0.05)
            captured = time.perf_counter() - started
            types = ["--key", "id", "--schema", "total decimal(12,2)", "--decimals", "base64"]
            landed = check(
                server, run([ALLUVIUM, "ingest", folder / f"{name}.jsonl", TABLE, "--cdc", "debezium", *types])
            )
            print(f"  {name:8} {captured:5.1f} s and {peak:.0f} MiB in Debezium, then {landed.seconds:.1f} s to land")
    shutil.rmtree(folder)
