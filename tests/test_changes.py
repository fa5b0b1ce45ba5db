"""Debezium's events become the database's rows."""

import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from support import captures
from support.captures import CAPTURES, MIRROR, OPTIONS
from support.changes import TOAST, change, document, line, mysql, typed
from support.readers import actions, delta, ids, letters, rows, types

LONG = "long text " * 500
ONE_OR_MANY_COMMITS = pytest.mark.parametrize("commits", [[], ["--flush-messages", 1]], ids=["one commit", "many"])


def values(table):
    return [{name: value for name, value in row.items() if name[0] != "_"} for row in rows(table)]


def documents(table):
    return [json.loads(row["_document"]) for row in rows(table, "_id")]


@pytest.mark.parametrize("vectors", ["on", "off"])
@pytest.mark.parametrize("messages", [1, 7, 1000])
@pytest.mark.parametrize("capture", OPTIONS)
def test_a_capture_gives_the_databases_dump(alluvium, tmp_path, capture, messages, vectors):
    command = [CAPTURES / capture / "events.jsonl", "lake/{db}/{table}", *MIRROR, *OPTIONS[capture]]
    report = alluvium.ingest(*command, "--flush-messages", messages, "--deletion-vectors", vectors)
    assert (report["dead_letters"], report["rescued"]) == (0, 0)
    captures.check(capture, tmp_path / "lake" / "shop")
    for table in (tmp_path / "lake" / "shop").iterdir():
        assert delta(table).protocol().min_reader_version == (3 if vectors == "on" else 1)
    assert alluvium.ingest(*command)["commits"] == 0


@pytest.mark.parametrize("capture", OPTIONS)
def test_a_capture_survives_a_restart_after_every_event_and_a_replay(alluvium, tmp_path, capture):
    events = captures.events(capture)
    for part in [[event] for event in events] + [events]:
        alluvium.land(part, "lake/{table}", *MIRROR, *OPTIONS[capture])
    captures.check(capture, tmp_path / "lake")


def test_logical_types_become_delta_types(alluvium, tmp_path):
    for capture in ["postgres-schemas", "mongo-partial"]:
        alluvium.ingest(CAPTURES / capture / "events.jsonl", "lake/{table}", *MIRROR)
    assert types(tmp_path / "lake" / "types") == {
        **{"id": "integer", "price": "decimal(12,2)", "ratio": "string", "d": "date", "ts": "timestamp"},
        **{"tstz": "timestamp", "u": "string", "j": "string", "b": "binary", "ints": ["integer"], "flag": "boolean"},
        **{"_position": "long", "_overlap": "long", "_snapshot": "boolean", "_arrival": "timestamp"},
    }
    dan = rows(tmp_path / "lake" / "users", "_id")[2]
    assert (dan["_id"], dan["big"], dan["bin"], dan["balance"]) == ("65a000000000000000000004", 7, b"\0\xff", "-1E+3")
    assert dan["created"] == datetime(1969, 12, 31, tzinfo=UTC)
    keys = [row["_id"] for row in rows(tmp_path / "lake" / "keys", "_id")]
    assert keys == ['"text"', "9007199254740993", '{"a":1,"b":"x"}']


