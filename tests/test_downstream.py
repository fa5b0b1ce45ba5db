"""The change feed, the history and marked deletes, read back by delta-rs."""

import json
import random
import re
import time
from collections import Counter
from datetime import UTC, datetime

import pyarrow
import pytest
from deltalake import write_deltalake
from support.changes import TOAST, change, document
from support.program import ROOT, lines, wait_until
from support.readers import actions, delta, exists, query, rows

CDC = ["--cdc", "debezium", "--envelope", "keyed"]
FEED = ["--change-feed", "on"]
START = 1767225600000


def at(lsn):
    return {"ts_ms": START + lsn * 1000}


def frozen(row):
    return tuple(sorted((name, repr(value)) for name, value in row.items() if value is not None))


def changes_of(table, version):
    found = pyarrow.table(delta(table, version=version).load_cdf(version, version).read_all()).to_pylist()
    return [(row.pop("_change_type"), {n: v for n, v in row.items() if not n.startswith("_commit_")}) for row in found]


def assert_feed_rebuilds_every_version(table, first=0):
    def state(version):
        return Counter(map(frozen, query(table, "select * from t", version=version).to_pylist()))

    rebuilt = state(first - 1) if first else Counter()
    for version in range(first, delta(table).version() + 1):
        found = changes_of(table, version)
        for kind, row in found:
            rebuilt[frozen(row)] += -1 if kind in ("delete", "update_preimage") else 1
        assert {row: n for row, n in rebuilt.items() if n} == state(version), version
        images = [sorted(row["id"] for kind, row in found if kind == f"update_{it}image") for it in ("pre", "post")]
        assert images[0] == images[1]


def random_changes(rng, count):
    """The events, and each change as the history must have it."""
    state, events, history = {}, [], []
    for lsn in range(1, count + 1):
        key, roll = rng.randrange(15), rng.random()
        row = {"id": key, "n": lsn, "part": rng.randrange(3), "large": f"{lsn:04}" * 600}
        if roll < 0.02:
            events.append(change("t", None, lsn, **at(lsn)))
            history += [("delete", lsn, state.pop(key)) for key in sorted(state)]
        elif roll < 0.25 and key in state:
            events.append(change("d", {"id": key}, lsn, **at(lsn)))
            history.append(("delete", lsn, state.pop(key)))
        else:
            is_partial = key in state and roll < 0.6
            row["large"] = state[key]["large"] if is_partial else row["large"]
            sent = row | {"large": TOAST} if is_partial else row
            events.append(change("u" if key in state else "c", sent, lsn, **at(lsn)))
            history.append(("update" if key in state else "insert", lsn, row))
            state[key] = row
    return events, history


def history_of(table, columns=("id", "n", "part", "large")):
    found = sorted(rows(table), key=lambda row: (row["_sequence"], row["id"]))
    return [(row["_op"], row["_position"], {name: row[name] for name in columns}) for row in found]


@pytest.mark.parametrize(
    "options", [[], ["--deletion-vectors", "off"], ["--partition-by", "part"], ["--deletes", "mark"]], ids=str
)
def test_the_feed_and_the_history_have_each_change_once_through_kills_and_conflicts(alluvium, table, tmp_path, options):
    rng, history = random.Random(str(options)), tmp_path / "history"
    events, expected = random_changes(rng, 250)
    (source := tmp_path / "events.jsonl").write_bytes(lines(events + events[-5:]))
    words = [source, table, *CDC, *FEED, "--history", history, *options]

    def commits():
        return len(list(table.glob("_delta_log/*.json")))

    for _ in range(6):
        wanted = commits() + rng.randint(1, 4)
        workers = [alluvium.start("ingest", *words, "--flush-messages", rng.randint(1, 12)) for _ in range(2)]
        wait_until(lambda: commits() >= wanted or all(it.poll() is not None for it in workers))  # noqa: B023
        time.sleep(rng.random() / 50)
        alluvium.stop_all()
        if rng.random() < 0.4:
            alluvium.run("optimize", table)
    alluvium.ingest(*words, "--flush-messages", 40)
    assert_feed_rebuilds_every_version(table)

    def in_order(found):
        return sorted(found, key=lambda it: (it[1], it[2]["id"]))

    assert in_order(history_of(history)) == in_order(expected)
    assert [it[1] for it in history_of(history)] == sorted(it[1] for it in expected)
    last = {row["id"]: (row["n"], op == "delete") for op, _, row in expected if op != "delete" or "mark" in options}
    gone = (
        set()
        if "mark" in options
        else {key for key, op in {it[2]["id"]: it[0] for it in expected}.items() if op == "delete"}
    )
    found = {row["id"]: (row["n"], row.get("_deleted", False)) for row in rows(table)}
    assert found == {key: value for key, value in last.items() if key not in gone} and len(found) == len(rows(table))


