"""`verify`: a mirror is compared with its database, and repaired."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.changes import change, typed
from support.database import QUICK
from support.program import wait_until
from support.readers import count, delta, query, rows
from support.stored import holders

KEY = {"ALLUVIUM_HASH_KEY": "k" * 32}


def verify(source, *options, code=0, env=None):
    done = source.alluvium.run(
        "verify", source.url, source.path, "--json", "--wait", "0s", *options, code=code, env=env
    )
    return json.loads(done.stdout)


def found(outcome, kind):
    [table] = outcome["tables"].values()
    return table[kind]["count"], table[kind]["keys"]


def unseen(db, statements):
    """Changes that are in no publication, so that the mirror never hears of them."""
    publication = db.value("select pubname from pg_publication")
    db(f"alter publication {publication} set (publish = '')", statements)
    db(f"alter publication {publication} set (publish = 'insert, update, delete, truncate')")


def test_one_missing_one_extra_and_one_altered_row_are_found_among_many_and_repaired(db):
    db(
        "create table t (id int primary key, note text)",
        "insert into t select n, md5(n::text) from generate_series(1, 200000) n",
    )
    db.drain()
    assert verify(db)["equal"]
    unseen(
        db, "insert into t values (0, 'new'); delete from t where id = 777; update t set note = null where id = 99999"
    )
    outcome = verify(db, code=1)
    expected = {"missing": (1, [{"id": 0}]), "extra": (1, [{"id": 777}]), "different": (1, [{"id": 99999}])}
    assert {kind: found(outcome, kind) for kind in expected} == expected and outcome["complete_as_of"]
    verify(db, "--repair")
    assert verify(db)["equal"]
    changed = query(db.table("t"), "select id, note from t where id in (0, 777, 99999) order by id").to_pylist()
    assert changed == [{"id": 0, "note": "new"}, {"id": 99999, "note": None}] and count(db.table("t")) == 200_000


def test_there_is_no_false_alarm_under_pgbench(db):
    subprocess.run(db.server.client("pgbench", db.name, "--initialize", "--quiet"), check=True)
    db("alter table pgbench_history replica identity full")
    db.drain()
    worker = db.follow()
    load = subprocess.Popen(db.server.client("pgbench", db.name, "--client=2", "--rate=100", "--time=600"))
    try:
        wait_until(lambda: count(db.table("pgbench_history")) > 0)
        outcome = json.loads(db.alluvium.run("verify", db.url, db.path, "--json", "--repair").stdout)
    finally:
        load.kill()
        load.wait()
    assert outcome["equal"] and len(outcome["tables"]) == 4 and not outcome["complete_as_of"]
    assert sum(table["changed_meanwhile"] for table in outcome["tables"].values()) > 0
    db.wait_until_mirrored(worker, "pgbench_branches", "pgbench_history")


def test_the_remembered_options_hold_and_a_repair_is_told_downstream(db, tmp_path):
    db("create table t (id int primary key, email text, card text, n int)")
    db("insert into t values (1, 'a', 'x', 1), (2, 'b', 'y', 2), (3, 'c', 'z', -1), (4, 'd', 'w', 4)")
    options = ["--hash", "email", "--drop", "card", "--where", "n > `0`", "--transform", "twin: n", "--metadata"]
    options += ["--deletes", "mark", "--change-feed", "on", "--history", tmp_path / "history"]
    db.drain(*options, env=KEY)
    assert verify(db, env=KEY)["equal"]
    assert "ALLUVIUM_HASH_KEY" in db.alluvium.run("verify", db.url, db.path, code=2).stderr
    unseen(
        db,
        "update t set card = 'other' where id = 1; update t set email = 'B' where id = 2; delete from t where id = 4",
    )
    outcome = verify(db, "--repair", env=KEY)
    assert [found(outcome, kind)[1] for kind in ("missing", "extra", "different")] == [[], [{"id": 4}], [{"id": 2}]]
    assert [(row["id"], row["_deleted"]) for row in rows(db.table("t"))] == [(1, False), (2, False), (4, True)]
    history = rows(tmp_path / "history/public/t", "_sequence")
    assert sorted((row["id"], row["_op"]) for row in history[-2:]) == [(2, "snapshot"), (4, "delete")]
    table = delta(db.table("t"))
    assert table.load_cdf(starting_version=table.version()).read_all().num_rows == 4
    db("update t set n = 9 where id = 2", "insert into t values (4, 'back', '', 5)")
    db.drain(*options, env=KEY)
    assert verify(db, env=KEY)["equal"]


def test_a_repair_of_a_stopped_mirror_is_not_undone_by_the_changes_that_it_had_missed(db):
    db("create table t (id int primary key, n int)", "insert into t values (1, 0), (2, 0)")
    db.drain()
    db("update t set n = 1", "update t set n = 2", "insert into t values (3, 0)", "delete from t where id > 1")
    assert "compared as it stands" in db.alluvium.run("verify", db.url, db.path, "--repair").stdout
    db.assert_mirrored("t")
    db("insert into t values (2, 5)")
    db.drain(*QUICK)
    db.assert_mirrored("t")


def test_a_table_with_no_key_is_compared_by_its_rows(db):
    db("create table t (n int)", "alter table t replica identity full", "insert into t values (1), (1), (2)")
    db.drain()
    assert verify(db)["equal"]
    unseen(db, "insert into t values (1); delete from t where n = 2")
    outcome = verify(db, code=1)
    assert (found(outcome, "missing"), found(outcome, "extra")) == ((1, [{"n": 1}]), (1, [{"n": 2}]))
    assert "--resync" in db.alluvium.run("verify", db.url, db.path, "--repair", code=1).stderr


def test_a_mirror_that_debezium_feeds_is_repaired_and_loses_its_warning(db, alluvium):
    db("create table t (id int primary key, n int not null default 7)", "insert into t values (1), (2)")
    number = {"type": "int32", "optional": False}
    events = [
        typed(change("r", {"id": 1}, 10, db=db.name), id=number),
        typed(change("c", {"id": 2, "n": 7}, 20, db=db.name), id=number, n=number | {"default": 7}),
    ]
    for event in events:
        alluvium.land([event], db.path, "--cdc", "debezium", "--envelope", "keyed")
    assert alluvium.status(db.table("t"))["notices"]
    assert found(verify(db, "--repair"), "different") == (1, [{"id": 1}])
    db.assert_mirrored("t")
    assert verify(db)["equal"] and not alluvium.status(db.table("t"))["notices"]


def test_a_collection_is_compared_and_repaired(shop):
    shop["users"].insert_many([{"_id": id, "name": "a", "tags": [{"n": 1}]} for id in [1, 2, "three", 4.5]])
    shop.drain()
    shop["users"].update_one({"_id": 1}, {"$set": {"seen.at": 3}})
    shop.drain()
    assert verify(shop)["equal"]
    shop["users"].update_one({"_id": "three"}, {"$set": {"tags.0.n": 2, "new": True}})
    shop["users"].delete_one({"_id": 2})
    shop["users"].insert_one({"_id": 5})
    outcome = verify(shop, "--repair")
    assert [found(outcome, kind)[0] for kind in ("missing", "extra", "different")] == [1, 1, 1]
    shop.assert_mirrored("users")
    shop["users"].update_one({"_id": "three"}, {"$push": {"tags": {"n": 3}}})
    shop.drain()
    shop.assert_mirrored("users")


@pytest.mark.parametrize("statement", ["drop table u", "alter table u rename to v"])
def test_a_mirror_whose_table_is_gone_is_reported_and_keeps_its_rows(db, statement):
    db("create table t (id int primary key); create table u (id int primary key); insert into u values (1)")
    db.drain()
    db(statement)
    assert verify(db, "--repair", code=1)["not_in_database"] == [str(db.table("u"))]
    assert count(db.table("u")) == 1


@pytest.mark.parametrize("path", ["public/t", "public/{table}"])
def test_part_of_a_lake_is_compared_with_its_own_options(db, alluvium, tmp_path, path):
    db("create table a (id int primary key, card text); create table t (id int primary key, card text, n int)")
    db("insert into a values (1, 'x'); insert into t values (1, 'secret', 1)")
    file = tmp_path / "pipelines.toml"
    file.write_text(
        f'[pipelines.shop]\nsource = "{db.url}"\ntable = "{db.path}"\ndrain = true\n'
        '[pipelines.shop.tables."public.t"]\ndrop = ["card"]\n'
    )
    alluvium.run("run", file)
    alluvium.run("verify", db.url, db.lake / path)
    unseen(db, "update t set n = 2")
    alluvium.run("verify", db.url, db.lake / path, "--repair")
    assert [row["n"] for row in rows(db.table("t"))] == [2] and not holders(db.lake, "secret")


def test_rows_with_no_key_that_come_and_go_raise_no_alarm(db):
    db("create table t (n int)", "alter table t replica identity full", "insert into t select generate_series(1, 50)")
    db.drain()
    db.follow()
    with ThreadPoolExecutor() as pool:
        check = pool.submit(db.alluvium.run, "verify", db.url, db.path)
        while not check.done():
            db("delete from t; insert into t select generate_series(1, 50)")
            time.sleep(0.02)
        assert "equal" in check.result().stdout


@pytest.mark.parametrize("migration", ["rename n to m", "alter n type text using 'n' || n", "add m int default 7"])
def test_a_mirror_that_has_not_followed_a_migration_is_not_repaired(db, migration):
    db("create table t (id int primary key, n int)", "insert into t values (1, 1)")
    db.drain()
    db(f"alter table t {migration}")
    version = delta(db.table("t")).version()
    assert verify(db, "--repair", code=1)["migrated"] == [str(db.table("t"))]
    assert delta(db.table("t")).version() == version
    db.drain()
    assert verify(db)["equal"]
