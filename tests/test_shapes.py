"""What AWS's services deliver: DMS, DynamoDB, envelopes, Firehose, mixed events and late backfills."""

import gzip
import json
from datetime import date
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from support.bucket import through_sns
from support.program import lines, numbered
from support.readers import count, exists, ids, letters, rows, types

DMS, DYNAMODB = ["--cdc", "dms", "--key", "id"], ["--cdc", "dynamodb"]
LATEST = ["--key", "id", "--order-by", "at"]


def pairs(table, name="v"):
    return [(row["id"], row[name]) for row in rows(table)]


def dms(operation, second, data=None, table="parts", **more):
    metadata = {
        "timestamp": f"2025-03-01T08:00:{second:02}.000000Z",
        "record-type": "data" if data else "control",
        "operation": operation,
        "partition-key-type": "schema-table",
        "schema-name": "depot",
        "table-name": table,
    }
    return ({"data": data} if data else {"control": {}}) | more | {"metadata": metadata}


def test_dms_changes_apply_in_the_order_of_their_times(alluvium, table):
    loaded = [dms("load", 1, {"id": number, "v": "loaded"}) for number in range(4)]
    alluvium.land([dms("drop-table", 0), dms("create-table", 0), *loaded], table, *DMS)
    changes = [
        dms("update", 5, {"id": 0, "v": "first"}),
        dms("update", 5, {"id": 0, "v": "second"}),
        dms("delete", 6, {"id": 1, "v": "loaded"}),
        dms("update", 7, {"id": 9, "v": "moved"}, **{"before-image": {"id": 2}}),
        dms("add-column", 8),
        dms("insert", 8, {"server": "x"}, table="awsdms_status"),
    ]
    alluvium.land(changes, table, *DMS)
    alluvium.land([dms("update", 3, {"id": 0, "v": "late"}), *loaded], table, *DMS)
    assert (pairs(table), letters(table)) == ([(0, "second"), (3, "loaded"), (9, "moved")], [])
    alluvium.land([dms("truncate-table", 9), dms("insert", 10, {"id": 5, "v": "after"})], table, *DMS)
    assert pairs(table) == [(5, "after")]


def test_dms_tables_each_get_their_own(alluvium, tmp_path):
    records = [dms("insert", 1, {"id": 1, "v": name}, table=name) for name in "ab"]
    alluvium.land(records, tmp_path / "lake/{schema}/{table}", *DMS)
    assert [pairs(tmp_path / "lake/depot" / name) for name in "ab"] == [[(1, "a")], [(1, "b")]]


def test_dms_without_a_key_names_the_option(alluvium, table):
    run = alluvium.start("ingest", "-", table, "--cdc", "dms")
    assert "--key" in run.communicate(lines([dms("insert", 1, {"id": 1}), dms("delete", 2, {"id": 1})]))[1].decode()


def test_dms_files_of_changes_beat_those_of_the_load(alluvium, tmp_path, table):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/20250301-080000000.csv").write_text("Op,id,v\nU,1,new\nD,2,old\nI,4,new\nD,4,new\n")
    (tmp_path / "in/LOAD00000001.csv").write_text("id,v\n1,old\n2,old\n3,old\n")
    alluvium.ingest("in", table, *DMS)
    assert pairs(table) == [(1, "new"), (3, "old")]
    (tmp_path / "in/20250301-090000000.csv").write_text("Op,id,v\nI,2,back\nU,1,newer\n")
    alluvium.ingest("in", table, *DMS)
    (tmp_path / "in/20250301-083000000.csv").write_text("Op,id,v\nU,1,late\n")
    alluvium.ingest("in", table, *DMS)
    assert pairs(table) == [(1, "newer"), (2, "back"), (3, "old")]


def test_a_dms_load_with_its_op_column_loses_to_the_changes(alluvium, tmp_path, table):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/20250301-080000000.csv").write_text("Op,id,v\nU,1,new\nD,2,old\n")
    (tmp_path / "in/LOAD00000001.csv").write_text("Op,id,v\nI,1,old\nI,2,old\nI,3,old\n")
    alluvium.ingest("in", table, *DMS)
    assert pairs(table) == [(1, "new"), (3, "old")]


def test_dms_parquet_files_keep_their_types(alluvium, tmp_path, table):
    row = {"id": 1, "day": date(2025, 3, 1), "price": Decimal("1.50"), "bytes": b"\xff"}
    changes = [{"Op": "I", **row}, {"Op": "I", **row, "id": 2}, {"Op": "D", "id": 2}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(changes), tmp_path / "a.parquet")
    alluvium.ingest("a.parquet", table, *DMS)
    assert [{name: value for name, value in it.items() if name[0] != "_"} for it in rows(table)] == [row]
    assert types(table)["price"] == "decimal(3,2)"


def dynamodb(name, millis, number, **image):
    keys = {"id": {"N": str(number)}}
    change = {"ApproximateCreationDateTime": 1740816000000 + millis, "Keys": keys, "SizeBytes": 9}
    change |= {"OldImage" if name == "REMOVE" else "NewImage": keys | image}
    return {"eventName": name, "tableName": "parts", "eventSource": "aws:dynamodb", "dynamodb": change}


