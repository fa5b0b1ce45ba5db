"""What is confirmed, what is retained, and what happens when the log no longer goes on from the tables."""

import shutil
import signal
import subprocess
import urllib.request

import pytest
from support import postgres
from support.database import Database
from support.program import wait_until
from support.readers import count, exists, ids

from harness.servers import free_port

TABLE = ["create table t (id int primary key, n int)", "insert into t values (1, 0), (2, 0)"]
RESYNC = "run once with --resync '*'"


@pytest.fixture
def own(alluvium):
    """A database on a server that the test may stop."""
    with postgres.own_server() as server:
        database = Database(server, alluvium)
        database(*TABLE)
        yield database
        alluvium.stop_all()


def position(alluvium, db):
    return alluvium.status(db.lake / "_pipelines")["pipelines"]["default"]["database"]["position"]


def test_rows_that_share_a_position_are_counted_across_kills(db):
    db("create table t (n int)", "alter table t replica identity full")
    db.drain()
    with db.connect() as connection, connection.cursor().copy("copy t from stdin") as copy:
        copy.write("7\n" * 30000)
    for least in (1, 10000):
        worker = db.follow("--flush-messages", "100")
        wait_until(lambda: count(db.table("t")) >= least)  # noqa: B023
        worker.kill()
    db.drain()
    assert count(db.table("t")) == 30000


def test_transactions_land_in_the_order_of_their_commits(db):
    db(*TABLE)
    db.drain()
    with db.connect() as first, first.transaction():
        first.execute("insert into t values (3, 1)")
        db("update t set n = 1 where id = 1")
        db.drain()
        first.execute("update t set n = 2 where id = 1")
    db.drain()
    db.assert_mirrored("t")


def test_a_commit_that_starts_where_the_last_one_ended_is_not_skipped(db):
    db(*TABLE)
    db.drain()
    with db.connect() as first, first.transaction():
        first.execute("update t set n = 1 where id = 1")
        db("update t set n = 1 where id = 2")
        db.drain()
    db.drain()
    db.assert_mirrored("t")


def test_only_what_the_tables_hold_is_confirmed(db, alluvium):
    db(*TABLE, "create table unwanted (id int primary key)")
    db.drain("--include", "t")
    stored = position(alluvium, db)
    assert db.slot("confirmed_flush_lsn::text") == stored
    worker = alluvium.start("ingest", db.url, db.path, "--include", "t", "--flush-interval", "1h")
    db("update t set n = 1", "insert into unwanted values (1)", "select pg_current_xact_id()")
    end = db.value("select pg_current_wal_lsn()")
    wait_until(lambda: db(f"select from pg_stat_replication where write_lsn >= '{end}'"), "all to be received")
    assert db.slot("confirmed_flush_lsn::text") == stored
    worker.kill()
    db.drain("--include", "t")
    db.assert_mirrored("t")


def test_another_databases_writes_retain_no_wal(db, alluvium):
    db(*TABLE)
    port = free_port()
    worker = db.follow("--metrics", f"127.0.0.1:{port}")
    db.wait_until_mirrored(worker, "t")
    with db.server.connect() as other:
        other.execute(f"create table {db.name} as select generate_series(1, 100000)")
    end = db.value("select pg_current_wal_lsn()")
    wait_until(lambda: db.slot(f"confirmed_flush_lsn >= '{end}'"), "the slot to move")
    metrics = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read()
    )
    assert b"alluvium_retained_wal_bytes{" in metrics and b'alluvium_tables_left_out{pipeline="default"} 0' in metrics
    status = alluvium.status(db.table("t"))["pipelines"]["default"]["database"]
    assert status["slot"] == db.slot("slot_name") and status["retained_wal_bytes"] > 0 and status["lag_seconds"] < 120


def test_types_origins_and_messages_in_the_log_are_passed_over(db):
    db("create type mood as enum ('sad')", "create table t (id int primary key, mood mood)")
    db.drain()
    db(f"select pg_replication_origin_create('{db.name}')")
    origin = f"select pg_replication_origin_session_setup('{db.name}')"
    db(origin, "select pg_logical_emit_message(true, 'a', 'b'); insert into t values (1, 'sad')")
    db.drain()
    db.assert_mirrored("t")


def test_a_commit_that_has_not_waited_for_its_flush_is_drained(db):
    db(*TABLE)
    db.drain()
    db("set synchronous_commit = off", "update t set n = 1")
    db.drain()
    db.assert_mirrored("t")


def test_a_slot_that_another_reader_has_moved_stops_the_run(db):
    db(*TABLE)
    db.drain()
    db(
        "delete from t where id = 1",
        f"select pg_replication_slot_advance('{db.slot('slot_name')}', pg_current_wal_lsn())",
    )
    log = db.drain(code=1)["log"]
    assert "another reader has taken the changes" in log and RESYNC in log
    db.drain("--on-data-loss", "continue")
    db.assert_mirrored("t")


