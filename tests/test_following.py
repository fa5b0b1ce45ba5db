"""Columns that follow their source: wider numbers, keys and partitions, maps, units of time, and letter case."""

import random
import signal
import time
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from deltalake import write_deltalake
from pyarrow import table as arrow_table
from support.avro import container, record
from support.captures import MIRROR
from support.changes import change, typed
from support.function import LANDED
from support.program import lines, numbered
from support.readers import actions, count, exists, letters, query, rows, types
from support.watch import PROMPTLY, stop, while_running

JUNE = datetime(2024, 6, 15, 12, tzinfo=UTC)


def land_each(alluvium, table, values, *options):
    """Gives the last report."""
    return [alluvium.land([{"id": id, "v": value}], table, *options) for id, value in enumerate(values)][-1]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([20, 19.99], "double", [20.0, 19.99]),
        ([1, 2**70], "decimal(38,0)", [1, 2**70]),
        ([2**60 + 1, 0.5], "decimal(38,18)", [2**60 + 1, Decimal("0.5")]),
        ([{"a": 1}, {"a": 1.5}], {"a": "double"}, [{"a": 1.0}, {"a": 1.5}]),
        ([[{"a": [1]}], [{"a": [2, 0.5]}]], [{"a": ["double"]}], [[{"a": [1.0]}], [{"a": [2.0, 0.5]}]]),
    ],
)
def test_numbers_widen_at_any_depth_and_lose_nothing(alluvium, table, values, kind, expected):
    assert land_each(alluvium, table, values)["rescued"] == 0
    assert types(table) == {"id": "long", "v": kind}
    assert [row["v"] for row in rows(table)] == expected


@pytest.mark.parametrize("text", ["n/a", "007", "+4930123"])
def test_stray_text_among_numbers_is_rescued_and_counted_by_column(alluvium, table, text):
    assert land_each(alluvium, table, [1, 0.5, text])["rescued"] == 1
    assert [(row["v"], row["_rescued_data"]) for row in rows(table)][1:] == [(0.5, None), (None, f'{{"v":"{text}"}}')]
    assert alluvium.status(table)["rescued_by_column"] == {"v": 1}


@pytest.mark.parametrize("options", [("--schema-changes", "add"), ("--schema", "v long")])
def test_a_type_stays_when_the_user_says_so(alluvium, table, options):
    alluvium.land([{"id": 0, "v": 20}], table, *options)
    # The table remembers which types were given.
    assert alluvium.land([{"id": 1, "v": 0.5}], table, *(options if "add" in options else ()))["rescued"] == 1
    assert types(table)["v"] == "long"


def test_another_engines_types_stay(alluvium, table):
    write_deltalake(table, arrow_table({"id": [0], "v": [20]}))
    assert alluvium.land([{"id": 1, "v": 0.5}], table, "--schema-changes", "follow")["rescued"] == 1
    assert types(table)["v"] == "long"


def test_values_that_wait_for_their_column_are_not_bad(alluvium, table, queue):
    alluvium.land([{"id": -1, "v": 20}], table)
    queue.send(numbered(0, 150, v=0.5))
    assert alluvium.ingest(queue, table, "--drain")["rescued"] == 0
    assert query(table, "select sum(v) as v from t")["v"].to_pylist() == [95.0]


def test_a_worker_retypes_while_it_goes_on(alluvium, table):
    worker = alluvium.start("ingest", "-", table, *PROMPTLY)
    for id, value in enumerate([20, 19.99, 3]):
        worker.stdin.write(lines([{"id": id, "v": value}]))
        worker.stdin.flush()
        while_running([worker], lambda id=id: count(table) == id + 1)
    while_running([worker], lambda: types(table) == {"id": "long", "v": "double"})
    assert "change v from long to double" in stop(worker)
    assert [row["v"] for row in rows(table)] == [20, 19.99, 3]


@pytest.mark.parametrize("vectors", ["on", "off"])
@pytest.mark.parametrize(("wide", "key"), [("int64", 2**40), ("string", "x1"), ("double", 0.5)])
def test_a_key_changes_its_type_and_keeps_its_index_and_markers(alluvium, table, wide, key, vectors):
    def event(op, id, lsn, kind, v="new"):
        id = str(id) if kind == "string" else id
        return typed(change(op, {"id": id, "v": v}, lsn), id={"type": kind}, v={"type": "string"})

    options = (*MIRROR, "--deletion-vectors", vectors)
    alluvium.land([event("c", id, 10 + id, "int32", "old") for id in (1, 2, 3)], table, *options)
    alluvium.land([event("d", 2, 20, "int32")], table, *options)
    late = [event("c", key, 30, wide), event("u", 1, 31, wide), event("u", 2, 15, wide)]
    report = alluvium.land(late, table, *options)
    assert (report["outdated"], report["dead_letters"]) == (1, 0)
    spelled = str if wide == "string" else lambda id: id
    assert {row["id"]: row["v"] for row in rows(table)} == {spelled(1): "new", spelled(3): "old", key: "new"}
    assert count(table) == 3