CASES = {
    "a delete needs no partition value": (
        [change("c", {"id": 1, "v": 2023}, 1), change("c", {"id": 2, "v": 2023}, 2)]
        + [change("d", {"id": 1, "v": 0}, 3), change("d", {"id": 2, "v": None}, 4)],
        {},
    ),
    "a row moves between partitions": (
        [change("c", {"id": 1, "v": "a"}, 1), change("u", {"id": 1, "v": "b"}, 2)],
        {1: "b"},
    ),
    "one timestamp": (
        [change(op, {"id": 1, "v": v}, None, ts_ms=5) for op, v in [("c", "hello"), ("d", ""), ("c", "hallo")]],
        {1: "hallo"},
    ),
    "a streamed change beats the snapshot before it": (
        [change("r", {"id": 1, "v": "a"}, 200, ts_ms=200), change("u", {"id": 1, "v": "b"}, 100, ts_ms=100)],
        {1: "b"},
    ),
    "a later snapshot wins": ([change("u", {"id": 1, "v": "a"}, 1), change("r", {"id": 1, "v": "b"}, 2)], {1: "b"}),
    "a row with no lsn goes by arrival, and keeps old changes out": (
        [change(op, {"id": 1, "v": v}, lsn) for op, v, lsn in [("u", "a", 9), ("u", "b", None), ("u", "c", 8)]],
        {1: "b"},
    ),
    "an lsn falls between keys": (
        [change("c", {"id": 1, "v": "a"}, 7), change("c", {"id": 2, "v": "b"}, 4)],
        {1: "a", 2: "b"},
    ),
    "an insert waited for the delete of its key": (
        [change("d", {"id": 1}, 304, sequence='[null,"304"]')]
        + [change("c", {"id": 1, "v": "a"}, 216, sequence='["432","216"]')]
        + [change("d", {"id": 1}, 304, sequence='[null,"304"]')],
        {1: "a"},
    ),
    "a key changes": (
        [change("c", {"id": 1, "v": "a"}, 1), change("d", {"id": 1}, 2), line({"id": 1}, None)]
        + [change("c", {"id": 2, "v": "a"}, 2)],
        {2: "a"},
    ),
    "a deleted row does not come back": ([change("d", {"id": 1}, 5), change("c", {"id": 1, "v": "a"}, 4)], {}),
    "a late tombstone deletes nothing": ([change("c", {"id": 1, "v": "a"}, 9), line({"id": 1}, None)], {1: "a"}),
    "a truncate takes only older rows, and stays": (
        [change("c", {"id": 1, "v": "a"}, 1), change("c", {"id": 2, "v": "b"}, 9), change("t", None, 5)]
        + [change("c", {"id": 3, "v": "c"}, 4)],
        {2: "b"},
    ),
    "a truncate comes first": ([change("t", None, 5), change("c", {"id": 1, "v": "a"}, 2)], {}),
    "a truncate is sent again after a snapshot": (
        [change("t", None, 2), change("r", {"id": 2, "v": "a"}, 200), change("t", None, 2)],
        {2: "a"},
    ),
    "a flattened row has an envelope's names": (
        [line({"id": 1}, {"id": 1, "v": "a", "op": "t", "after": 1})],
        {1: "a"},
    ),
    "messages about no row": (
        [line({"serverName": "pg"}, {"ts_ms": 1}, "__debezium-heartbeat.pg"), change("m", None, 1)]
        + [line({"id": "7"}, {"status": "BEGIN", "id": "7", "event_count": None, "data_collections": None})]
        + [change("c", {"id": 1, "v": "a"}, 2)],
        {1: "a"},
    ),
    "MySQL goes by file and offset, and then by arrival": (
        [mysql("u", {"id": 1, "v": "new"}, 10, 4), mysql("u", {"id": 1, "v": "old"}, 9, 99999)]
        + [mysql("u", {"id": 2, "v": "old"}, 10, 900, 300), mysql("u", {"id": 2, "v": "new"}, 10, 900, 2)]
        + [mysql("d", {"id": 3}, 10, 2000), mysql("c", {"id": 3, "v": "old"}, 10, 1000)]
        + [mysql("u", {"id": 4, "v": "new"}, 10, 4), mysql("c", {"id": 4, "v": "old"}, 10, 4, snapshot="true")],
        {1: "new", 2: "new", 4: "new"},
    ),
    "flattened": (
        [line({"id": id}, {"id": id, "v": "a", "__deleted": "false"}) for id in (1, 2, 3, 4)]
        + [line({"id": 1}, None), line({"id": 2}, {"id": 2, "__deleted": "true"})]
        + [line(None, {"id": 3, "__deleted": True}), line({"id": 4}, {"id": 4, "v": "new", "__lsn": 9})]
        + [line({"id": 4}, {"id": 4, "v": "old", "__lsn": 8})],
        {4: "new"},
    ),
}


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize("case", CASES)
def test_events_give_the_right_rows(alluvium, table, case, commits):
    events, expected = CASES[case]
    assert alluvium.land(events, table, *MIRROR, "--partition-by", "v", *commits)["dead_letters"] == 0
    assert {row["id"]: row["v"] for row in rows(table)} == expected


@ONE_OR_MANY_COMMITS
def test_every_form_of_placeholder_is_completed(alluvium, table, commits):
    whole = {"id": 1, "t": LONG, "b": "AP8=", "ts": ["a"], "is": [1, None], "us": ["u"], "n": 1}
    partial = {"id": 1, "t": TOAST, "b": "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==", "ts": [TOAST], "n": 2}
    partial |= {"is": list(TOAST.encode()), "us": ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]}
    alluvium.land([change("c", whole, 1), change("u", partial, 2)], table, *MIRROR, "--schema", "b binary", *commits)
    assert values(table) == [whole | {"n": 2, "b": b"\0\xff"}]