def test_a_slot_that_is_behind_is_no_gap(db):
    db(*TABLE)
    db.drain()
    name = db.slot("slot_name")
    db(f"select pg_copy_logical_replication_slot('{name}', 'older')", "insert into t values (3, 0)")
    db.drain()
    db(f"select pg_drop_replication_slot('{name}')", f"select pg_copy_logical_replication_slot('older', '{name}')")
    db("update t set n = 1 where id = 3")
    assert db.drain()["messages"] == 1
    db.assert_mirrored("t")


def test_detach_removes_what_was_made_and_a_resync_starts_again(db, alluvium):
    db(*TABLE)
    worker = db.follow()
    db.wait_until_mirrored(worker, "t")
    assert "stop its pipeline first" in alluvium.run("detach", db.url, db.path, code=1).stderr
    assert "check the path" in alluvium.run("detach", db.url, "elsewhere/{table}", code=1).stderr
    worker.terminate()
    worker.wait()
    alluvium.run("detach", db.url, db.path)
    assert not db("select from pg_publication") and not db(
        f"select from pg_replication_slots where database = '{db.name}'"
    )
    db("delete from t where id = 1")
    assert RESYNC in db.drain(code=1)["log"]
    assert not db(f"select from pg_replication_slots where database = '{db.name}'")
    db.drain("--resync", "*")
    db.assert_mirrored("t")


def test_a_second_worker_waits_and_takes_over(db):
    db(*TABLE)
    first = db.follow()
    db.wait_until_mirrored(first, "t")
    second = db.follow()
    wait_until(lambda: "another worker" in db.log.read_text())
    db("update t set n = 1")
    db.wait_until_mirrored(first, "t")
    first.kill()
    db("update t set n = 2")
    db.wait_until_mirrored(second, "t")


def test_a_slot_that_has_lost_its_wal_stops_the_run(own):
    own.drain()
    own("alter system set max_slot_wal_keep_size = 0", "select pg_reload_conf()")
    while own.slot("wal_status") != "lost":
        own("update t set n = n + 1", "select pg_switch_wal()", "checkpoint")
    assert "has removed WAL" in own.drain(code=1)["log"]
    own("alter system reset max_slot_wal_keep_size", "select pg_reload_conf()")
    own.drain("--resync", "*")
    own.assert_mirrored("t")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT])
def test_the_server_can_go_away_while_changes_wait_and_come_back(own, alluvium, how):
    own.drain()
    worker = alluvium.start("ingest", own.url, own.path, "--flush-interval", "1h")
    for key in (3, 4):
        own(f"insert into t values ({key}, 0)")
        end = own.value("select pg_current_wal_lsn()")
        wait_until(lambda: own(f"select from pg_stat_replication where write_lsn >= '{end}'"))  # noqa: B023
        if key == 3:
            own.server.stop(how)
            own.server.start()
    worker.terminate()
    assert worker.wait() == 0 and b"trying again" in worker.stderr.read()
    own.drain()
    own.assert_mirrored("t")


def back_up(db):
    db.server.stop()
    db.server.as_owner("cp", "-a", db.server.data, db.server.folder / "backup")
    db.server.start()


def restore(db, promotes):
    db.server.stop()
    shutil.rmtree(db.server.data)
    (db.server.folder / "backup").rename(db.server.data)
    if promotes:
        db.server.as_owner("touch", db.server.data / "standby.signal")
    db.server.start()
    if promotes:
        db("select pg_promote()")


@pytest.mark.parametrize("promotes", [False, True])
def test_a_restore_that_lacks_landed_changes_stops_the_run(own, promotes):
    own("create table log (n int)", "alter table log replica identity full")
    own.drain()
    back_up(own)
    own("create table filler as select generate_series(1, 300000)", "drop table filler")
    own("update t set n = 1", "delete from t where id = 2", "insert into t values (3, 1)", "insert into log values (1)")
    own.drain()
    restore(own, promotes)
    log = own.drain(code=1)["log"]
    assert "restored" in log and RESYNC in log
    own.drain("--resync", "*")
    own.assert_mirrored("t", "log")
    own("update t set n = 5", "insert into t values (3, 5)", "insert into log values (5)")
    own.drain()
    own.assert_mirrored("t", "log")


def test_a_failover_that_has_all_landed_changes_is_followed(own):
    own.drain()
    own("update t set n = 1")
    back_up(own)
    restore(own, promotes=True)
    own("insert into t values (3, 0)")
    assert own.drain()["log"] == ""
    own.assert_mirrored("t")


def test_another_server_at_the_address_stops_the_run(own):
    own.drain()
    own.server.stop()
    shutil.rmtree(own.server.data)
    own.server.create()
    own.server.start()
    subprocess.run(own.server.client("psql", "postgres", "-c", f"create database {own.name}"), check=True)
    own(TABLE[0])
    assert "not the one that has been mirrored" in own.drain(code=1)["log"]
    assert exists(own.table("t")) and ids(own.table("t")) == [1, 2]