def test_a_partition_column_widens(alluvium, table):
    assert land_each(alluvium, table, [1, 1.5, 1], "--partition-by", "v")["dead_letters"] == 0
    assert [row["v"] for row in rows(table)] == [1, 1.5, 1] and types(table)["v"] == "double"


def test_the_function_rewrites_on_its_schedule_and_never_waits(alluvium, function, queue, table):
    instance = function(DELTA_TABLE_URI=table, ALLUVIUM_KEY="id")
    for bodies in [[{"id": 1, "v": 1}], [{"id": 2, "v": 0.5}, {"id": 2.5, "v": 2}]]:
        queue.send(bodies)
        assert instance.invoke(queue.trigger(len(bodies))) == LANDED
    assert (types(table)["v"], len(letters(table))) == ("long", 1)
    assert {notice["kind"] for notice in alluvium.status(table)["notices"]} == {"rewrite"}
    assert instance.invoke({"source": "aws.events", "detail-type": "Scheduled Event"}) == LANDED
    alluvium.run("redrive", table)
    assert [(row["id"], row["v"]) for row in rows(table)] == [(1, 1), (2, 0.5), (2.5, 2)]


def test_pythons_odd_numbers_and_half_an_emoji_land(alluvium, table):
    alluvium.land(['{"id": 1, "x": Infinity, "s": "a\\ud83d"}', '{"id": 2, "x": -Infinity, "s": "b"}'], table)
    assert [(row["x"], row["s"]) for row in rows(table)] == [(float("inf"), "a\ufffd"), (float("-inf"), "b")]


def test_fields_that_differ_in_case_within_a_record_each_get_a_column(alluvium, table):
    alluvium.land([{"id": 1, "Sf": "first"}], table)
    alluvium.land([{"id": 2, "sf": "lower", "Sf": "upper"}, {"id": 3, "sf": "alone"}], table)
    assert [(row["Sf"], row["sf_2"]) for row in rows(table)] == [("first", None), ("upper", "lower"), (None, "alone")]


@pytest.mark.parametrize("flush", [50, 5000])
def test_an_object_whose_keys_are_data_becomes_a_map(alluvium, table, flush):
    records = [{"id": id, "seen": {f"user{id}": id}} for id in range(1200)]
    alluvium.land([*records, {"id": 1200, "late": True}], table, "--flush-messages", flush)
    assert types(table) == {"id": "long", "seen": "map", "late": "boolean"}
    assert [row["seen"] for row in rows(table)[:1200]] == [sent["seen"] for sent in records]


def test_each_column_settles_its_own_unit(alluvium, table):
    seconds, schema = int(JUNE.timestamp()), ("--schema", "s timestamp, ms timestamp, us timestamp, ns timestamp")
    alluvium.land([{"id": 0, "s": seconds, "ms": seconds * 10**3, "us": seconds * 10**6, "ns": 5}], table, *schema)
    log = alluvium.land([{"id": 1, "s": 5, "ms": 5000, "us": 5 * 10**6, "ns": 6}], table, *schema)["log"]
    assert "--time-unit" in log and '"ns"' in log and rows(table)[1]["ns"] is None
    alluvium.land([{"id": 2, "ns": seconds * 10**9}], table)
    first, second, third = rows(table)
    assert [first["s"], first["ms"], first["us"], third["ns"]] == [JUNE] * 4
    assert [second[name].timestamp() for name in ("s", "ms", "us", "ns")] == [5, 5, 5, 0]


@pytest.mark.parametrize(("telling", "month"), [("25/03/2024", 2), ("03/25/2024", 1)])
def test_day_and_month_are_settled_for_a_column(alluvium, table, telling, month):
    assert "--date-order" in land_each(alluvium, table, ["01/02/2024"], "--schema", "v date")["log"]
    other = "03/25/2024" if month == 2 else "25/03/2024"
    alluvium.land([{"id": 1, "v": telling}, {"id": 2, "v": other}], table)
    assert [row["v"] for row in rows(table)] == [date(2024, month, 3 - month), date(2024, 3, 25), None]


