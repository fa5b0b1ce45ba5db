"""What Debezium's events only imply gives the right value, a dead letter or a warning."""

import json
from datetime import date
from decimal import Decimal

import pytest
from support.captures import MIRROR
from support.changes import TOAST, change, line, typed, with_before
from support.program import ROOT, lines
from support.readers import delta, letters, query, rows

ONE_OR_MANY_COMMITS = pytest.mark.parametrize("commits", [[], ["--flush-messages", 1]], ids=["one commit", "many"])
LAST, FIRST = date.max, date.min

# By folder in tests/data/cases: a query, its rows, and words of the log.
CASES = {
    "mysql-compressed-update": ("id, state", [(1, "new"), (3, "paid")], ""),
    "millis-out-of-range": ("count(*), count(ts), count(c), count(us), count(d)", [(4, 1, 1, 1, 0)], ""),
    "two-servers": ("id, v", [(1, "eu row")], 'from the server "us"'),
    "primary-key-dropped": ("id, v", [(1, "a")], "primary key"),
    "mysql-failover": ("id, v", [(1, "new"), (3, "old")], "started over"),
    "keys-shifted": ("id, v", [(2, "a"), (3, "b"), (4, "c")], ""),
    "routed-shards-truncate": ("v", [("a",), ("b",)], "truncates only shop.items_1"),
    "toast-number-arrays": ("n, cardinality(xs), cardinality(prices), cardinality(free)", [(2, 2, 2, 2)], ""),
    "toast-null-arrays": ("cardinality(f4), cardinality(ts)", [(1536, 1536)], "REPLICA IDENTITY FULL"),
    "infinite-dates": ("id, d", [(1, LAST), (2, FIRST), (3, date(2020, 1, 1)), (4, LAST), (5, FIRST)], ""),
    "null-becomes-default": ("count(*)", [(3,)], "replace.null.with.default"),
    "mysql-bits": ("encode(flags, 'hex')", [("1234",)], ""),
    "scylla-unchanged": ("count(*)", [(0,)], "the scylla connector"),
}


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_its_rows(alluvium, table, case, commits):
    columns, expected, words = CASES[case]
    files = sorted((ROOT / "tests/data/cases" / case).iterdir())
    log = "".join(alluvium.start("ingest", file, table, *MIRROR, *commits).communicate()[1].decode() for file in files)
    found = query(table, f"select {columns} from t").to_pylist()
    assert sorted(tuple(row.values()) for row in found) == expected
    assert words in log if words else not log


def test_a_time_out_of_range_is_rescued_with_its_unit(alluvium, table):
    alluvium.ingest(ROOT / "tests/data/cases/millis-out-of-range", table, *MIRROR)
    assert json.loads(rows(table)[1]["_rescued_data"])["ts"] == "253402300800000 ms since 1970"


def test_a_null_shows_that_defaults_do_not_replace_nulls(alluvium, table):
    status = {"type": "string", "optional": True, "default": "new"}
    events = [typed(change("c", {"id": id, "s": s}, id), s=status) for id, s in [(1, "new"), (2, None)]]
    assert not alluvium.land(events, table, *MIRROR)["log"]


def test_an_unsigned_bigint_is_unwrapped_in_keys_too(alluvium, table):
    unsigned = {"type": "int64", "parameters": {"__debezium.source.column.type": "BIGINT UNSIGNED"}}
    steps = [("c", -1), ("c", -2), ("c", 7), ("d", -2)]
    alluvium.land([typed(change(op, {"id": id}, n), id=unsigned) for n, (op, id) in enumerate(steps)], table, *MIRROR)
    assert [row["id"] for row in rows(table)] == [7, Decimal(2**64 - 1)]


