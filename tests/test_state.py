"""What a table keeps of its sources outlasts other engines, and its loss stops a run."""

import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from support.captures import MIRROR
from support.changes import change
from support.function import LANDED
from support.log import commit, entry, field, vacuum_as_trino, visit_as_trino, write_log
from support.program import lines, numbered, wait_until
from support.readers import actions, count, delta, ids, letters, rows
from support.released import read_stream, sqs_event

GO_ON = ["--on-data-loss", "continue"]


def put_back(backup, table):
    shutil.rmtree(table)
    shutil.copytree(backup, table)


def test_no_txn_version_ever_falls(alluvium, tmp_path, table):
    for start in range(0, 5000, 1001):
        (tmp_path / "in").write_bytes(lines([change("d", {"id": id}, 5) for id in range(start, start + 1001)] + ["x"]))
        alluvium.ingest("in", table, *MIRROR, "--flush-messages", 600)
    for place in (table, table / "_dead_letters"):
        last = {}
        for txn in actions(place, "txn"):
            assert txn["version"] > last.get(txn["appId"], 0) and txn["lastUpdated"] == 253_402_300_799_000
            last[txn["appId"]] = txn["version"]
        assert last


def test_positions_outlast_a_checkpoint_of_greatest_versions(alluvium, tmp_path, table):
    for end in (20, 40):
        (tmp_path / "in").write_bytes(lines(numbered(0, end)))
        alluvium.ingest("in", table, "--flush-messages", 1)
        visit_as_trino(table)
    assert alluvium.ingest("in", table)["commits"] == 0 and ids(table) == list(range(40))
    for end in (4, 7):
        read_stream(alluvium, tmp_path / "stream", end)
        visit_as_trino(tmp_path / "stream")
    assert ids(tmp_path / "stream") == list(range(7))


def test_another_engines_table_gains_the_format_and_stays_theirs(alluvium, table):
    write_log(table, (1, 2))
    alluvium.run("ingest", "-", table, stdin=lines([{"id": 0}]))
    assert delta(table).metadata().configuration == {}
    for id in (1, 2):
        assert "is left out" in alluvium.land([{"id": id, "extra": 1}], table)["log"]
    assert delta(table).metadata().configuration == {"alluvium.formatVersion": "2", "alluvium.adopted": "true"}


def test_markers_and_ids_outlast_trinos_vacuum(alluvium, function, tmp_path, table):
    alluvium.land([change("c", {"id": 0}, 1), *(change("d", {"id": id}, 5) for id in range(1, 1100))], table, *MIRROR)
    vacuum_as_trino(table)
    assert alluvium.land([change("c", {"id": 1}, 2)], table, *MIRROR)["outdated"] == 1
    for _ in range(2):
        assert function(DELTA_TABLE_URI=tmp_path / "queue").invoke(sqs_event(range(1100))) == LANDED
        vacuum_as_trino(tmp_path / "queue")
    assert count(tmp_path / "queue") == 1100


def test_a_table_that_trino_writes_to_is_warned_of_until_its_letters_are_elsewhere(alluvium, table):
    assert "Trino" not in alluvium.land([{"id": 0}], table)["log"]
    visit_as_trino(table)
    for id in (1, 2):
        log = alluvium.land([{"id": id}], table)["log"]
        assert "Trino" in log and "--dead-letters" in log
        delta(table).create_checkpoint()
    assert "Trino" not in alluvium.land([{"id": 3}], table, "--dead-letters", "elsewhere")["log"]


@pytest.mark.parametrize("lost", ["", "_delta_log/*0.json", "*.parquet"], ids=["all", "old entries", "old files"])
def test_missing_dead_letters_stop_every_command(alluvium, table, lost):
    alluvium.land([{"id": 1}, "old", "older"], table, "--flush-messages", 1)
    place = table / "_dead_letters"
    for path in place.glob(lost) if lost else []:
        path.unlink()
    if not lost:
        shutil.rmtree(place)
    version = delta(table).version()
    for command in (["ingest", "input-0.jsonl"], ["ingest", "--check", "-"], ["redrive"], ["status"], ["vacuum"]):
        said = alluvium.run(*command, table, code=1).stderr
        assert "--dead-letters" in said and "--on-data-loss continue" in said
    assert delta(table).version() == version
    shutil.rmtree(place, ignore_errors=True)
    alluvium.land([], table, *GO_ON)
    alluvium.land([{"id": 2}, "new"], table)
    assert [letter["bytes"] for letter in letters(table)] == [b"new"]


