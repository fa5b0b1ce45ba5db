"""The oldest delta-rs and Polars that we support read the same rows as the newest."""

import functools
import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from deltalake import DeltaTable
from support.checkpoints import start_from_a_checkpoint
from support.every_type import ROWS, SCHEMA, comparable, expected, records, scattered
from support.program import ROOT
from support.versions import Refused, Release, with_datafusion, with_polars, with_pyarrow

# By name: the packages, and how they read.
OLDER = {
    "older-datafusion": ("older-deltalake", with_datafusion),
    "older-pyarrow": ("older-deltalake", with_pyarrow),
    "older-polars": ("older-polars", with_polars),
}
NEWEST = {"datafusion": ("requirements", with_datafusion), "polars": ("requirements", with_polars)}
READERS = OLDER | NEWEST
FILTERING = pytest.mark.parametrize("read", [name for name in READERS if "pyarrow" not in name], indirect=True)


@pytest.fixture(scope="module")
def releases():
    started = {name: Release(name) for name in {name for name, _ in READERS.values()}}
    yield started
    for release in started.values():
        release.close()


@pytest.fixture(params=READERS)
def read(request, releases):
    name, reader = READERS[request.param]
    return functools.partial(releases[name].call, reader)


def assert_read(read, table, rows):
    assert comparable(read(table)) == comparable(rows)


def assert_found(read, table, where, wanted):
    assert [row["id"] for row in read(table, where)] == wanted, where


def test_the_example_in_the_readme(alluvium, table, read):
    example = ROOT / "examples/orders.jsonl"
    alluvium.ingest(example, table)
    orders = [json.loads(line) for line in example.read_text().splitlines()]
    columns = dict.fromkeys(name for order in orders for name in order)
    for order in orders:
        order.update(placed_at=datetime.fromisoformat(order["placed_at"]), total=float(order["total"]))
    assert_read(read, table, [columns | order for order in orders])


@pytest.mark.parametrize("layout", [(), ("--partition-by", "part")], ids=["whole", "partitioned"])
def test_every_type_as_landed_compacted_and_checkpointed(alluvium, table, read, layout):
    alluvium.land(records(range(2 * ROWS)), table, "--schema", SCHEMA, "--flush-messages", ROWS, *layout)
    assert_read(read, table, expected(range(2 * ROWS)))
    alluvium.run("optimize", table)
    assert len(DeltaTable(table).file_uris()) == (2 if layout else 1)
    assert_read(read, table, expected(range(2 * ROWS)))
    start_from_a_checkpoint(table, lambda: alluvium.land(records(range(2 * ROWS, 3 * ROWS)), table))
    assert_read(read, table, expected(range(3 * ROWS)))


def test_integers_that_leap_across_their_range(alluvium, table, read):
    schema, given, rows = scattered()
    alluvium.land(given, table, "--schema", schema)
    assert_read(read, table, rows)


@FILTERING
@pytest.mark.parametrize("rows_in_a_file", [1, ROWS])
def test_filters_find_the_ends_of_each_range(alluvium, table, read, rows_in_a_file):
    alluvium.land(records(range(ROWS)), table, "--schema", SCHEMA, "--flush-messages", rows_in_a_file)
    for where, wanted in [
        (("real64", "=", math.nan, "double"), [0]),
        (("real32", "=", math.nan, "float"), [0]),
        (("point.x", "=", math.nan, "double"), [0]),
        (("point.deep.y", "=", math.nan, "float"), [1]),
        (("real64", "=", math.inf, "double"), [1]),
        (("real64", "<", -1e300, "double"), [2]),
        (("int32", "=", -(2**31), "int"), [0]),
        (("cents", ">", Decimal("1.00"), "decimal(9,2)"), [1]),
        (("words", "=", "z" * 200, "varchar"), [2]),
        (("day", "<", date(1583, 1, 1), "date"), [0, 2]),
        (("day", "=", date.max, "date"), [1]),
        (("instant", "<", datetime(1900, 1, 1, tzinfo=UTC), "timestamp"), [0, 2]),
        (("instant", ">", datetime(2100, 1, 1, tzinfo=UTC), "timestamp"), [1]),
    ]:
        assert_found(read, table, where, wanted)


@FILTERING
@pytest.mark.parametrize("kind", ["float", "double"])
def test_a_nan_does_not_hide_behind_the_bounds_of_its_neighbours(alluvium, table, read, kind):
    values = {1: "NaN", 2: 1.0, 3: 2.0}
    given = [{"id": number, "x": x, "s": {"x": x}} for number, x in values.items()]
    alluvium.land(given, table, "--schema", f"x {kind}, s struct<x:{kind}>")
    for path in "x", "s.x":
        assert_found(read, table, (path, "=", math.nan, kind), [1])
    alluvium.land([{"id": 4, "x": 3.0, "s": {"x": 3.0}}], table)
    alluvium.run("optimize", table)
    for path in "x", "s.x":
        assert_found(read, table, (path, "=", math.nan, kind), [1])
        assert_found(read, table, (path, "=", 3.0, kind), [4])


def test_dead_letters(alluvium, table, read):
    alluvium.land([{"id": 1}, "{broken", '{"id": "two"}'], table, "--schema-changes", "reject", "--schema", "id long")
    found = read(table / "_dead_letters")
    assert sorted((row["position"], row["bytes"]) for row in found) == [("2", b"{broken"), ("3", b'{"id": "two"}')]


def upsert_every_type(alluvium, table, *options):
    """Gives the rows that the table must hold. Each of the first half has been given another's values."""
    alluvium.land(records(range(2 * ROWS)), table, "--schema", SCHEMA, "--key", "id", *options)

    def shifted(make):
        return [row | {"id": number} for number, row in enumerate(make(range(1, ROWS + 1)))]

    start_from_a_checkpoint(table, lambda: alluvium.land(shifted(records), table, "--key", "id", *options))
    return shifted(expected) + expected(range(ROWS, 2 * ROWS))


def assert_keyed_read(read, table, rows):
    found = [{name: row[name] for name in rows[0]} for row in read(table)]
    assert comparable(found) == comparable(rows)


def test_a_keyed_table_without_deletion_vectors(alluvium, table, read):
    assert_keyed_read(read, table, upsert_every_type(alluvium, table, "--deletion-vectors", "off"))


@pytest.mark.parametrize("read", NEWEST, indirect=True)
def test_the_newest_readers_apply_deletion_vectors(alluvium, table, read):
    assert_keyed_read(read, table, upsert_every_type(alluvium, table))


@pytest.mark.parametrize("read", OLDER, indirect=True)
def test_older_readers_refuse_deletion_vectors_and_show_no_masked_row(alluvium, table, read):
    upsert_every_type(alluvium, table)
    with pytest.raises(Refused, match="(?i)deletionVectors"):
        read(table)