def test_a_create_that_overtakes_its_delete_is_completed_at_once_or_by_a_redrive(alluvium, tmp_path):
    events = [change("c", {"id": 1, "t": LONG}, 1), change("c", {"id": 2, "t": TOAST}, 5)]
    events += [change("u", {"id": 2, "t": TOAST, "n": 1}, 6), change("d", {"id": 1}, 5)]
    assert alluvium.land(events, "together", *MIRROR)["dead_letters"] == 0
    assert alluvium.land(events, "apart", *MIRROR, "--flush-messages", 1)["dead_letters"] == 2
    assert rows(tmp_path / "apart") == []
    alluvium.run("redrive", "apart")
    assert values(tmp_path / "apart") == values(tmp_path / "together") == [{"id": 2, "t": LONG, "n": 1}]


@pytest.mark.parametrize("moves", [[2, 5, 3], [5, 2, 3], [5, 3, 2]])
def test_key_changes_behind_a_replayed_one_are_completed(alluvium, table, moves):
    def move(old, new, lsn):
        return [change("d", {"id": old}, lsn), change("c", {"id": new, "text": TOAST}, lsn)]

    first, second, third = moves
    alluvium.land([change("c", {"id": 1, "text": LONG}, 10), *move(1, first, 20)], table, *MIRROR)
    known = [change("u", {"id": id, "text": "gone"}, 5) for id in (third, second)]
    gone = [change("d", {"id": id}, 6) for id in (third, second)]
    later = [*move(first, second, 30), *move(second, third, 40)]
    report = alluvium.land([*known, *gone, *move(1, first, 20), *later], table, *MIRROR)
    assert report["dead_letters"] == 0
    assert [(row["id"], row["text"]) for row in rows(table)] == [(third, LONG)]


@pytest.mark.parametrize("path", ["t", "{table}"])
@pytest.mark.parametrize("start", ["nothing", "a truncate", "a fraction", "a schema"])
def test_a_delete_before_any_row_keeps_a_late_change_out_whatever_type_the_key_gets(alluvium, tmp_path, path, start):
    options = [tmp_path / "lake" / path, *MIRROR, *(["--schema", "id double"] if start == "a schema" else [])]
    if start in ("a truncate", "a fraction"):
        alluvium.land([change("t", None, 1) if start == "a truncate" else change("d", {"id": 0.5}, 1)], *options)
    alluvium.land([change("d", {"id": 4}, 20)], *options)
    alluvium.land([change("c", {"id": 7.5}, 30), change("u", {"id": 4}, 10)], *options)
    assert ids(tmp_path / "lake" / "t") == [7.5]


def test_schema_blocks_give_scales_units_and_types(alluvium, table):
    decimal = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    fields = {
        "id": {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"},
        "price": decimal,
        "ratio": {"type": "float"},
        "until": {"type": "string", "name": "io.debezium.time.ZonedTimestamp"},
        "ms": {"type": "int64", "name": "io.debezium.time.Timestamp"},
        "day": {"type": "int32", "name": "io.debezium.time.Date"},
        "note": {"type": "string", "default": "never stored"},
    }
    one = {"scale": 0, "value": "AQ=="}
    row = {"id": one, "price": "Jw8=", "ratio": 1.5, "until": "infinity", "ms": 1000, "day": 1, "note": None}
    alluvium.land([typed(change("c", row, 1), **fields)], table, *MIRROR, "--schema", "id long")
    assert types(table)["ratio"] == "float"
    assert values(table) == [
        {"id": 1, "price": Decimal("99.99"), "ratio": 1.5, "until": datetime.max.replace(tzinfo=UTC), "note": None}
        | {"ms": datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC), "day": date(1970, 1, 2)}
    ]
    alluvium.land([change("d", None, 2, key={"id": one})], table, *MIRROR)
    assert rows(table) == []


def test_a_scale_is_never_guessed(alluvium, table):
    alluvium.land([change("c", {"id": 1, "price": "Jw8=", "day": 19782}, 1)], table, *MIRROR)
    assert values(table) == [{"id": 1, "price": "Jw8=", "day": 19782}]