@pytest.mark.parametrize("earlier", [[], ["before the backup"]])
def test_a_backup_whose_letters_are_elsewhere_stops(alluvium, tmp_path, table, earlier):
    elsewhere = ["--dead-letters", tmp_path / "letters"]
    alluvium.land([{"id": 1}, *earlier], table, *elsewhere)
    shutil.copytree(table, tmp_path / "backup")
    alluvium.land([{"id": 2}, "a", "b"], table, *elsewhere, "--flush-messages", 1)
    put_back(tmp_path / "backup", table)
    assert "put back" in alluvium.land([{"id": 3}, "c"], table, *elsewhere, code=1)["log"]
    assert ids(table) == [1]
    alluvium.land([{"id": 3}, "c"], table, *elsewhere, *GO_ON)
    alluvium.land([{"id": 4}, "d"], table, *elsewhere)
    assert {row["bytes"].decode() for row in rows(tmp_path / "letters")} == {*earlier, *"abcd"}


def test_a_lake_may_be_moved(alluvium, tmp_path):
    event = change("c", {"id": 1}, 1)
    alluvium.land([event, change("u", {"id": None}, 2)], "lake/{table}", *MIRROR)
    (tmp_path / "lake").rename(tmp_path / "moved")
    alluvium.land([event, change("u", {"id": None}, 3)], "moved/{table}", *MIRROR)
    assert len(letters(tmp_path / "moved")) == 2


@pytest.mark.parametrize("source", ["in", "-"])
def test_a_routed_table_that_was_deleted_does_not_come_back_with_only_new_rows(alluvium, tmp_path, source):
    def land(end, *options, **expected):
        sent = lines([{"topic": topic, "value": {"id": id}} for id in range(end) for topic in "ab"])
        (tmp_path / "in").write_bytes(sent)
        piped = b"".join(sent.splitlines(True)[-2:])
        return alluvium.ingest(source, "lake/{topic}", "--envelope", "keyed", *options, stdin=piped, **expected)

    land(1)
    shutil.rmtree(tmp_path / "lake/a")
    assert "lake/a has been deleted" in land(2, code=1)["log"] and not (tmp_path / "lake/a").exists()
    land(2, *GO_ON)
    land(3)
    assert [ids(tmp_path / "lake" / topic) for topic in "ab"] == [[1, 2], [0, 1, 2]]
    shutil.rmtree(tmp_path / "lake/a")
    shutil.rmtree(tmp_path / "lake/_pipelines")
    land(4)
    assert [ids(tmp_path / "lake" / topic) for topic in "ab"] == [[3] if source == "-" else [0, 1, 2, 3], [0, 1, 2, 3]]


def test_a_routed_table_that_is_put_back_or_deleted_during_a_run_stops_it(alluvium, tmp_path):
    place, options = tmp_path / "lake/a", ["lake/{topic}", "--envelope", "keyed"]
    alluvium.land([{"topic": "a", "value": {"id": 0}}], *options)
    shutil.copytree(place, tmp_path / "backup")
    alluvium.land([{"topic": "a", "value": {"id": 1}}], *options)
    worker = alluvium.start("ingest", "-", *options, "--flush-interval", "20ms", bufsize=0)
    worker.stdin.write(lines([{"topic": "a", "value": {"id": 2}}]))
    wait_until(lambda: count(place) == 3)
    put_back(tmp_path / "backup", place)
    said = worker.communicate(lines([{"topic": "a", "value": {"id": 3}}]))[1]
    assert worker.returncode == 1 and b"put back" in said and ids(place) == [0]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_another_engines_restore_is_said_not_to_read_the_sources_again(alluvium, table, is_checkpointed):
    for id in (0, 1):
        alluvium.land([{"id": id}], table)
    delta(table).restore(0)
    if is_checkpointed:
        commit(table, {"commitInfo": {"operation": "SET TBLPROPERTIES"}})
        delta(table).create_checkpoint()
    said = ["not read again" in alluvium.land(records, table)["log"] for records in ([], [{"id": 2}], [{"id": 3}])]
    assert said == [True, True, False] and ids(table) == [0, 2, 3]


@pytest.mark.parametrize("damage", ["emptied", "blank", "cut short", "emptied under a checkpoint"])
def test_a_vacuum_refuses_a_log_entry_that_has_lost_its_files(alluvium, table, damage):
    alluvium.land(numbered(0, 3), table, "--flush-messages", 1)
    first = entry(table, 1).read_bytes().splitlines(True)[0]
    entry(table, 1).write_bytes({"blank": b"\n", "cut short": first}.get(damage, b""))
    if "checkpoint" in damage:
        delta(table).create_checkpoint()
    said = alluvium.run("vacuum", table, "--retain", "0s", "--force", code=1).stderr
    assert entry(table, 1).name in said and "restore it" in said and len(list(table.glob("*.parquet"))) == 3


