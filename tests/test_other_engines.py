"""Tables made by another engine, and checkpoints."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from support.log import field, write_log
from support.program import numbered
from support.readers import actions, delta, ids, letters, query, rows, types

# Each primitive type: its Arrow type, a value in JSON, and that value as it is read back.
PRIMITIVES = {
    "boolean": (pa.bool_(), True, True),
    "byte": (pa.int8(), -128, -128),
    "short": (pa.int16(), 32767, 32767),
    "integer": (pa.int32(), -5, -5),
    "long": (pa.int64(), 2**63 - 1, 2**63 - 1),
    "float": (pa.float32(), 1.5, 1.5),
    "double": (pa.float64(), -1e-7, -1e-7),
    "decimal": (pa.decimal128(12, 2), "10.5", Decimal("10.50")),
    "string": (pa.string(), "é", "é"),
    "binary": (pa.binary(), "aGk=", b"hi"),
    "date": (pa.date32(), "1969-12-31", date(1969, 12, 31)),
    "timestamp": (pa.timestamp("us", "UTC"), "2024-01-01T01:00:00.000001+01:00", datetime(2024, 1, 1, 0, 0, 0, 1, UTC)),
    "timestamp_ntz": (pa.timestamp("us"), "2024-01-01 10:30:00", datetime(2024, 1, 1, 10, 30)),
}
ID = ("id", pa.int64())


def keep_only_the_last_checkpoint(table):
    version = json.loads((table / "_delta_log/_last_checkpoint").read_text())["version"]
    for path in (table / "_delta_log").glob("0*"):
        if int(path.name[:20]) < version:
            path.unlink()
    return version


def test_every_type_is_filled(alluvium, table):
    nested = {
        "list": (pa.list_(pa.struct([pa.field("a", pa.int32(), False)])), [{"a": 1}, None], [{"a": 1}, None]),
        "map": (pa.map_(pa.int32(), pa.list_(pa.string())), {"7": ["x"], "8": None}, {7: ["x"], 8: None}),
        "struct": (
            pa.struct([pa.field("must", pa.date32(), False)]),
            {"must": "2024-01-01"},
            {"must": date(2024, 1, 1)},
        ),
    }
    columns = PRIMITIVES | nested
    DeltaTable.create(table, pa.schema([ID, *((name, kind) for name, (kind, _, _) in columns.items())]))
    full = {"id": 1} | {name: value for name, (_, value, _) in columns.items()}
    alluvium.land([full, {"id": 2}, {"id": 3, "byte": 128}, {"id": 4, "struct": {}}], table)
    assert rows(table) == [
        {"id": 1} | {name: value for name, (_, _, value) in columns.items()},
        {"id": 2} | dict.fromkeys(columns),
    ]
    assert len(letters(table)) == 2
    # What `show --json` prints can be landed again.
    alluvium.land(alluvium.show(table), table)
    assert rows(table)[0] == rows(table)[1]


def test_variant_and_void_columns_are_filled(alluvium, table):
    fields = [field("id", "long"), field("v", "variant"), field("nothing", "void")]
    write_log(table, (3, 7, ["variantType"], ["variantType"]), fields)
    values = [{"a": [1, "x", None]}, "text", 2**63 - 1, True, None]
    records = [{"id": number, "v": value, "nothing": None} for number, value in enumerate(values)]
    assert alluvium.land([*records, {"nothing": 1}], table)["dead_letters"] == 1
    assert alluvium.show(table) == records
    found = query(table, "select * from t order by id").to_pylist()
    # By the encoding's specification: a short string of four bytes, and a null.
    assert [row["v"] and row["v"]["value"] for row in found[1::3]] == [b"\x11text", None]


@pytest.mark.parametrize("name", PRIMITIVES)
def test_any_primitive_type_partitions(alluvium, table, name):
    kind, given, expected = PRIMITIVES[name]
    DeltaTable.create(table, pa.schema([ID, ("p", kind)]), partition_by="p")
    alluvium.land([{"id": 1, "p": given}, {"id": 2}], table)
    assert rows(table) == [{"id": 1, "p": expected}, {"id": 2, "p": None}]
    assert [row["p"] is None for row in sorted(alluvium.show(table), key=lambda row: row["id"])] == [False, True]


def test_awkward_partition_values_stay_text(alluvium, table):
    values = ["a/b", "../../up", "a=b", "100%", "%2F", "a b+c", "ü😀", "#?&:*\"'\\", "new\nline", ".", "x" * 999]
    write_deltalake(table, pa.table({"id": [-1], "p": ["a b+c"]}), partition_by="p")
    records = [{"id": number, "p": value} for number, value in enumerate(values)]
    alluvium.land([*records, {"id": 99, "p": ""}], table)
    expected = [{"id": -1, "p": "a b+c"}, *records, {"id": 99, "p": None}]
    assert rows(table) == sorted(alluvium.show(table), key=lambda row: row["id"]) == expected
    assert {path.parent.parent for path in table.parent.rglob("*.parquet")} == {table}


def test_new_fields_are_left_out_unless_asked_for(alluvium, table):
    write_deltalake(table, pa.table({"ID": [0]}))
    assert '"extra"' in alluvium.land([{"id": 1, "extra": 1}], table)["log"]
    assert types(table) == {"ID": "long"}
    alluvium.land([{"id": 2, "extra": 2}], table, "--schema-changes", "add")
    assert [row["extra"] for row in rows(table, "ID")] == [None, None, 2]


@pytest.mark.parametrize(
    "protocol",
    [
        (1, 1),
        (1, 2),
        (1, 3),
        (1, 4),
        (2, 5),
        (2, 6),
        (1, 7, None, ["appendOnly"]),
        (3, 7, ["v2Checkpoint"], ["v2Checkpoint"]),
    ],
)
def test_every_writer_version_is_appended_to_and_checkpointed(alluvium, table, protocol):
    write_log(table, protocol, configuration={"delta.checkpointInterval": "2"})
    alluvium.land(numbered(0, 5), table, "--flush-messages", 1)
    assert len(actions(table, "protocol")) == 1
    assert keep_only_the_last_checkpoint(table) == 4
    assert delta(table).protocol().min_writer_version == protocol[1]
    assert sorted(query(table, "select id from t")["id"].to_pylist()) == list(range(5))


def test_a_change_feed_shows_our_rows_as_inserts(alluvium, table):
    write_deltalake(table, pa.table({"id": [0]}), configuration={"delta.enableChangeDataFeed": "true"})
    assert delta(table).protocol().min_writer_version == 4
    alluvium.land(numbered(1, 3), table)
    changes = pa.table(delta(table).load_cdf(starting_version=1).read_all()).to_pylist()
    assert sorted((row["id"], row["_change_type"]) for row in changes) == [(1, "insert"), (2, "insert")]


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_is_honoured_and_extended(alluvium, table, mode):
    def mapped(number, name, kind):
        return field(
            name, kind, **{"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
        )

    fields = [
        mapped(1, "id", "long"),
        mapped(2, "the region", "string"),
        mapped(3, "s", {"type": "struct", "fields": [mapped(4, "a", "long")]}),
    ]
    configuration = {
        "delta.columnMapping.mode": mode,
        "delta.columnMapping.maxColumnId": "9",
        "delta.checkpointInterval": "2",
    }
    write_log(table, (2, 5), fields, configuration, ["the region"])
    alluvium.land([{"id": 1, "the region": "eu", "s": {"a": 5}}], table)
    alluvium.land([{"id": 2, "The Region": "us", "s": {"b": 6}, "l": [{"c": 7}]}], table, "--schema-changes", "add")
    first = actions(table, "add")[0]
    assert first["partitionValues"] == {"col-2": "eu"}
    assert json.loads(first["stats"])["minValues"] == {"col-1": 1, "col-3": {"col-4": 5}}
    assert pq.read_schema(table / first["path"]).field("col-1").metadata[b"PARQUET:field_id"] == b"1"
    keep_only_the_last_checkpoint(table)
    assert delta(table).metadata().configuration["delta.columnMapping.maxColumnId"] == "12"
    expected = [
        {"id": 1, "the region": "eu", "s": {"a": 5, "b": None}, "l": None},
        {"id": 2, "the region": "us", "s": {"a": None, "b": 6}, "l": [{"c": 7}]},
    ]
    assert query(table, "select * from t order by id").to_pylist() == alluvium.show(table) == expected


def test_in_commit_timestamps_keep_rising(alluvium, table):
    future = 4_000_000_000_000
    info = {"commitInfo": {"inCommitTimestamp": future}}
    write_log(
        table,
        (1, 7, None, ["inCommitTimestamp"]),
        configuration={"delta.enableInCommitTimestamps": "true"},
        more=[info],
    )
    alluvium.land(numbered(0, 2), table, "--flush-messages", 1)
    assert [info["inCommitTimestamp"] for info in actions(table, "commitInfo")] == [future, future + 1, future + 2]
    assert ids(table) == [0, 1]


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("rowTracking", {"protocol": (1, 7, None, ["rowTracking", "domainMetadata"])}),
        ("icebergCompatV2", {"protocol": (2, 7, None, ["icebergCompatV2"])}),
        ("catalogManaged", {"protocol": (3, 7, ["catalogManaged"], ["catalogManaged"])}),
        ("writer version 8", {"protocol": (1, 8)}),
        ("checkConstraints", {"protocol": (1, 3), "configuration": {"delta.constraints.positive": "id > 0"}}),
        (
            "generatedColumns",
            {"protocol": (1, 4), "fields": [field("id", "long", **{"delta.generationExpression": "1"})]},
        ),
        ("identityColumns", {"protocol": (1, 6), "fields": [field("id", "long", **{"delta.identity.start": 1})]}),
        ("a later Alluvium", {"protocol": (1, 2), "configuration": {"alluvium.formatVersion": "99"}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_at_start_up(alluvium, table, name, log):
    write_log(table, **log)
    assert name in alluvium.run("ingest", "-", table, code=1).stderr


def test_a_checkpoint_is_written_when_another_writer_took_its_version(alluvium, table):
    write_deltalake(
        table,
        pa.table({"id": [0], "p": [None]}, pa.schema([ID, ("p", pa.string())])),
        partition_by="p",
        configuration={"delta.checkpointInterval": "3"},
    )
    alluvium.land(numbered(1, 3, p="a"), table, "--flush-messages", 1)
    delta(table).delete("id = 1")
    for path in (table / "_delta_log").glob("*checkpoint*"):
        path.unlink()
    alluvium.land(numbered(3, 4, p="a"), table)
    assert (table / "_delta_log" / f"{3:020}.checkpoint.parquet").exists()
    # The next is built on one of delta-rs's, and keeps the older files and the tombstone.
    delta(table).create_checkpoint()
    alluvium.land(numbered(4, 6, p="b"), table, "--flush-messages", 1)
    assert keep_only_the_last_checkpoint(table) == 6
    assert [(row["id"], row["p"]) for row in rows(table)] == [(0, None), (2, "a"), (3, "a"), (4, "b"), (5, "b")]
    assert len(pq.read_table(table / "_delta_log" / f"{6:020}.checkpoint.parquet")["remove"].drop_null()) == 1


@pytest.mark.parametrize("kind", ["multi-part", "v2 with a sidecar"])
def test_other_kinds_of_checkpoint_are_read(alluvium, table, kind):
    write_log(table, (3, 7, ["v2Checkpoint"], ["v2Checkpoint"]), configuration={"delta.checkpointInterval": "3"})
    alluvium.land(numbered(0, 3), table, "--flush-messages", 1)
    log, stem = table / "_delta_log", f"{keep_only_the_last_checkpoint(table):020}.checkpoint"
    whole = pq.read_table(log / f"{stem}.parquet")
    (log / f"{stem}.parquet").unlink()
    if kind == "multi-part":
        for part, piece in enumerate([whole[:3], whole[3:]], 1):
            pq.write_table(piece, log / f"{stem}.{part:010}.{2:010}.parquet")
    else:
        (log / "_sidecars").mkdir()
        pq.write_table(whole.select(["add"]), log / "_sidecars/s.parquet")
        state = whole.select(["protocol", "metaData", "txn"]).to_pylist(maps_as_pydicts="strict")
        sidecar = {"sidecar": {"path": "s.parquet", "sizeInBytes": (log / "_sidecars/s.parquet").stat().st_size}}
        (log / f"{stem}.80a083e8-7026-4e79-81be-64bd76c43a11.json").write_text(
            "\n".join(map(json.dumps, [*state, sidecar]))
        )
    alluvium.land(numbered(3, 6), table, "--flush-messages", 1)
    assert keep_only_the_last_checkpoint(table) == 6
    assert sorted(query(table, "select id from t")["id"].to_pylist()) == list(range(6))