@pytest.mark.parametrize(
    ("event", "words"),
    [
        (change("d", None, 2), "replica identity"),
        (change("u", {"id": None}, 2), "check --key"),
        (change("u", {"id": "one"}, 2), "key does not fit"),
        (change("u", {"id": {"a": 1}}, 2), "an object or an array"),
        (change("u", {"id": 2, "t": TOAST}, 2), "REPLICA IDENTITY FULL"),
        (change("c", {"id": 2}, 2, table="other"), "{table}"),
        (change("x", {"id": 2}, 2), '"op"'),
        (line({"id": 1}, {"hello": 1}), "flattened"),
        (change("c", {"id": 1, "r": "us"}, 2, key={"id": 1, "r": "us"}), "name the old key"),
        ({"value": '{"op": "c", "after": {'}, "not valid JSON"),
    ],
)
def test_an_unusable_event_is_a_dead_letter_that_names_the_cure(alluvium, table, event, words):
    alluvium.land([change("c", {"id": 1}, 1)], table, *MIRROR)
    alluvium.land([event, change("c", {"id": 3}, 3)], table, *MIRROR)
    [letter] = letters(table)
    assert words in letter["error"] and letter["bytes"].decode() == event["value"]
    assert ids(table) == [1, 3]


def test_events_with_no_key_land_by_a_redrive_that_names_it(alluvium, table):
    events = [json.loads(change("c", {"id": id}, id)["value"]) for id in (1, 2)]
    assert "--key" in alluvium.land(events, table, "--cdc", "debezium", code=1)["log"]
    alluvium.run("redrive", table, "--cdc", "debezium", "--key", "id")
    assert values(table) == [{"id": 1}, {"id": 2}]


def test_a_redrive_never_overwrites_newer_data(alluvium, table):
    strict = [*MIRROR, "--schema-changes", "reject"]
    alluvium.land([change("c", {"id": id, "t": LONG, "n": 0}, id) for id in (1, 2, 3)], table, *strict)
    alluvium.land(
        [change("u", {"id": id, "t": "new", "extra": 1}, 10 + id) for id in (1, 2, 3)], table, *strict, code=1
    )
    later = [change("u", {"id": 1, "t": "newest"}, 21), change("d", {"id": 2}, 22)]
    alluvium.land([*later, change("u", {"id": 3, "t": TOAST, "n": 5}, 23)], table, *strict)
    assert "in the dead letters" in letters(table)[-1]["error"]
    alluvium.run("redrive", table)
    assert [(row["id"], row["t"], row["n"]) for row in rows(table)] == [(1, "newest", None), (3, "new", 5)]
    assert letters(table) == []


def test_a_redrive_keeps_a_change_whose_delete_may_be_forgotten(alluvium, table):
    strict = [*MIRROR, "--schema-changes", "reject", "--flush-messages", 1]
    alluvium.land([change("c", {"id": 1}, 1), change("c", {"id": 2, "extra": 1}, 2)], table, *strict)
    assert "--delete-retention" in alluvium.run("redrive", table, "--delete-retention", "1ms", code=1).stderr
    assert ids(table) == [1]


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_and_repeated_events_give_the_final_state_across_restarts(alluvium, table, seed):
    rng, model, events = random.Random(seed), {}, []
    for lsn in range(1, 4000):
        row = {"id": rng.randrange(1500), "n": lsn}
        model[row["id"]] = None if rng.random() < 0.6 else row
        events += [change("u" if model[row["id"]] else "d", row, lsn)] * rng.choice([1, 1, 2])
    rng.shuffle(events)
    for part, messages in zip(range(4), [9, 5000, 300, 11], strict=True):
        alluvium.land(events[part::4], table, *MIRROR, "--flush-messages", messages)
    assert values(table) == [row for _, row in sorted(model.items()) if row]
    assert list(table.glob("_delta_log/.alluvium/markers-*"))


def test_markers_that_were_cleaned_away_stop_the_run(alluvium, table):
    alluvium.land([change("d", {"id": id}, 5) for id in range(1, 1100)], table, *MIRROR)
    next(table.glob("_delta_log/.alluvium/markers-*")).unlink()
    late = [change("c", {"id": 1}, 1)]
    assert "--on-data-loss continue" in alluvium.land(late, table, *MIRROR, code=1)["log"]
    assert alluvium.land(late, table, *MIRROR, "--on-data-loss", "continue")["rows"] == 1