def test_the_feed_raises_only_the_writers_protocol_and_can_be_switched(alluvium, table):
    keyed = ["--key", "id", "--deletion-vectors", "off"]
    alluvium.land([{"id": 1, "n": 1}], table, *keyed)
    alluvium.land([{"id": 1, "n": 2}, {"id": 2, "n": 2}], table, *keyed, *FEED)
    alluvium.land([{"id": 2, "n": 3}], table, *keyed)
    assert tuple(delta(table).protocol())[:2] == (1, 4)
    assert_feed_rebuilds_every_version(table, first=1)
    alluvium.land([{"id": 2, "n": 4}], table, *keyed, "--change-feed", "off")
    assert len(actions(table, "cdc")) == 2


def test_appends_and_another_engines_table_with_a_feed_are_taken(alluvium, table, tmp_path):
    alluvium.land([{"id": 1}], tmp_path / "appended", *FEED)
    assert changes_of(tmp_path / "appended", 0) == [("insert", {"id": 1})]
    write_deltalake(
        table, pyarrow.table({"id": [1, 2], "n": [0, 0]}), configuration={"delta.enableChangeDataFeed": "true"}
    )
    alluvium.land([{"id": 1, "n": 1}], table, "--key", "id")
    assert_feed_rebuilds_every_version(table)
    assert "_change_type" in alluvium.land([{"_change_type": 1}], tmp_path / "appended", code=1)["log"]


def test_a_rewrite_is_an_update_of_every_row_and_the_history_takes_the_new_columns(alluvium, table, tmp_path):
    options = ["--key", "id", *FEED, "--history", tmp_path / "history"]
    alluvium.land([{"id": n, "n": n, "old": "a", "o": {"a": 1}} for n in range(3)], table, *options)
    alluvium.land([{"id": 0, "n": 0.5, "old": "b", "o": {"b": 2}}], table, *options)
    alluvium.run("rewrite", table, "--rename", "old=new")
    found = changes_of(table, delta(table).version())
    assert sorted((row["n"], row["new"]) for kind, row in found if kind == "update_postimage") == [
        (0.5, "b"),
        (1, "a"),
        (2, "a"),
    ]
    first = delta(table).version() + 1
    alluvium.land([{"id": 1, "n": 1.5, "new": "c"}], table, *options)
    assert_feed_rebuilds_every_version(table, first)
    history = [tuple(row.values()) for _, _, row in history_of(tmp_path / "history", ["id", "n", "new"])]
    assert history == [(0, 0, "a"), (1, 1, "a"), (2, 2, "a"), (0, 0.5, "b"), (1, 1.5, "c")]