def test_dynamodbs_typed_values_become_plain_ones(alluvium, table):
    image = {
        "s": {"S": "007"},
        "n": {"N": "-.5"},
        "wide": {"N": "9" * 38},
        "yes": {"BOOL": True},
        "none": {"NULL": True},
        "ss": {"SS": ["a"]},
        "ns": {"NS": ["1", "2"]},
        "m": {"M": {"l": {"L": [{"M": {"S": {"S": "x"}}}]}}},
    }
    alluvium.land([dynamodb("INSERT", 0, 1, **image), dynamodb("INSERT", 0, 2, s="bare")], table, *DYNAMODB)
    expected = {
        "id": 1,
        "s": "007",
        "n": -0.5,
        "wide": 10**38 - 1,
        "yes": True,
        "ss": ["a"],
        "ns": [1, 2],
        "m": {"l": [{"S": "x"}]},
    }
    assert [{name: row[name] for name in expected} for row in rows(table)] == [expected]
    assert ["DynamoDB type" in letter["error"] for letter in letters(table)] == [True]


def test_dynamodbs_changes_beat_earlier_ones_and_an_export(alluvium, table):
    changes = [
        dynamodb("MODIFY", 9, 1, v={"S": "new"}),
        dynamodb("INSERT", 2, 1, v={"S": "old"}),
        dynamodb("REMOVE", 5, 2, v={"S": "old"}),
        dynamodb("INSERT", 1, 4, v={"S": "old"}, gone={"S": "old"}),
    ]
    alluvium.land(changes, table, *DYNAMODB)
    alluvium.land([{"Item": {"id": {"N": str(it)}, "v": {"S": "export"}}} for it in (1, 2, 3)], table, *DYNAMODB)
    written = {"Metadata": {"WriteTimestampMicros": {"N": "1740816000007000"}}}
    increments = [
        written | {"Keys": {"id": {"N": it}}, "NewImage": {"id": {"N": it}, "v": {"S": "increment"}}} for it in "14"
    ]
    alluvium.land(increments, table, *DYNAMODB)
    assert (pairs(table), letters(table)) == ([(1, "new"), (3, "export"), (4, "increment")], [])
    assert rows(table)[2]["gone"] is None


def test_dynamodbs_dead_letters_can_be_redriven(alluvium, table):
    alluvium.land([dynamodb("INSERT", 0, 1)], table, *DYNAMODB)
    alluvium.land([dynamodb("INSERT", 1, 2, v={"S": "x"})], table, *DYNAMODB, "--schema-changes", "reject", code=1)
    alluvium.run("redrive", table, "--schema-changes", "follow")
    assert (pairs(table), letters(table)) == ([(1, None), (2, "x")], [])


def test_envelopes_are_opened_in_turn(alluvium, table):
    event = {"detail-type": "Made", "source": "depot", "detail": {"Records": numbered(0, 2)}}
    bare = event | {"detail": {"Records": numbered(2, 3)}}
    alluvium.land([through_sns(event), bare, through_sns({"id": 3})], table, "--envelope", "sns,eventbridge,records")
    assert (ids(table), ["EventBridge" in letter["error"] for letter in letters(table)]) == ([0, 1, 2], [True])
    alluvium.run("redrive", table, "--envelope", "none")
    assert (ids(table), letters(table)) == ([0, 1, 2, 3], [])


def test_a_queue_may_mix_sns_and_bare_messages(alluvium, queue, table):
    queue.send([through_sns({"id": 0}), {"id": 1}, {"id": 2, "Message": "its own"}])
    alluvium.ingest(queue, table, "--drain", "--envelope", "sns")
    assert (pairs(table, "Message"), letters(table)) == ([(0, None), (1, None), (2, "its own")], [])


@pytest.mark.parametrize("between", [b"", b"\n"])
@pytest.mark.parametrize("outer", [bytes, gzip.compress])
@pytest.mark.parametrize("source", ["-", "logs.gz"])
def test_what_firehose_writes_is_read(alluvium, tmp_path, table, between, outer, source):
    def member(kind, number):
        events = [{"id": str(number), "timestamp": 1740816000000, "message": "hello"}]
        logs = {"messageType": kind, "owner": "0", "logGroup": "g", "logStream": "s", "logEvents": events}
        return gzip.compress(json.dumps(logs).encode()) + between

    body = outer(member("CONTROL_MESSAGE", 0) + member("DATA_MESSAGE", 1) + member("DATA_MESSAGE", 2))
    (tmp_path / "logs.gz").write_bytes(body)
    alluvium.ingest(source, table, "--envelope", "cloudwatch-logs", stdin=body * (source == "-"))
    assert (count(table), letters(table)) == (2, [])


