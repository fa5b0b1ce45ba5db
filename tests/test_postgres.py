"""Mirroring PostgreSQL: rows, keys, tables and options."""

import json
import signal

import pytest
from support import debezium
from support.database import LARGE
from support.function import LANDED, SCHEDULED
from support.program import wait_until
from support.readers import actions, commits, count, delta, exists, ids, letters, query, rows, types

ORDERS = "create table orders (id int primary key, status text, terms text)"
FILL = f"insert into orders select n, 'new', {LARGE} || n from generate_series(1, 5) n"


def test_every_table_is_copied_and_then_followed(db, alluvium):
    db(ORDERS, FILL, "create table empty (id uuid primary key, at timestamptz)", "create schema other")
    db('create table other."Odd/Name; --" ("Key" int primary key, "a ""b" text)')
    db("""insert into other."Odd/Name; --" values (1, 'x')""")
    report = db.drain()
    assert (report["rows"], report["log"]) == (6, "")
    assert rows(db.lake / "other/Odd~2FName~3B~20--")[0]['a_"b'] == "x"
    assert types(db.table("empty"))["at"] == "timestamp"
    assert {row["_snapshot"] for row in rows(db.table("orders"))} == {True}
    db("update orders set status = 'paid' where id < 3", "delete from orders where id = 3")
    db("insert into empty values (gen_random_uuid(), now())", "begin; delete from orders; rollback")
    assert db.drain()["rows"] == 3
    db.assert_mirrored("orders")
    assert rows(db.table("empty"))[0]["id"] == str(db.value("select id from empty"))
    assert db.drain()["messages"] == 0


def test_one_table_needs_no_placeholder_and_two_are_refused(db, alluvium, table):
    db(ORDERS, FILL, "create table lines (id int primary key)")
    assert "would go into one table" in alluvium.ingest(db.url, table, "--drain", code=1)["log"]
    assert not db("select from pg_publication")
    alluvium.ingest(db.url, table, "--drain", "--include", "orders")
    db("update orders set id = 9 where id = 1")
    alluvium.ingest(db.url, table, "--drain", "--include", "orders")
    assert ids(table) == [2, 3, 4, 5, 9] and all(len(row["terms"]) > 6000 for row in rows(table))


def test_a_table_with_other_rows_is_not_replaced_by_mistake(db, alluvium):
    db(ORDERS, FILL)
    alluvium.land([{"id": 77}], db.table("orders"))
    assert "has rows from elsewhere" in db.drain(code=1)["log"]
    assert ids(db.table("orders")) == [77]
    db.drain("--reconfigure")
    db.assert_mirrored("orders")


@pytest.mark.parametrize("identity", ["default", "full"])
@pytest.mark.parametrize("flush", ["1", "1000"])
def test_large_values_outlive_updates_and_changes_of_key(db, identity, flush):
    db(ORDERS, f"alter table orders replica identity {identity}", FILL)
    db.drain()
    db(f"insert into orders values (6, 'new', {LARGE}); update orders set status = 'paid'")
    db("update orders set id = id + 10 where id in (1, 6)", "update orders set id = 1 where id = 2")
    db("update orders set id = 2 where id = 11; update orders set id = 11 where id = 3;delete from orders where id = 4")
    db.drain("--flush-messages", flush)
    db.assert_mirrored("orders")


def test_a_key_may_itself_be_large(db):
    db("create table notes (id text primary key, n int)", "alter table notes alter id set storage external")
    db(f"insert into notes values (left({LARGE}, 2400), 1)")
    db.drain()
    db("update notes set n = 2")
    db.drain()
    db.assert_mirrored("notes")


def test_a_value_that_looks_like_debeziums_placeholder_is_a_value(db):
    db(ORDERS, FILL)
    db.drain("--where", "id > `0`")
    db("update orders set status = '__debezium_unavailable_value'")
    db.drain("--where", "id > `0`")
    db.assert_mirrored("orders")


def test_truncates_take_only_what_came_before_them(db):
    db(ORDERS, FILL, "create table lines (id int primary key)", "insert into lines values (1)")
    db.drain()
    again = "insert into orders values (7); truncate orders; insert into orders values (8)"
    db(f"truncate orders, lines; {again}; insert into lines values (2)")
    assert "copied again" not in db.drain()["log"]
    assert (ids(db.table("orders")), ids(db.table("lines"))) == ([8], [2])


