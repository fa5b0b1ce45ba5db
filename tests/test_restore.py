"""`restore` puts a table back with its state, and `history` lists what there is to go back to."""

import json
import time
from datetime import UTC, datetime

from support.changes import change
from support.function import LANDED
from support.program import lines, numbered
from support.readers import delta, ids, letters, rows
from support.released import sqs_event

CDC = ["--cdc", "debezium", "--envelope", "keyed"]


def append(path, records):
    with path.open("ab") as file:
        file.write(lines(records))


def history(alluvium, table):
    return [json.loads(line) for line in alluvium.run("history", table, "--json").stdout.splitlines()]


def test_a_restore_and_a_second_run_give_each_row_and_each_letter_once(alluvium, tmp_path, table):
    folder = tmp_path / "in"
    folder.mkdir()
    append(folder / "a.jsonl", [*numbered(0, 3), "early junk"])
    alluvium.ingest(folder, table)
    version = delta(table).version()
    append(folder / "a.jsonl", [*numbered(3, 5, mistake=True), "late junk"])
    for id in range(5, 105):
        append(folder / f"{id}.jsonl", [{"id": id}])
    alluvium.ingest(folder, table)
    assert "Would put" in alluvium.run("restore", table, "--version", version, "--dry-run").stdout
    assert len(ids(table)) == 105
    assert "read again" in alluvium.run("restore", table, "--version", version).stdout
    assert rows(table) == numbered(0, 3) and len(letters(table)) == 1
    assert "RESTORE" not in alluvium.ingest(folder, table)["log"]
    assert ids(table) == list(range(105)) and len(letters(table)) == 2
    assert alluvium.ingest(folder, table)["rows"] == 0


def test_a_restore_can_be_undone(alluvium, table):
    for records in (numbered(0, 2), [{"id": 2}, "junk"]):
        alluvium.land(records, table)
    alluvium.run("restore", table, "--version", 0)
    assert (ids(table), letters(table)) == ([0, 1], [])
    alluvium.run("restore", table, "--version", 1)
    assert (ids(table), len(letters(table))) == ([0, 1, 2], 1)


def test_markers_the_truncate_floor_the_history_and_the_feed_go_back(alluvium, tmp_path, table):
    source, past = tmp_path / "events.jsonl", tmp_path / "history"
    options = [*CDC, "--history", past, "--change-feed", "on"]
    append(source, [change("c", {"id": id}, 10 + id) for id in (1, 2, 3)] + [change("d", {"id": 3}, 15)])
    alluvium.ingest(source, table, *options)
    version = delta(table).version()
    alluvium.land([change("d", {"id": 1}, 50)], table, *options)
    alluvium.land([change("t", None, 60)], table, *options)
    alluvium.run("restore", table, "--version", version)
    assert ids(table) == [1, 2] and len(rows(past)) == 4
    assert delta(table).load_cdf(starting_version=delta(table).version()).read_all().num_rows == 2
    append(source, [change("u", {"id": 1, "n": 1}, 20), change("c", {"id": 4}, 21), change("u", {"id": 3}, 14)])
    alluvium.ingest(source, table, *options)
    assert [(row["id"], row["n"]) for row in rows(table)] == [(1, 1), (2, None), (4, None)] and len(rows(past)) == 6


def test_a_queues_undone_messages_land_again_and_the_others_do_not(alluvium, function, table):
    instance = function(DELTA_TABLE_URI=table)
    assert [instance.invoke(sqs_event(numbers)) for numbers in ([0, 1], [2, 3])] == [LANDED] * 2
    assert "cannot give them again" in alluvium.run("restore", table, "--version", 0).stdout
    assert instance.invoke(sqs_event([1, 2])) == LANDED
    assert function(DELTA_TABLE_URI=table).invoke(sqs_event([0, 2, 3])) == LANDED
    assert ids(table) == [0, 1, 2, 3]


def test_many_tables_go_back_together_and_never_alone(alluvium, tmp_path):
    source, lake = tmp_path / "events.jsonl", tmp_path / "lake"
    command = [source, lake / "{route}", "--route", "kind"]
    append(source, [{"id": 0, "kind": "a"}, {"id": 1, "kind": "b"}])
    alluvium.ingest(*command)
    time.sleep(0.01)
    then = datetime.now(UTC).isoformat()
    append(source, [{"id": 2, "kind": "a"}, {"id": 3, "kind": "c"}])
    alluvium.ingest(*command)
    assert "placeholders" in alluvium.run("restore", lake / "a", "--version", 0, code=1).stderr
    alluvium.run("restore", lake / "{route}", "--time", then)
    assert [ids(lake / name) for name in "abc"] == [[0], [1], []]
    alluvium.ingest(*command)
    assert [ids(lake / name) for name in "abc"] == [[0, 2], [1], [3]]


def test_a_slot_cannot_give_its_changes_again_and_that_is_said(db, alluvium):
    db("create table t (id int primary key)", "insert into t values (1)")
    db.drain()
    then = datetime.now(UTC).isoformat()
    db("insert into t values (2)")
    db.drain()
    assert "--resync" in alluvium.run("restore", db.path, "--time", then).stdout and ids(db.table("t")) == [1]
    assert "--resync" in db.drain(code=1)["log"]
    db.drain("--resync", "*")
    db.assert_mirrored("t")


def test_a_version_whose_files_are_gone_is_refused(alluvium, table):
    for id in range(2):
        alluvium.land([{"id": id}], table)
    alluvium.run("optimize", table)
    alluvium.run("vacuum", table, "--retain", "0s", "--force")
    assert "a vacuum" in alluvium.run("restore", table, "--version", 0, code=1).stderr and ids(table) == [0, 1]
    assert "no version 99" in alluvium.run("restore", table, "--version", 99, code=1).stderr


def test_history_says_what_each_commit_did(alluvium, table):
    alluvium.land([*numbered(0, 3), "junk"], table, "--key", "id")
    alluvium.land([{"id": 1}], table, "--key", "id")
    alluvium.run("restore", table, "--version", 0)
    words = alluvium.run("history", table).stdout.splitlines()
    assert [line.split("Z", 1)[1].strip() for line in words] == [
        "put the table back to version 0",
        "pipeline default wrote 1 row, replaced or deleted 1 row",
        "pipeline default made the table, wrote 3 rows, kept 1 dead letter",
    ]
    assert [(it["version"], it["rows_written"]) for it in history(alluvium, table)] == [(2, 0), (1, 1), (0, 3)]


def test_a_path_that_names_only_some_of_many_tables_is_refused(alluvium, tmp_path):
    lake, then = tmp_path / "lake", None
    for id in range(2):
        then = datetime.now(UTC).isoformat()
        alluvium.land([change("c", {"id": id}, id + 1)], lake / "{schema}/{table}", *CDC)
    assert "all of its placeholders" in alluvium.run("restore", lake / "public/{table}", "--time", then, code=1).stderr
    assert ids(lake / "public/t") == [0, 1]