def random_records(rng):
    """Fields come late and widen late, at every depth."""

    def number(widens_at, kinds, index):
        kind = rng.choice(kinds) if index >= widens_at else "small"
        return {"small": rng.randrange(100), "fraction": rng.randrange(100) + 0.25, "large": 2**62 + index}[kind]

    wraps = [lambda v: v, lambda v: [v, 1], lambda v: {"in": v}, lambda v: [{"in": {"deep": v}}]]
    widenings = [["small", "fraction"], ["small", "large"], ["small", "fraction", "large"]]
    fields = [
        (f"f{n}", rng.randrange(60), rng.randrange(80), rng.choice(widenings), rng.choice(wraps)) for n in range(6)
    ]
    return [
        {"id": index % 50 + (0.5 if index == 70 and rng.random() < 0.5 else 0), "n": index}
        | {
            name: wrap(number(widens_at, kinds, index))
            for name, comes_at, widens_at, kinds, wrap in fields
            if index >= comes_at and rng.random() < 0.8
        }
        for index in range(80)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_flush_boundaries_and_kills_do_not_change_the_table(alluvium, tmp_path, seed):
    rng = random.Random(seed)
    (tmp_path / "input").write_bytes(lines(random_records(rng)))
    options = ["--key", "id"] if seed % 2 else []
    whole, pieces = tmp_path / "whole", tmp_path / "pieces"
    alluvium.ingest("input", whole, *options)
    for _ in range(4):
        process = alluvium.start("ingest", "input", pieces, *options, "--flush-messages", rng.randrange(1, 12))
        commits = (len(actions(pieces, "commitInfo")) if exists(pieces) else 0) + rng.randrange(1, 6)
        while process.poll() is None and len(list(pieces.glob("_delta_log/*.json"))) < commits:
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
        process.wait()
    alluvium.ingest("input", pieces, *options, "--flush-messages", rng.randrange(1, 30))

    def contents(table):
        found = [{name: value for name, value in row.items() if name != "_arrival"} for row in rows(table, "n")]
        return types(table), found, letters(table)

    assert contents(pieces) == contents(whole)


def test_a_large_integer_that_waits_is_not_left_behind_by_a_later_fraction(alluvium, function, queue, table):
    instance = function(DELTA_TABLE_URI=table)
    for id, value in enumerate([1, 2**64 - 1, 0.5]):
        queue.send([{"id": id, "v": value}])
        assert instance.invoke(queue.trigger(1)) == LANDED
    alluvium.run("rewrite", table)
    assert [row["v"] for row in rows(table)] == [1, 2**64 - 1, Decimal("0.5")]


@pytest.mark.parametrize("flush", [1, 2])
def test_a_databases_integer_that_becomes_a_date_is_text(alluvium, table, flush):
    kinds = [{"type": "int32"}, {"type": "int32", "name": "io.debezium.time.Date"}]
    events = [typed(change("c", {"id": id, "v": v}, id + 1), v=kinds[id]) for id, v in enumerate([5, 19000])]
    alluvium.land(events, table, *MIRROR, "--flush-messages", flush)
    assert [row["v"] for row in rows(table)] == ["5", "2022-01-08"]


def avro_file(alluvium, records, *fields):
    path = alluvium.folder / f"{len(alluvium.started)}.avro"
    path.write_bytes(container({"type": "record", "name": "Row", "fields": list(fields)}, records))
    return path


def test_a_drop_reaches_into_an_avro_unions_branch_and_a_struct_goes_on_holding_it(alluvium, tmp_path):
    union = {"name": "p", "type": [record("A", card="string", x="long"), record("B", y="long")]}
    file = avro_file(alluvium, [{"p": {"card": "4111", "x": 1}}], union)
    alluvium.land([{"p": {"x": 0}}], tmp_path / "old")
    for table, options in [("dropped", ["--drop", "p.card"]), ("new", []), ("old", [])]:
        alluvium.ingest(file, table, "--format", "avro", *options)
    assert rows(tmp_path / "dropped") == [{"p": {"_branch": "A", "x": 1}}]
    assert rows(tmp_path / "new") == [{"p": '{"_branch":"A","card":"4111","x":1}'}]
    assert sorted(row["p"]["x"] for row in rows(tmp_path / "old")) == [0, 1]


def test_an_avro_alias_does_not_get_a_field_past_its_drop(alluvium, table):
    fields = [{"name": "id", "type": "long"}, {"name": "pan", "type": "string", "aliases": ["card"]}]
    file = avro_file(alluvium, [{"id": 1, "pan": "4111"}], *fields)
    assert "add --drop pan" in alluvium.ingest(file, table, "--format", "avro", "--drop", "card", code=1)["log"]