@pytest.mark.parametrize("key", ["", "primary key deferrable"])
def test_equal_rows_are_kept_apart_where_no_key_tells_them(db, key):
    db(f"create table log (n int {key}, note text)", "alter table log replica identity full")
    db(f"insert into log select n, {LARGE} from generate_series(1, 4) n")
    db("" if key else "insert into log select * from log")
    db.drain()
    db("update log set n = n + 1", "delete from log where ctid = (select min(ctid) from log)")
    db("insert into log values (9, 'a')" if key else "insert into log values (9, 'a'), (9, 'a'), (null, null)")
    db.drain("--flush-messages", "1")
    db.assert_mirrored("log")
    db.drain("--resync", "log")
    db.assert_mirrored("log")


@pytest.mark.parametrize(
    "statements",
    [
        "create table t (id int, n int)",
        "create table t (id int primary key deferrable, n int)",
        "create table t (id int primary key, n int); alter table t replica identity nothing",
        "create table t (id int, n int) partition by list (id); create table leaf partition of t default;"
        "alter table t replica identity full",
    ],
)
def test_a_table_whose_updates_would_fail_is_left_out_with_the_cure(db, alluvium, statements):
    db(ORDERS, statements, "insert into t values (1, 1)")
    log = db.drain()["log"]
    assert "public.t is left out" in log and "REPLICA IDENTITY FULL" in log
    assert "public.t" in alluvium.status(db.table("orders"))["pipelines"]["default"]["database"]["left_out"]
    db("update t set n = 2", log.split("or run: ")[1].splitlines()[0])
    assert not exists(db.table("t"))
    db.drain()
    db.assert_mirrored("t")


def test_a_table_that_loses_its_key_is_taken_out_of_the_publication(db):
    db(ORDERS, FILL)
    worker = db.follow()
    db.wait_until_mirrored(worker, "orders")
    db("alter table orders drop constraint orders_pkey")
    wait_until(lambda: "is left out" in db.log.read_text())
    db("update orders set status = 'missed'", "alter table orders add primary key (id)")
    db.wait_until_mirrored(worker, "orders")


def test_generated_columns_never_make_updates_fail(db):
    is_new = db.value("select current_setting('server_version_num')::int >= 180000")
    db("create table t (id int primary key, twice int generated always as (id * 2) stored)")
    db("alter table t replica identity full", "insert into t values (1)")
    log = db.drain()["log"]
    db("update t set id = 2")
    db.drain()
    assert [(row["id"], row.get("twice")) for row in rows(db.table("t"))] == [(2, 4 if is_new else None)]
    assert ("generated columns" in log) != is_new


def test_a_partitioned_table_is_one_table(db):
    db("create table t (id int, region text, terms text, primary key (id, region)) partition by list (region)")
    db(
        "create table eu partition of t for values in ('eu')",
        "create table us (terms text, region text not null, id int not null)",
    )
    db("alter table t attach partition us for values in ('us')", "alter table us replica identity full")
    db(f"insert into t select n, (array['eu', 'us'])[n % 2 + 1], {LARGE} from generate_series(1, 6) n")
    db.drain()
    db("create table jp partition of t for values in ('jp')", "update t set region = 'jp' where id < 3")
    db("update t set id = id + 10 where id in (3, 4)")
    assert "copied again" not in db.drain()["log"]
    db.assert_mirrored("t")
    assert [path.name for path in (db.lake / "public").iterdir()] == ["t"]
    for change in ["alter table t detach partition eu", "alter table t attach partition eu for values in ('eu')"]:
        db(change)
        assert "a partition has been" in db.drain("--include", "t")["log"]
        db.assert_mirrored("t")
    db("truncate us")
    db.drain("--include", "t")
    db.assert_mirrored("t")


def test_a_new_table_is_copied_while_the_worker_runs(db):
    db(ORDERS, FILL)
    worker = db.follow()
    db.wait_until_mirrored(worker, "orders")
    db("create table lines as select generate_series(1, 50) id", "alter table lines add primary key (id)")
    db("delete from lines where id > 40", "update orders set status = 'paid'")
    db.wait_until_mirrored(worker, "lines", "orders")
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_a_table_that_returns_is_copied_again(db):
    db(ORDERS, FILL, "create table lines (id int primary key)")
    db.drain()
    db("delete from orders where id = 1")
    db.drain("--exclude", "public.orders")
    assert [row["tablename"] for row in db("select * from pg_publication_tables")] == ["lines"]
    db("delete from orders where id = 2")
    db.drain()
    db.assert_mirrored("orders")


def test_resync_mends_a_table_and_readers_never_see_it_empty(db):
    db(ORDERS, FILL)
    db.drain()
    delta(db.table("orders")).delete("id = 2")
    first = delta(db.table("orders")).version()
    assert "matches no mirrored table" in db.drain("--resync", "order", code=1)["log"]
    db.drain("--resync", "public.orders", "--flush-messages", "2")
    db.assert_mirrored("orders")

    last = delta(db.table("orders")).version()
    counts = [
        query(db.table("orders"), "select id from t", version=version).num_rows for version in range(first, last + 1)
    ]
    assert last > first + 1 and set(counts) == {4, 5}


