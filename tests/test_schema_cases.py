"""Small inputs that once came out wrong. Each folder's files are ingested in turn."""

import pytest
from support.captures import MIRROR
from support.program import ROOT
from support.readers import exists, query, rows

AVRO = ("--format", "avro")
COUNT = "select count(*) from t"

# By folder in tests/data/cases: the options, a query, and its rows.
CASES = {
    "int-then-float": ((), "select total from t order by id", [(20.0,), (19.99,)]),
    "int-to-bigint": (
        MIRROR,
        "select id, hits, price::text, r, zip from t order by id",
        [
            (1, 7, "12.5000", 1.5, "90210"),
            (2, 3000000000, "12.3456", 1234567.891234, "02134"),
            (2147483648, 1, "1.0000", 1.0, "1"),
        ],
    ),
    "float-to-double": (MIRROR, "select r from t order by id", [(1.5,), (1234567.891234,)]),
    "json-quoted-numbers": ((), "select code from t where id = 5", [(None,)]),
    "json-nan-literal": ((), "select count(*), count(x) from t", [(6, 4)]),
    "cdc-case-columns": (MIRROR, "select sf from t order by id", [("lower",), (None,)]),
    "dynamic-keys": ((), "select country from t where id = 5000", [("NZ",)]),
    "epoch-millis": (("--partition-by", "day=date(ts)"), "select day::text from t", [("2024-06-15",)]),
    "keyless-table": (MIRROR, COUNT, [(3,)]),
    "resnapshot-stale": (MIRROR, COUNT, [(3,)]),
    "drop-and-recreate": (MIRROR, "select v from t where id = 1", [("new",)]),
    "rename-column": (MIRROR, "select unit_price from t where id = 2", [(6,)]),
    "add-column-default": (MIRROR, "select tier from t where id = 2", [(22,)]),
    "partitioned-parent": (MIRROR, COUNT, [(2,)]),
    "connect-schema-payload": (("--envelope", "connect"), "select id, p::text from t", [(1, "12.50")]),
    "avro-decimal-scale-127": (AVRO, COUNT, [(2,)]),
    "avro-top-union": (AVRO, COUNT, [(2,)]),
    "avro-recursive": (AVRO, COUNT, [(2,)]),
    "avro-bad-uuid": (AVRO, COUNT, [(3,)]),
    "avro-empty-record": (AVRO, "select id, ping is not null from t order by id", [(1, True), (2, False), (3, True)]),
    "avro-alias": (AVRO, "select count(*), count(email) from t", [(2, 2)]),
    "avro-union-branch": (AVRO, "select count(distinct p) from t", [(2,)]),
}
# Those with many tables, and the one that is read.
ROUTED = {"keyless-table": "audit", "partitioned-parent": "payments_2026"}
# Those that leave a notice: its table, its kind, and words of it.
NOTICES = {
    "resnapshot-stale": ("", "stale-rows", "--snapshots"),
    "drop-and-recreate": ("", "dropped-table", "dropped"),
    "rename-column": ("", "renamed-column", "--rename"),
    "add-column-default": ("", "added-default", "default"),
    "partitioned-parent": ("payments", "partitioned-parent", "publish.via.partition.root"),
}


def files(case):
    return sorted((ROOT / "tests/data/cases" / case).iterdir())


def tuples(table, sql):
    return list(zip(*(column.to_pylist() for column in query(table, sql).columns), strict=True))


def notices(alluvium, table):
    return {it["kind"]: it["message"] for it in alluvium.status(table)["notices"]}


@pytest.mark.parametrize("flushes", [(), ("--flush-messages", 1)], ids=["whole", "one-by-one"])
@pytest.mark.parametrize("case", CASES)
def test_a_case_comes_out_right(alluvium, table, case, flushes):
    options, sql, expected = CASES[case]
    path = table / "{table}" if case in ROUTED else table
    flushes = ("--flush-messages", 40) if flushes and case == "dynamic-keys" else flushes
    log = "".join(alluvium.ingest(file, path, *options, *flushes)["log"] for file in files(case))
    assert tuples(table / ROUTED.get(case, ""), sql) == expected
    assert not exists(table / "_dead_letters")
    if case in NOTICES:
        folder, kind, words = NOTICES[case]
        assert words in log and words in notices(alluvium, table / folder)[kind]
    else:
        assert notices(alluvium, table / ROUTED.get(case, "")) == {}


@pytest.mark.parametrize("late", [False, True])
def test_a_snapshot_that_replaces_removes_the_rows_that_it_lacks(alluvium, table, late):
    replace = ("--snapshots", "replace")
    for file in files("resnapshot-stale"):
        alluvium.ingest(file, table, *MIRROR, *([] if late else replace))
    alluvium.ingest(file, table, *MIRROR, *replace)
    assert [row["id"] for row in rows(table)] == [1, 3]
    assert notices(alluvium, table) == {}


def test_a_renamed_keys_changes_wait_until_it_is_named(alluvium, table):
    first, second = files("rename-key-column")
    alluvium.ingest(first, table, *MIRROR)
    assert "--rename id=item_id" in alluvium.ingest(second, table, *MIRROR, code=1)["log"]
    alluvium.run("redrive", table, "--rename", "id=item_id")
    assert tuples(table, "select item_id, v from t order by item_id") == [(1, "b"), (2, "c")]
    assert "id" not in rows(table)[0] and notices(alluvium, table) == {}


@pytest.mark.parametrize("cure", ["before", "after", "rewrite"])
def test_a_renamed_column_keeps_its_values(alluvium, table, cure):
    rename = ("--rename", "price=unit_price")
    for file in files("rename-column"):
        alluvium.ingest(file, table, *MIRROR, *(rename if cure == "before" else ()))
    if cure == "after":
        alluvium.ingest(file, table, *MIRROR, *rename)
    elif cure == "rewrite":
        alluvium.run("rewrite", table, *rename)
    found = rows(table)
    assert "price" not in found[0] and None not in [row["unit_price"] for row in found]
    assert notices(alluvium, table) == {}