def test_a_vacuum_takes_old_change_data_and_trinos_replaced_files(alluvium, table):
    alluvium.land([{"id": 0}], table)
    names = ["_change_data/p=1/cdc-0.parquet", "20260101_150659_00002_hudai_33e05c42-d725-4332-9603-0749e53cfa2c"]
    for name in names:
        (table / name).parent.mkdir(parents=True, exist_ok=True)
        (table / name).touch()
    assert "Deleted 0 data files" in alluvium.run("vacuum", table).stdout
    alluvium.run("vacuum", table, "--retain", "0s", "--force")
    assert not any((table / name).exists() for name in names) and ids(table) == [0]


def test_a_first_version_may_have_no_schema(alluvium, table):
    write_log(table, (1, 2))
    protocol, whole = map(json.loads, entry(table, 0).read_bytes().splitlines())
    bare = {key: value for key, value in whole["metaData"].items() if key != "schemaString"}
    entry(table, 0).write_bytes(lines([protocol, {"metaData": bare}]))
    assert "no schema yet" in alluvium.land([{"id": 1}], table, code=1)["log"]
    commit(table, whole)
    alluvium.land([{"id": 1}], table)
    assert alluvium.show(table) == [{"id": 1}]


@pytest.mark.parametrize(("mode", "expected"), [("name", {"a": 1, "b": 2}), ("id", {"a": 2, "b": None})])
def test_field_ids_count_only_in_id_mode(alluvium, table, mode, expected):
    def mapped(name, id):
        return field(name, "long", **{"delta.columnMapping.id": id, "delta.columnMapping.physicalName": f"col-{name}"})

    write_log(table, (2, 5), [mapped("a", 1), mapped("b", 2)], {"delta.columnMapping.mode": mode})
    stored = [
        pyarrow.field(name, "int64", metadata={"PARQUET:field_id": id}) for name, id in [("col-a", "7"), ("col-b", "1")]
    ]
    pyarrow.parquet.write_table(pyarrow.table([[1], [2]], schema=pyarrow.schema(stored)), table / "x.parquet")
    commit(table, {"add": {"path": "x.parquet", "size": (table / "x.parquet").stat().st_size}})
    assert alluvium.show(table) == [expected]


@pytest.mark.parametrize("options", [{"ALLUVIUM_KEY": "n"}, {"ALLUVIUM_EXCLUDE": "x.*"}], ids=["keyed", "selected"])
def test_a_batch_that_comes_again_after_a_column_was_added_lands_once(function, table, options):
    def event(name, *bodies):
        sent = sqs_event(range(len(bodies)))
        for record, body in zip(sent["Records"], bodies, strict=True):
            record |= {"messageId": name + record["messageId"], "body": json.dumps(body)}
        return sent

    one, other = (function(DELTA_TABLE_URI=table, **options) for _ in range(2))
    batch = event("b", {"n": 1}, "junk")
    for instance, sent in [(one, event("a", {"n": 0})), (other, batch), (other, event("c", {"n": 2, "new": 1}))]:
        assert instance.invoke(sent) == LANDED
    assert one.invoke(batch) == LANDED
    assert [row["n"] for row in rows(table, "n")] == [0, 1, 2] and len(letters(table)) == 1


def test_records_that_another_workers_column_makes_bad_count_against_the_bad_share(function, table):
    def event(start, value):
        sent = sqs_event(range(start, start + 100))
        for record in sent["Records"]:
            record["body"] = json.dumps(json.loads(record["body"]) | value)
        return sent

    one, other = (function(DELTA_TABLE_URI=table, ALLUVIUM_KEY="id") for _ in range(2))
    assert [one.invoke(event(0, {})), other.invoke(event(100, {"n": 1}))] == [LANDED] * 2
    assert "--max-bad-share" in str(one.invoke(event(200, {"n": "text"}))) and count(table) == 200


def test_a_slow_clock_hides_no_commit_from_the_check_of_ids(function, table):
    event = sqs_event([1])
    event["Records"][0]["attributes"] = dict.fromkeys(event["Records"][0]["attributes"], "4102444800000")
    assert [function(DELTA_TABLE_URI=table).invoke(event) for _ in range(2)] == [LANDED] * 2
    assert ids(table) == [1]