def test_the_users_publication_and_slot_are_used_and_left(db, alluvium):
    is_old = db.value("select current_setting('server_version_num')::int < 150000")
    db(ORDERS, FILL, "create table secret (id int primary key)")
    db("create publication mine for table orders" + ("" if is_old else " (id, terms) where (id > 2)"))
    db(f"select pg_create_logical_replication_slot('{db.name}', 'pgoutput')")
    assert "there is no publication" in db.drain("--publication", "mien", code=1)["log"]
    db.drain("--publication", "mine", "--slot", db.name)
    db("update orders set id = 7 where id = 1", "update orders set id = 1 where id = 3")
    db.drain()
    expected = db(
        "select * from orders order by id" if is_old else "select id, terms from orders where id > 2 order by id"
    )
    assert [{name: row[name] for name in row if name[0] != "_"} for row in rows(db.table("orders"))] == expected
    assert not exists(db.table("secret"))
    assert "your own" in alluvium.run("detach", db.url, db.path).stdout
    assert db.slot("slot_name") == db.name and db.value("select pubname from pg_publication") == "mine"


def test_a_dry_run_and_a_check_leave_the_database_as_it_was(db, alluvium):
    db(ORDERS, FILL)
    assert "status" in alluvium.run("ingest", db.url, db.path, "--dry-run").stdout
    assert "tables to mirror: 1" in alluvium.run("ingest", db.url, db.path, "--check").stdout
    assert not db("select from pg_publication") and not db(
        f"select from pg_replication_slots where database = '{db.name}'"
    )
    assert not exists(db.table("orders")) and not exists(db.lake / "_pipelines")


def test_rules_and_dropped_fields_hold_in_the_copy_and_the_stream(db):
    db(ORDERS, "alter table orders add card text", FILL, "update orders set card = 'secret-1'")
    db("update orders set status = 'old' where id = 1")
    options = ["--where", "status != 'old'", "--transform", "size: length(terms)", "--drop", "card"]
    assert 'did you mean "status"' in db.drain("--where", "statsu != 'old'", code=1)["log"]
    db.drain(*options)
    assert ids(db.table("orders")) == [2, 3, 4, 5]
    db("update orders set status = case id when 2 then 'old' else 'paid' end, card = 'secret-2' where id < 4")
    db.drain(*options)
    expected = db("select id, terms, length(terms) as size from orders where status <> 'old' order by id")
    assert [{name: row[name] for name in expected[0]} for row in rows(db.table("orders"))] == expected
    db("alter table orders rename card to pan", "update orders set pan = 'secret-3'")
    assert "--drop pan" in db.drain(*options, code=1)["log"]
    db.drain(*options, "--drop", "pan")
    assert not {"card", "pan"} & set(types(db.table("orders")))
    assert not any(b"secret-" in path.read_bytes() for path in db.lake.rglob("*") if path.is_file())


@pytest.mark.parametrize("vectors", ["on", "off"])
def test_a_mirror_is_partitioned_and_typed_as_asked(db, vectors):
    db("create table t (id int primary key, at timestamptz, price real, card text)")
    db("insert into t select n, date '2026-01-01' + n, 0.5, 'x' from generate_series(1, 3) n")
    options = ["--partition-by", "day=date(at)", "--schema", "id long", "--drop", "card", "--metadata"]
    db.drain(*options, "--deletion-vectors", vectors)
    db("update t set at = at + interval '1 year' where id = 1")
    db.drain(*options)
    assert [str(row["day"]) for row in rows(db.table("t"))] == ["2027-01-02", "2026-01-03", "2026-01-04"]
    assert types(db.table("t"))["id"] == "long" and "card" not in types(db.table("t"))
    assert rows(db.table("t"))[0]["_source"]["position"].startswith(f"{db.name}.public.t at ")
    assert ("deletionVectors" in (delta(db.table("t")).protocol().reader_features or [])) == (vectors == "on")


def test_a_key_of_the_users_own_needs_whole_old_rows(db, alluvium, table):
    db(ORDERS, "insert into orders values (1, 'a'), (2, 'b')")
    assert "REPLICA IDENTITY FULL" in alluvium.ingest(db.url, table, "--drain", "--key", "status", code=1)["log"]
    db("alter table orders replica identity full")
    alluvium.ingest(db.url, table, "--drain", "--key", "status")
    db("update orders set status = 'c' where id = 1", "insert into orders values (3, 'b')")
    alluvium.ingest(db.url, table, "--drain", "--key", "status")
    assert [(row["id"], row["status"]) for row in rows(table)] == [(1, "c"), (3, "b")]