@ONE_OR_MANY_COMMITS
def test_a_rescued_value_outlasts_partial_updates(alluvium, table, commits):
    events = [change("c", {"id": 1, "n": "text", "items": [1, "x"], "small": "y", "v": 0}, 1)]
    events += [change("u", {"id": 1, "n": TOAST, "items": [TOAST], "small": 2, "v": v}, 1 + v) for v in (1, 2)]
    alluvium.land(events, table, *MIRROR, "--schema", "n long, items array<long>, small long", *commits)
    [row] = rows(table)
    assert (row["v"], row["items"], json.loads(row["_rescued_data"])) == (2, [1, None], {"n": "text", "items[1]": "x"})


def test_another_engines_update_of_a_large_value_outlasts_a_partial_one_that_it_races(alluvium, remote, s3):
    options = [*MIRROR, "--deletion-vectors", "off"]
    alluvium.land([change("c", {"id": 1, "t": "old", "n": 0}, 1)], remote, *options)

    def update_first(request):
        if request.method == "PUT" and request.path.endswith(".parquet"):
            s3.fault = lambda _: None
            delta(remote).update(new_values={"t": "theirs"})

    s3.fault = update_first
    alluvium.land([change("u", {"id": 1, "t": TOAST, "n": 1}, 2)], remote, *options)
    assert [(row["t"], row["n"]) for row in rows(remote)] == [("theirs", 1)]


EMBEDDING = [0.5] * 400


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize(
    "later",
    [
        [change("u", {"id": 1, "e": None}, 2)],
        [change("u", {"id": 1, "e": None, "t": TOAST}, 2)],
        [change("d", {"id": 1}, 2), change("c", {"id": 2, "e": None}, 2)],
    ],
    ids=["an update", "a partial one", "a key change"],
)
def test_a_null_that_may_be_an_unchanged_array_is_a_dead_letter(alluvium, table, later, commits):
    alluvium.land([change("c", {"id": 1, "e": EMBEDDING, "t": "a"}, 1), *later], table, *MIRROR, *commits)
    assert "REPLICA IDENTITY FULL" in letters(table)[0]["error"] and all(row["e"] for row in rows(table))
    alluvium.run("redrive", table, "--force")
    assert [row["e"] for row in rows(table)] == [None]


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize(
    ("stored", "update"),
    [
        ([0.5] * 3, change("u", {"id": 1, "e": None}, 2)),
        (EMBEDDING, with_before(change("u", {"id": 1, "e": None}, 2), {"id": 1, "e": EMBEDDING})),
        (EMBEDDING, change("u", {"id": 1, "e": None}, None, connector="oracle")),
    ],
    ids=["a small array", "with the old row", "another database"],
)
def test_a_null_that_is_certain_lands(alluvium, table, stored, update, commits):
    assert not alluvium.land([change("c", {"id": 1, "e": stored}, 1), update], table, *MIRROR, *commits)["log"]
    assert [row.get("e") for row in rows(table)] == [None]


def test_a_truncate_of_a_shard_with_a_table_of_its_own_lands(alluvium, tmp_path):
    alluvium.ingest(ROOT / "tests/data/cases/routed-shards-truncate", "lake/{table}", *MIRROR)
    assert [len(rows(tmp_path / "lake" / name)) for name in ("items_1", "items_2")] == [0, 1]


def test_a_flattened_event_of_such_a_connector_is_refused_too(alluvium, table):
    piped = lines([line({"id": 1}, {"id": 1, "__connector": "cassandra"})])
    assert "cassandra" in alluvium.run("ingest", "-", table, *MIRROR, stdin=piped, code=1).stderr


def test_a_flush_is_cut_to_what_its_stored_values_allow(alluvium, table):
    texts = [f"{id:04}" * 25_000 for id in range(120)]
    alluvium.land([change("r", {"id": id, "n": 0, "text": text}, 1) for id, text in enumerate(texts)], table, *MIRROR)
    updates = [change("u", {"id": id, "n": 1, "text": TOAST}, 2 + id) for id in range(120)]
    report = alluvium.land(updates, table, *MIRROR, "--memory", "128MiB")
    assert report["messages"] == 120 and 2 < report["commits"] < 10
    assert [(row["n"], row["text"]) for row in rows(table)] == [(1, text) for text in texts]