def test_a_trigger_refuses_a_stream_that_a_worker_lands(alluvium, function, table):
    read_stream(alluvium, table, 2)
    data = {"partitionKey": "k", "sequenceNumber": "1", "data": "eyJpZCI6IDl9", "approximateArrivalTimestamp": 1}
    arn = "arn:aws:kinesis:us-east-1:000000000000:stream/events"
    event = {"Records": [{"kinesis": data, "eventID": "shardId-0:1", "eventSource": "aws:kinesis"}]}
    event["Records"][0]["eventSourceARN"] = arn
    assert "ALLUVIUM_NAME" in str(function(DELTA_TABLE_URI=table).invoke(event))
    assert function(DELTA_TABLE_URI=table, ALLUVIUM_NAME="trigger").invoke(event) == LANDED
    assert ids(table) == [0, 1, 9]


def test_letters_that_were_moved_are_found_by_every_command(alluvium, tmp_path, table):
    alluvium.land([{"id": 1}, "bad"], table)
    place = table / "_dead_letters"
    for id, name in enumerate(["z", "a"], 2):
        place = place.rename(tmp_path / name)
        alluvium.land([{"id": id}], table, "--dead-letters", place)
        assert "not a JSON object" in alluvium.run("status", table).stdout
        alluvium.run("vacuum", table)
    alluvium.land([{"id": 4}, "worse"], table, "--dead-letters", place)
    assert sorted(row["bytes"] for row in rows(place)) == [b"bad", b"worse"]


def test_the_loss_of_markers_is_accepted_once(alluvium, table):
    alluvium.land([change("c", {"id": 0}, 1), *(change("d", {"id": id}, 5) for id in range(1, 1100))], table, *MIRROR)
    shutil.rmtree(table / "_delta_log/.alluvium")
    assert "cannot be found" in alluvium.land([change("c", {"id": 1}, 6)], table, *MIRROR, code=1)["log"]
    assert alluvium.land([change("c", {"id": 2}, 7)], table, *MIRROR, *GO_ON)["log"].count("cannot be found") == 1
    alluvium.land([change("c", {"id": 3}, 8)], table, *MIRROR)
    assert ids(table) == [0, 2, 3]


def test_a_key_that_trino_would_round_is_warned_of(alluvium, table):
    record = {"at": "2026-01-01T00:00:00.123456Z"}
    alluvium.land([record], table, "--key", "at")
    visit_as_trino(table)
    assert "rounds times" in alluvium.land([record], table, "--key", "at", "--dead-letters", "elsewhere")["log"]


def test_sparks_lengths_are_kept_at_any_depth(alluvium, table):
    def limited(name, kind, spelled):
        return field(name, kind, __CHAR_VARCHAR_TYPE_STRING=spelled)

    items = {"type": "array", "elementType": "string", "containsNull": True}
    pairs = {"type": "map", "keyType": "string", "valueType": "string", "valueContainsNull": True}
    fields = [field("id", "long"), limited("a", "string", "varchar(3)"), limited("b", items, "array<char(2)>")]
    inner = {"type": "struct", "fields": [field("n", "long"), field("m", pairs)]}
    write_log(table, (1, 2), [*fields, limited("c", inner, "struct<n:bigint,m:map<string,varchar(1)>>")])
    fitting = {"id": 1, "a": "äöü ", "b": ["xy", None], "c": {"m": {"a long key": "x"}}}
    alluvium.land([fitting, {"a": "abcd"}, {"b": ["x", "xyz"]}, {"c": {"m": {"k": "xy"}}}, {"id": 2}], table)
    assert ids(table) == [1, 2]
    assert [letter["error"].split("column's ")[1][0] for letter in letters(table)] == ["3", "2", "1"]


def test_a_root_from_format_1_comes_to_know_all_of_its_tables(alluvium, tmp_path):
    def land(topics, **expected):
        sent = [{"topic": topic, "value": {"id": 1}} for topic in topics]
        return alluvium.land(sent, "lake/{topic}", "--envelope", "keyed", **expected)

    land("ab")
    shutil.rmtree(tmp_path / "lake/_pipelines")
    properties = {"alluvium.formatVersion": "1", "alluvium.blank": "true"}
    write_log(tmp_path / "lake/_pipelines", (1, 2), [field("_rescued_data", "string")], properties)
    land("a")
    shutil.rmtree(tmp_path / "lake/b")
    assert "lake/b has been deleted" in land("b", code=1)["log"]