@ONE_OR_MANY_COMMITS
def test_mongodb_patches_of_every_age(alluvium, table, commits):
    events = [
        document("c", "a", after={"_id": "a", "x": {"y": "1"}, "list": ["p"], "gone": True}),
        document("u", None, filter={"_id": "a"}, patch={"$v": 1, "$set": {"x.z": "2"}, "$unset": {"gone": True}}),
        document("u", "a", updated={"list.2": "q", "x.0": "named"}),
        document("c", "b", after={"_id": "b", "old": True}),
        document("u", "b", patch={"new": True}),
        document("c", "c", after={"_id": "c"}),
        document("u", "c"),
        document("d", "c"),
    ]
    assert alluvium.land(events, table, *MIRROR, *commits)["dead_letters"] == 0
    assert documents(table) == [
        {"_id": "a", "x": {"y": "1", "z": "2", "0": "named"}, "list": ["p", None, "q"]},
        {"_id": "b", "new": True},
    ]


def test_mongodb_events_that_cannot_be_applied_say_why(alluvium, table):
    events = [document("c", "a", after={"_id": "a", "list": []}), document("u", "b", updated={"x": 1})]
    events += [document("d", None), document("u", "a", updated={"list.99999999999": 1})]
    alluvium.land(events, table, *MIRROR)
    for letter, words in zip(letters(table), ["--lookup", "SQS does not", "no MongoDB document"], strict=True):
        assert words in letter["error"]


def test_a_dropped_field_is_stored_nowhere(alluvium, tmp_path):
    events = [change("c", {"id": 1, "card": "SECRET", "source": "SECRET"}, 1, table="pg")]
    events += [change("u", {"id": 2, "card": "SECRET", "t": TOAST}, 2, table="pg")]
    events += [document("c", "a", after={"_id": "a", "card": "SECRET", "items": [{"pin": "SECRET", "n": "1"}]})]
    events += [document("u", id, updated={"items.0.pin": "SECRET", "card.x": "SECRET"}) for id in "ab"]
    alluvium.land(events, "lake/{table}", *MIRROR, "--drop", "card,items.pin,source")
    lake = tmp_path / "lake"
    assert documents(lake / "t") == [{"_id": "a", "items": [{"n": "1"}]}]
    assert len(letters(lake)) == 2 and all(b'"source"' in letter["bytes"] for letter in letters(lake))
    assert "SECRET" not in repr([rows(lake / "pg"), rows(lake / "t"), letters(lake), actions(lake / "pg", "add")])


def test_on_bad_record_fail_stops_before_the_bad_event(alluvium, tmp_path):
    events = [change("c", {"id": 1}, 1, table="a"), change("c", {"id": 1}, 2, table="b")]
    events += [change("u", {"id": 2, "t": TOAST}, 3, table="b"), change("c", {"id": 2}, 4, table="a")]
    assert ":3:" in alluvium.land(events, "lake/{table}", *MIRROR, "--on-bad-record", "fail", code=1)["log"]
    assert ids(tmp_path / "lake" / "a") == ids(tmp_path / "lake" / "b") == [1]
    assert alluvium.ingest(tmp_path / "input-0.jsonl", "lake/{table}", *MIRROR)["messages"] == 2


def test_a_decimal_that_could_be_digits_or_base64_is_never_guessed(alluvium, table):
    options = [*MIRROR, "--schema", "p decimal(20,2)"]
    alluvium.land([change("c", {"id": 1, "p": "12.5"}, 1), change("c", {"id": 2, "p": "1234"}, 2)], table, *options)
    later = [change("u", {"id": 1, "p": "1000"}, 3), change("u", {"id": 1, "p": TOAST}, 4)]
    assert "--decimals" in alluvium.land(later, table, *options, code=1)["log"]
    alluvium.run("redrive", table, "--decimals", "text")
    assert values(table) == [{"id": 1, "p": 1000}, {"id": 2, "p": 1234}]


def test_a_key_that_is_not_the_databases_follows_updates_and_ignores_dummies(alluvium, table):
    moved = json.loads(change("u", {"id": 2, "n": 7}, 3)["value"]) | {"before": {"id": 2, "n": 5}}
    events = [change("c", {"id": 1, "n": 0}, 1), change("c", {"id": 2, "n": 5}, 2), line({"id": 2}, moved)]
    report = alluvium.land([*events, change("d", {"id": 2, "n": 0}, 4), events[1]], table, *MIRROR, "--key", "n")
    assert values(table) == [{"id": 1, "n": 0}, {"id": 2, "n": 7}]
    assert report["outdated"] == 1 and "replica identity" in letters(table)[0]["error"]