def test_each_kind_of_event_gets_its_own_table_and_schema(alluvium, queue, tmp_path):
    lake, events = tmp_path / "lake", [{"kind": "sale", "v": 1.5}, {"kind": "visit", "v": "/x"}, {"kind": 7, "v": True}]
    queue.send([{"id": number, **events[number % 3]} for number in range(9)] + [{"id": 9}])
    alluvium.ingest(queue, lake / "{route}", "--drain", "--route", "kind")
    assert [(types(lake / name)["v"], ids(lake / name)) for name in ["sale", "visit", "7"]] == [
        ("double", [0, 3, 6]),
        ("string", [1, 4, 7]),
        ("boolean", [2, 5, 8]),
    ]
    alluvium.run("redrive", lake / "{route}", "--route", "kind || 'other'")
    assert (ids(lake / "other"), queue.size()) == ([9], 0)


def test_a_route_cannot_leave_its_folder_or_take_one_of_ours(alluvium, tmp_path):
    kinds = ["../out", "..", "a/b", "_delta_log", "_dead_letters", "x" * 400, "plain"]
    alluvium.land([{"id": 0, "kind": kind} for kind in kinds], tmp_path / "lake/in/{route}", "--route", "kind")
    tables = [it for it in (tmp_path / "lake/in").iterdir() if not it.name.startswith("_") and exists(it)]
    assert [it.name for it in (tmp_path / "lake").iterdir()] == ["in"]
    assert sum(map(count, tables)) + len(letters(tmp_path / "lake/in")) == len(kinds)


def test_data_can_make_only_so_many_tables(alluvium, tmp_path):
    lake = tmp_path / "lake"
    assert "500" in alluvium.land(numbered(0, 502), lake / "{route}", "--route", "id")["log"]
    alluvium.land([{"id": 600}, {"id": 3}], lake / "{route}", "--route", "id")
    assert (len(list(lake.glob("[0-9]*"))), count(lake / "3"), len(letters(lake))) == (500, 2, 3)


def test_csv_is_routed_too(alluvium, tmp_path):
    (tmp_path / "a.csv").write_text("id,kind,v\n1,a,007\n2,b,5\n")
    for _ in range(2):
        alluvium.ingest("a.csv", "lake/{route}", "--route", "kind")
    assert [pairs(tmp_path / "lake" / name) for name in "ab"] == [[(1, "007")], [(2, "5")]]


@pytest.mark.parametrize(
    "times",
    [
        [-5, 0, 7],
        [-1.5, -0.25, 0.5],
        ["2025-01-09 09:00:00", "2025-01-09 10:00:00", "2025-01-10 08:00:00"],
        ["2025-01-09", "2025-01-10", "2025-02-01"],
        ["2025-01-01T12:00:00+05:00", "2025-01-01T08:00:00Z", "2025-01-01T08:00:00.5Z"],
    ],
)
def test_a_late_backfill_never_replaces_a_newer_row(alluvium, table, times):
    def row(number, time, v):
        return {"id": number, "at": times[time], "v": v}

    alluvium.land([row(1, 2, "kept"), row(1, 0, "old"), row(2, 1, "old"), row(3, 1, "old")], table, *LATEST)
    alluvium.land([row(1, 1, "late"), row(2, 2, "new"), row(3, 1, "tie"), {"id": 1, "v": "no time"}], table, *LATEST)
    assert pairs(table) == [(1, "kept"), (2, "new"), (3, "tie")]
    assert ["--order-by" in letter["error"] for letter in letters(table)] == [True]


def test_rows_from_before_order_by_are_ranked_by_their_column(alluvium, table):
    alluvium.land([{"id": 1, "at": 5, "v": "kept"}, {"id": 2, "at": 5, "v": "old"}], table, "--key", "id")
    alluvium.land([{"id": 1, "at": 4, "v": "late"}, {"id": 2, "at": 6, "v": "new"}], table, *LATEST)
    assert pairs(table) == [(1, "kept"), (2, "new")]


def test_the_order_holds_once_integers_have_become_fractions(alluvium, table):
    alluvium.land([{"id": 1, "at": 50, "v": "kept"}], table, *LATEST)
    alluvium.land([{"id": 2, "at": 0.5, "v": "new"}], table, *LATEST)
    alluvium.land([{"id": 1, "at": 40.5, "v": "late"}], table, *LATEST)
    assert (pairs(table), letters(table)) == ([(1, "kept"), (2, "new")], [])


def test_a_backfill_that_forgets_order_by_replaces_no_newer_row(alluvium, table):
    alluvium.land([{"id": 1, "at": 5, "v": "kept"}], table, *LATEST)
    alluvium.start("ingest", "-", table, "--key", "id").communicate(lines([{"id": 1, "at": 4, "v": "late"}]))
    assert pairs(table) == [(1, "kept")]


@pytest.mark.parametrize(
    ("path", "options"),
    [("t", ["--route", "kind"]), ("{route}", []), ("t", ["--order-by", "at"]), ("t", ["--objects"])],
)
def test_an_option_without_its_partner_is_refused(alluvium, path, options):
    assert (options or ["--route"])[0] in alluvium.run("ingest", "-", path, *options, code=2).stderr
