"""Tables that a release wrote must open whole, and be continued, by every later one."""

import json
import os
import shutil

import pytest
from support.changes import TOAST, change, document
from support.function import LANDED
from support.log import entry, visit_as_trino
from support.program import ROOT, lines, numbered
from support.readers import actions, delta, ids, letters, rows
from support.released import CDC, DOCUMENT_IDS, FILE, LARGE, LONG_AGO, read_stream, read_topic, sqs_event


@pytest.fixture(params=["format-1", "format-2"])
def lake(request, tmp_path):
    return shutil.copytree(ROOT / "tests/data" / request.param, tmp_path / "lake", copy_function=shutil.copy)


only_format_1 = pytest.mark.parametrize("lake", ["format-1"], indirect=True)


def test_a_file_goes_on_from_its_position(alluvium, tmp_path, lake):
    moved = tmp_path / "events.jsonl"
    moved.write_bytes(FILE + lines(numbered(4, 6, at="2026-01-02T10:00:00Z")))
    os.utime(moved, (LONG_AGO, LONG_AGO))
    assert alluvium.ingest(moved, lake / "append")["rows"] == 2
    assert [(row["id"], row["day"].day) for row in rows(lake / "append")] == [(n, 1 + n // 4) for n in range(6)]


def test_a_queues_messages_are_still_known(function, lake):
    assert function(DELTA_TABLE_URI=lake / "sqs").invoke(sqs_event([0, 500, 1005])) == LANDED
    assert ids(lake / "sqs") == list(range(1006))


@pytest.mark.parametrize(("name", "read"), [("kinesis", read_stream), ("kafka", read_topic)])
def test_a_stream_goes_on_from_its_positions(alluvium, lake, name, read):
    assert read(alluvium, lake / name, 7)["rows"] == 3
    assert ids(lake / name) == list(range(7))


def test_a_mirror_remembers_its_rows_its_deletes_and_its_truncate(alluvium, lake):
    table = lake / "keyed"
    too_late = [(1, 39), (2, 29), (3, 59), (6, 50), (8, 9)]
    events = [change("u", {"id": id, "text": "stale"}, lsn) for id, lsn in too_late]
    # The creates are the second halves of key changes, and need the rows that were deleted.
    events += [change("c", {"id": id, "text": TOAST}, lsn) for id, lsn in [(12, 30), (16, 51)]]
    events += [change("u", {"id": 4, "text": TOAST}, 70), change("d", {"id": 5}, 71)]
    report = alluvium.land(events, table, *CDC)
    assert (report["outdated"], report["dead_letters"]) == (5, 0)
    assert {row["id"]: row["text"] for row in rows(table)} == {1: "new", 4: "row 4", 12: "row 2", 16: LARGE}


def test_every_kind_of_document_id_finds_its_row(alluvium, lake):
    alluvium.land([document("u", id, updated={"n": 2}) for id in DOCUMENT_IDS], lake / "documents", *CDC)
    assert [row["n"] for row in rows(lake / "documents", "_id")] == [2] * len(DOCUMENT_IDS)


def test_dead_letters_can_be_redriven(alluvium, lake):
    table = lake / "letters"
    assert len(letters(table)) == 2
    alluvium.run("redrive", table, "--schema-changes", "add")
    assert (ids(table), [letter["bytes"] for letter in letters(table)]) == ([0, 1, 2], [b"junk"])


def test_each_table_can_be_inspected_and_kept_up(alluvium, lake):
    for table in lake.iterdir():
        before = rows(table)
        for command in (["status"], ["optimize", "--purge"], ["vacuum"]):
            alluvium.run(*command, table)
        assert rows(table) == before and len(alluvium.show(table)) == len(before)


@only_format_1
def test_the_first_write_migrates_every_position(alluvium, lake):
    for table in lake.iterdir():
        names = {txn["appId"] for txn in actions(table, "txn")}
        alluvium.run("vacuum", table)
        assert delta(table).metadata().configuration["alluvium.formatVersion"] == "2"
        assert {f"{name}#low" for name in names} <= {txn["appId"] for txn in actions(table, "txn")}
        visit_as_trino(table)
    assert read_stream(alluvium, lake / "kinesis", 7)["rows"] == 3
    assert alluvium.land([change("u", {"id": 3}, 59)], lake / "keyed", *CDC)["outdated"] == 1


@only_format_1
def test_positions_that_trino_mixed_are_taken_from_the_entries(alluvium, tmp_path, lake):
    table = lake / "append"
    first = [json.loads(line) for line in entry(table, 0).read_bytes().splitlines()]
    for action in first:
        if action.get("txn", {}).get("appId", "").endswith("/hash"):
            action["txn"]["version"] = 2**63 - 1
    entry(table, 0).write_bytes(lines(first))
    visit_as_trino(table)
    (tmp_path / "moved").write_bytes(FILE)
    assert alluvium.ingest("moved", table)["rows"] == 0


@only_format_1
def test_a_mirror_from_before_epochs_sees_its_log_start_over(alluvium, lake):
    event = change("u", {"id": 1, "text": "restored"}, 5, ts_ms=4_102_444_800_000)
    assert "started over" in alluvium.land([event], lake / "keyed", *CDC)["log"]
    assert rows(lake / "keyed")[0]["text"] == "restored"


@only_format_1
def test_a_replay_from_a_database_with_a_fast_clock_is_no_new_log(alluvium, lake):
    before = rows(lake / "keyed")
    arrived = max(row["_arrival"] for row in before).timestamp()
    event = change("u", {"id": 1, "text": "replayed"}, 5, ts_ms=int(arrived + 60) * 1000)
    assert "started over" not in alluvium.land([event], lake / "keyed", *CDC)["log"]
    assert rows(lake / "keyed") == before
