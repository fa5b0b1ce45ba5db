"""Killed at random during the copy and the stream, while the database is written to: every table ends equal to it."""

import contextlib
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support.database import LARGE
from support.program import wait_until
from support.readers import count, query

SEEDS = range(int(os.environ.get("KILL_SEEDS", "2")))
KEYS = 400
TABLES = f"""
    create table orders (id int primary key, n int, terms text, note text);
    insert into orders select n, 0, left({LARGE}, 2500) || n, repeat('x', 500) from generate_series(1, {KEYS}, 2) n;
    create table parts (id int primary key, n int, terms text) partition by hash (id);
    create table even partition of parts for values with (modulus 2, remainder 0);
    create table odd partition of parts for values with (modulus 2, remainder 1);
    insert into parts select id, n, terms from orders;
    create table log (id int, n int, terms text);
    alter table log replica identity full;
    insert into log select n / 2, 0, 'a' from generate_series(1, 60) n;
"""


def kill_again_and_again(db, rng, times, *options):
    """Each run dies soon after a few commits, or whenever it has lasted long enough."""

    def commits():
        return len(list(db.lake.glob("**/_delta_log/*.json")))

    for _ in range(times):
        wanted, deadline = commits() + rng.randint(1, 8), time.monotonic() + rng.uniform(0.2, 4)
        worker = db.follow(*options)
        wait_until(lambda: commits() >= wanted or time.monotonic() > deadline)  # noqa: B023
        time.sleep(rng.random() / 20)
        assert worker.poll() is None, db.log.read_text()
        worker.kill()
        worker.wait()


def change(rng):
    table, key, other = rng.choice(["orders", "orders", "parts", "log"]), rng.randrange(KEYS), rng.randrange(KEYS)
    return rng.choice(
        [
            *[f"insert into {table} (id, n, terms) values ({key}, 0, left({LARGE}, 2500)) on conflict do nothing"] * 2,
            *[f"update {table} set n = n + 1 where id between {key} and {key + 5}"] * 3,
            f"update {table} set terms = left({LARGE}, 2500) where id = {key}",
            *[f"update {table} set id = {other} where id = {key}"] * 4,
            f"delete from {table} where id = {key}",
        ]
    )


def migration(rng):
    table, name, other = rng.choice(["orders", "orders", "parts", "log"]), *rng.sample("abc", 2)
    return rng.choice(
        [
            *[f"alter table {table} add {name} int default {rng.randrange(100)}"] * 3,
            *[f"update {table} set {name} = id where id % 7 = {rng.randrange(7)}"] * 3,
            f"alter table {table} add {name} int",
            *[f"alter table {table} rename {name} to {other}"] * 2,
            *[f"alter table {table} drop {name}"] * 2,
            f"alter table {table} alter n type bigint using n + 1",
            f"vacuum full {table}",
            f"vacuum {table}",
        ]
    )


def write(db, rng, stop, statement, pause):
    with db.connect() as connection:
        while not stop.wait(rng.random() * pause):
            statements = [statement(rng) for _ in range(rng.randint(1, 4) if statement is change else 1)]
            with contextlib.suppress(psycopg.IntegrityError, psycopg.ProgrammingError, psycopg.errors.DeadlockDetected):
                connection.execute(";".join(statements))


@pytest.mark.parametrize("migrates", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_under_random_transactions(db, seed, migrates):
    rng, stop = random.Random(seed), threading.Event()
    db(TABLES)
    writers = [(change, 0.05)] * 3 + [(migration, 0.4)] * migrates
    with ThreadPoolExecutor(len(writers)) as pool:
        running = [pool.submit(write, db, random.Random(rng.random()), stop, *writer) for writer in writers]
        try:
            kill_again_and_again(db, rng, 8, "--flush-messages", "25")
            kill_again_and_again(db, rng, 12, "--flush-messages", "300")
        finally:
            stop.set()
    for writer in running:
        writer.result()
    db.drain()
    db.assert_mirrored("orders", "parts", "log")


def test_under_pgbench(db):
    subprocess.run(db.server.client("pgbench", db.name, "--initialize", "--quiet"), check=True)
    db("alter table pgbench_history replica identity full")
    load = subprocess.Popen(db.server.client("pgbench", db.name, "--client=2", "--rate=200", "--time=600"))
    try:
        kill_again_and_again(db, random.Random(0), 2, "--flush-messages", "3000")
        assert count(db.table("pgbench_accounts")) < 100_000
        kill_again_and_again(db, random.Random(1), 10, "--flush-messages", "8000")
    finally:
        load.kill()
        load.wait()
    others = "select from pg_stat_activity where application_name = 'pgbench' and datname = current_database()"
    wait_until(lambda: not db(others))
    db.drain()
    db.assert_mirrored(*(f"pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")))


def test_a_killed_copy_goes_on_where_it_was(db):
    def before_the_first_gap():
        """Ranges are read side by side, so later rows may land first."""
        landed = query(db.table("t"), "select id from t")["id"].to_pylist()
        return min(set(range(1, 20002)) - set(landed)) - 1

    db("create table t as select generate_series(1, 20000) id", "alter table t add primary key (id)")
    worker = db.follow("--flush-messages", "500")
    wait_until(lambda: count(db.table("t")) > 5000 and before_the_first_gap() > 5000)
    worker.kill()
    worker.wait()
    copied = before_the_first_gap()
    assert db.drain()["rows"] < 20000 - copied + 3000
    db.assert_mirrored("t")