def test_a_bare_key_is_read_by_its_values_schema_block(alluvium, table):
    millis = {"type": "int64", "name": "io.debezium.time.Timestamp"}
    alluvium.land([typed(change(op, {"id": 1000}, lsn), id=millis) for lsn, op in enumerate("cd")], table, *MIRROR)
    assert rows(table) == []


def test_flattened_events_keep_to_their_own_tables(alluvium, tmp_path, table):
    events = [line({"id": id}, {"id": id}, topic) for topic in ("users", "pg.public.orders") for id in (1, 2)]
    events += [
        line({"id": "a"}, {"_id": "a", "id": "sku"}, "docs"),
        line({"id": "b"}, {"_id": "b", "id": "sku"}, "docs"),
    ]
    alluvium.land(events, "lake/{table}", *MIRROR)
    alluvium.land([line({"id": 1}, None, "users"), line({"id": "a"}, None, "docs")], "lake/{table}", *MIRROR)
    assert [ids(tmp_path / "lake" / name) for name in ("users", "orders", "docs")] == [[2], [1, 2], ["sku"]]
    assert alluvium.land(events[:4], table, *MIRROR)["dead_letters"] == 2


def test_a_transform_may_not_set_the_key(alluvium, table):
    report = alluvium.land([change("c", {"id": 1}, 1)], table, *MIRROR, "--transform", "id: to_string(id)", code=1)
    assert "in the key" in report["log"]


@ONE_OR_MANY_COMMITS
def test_an_unchanged_value_is_not_transformed_again(alluvium, table, commits):
    events = [change("c", {"id": 1, "t": "abcdef"}, 1), *(change("u", {"id": 1, "t": TOAST}, lsn) for lsn in (2, 3))]
    alluvium.land(events, table, *MIRROR, *commits, "--transform", "t: substr(t, `1`, `99`)")
    assert values(table) == [{"id": 1, "t": "bcdef"}]


def test_an_update_to_a_document_that_was_filtered_out_is_not_lost(alluvium, table):
    events = [document("c", id, after={"_id": id, "live": id == 1}) for id in (1, 2)]
    alluvium.land([*events, document("u", 2, updated={"live": True})], table, *MIRROR, "--where", "live")
    assert "--lookup" in letters(table)[0]["error"]


def test_a_redrive_with_a_shorter_retention_makes_the_table_forget_nothing(alluvium, table):
    def deletes(start):
        return [change("d", {"id": id}, 10) for id in range(start, start + 1001)]

    alluvium.land([change("c", {"id": 0}, 1), *deletes(1)], table, *MIRROR)
    keyless = [{**event, "key": None} for event in deletes(2000)]
    alluvium.land(keyless, table, "--envelope", "sns", *MIRROR[:2], code=1)
    alluvium.run("redrive", table, "--envelope", "keyed", "--delete-retention", "1ms")
    assert alluvium.land([change("u", {"id": 1}, 5)], table, *MIRROR)["outdated"] == 1
    assert (ids(table), letters(table)) == ([0], [])


def test_an_event_means_the_same_however_its_members_are_ordered_and_spelled(alluvium, table):
    rng, expected, events = random.Random(1), {}, []

    def spelled(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        names = [rng.choice([name, f"\\u{ord(name[0]):04x}{name[1:]}"]) for name in value]
        members = [
            f'"{name}"{rng.choice(["", " "])}:{spelled(item)}' for name, item in zip(names, value.values(), strict=True)
        ]
        return "{" + ", ".join(rng.sample(members, len(members))) + "}"

    for lsn in range(1, 500):
        row = {"id": rng.randrange(20), "n": lsn, "text": rng.choice([TOAST, f"text {lsn}"])}
        row["text"] = row["text"] if row["id"] in expected else "first"
        expected[row["id"]] = row | ({"text": expected[row["id"]]["text"]} if row["text"] == TOAST else {})
        source = {"connector": "postgresql", "db": "shop", "table": "notes", "lsn": lsn}
        events.append(spelled({"op": "u", "after": row, "source": source} | rng.choice([{}, {"before": None}])))
    stale = {"op": "d", "before": {"id": 0}, "source": source | {"lsn": 0}}
    alluvium.land([*events, spelled(stale)], table, "--cdc", "debezium", "--key", "id")
    assert values(table) == [expected[id] for id in sorted(expected)]
