"""Inference, --schema, --schema-changes, --drop, --partition-by and statistics."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import polars
import pytest
from support.program import numbered
from support.readers import actions, delta, ids, letters, query, rows, scan, types


@pytest.mark.parametrize("changes", ["add", "follow"])
def test_inference_reads_the_whole_first_batch(alluvium, table, changes):
    first = {
        "n": 1,
        "real": 1,
        "at": "2024-01-01T00:00:00Z",
        "mixed": 1,
        "late": None,
        "shape": {"a": 1},
        "s": {"a": 1},
    }
    last = {
        "n": 2,
        "real": 0.5,
        "at": "2024-01-01T02:00:00+01:00",
        "mixed": "x",
        "late": [True],
        "shape": [1],
        "s": {"b": "y"},
    }
    filler = [first | {"pad": "x" * 400}] * 25_000
    assert alluvium.land([*filler, last], table, "--schema-changes", changes)["commits"] == 1
    assert types(table) == {
        "n": "long",
        "real": "double",
        "at": "timestamp",
        "mixed": "string",
        "late": ["boolean"],
        "shape": "string" if changes == "add" else {"a": "long"},
        "s": {"a": "long", "b": "string"},
        "pad": "string",
    } | ({} if changes == "add" else {"_rescued_data": "string"})
    found = query(table, "select real, mixed, shape, count(*) as n from t group by 1, 2, 3 order by 1").to_pylist()
    assert found == [
        {"real": 0.5, "mixed": "x", "shape": "[1]" if changes == "add" else None, "n": 1},
        {"real": 1.0, "mixed": "1", "shape": '{"a":1}' if changes == "add" else {"a": 1}, "n": 25_000},
    ]


def test_integers_and_decimals_keep_every_digit(alluvium, table):
    price = "123456789012345678901234567890.12345678"
    records = [
        f'{{"id":{2**63 - 1},"wide":{2**64 - 1},"price":{price}}}',
        f'{{"id":{-(2**63)},"wide":1,"price":"-0.1"}}',
    ]
    alluvium.land(records, table, "--schema", "price decimal(38,8)")
    assert rows(table) == [
        {"id": -(2**63), "wide": 1, "price": Decimal("-0.1")},
        {"id": 2**63 - 1, "wide": 2**64 - 1, "price": Decimal(price)},
    ]


def test_add_grows_the_table_and_rescues_what_does_not_fit(alluvium, table):
    alluvium.land([{"id": 1, "n": 1, "d": 0.5, "items": [{"qty": 1}]}], table)
    changed = {"id": "2", "n": 1.5, "d": 2**53 + 1, "items": [{"qty": 2.0}, {"qty": "n/a", "sku": "x"}], "new": True}
    assert alluvium.land([changed], table, "--schema-changes", "add")["rescued"] == 1
    old, new = rows(table)
    assert old == {"id": 1, "n": 1, "d": 0.5, "items": [{"qty": 1, "sku": None}], "new": None, "_rescued_data": None}
    assert json.loads(new.pop("_rescued_data")) == {"n": 1.5, "d": 2**53 + 1, "items[1].qty": "n/a"}
    assert new == {
        "id": 2,
        "n": None,
        "d": None,
        "items": [{"qty": 2, "sku": None}, {"qty": None, "sku": "x"}],
        "new": True,
    }


def test_fields_past_a_thousand_columns_are_rescued(alluvium, table):
    alluvium.land([{"id": 1} | {f"f{n}": n for n in range(1001)}], table)
    [row] = rows(table)
    assert json.loads(row.pop("_rescued_data")) == {"f999": 999, "f1000": 1000}
    assert len(row) == 1000


def test_two_fields_that_mean_one_column_are_both_kept(alluvium, table):
    alluvium.land(['{"id":1,"a b":1,"A_B":2}', '{"id":2,"a_b":3,"a_b":4}'], table, "--schema-changes", "add")
    assert rows(table) == [
        {"id": 1, "a_b": 1, "_rescued_data": '{"A_B":2}'},
        {"id": 2, "a_b": 4, "_rescued_data": None},
    ]


def test_ignore_warns_once_and_reject_refuses(alluvium, table):
    alluvium.land([{"id": 0}], table)
    records = [*numbered(1, 4, extra=1), {"id": "x"}]
    report = alluvium.land(records, table, "--schema-changes", "ignore", "--flush-messages", 1)
    assert report["log"].count('"extra"') == 1
    assert '"id" is "x", but the column is long' in report["log"]
    report = alluvium.land([*records, {"id": 4}], table, "--schema-changes", "reject")
    assert report["dead_letters"] == 4
    assert rows(table) == numbered(0, 5)


def test_a_misfit_in_a_partition_or_not_null_column_is_a_dead_letter(alluvium, table):
    records = [{"id": 1, "p": 1}, {"id": 2, "p": "x"}, {"p": 1}, {"id": None}, {"id": "x"}]
    alluvium.land(records, table, "--schema", "id long not null, p int", "--partition-by", "p")
    assert rows(table) == [{"id": 1, "p": 1}]
    assert [letter["position"] for letter in letters(table)] == ["2", "3", "4", "5"]


def test_schema_cannot_change_a_type_but_can_add_a_column(alluvium, table):
    alluvium.land([{"id": 1}], table)
    assert "the table has it as long" in alluvium.run("ingest", "-", table, "--schema", "id string", code=1).stderr
    alluvium.land([{"id": 2, "at": "2024-01-01 10:00"}], table, "--schema", "at timestamp_ntz")
    assert rows(table) == [{"id": 1, "at": None}, {"id": 2, "at": datetime(2024, 1, 1, 10)}]
    assert delta(table).protocol().reader_features == ["timestampNtz"]


def test_dropped_fields_are_stored_nowhere(alluvium, table):
    records = [
        {"id": 1, "Card": "SECRET", "user": {"name": "a", "email": "SECRET"}, "user.email": "SECRET"},
        {"id": 2, "user": [{"email": "SECRET", "kept": 1}], "blob": {"email": "SECRET", "x": 1}},
        {"id": "bad", "card": "SECRET"},
    ]
    options = [
        "--drop",
        "card,user.email,blob.email",
        "--schema",
        "id long not null, user struct<name string>, blob string",
    ]
    report = alluvium.land(records, table, *options)
    assert rows(table) == [
        {"id": 1, "user": {"name": "a"}, "blob": None, "_rescued_data": None},
        {"id": 2, "user": None, "blob": '{"x":1}', "_rescued_data": '{"user":[{"kept":1}]}'},
    ]
    assert [json.loads(letter["bytes"]) for letter in letters(table)] == [{"id": "bad"}]
    assert "SECRET" not in report["log"]


def test_derived_partitions_are_remembered_by_the_table(alluvium, table):
    alluvium.land([{"id": 1, "r": "eu", "ts": "2024-01-01T23:30:00-02:00"}], table, "--partition-by", "r, day=date(ts)")
    alluvium.land([{"id": 2, "r": "us", "ts": "2024-03-01 10:00"}, {"id": 3}, {"id": 4, "ts": "soon"}], table)
    assert [(row["r"], row["day"]) for row in rows(table)] == [
        ("eu", date(2024, 1, 2)),
        ("us", date(2024, 3, 1)),
        (None, None),
    ]
    assert len(letters(table)) == 1
    assert "partition columns are" in alluvium.run("ingest", "-", table, "--partition-by", "id", code=1).stderr


def test_a_partition_column_that_no_record_has_is_named(alluvium, table):
    assert '"regoin"' in alluvium.land(numbered(0, 2, region="eu"), table, "--partition-by", "regoin", code=1)["log"]
    assert not table.exists()


@pytest.mark.parametrize("memory", ["128MiB", "512MiB"])
def test_scattered_partitions_get_every_row(alluvium, table, memory):
    records = [{"id": n, "p": n % 50, "text": f"{n:300}"} for n in range(60_000)]
    report = alluvium.land(records, table, "--partition-by", "p", "--memory", memory)
    assert len(actions(table, "add")) == 50 * report["commits"]
    assert rows(table) == records


def test_the_flush_size_ends_a_commit(alluvium, table):
    records = [{"id": n, "text": f"{n * 0x9E3779B97F4A7C15F39CC0605CEDC834:x}" * 4} for n in range(40_000)]
    assert alluvium.land(records, table, "--flush-size", "100KiB")["commits"] > 2
    assert ids(table) == list(range(40_000))


def test_statistics_bound_every_value_and_let_readers_skip(alluvium, table):
    schema = "id long, s string, at timestamp, m decimal(20,2), d double, g struct<day date>, l array<int>"
    low = {
        "id": 1,
        "s": "a",
        "at": "2024-01-01T00:00:00.0009Z",
        "m": -0.05,
        "d": 1.5,
        "g": {"day": "2024-01-01"},
        "l": [1],
    }
    high = {"id": 2, "s": "é" * 99, "at": "2024-01-02T00:00:00.0001Z", "m": 1e17, "d": "NaN"}
    alluvium.land([low, high], table, "--schema", schema)
    alluvium.land([{"id": 100}], table)
    stats = json.loads(actions(table, "add")[0]["stats"], parse_float=Decimal)
    day = {"day": "2024-01-01"}
    assert stats["minValues"] == {"id": 1, "s": "a", "at": "2024-01-01T00:00:00.000Z", "m": Decimal("-0.05"), "g": day}
    assert stats["maxValues"].pop("s") > high["s"]
    assert stats["maxValues"] == {"id": 2, "at": "2024-01-02T00:00:00.001Z", "m": 10**17, "g": day}
    assert stats["nullCount"] == {"id": 0, "s": 0, "at": 0, "m": 0, "d": 0, "g": {"day": 1}}
    latest = polars.col("at") > datetime(2024, 1, 2, tzinfo=UTC)
    assert scan(table).filter(latest).collect()["id"].to_list() == [2]
    # A reader that opened the other file would fail.
    (table / actions(table, "add")[0]["path"]).unlink()
    assert query(table, "select id from t where id = 100").to_pylist() == [{"id": 100}]