def test_a_row_that_cannot_land_is_a_letter_that_a_redrive_lands(db, alluvium):
    db("create table t (id int primary key, region text, total numeric(8, 2))")
    db("insert into t values (1, 'eu', 1), (2, repeat('x', 5000), 12.34)")
    db.drain("--partition-by", "region")
    db("insert into t values (3, repeat('y', 5000), 1234), (4, 'us', 0)")
    db.drain("--partition-by", "region")
    assert [json.loads(letter["bytes"])["after"]["id"] for letter in letters(db.lake)] == [2, 3]
    alluvium.run("redrive", db.path, "--transform", "region: 'long'")
    assert [(row["id"], str(row["total"])) for row in rows(db.table("t"))][:3] == [
        (1, "1.00"),
        (2, "12.34"),
        (3, "1234.00"),
    ]


def test_a_file_of_pipelines_gives_each_table_its_options(db, alluvium, tmp_path):
    db(ORDERS, FILL, "create table lines (id int primary key, terms text)", "insert into lines values (1, 'kept')")
    text = f'[pipelines.shop]\nsource = "${{DB}}"\ntable = "{db.path}"\ndrain = true\n'
    (tmp_path / "p.toml").write_text(text + '[pipelines.shop.tables."public.orders"]\ndrop = ["terms"]\n')
    for _ in range(2):
        alluvium.run("run", "p.toml", env={"DB": db.url})
        assert ("terms" in types(db.table("orders")), rows(db.table("lines"))[0]["terms"]) == (False, "kept")
        db("update orders set terms = 'changed'")


def test_a_transaction_larger_than_memory_lands(db):
    db(ORDERS)
    db.drain()
    db("insert into orders select n, 'new', repeat(md5(n::text), 50) from generate_series(1, 90000) n")
    assert db.drain("--memory", "128MiB")["commits"] > 4
    assert count(db.table("orders")) == 90000


def test_a_small_transaction_lands_in_one_commit(db):
    db(ORDERS)
    db.drain()
    db(*(f"insert into orders select generate_series({start}, {start + 6})" for start in range(0, 70, 10)))
    db.drain("--flush-messages", "3")
    assert [len(added) for added in commits(db.table("orders"))] == [7] * 7


def test_a_mirror_that_debezium_filled_is_continued(db, alluvium, tmp_path):
    db(
        ORDERS,
        FILL,
        "create table log (n int)",
        "alter table log replica identity full",
        "insert into log values (1), (1)",
    )
    with debezium.capture(tmp_path, debezium.of_postgres(db.server.port, db.name)) as capture:
        capture.wait_for("last")
        db("update orders set status = 'streamed' where id = 1")
        capture.wait_for("streamed")
    alluvium.ingest(capture.events, db.path, "--cdc", "debezium", "--envelope", "keyed")
    identity = actions(db.table("orders"), "metaData")[0]["id"]
    db("delete from orders where id = 2", "insert into log values (2)")
    db.drain()
    db("update orders set status = 'direct' where id = 1", "delete from log where ctid = (select min(ctid) from log)")
    db.drain()
    db.assert_mirrored("orders", "log")
    assert delta(db.table("orders")).metadata().id == identity


def test_the_function_spreads_a_copy_over_invocations_and_then_drains(db, function):
    db("create table t as select generate_series(1, 3000) id", "alter table t add primary key (id)")
    variables = {"ALLUVIUM_FLUSH_MESSAGES": 20, "AWS_LAMBDA_FUNCTION_TIMEOUT": 9}
    instance = function(DELTA_TABLE_URI=db.path, ALLUVIUM_SOURCE=db.url, **variables)
    assert instance.drain(db.table("t").exists) > 1
    db("delete from t where id = 7")
    assert instance.invoke(SCHEDULED) == LANDED
    db.assert_mirrored("t")
    assert not db.slot("active") and "RetainedWalBytes" in instance.log.read_text()


def test_a_plan_prices_a_mirror_beside_the_usual_stack(alluvium):
    words = ["plan", "--database", "--tables", 20, "--rate", 50, "--size", "300B", "--json", "--freshness"]
    plan = json.loads(alluvium.run(*words, "5m").stdout)
    function, worker, usual = plan["ways"]
    assert function["usd"] < worker["usd"] < usual["usd"] / 10 and plan["cheapest"] == function["name"]
    assert function["requests"]["s3.put"] == pytest.approx((20 * 3.02 + 1) * 730 * 12)
    assert json.loads(alluvium.run(*words, "10s").stdout)["cheapest"] == worker["name"]