def test_the_manuals_queries_give_a_row_as_of_a_time_and_its_ranges(alluvium, table, tmp_path):
    steps = [("c", 1, "a"), ("c", 2, "x"), ("u", 1, "b"), ("d", 1, None), ("c", 1, "c")]
    events = [
        change(op, {"id": key, "status": status}, lsn, **at(lsn * 86_400))
        for lsn, (op, key, status) in enumerate(steps)
    ]
    alluvium.land(events, table, *CDC, "--history", history := tmp_path / "history")
    as_of, ranges = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/tables/downstream.md").read_text(), re.S)[:2]

    def run(text):
        return query(history, text.replace("orders_history", "t")).to_pylist()

    for day, expected in [("03", {(1, "b"), (2, "x")}), ("04", {(2, "x")}), ("05", {(1, "c"), (2, "x")})]:
        assert {(row["id"], row["status"]) for row in run(as_of.replace("2026-01-03", f"2026-01-{day}"))} == expected
    days = sorted(
        (row["status"], row["valid_from"].day, row["valid_to"] and row["valid_to"].day) for row in run(ranges)
    )
    assert days == [("a", 1, 3), ("b", 3, 4), ("c", 5, None), ("x", 2, None)]
    assert rows(history)[0]["_changed_at"].tzinfo and datetime(2026, 1, 1, tzinfo=UTC) in [
        it["_changed_at"] for it in rows(history)
    ]


def test_a_history_and_marks_begin_with_the_rows_that_are_there_and_are_not_forgotten(alluvium, table, tmp_path):
    alluvium.land([change("c", {"id": n, "n": n}, n) for n in (1, 2, 3)], table, *CDC, *FEED)
    options = [*CDC, "--history", "history", "--deletes", "mark"]
    alluvium.land([change("d", {"id": 1}, 4), change("d", {"id": 1}, 5), change("d", {"id": 9}, 6)], table, *options)
    assert [(row["n"], row["_deleted"]) for row in rows(table)] == [(1, True), (2, False), (3, False)]
    assert [(op, row["n"]) for op, _, row in history_of(tmp_path / "history", ["n"])] == [
        *(("snapshot", n) for n in (1, 2, 3)),
        ("delete", 1),
    ]
    refusal = alluvium.land([change("d", {"id": 2}, 7)], table, *CDC, code=1)["log"]
    assert "--history" in refusal and "--deletes mark" in refusal
    alluvium.run("optimize", table)
    alluvium.land([change("t", None, 8), change("c", {"id": 2, "n": 20}, 9)], table, *options)
    assert [(row["n"], row["_deleted"]) for row in rows(table)] == [(1, True), (20, False), (3, True)]
    assert_feed_rebuilds_every_version(table)


@pytest.mark.parametrize(
    ("given", "folder"), [("past", "past/public/b"), ("lake/{schema}/{table}_past", "lake/public/b_past")]
)
def test_each_of_many_tables_has_its_own_history(alluvium, tmp_path, given, folder):
    events = [
        change("c", {"id": 1}, 1, table="a"),
        change("c", {"id": 2}, 2, table="b"),
        change("d", {"id": 2}, 3, table="b"),
    ]
    alluvium.land(events, "lake/{schema}/{table}", *CDC, "--history", given)
    assert history_of(tmp_path / folder, ["id"]) == [("insert", 2, {"id": 2}), ("delete", 3, {"id": 2})]
    assert folder in alluvium.run("vacuum", "lake/{schema}/{table}").stdout
    assert (
        "placeholders"
        in alluvium.run("ingest", "-", "lake/{schema}/{table}", *CDC, "--history", "h/{table}", code=2).stderr
    )


def test_partial_updates_of_documents_are_whole_in_the_history(alluvium, table, tmp_path):
    events = [
        document("c", 1, after={"_id": 1, "a": 1, "b": 1}),
        document("u", 1, updated={"a": 2}),
        document("u", 1, updated={"b": 3}),
        document("d", 1),
    ]
    alluvium.land(events, table, *CDC, "--history", tmp_path / "history", "--deletes", "mark")
    found = sorted(rows(tmp_path / "history"), key=lambda row: row["_sequence"])
    assert [(row["_op"], row["a"], row["b"]) for row in found] == [
        ("insert", 1, 1),
        ("update", 2, 1),
        ("update", 2, 3),
        ("delete", 2, 3),
    ]
    assert [(json.loads(row["_document"])["b"], row["_deleted"]) for row in rows(table)] == [
        ({"$numberInt": "3"}, True)
    ]


def test_a_database_gives_all_three_through_a_resync_and_a_migration(db):
    db("create table t (id int primary key, n int)", "insert into t select n, n from generate_series(1, 3) n")
    db("create table log (n int)", "alter table log replica identity full", "insert into log values (1), (1), (2)")
    past = db.lake.parent / "past"
    options = [*FEED, "--deletes", "mark", "--history", past]
    db.drain(*options)
    db(
        "delete from t where id = 1",
        "update t set id = 5 where id = 2",
        "delete from log where n = 2",
        "update log set n = 3",
    )
    db.drain(*options)
    db("delete from t where id = 3")
    db.drain(*options, "--resync", "public.t")
    assert_feed_rebuilds_every_version(db.table("t"))
    assert sorted((row["n"], row["_deleted"]) for row in rows(db.table("log"))) == [(2, True), (3, False), (3, False)]
    db("alter table t rename n to m", "alter table t add d int default 7", "update t set m = 9")
    db.drain(*options)
    assert [(row["id"], row["m"], row["_deleted"]) for row in rows(db.table("t"))] == [
        (1, 1, True),
        (2, 2, True),
        (3, 3, True),
        (5, 9, False),
    ]
    found = [(op, *row.values()) for op, _, row in history_of(past / "public/t", ["id", "m"])]
    assert found[3:] == [
        ("delete", 1, 1),
        ("delete", 2, 2),
        ("insert", 5, 2),
        ("snapshot", 5, 2),
        ("delete", 3, 3),
        ("update", 5, 9),
    ]
    assert exists(past / "public/log")


def test_a_history_that_is_lost_or_is_something_else_is_named(alluvium, table, tmp_path):
    alluvium.land([{"id": 1}], tmp_path / "other")
    assert (
        "something else than history"
        in alluvium.land([{"id": 1}], table, "--key", "id", "--history", "other", code=1)["log"]
    )
    alluvium.land([{"id": 1}], table, "--key", "id", "--history", "history")
    (tmp_path / "history").rename(tmp_path / "moved")
    assert "is missing from" in alluvium.land([{"id": 2}], table, "--key", "id", "--history", "history", code=1)["log"]
    alluvium.land([{"id": 2}], table, "--key", "id", "--history", "anew")
    assert [op for op, _, _ in history_of(tmp_path / "anew", [])] == ["snapshot", "insert"]


@pytest.mark.parametrize(
    ("migration", "first"),
    [
        (["rename a to x", "rename b to a", "rename x to b"], {"a": "b", "b": "a"}),
        (["rename a to old", "add a int"], {"old": "a", "a": None}),
    ],
)
def test_a_history_follows_columns_that_take_each_others_names(db, tmp_path, migration, first):
    db("create table t (id int primary key, a text, b text)", "insert into t values (1, 'a', 'b')")
    db.drain("--history", tmp_path / "history")
    db(";".join(f"alter table t {change}" for change in migration), "insert into t values (2)")
    db.drain("--history", tmp_path / "history")
    assert first.items() <= rows(tmp_path / "history/public/t")[0].items()


def test_a_history_is_one_tables_alone(alluvium, tmp_path):
    options = ["--key", "id", "--history", tmp_path / "history"]
    alluvium.land([{"id": 1}], tmp_path / "a", *options)
    assert "another table" in alluvium.land([{"id": 2}], tmp_path / "b", *options, code=1)["log"]
    assert [row["id"] for row in rows(tmp_path / "history")] == [1]


def test_a_first_row_that_is_marked_keeps_its_position(alluvium, table):
    alluvium.land([change("c", {"id": 1}, 10), change("d", {"id": 1}, 20)], table, *CDC, "--deletes", "mark")
    assert [(row["_deleted"], row["_position"]) for row in rows(table)] == [(True, 20)]
