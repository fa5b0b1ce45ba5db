"""Database tables with no key, and the hints that a mirror is no longer its database."""

import json
import re

from support.captures import MIRROR
from support.changes import change, line, typed, with_before
from support.program import lines
from support.readers import count, letters, rows
from support.watch import PROMPTLY, get, stop, while_running

from harness.servers import free_port


def keyless(op, row, lsn, before=None, **source):
    event = change(op, {"id": 0} | row, lsn, **source)
    value = json.loads(with_before(event, before)["value"] if before else event["value"])
    for image in ("before", "after"):
        (value[image] or {}).pop("id", None)
    return line(None, value | {"ts_ms": lsn}, event["topic"])


def values(table):
    return sorted(row["v"] for row in rows(table))


def test_inserts_append_a_before_removes_one_equal_row_and_a_replay_is_skipped(alluvium, table):
    events = [keyless("c", {"v": v}, 10 + lsn) for lsn, v in enumerate("aaab")]
    events += [keyless("d", {"v": "a"}, 20), keyless("u", {"v": "c"}, 21, before={"v": "a"})]
    for number in range(1, len(events) + 1):
        alluvium.land(events[:number], table, *MIRROR, "--name", f"replay{number}")
    assert values(table) == ["a", "b", "c"] and letters(table) == []
    alluvium.run("optimize", table)
    assert alluvium.land(events, table, *MIRROR)["outdated"] == len(events)
    assert values(table) == ["a", "b", "c"]


def test_a_change_that_cannot_find_its_row_is_kept_with_the_cure(alluvium, table):
    alluvium.land(
        [keyless("c", {"v": "a"}, 1), keyless("u", {"v": "b"}, 2), keyless("d", {"v": "z"}, 3)], table, *MIRROR
    )
    assert values(table) == ["a"]
    assert ["REPLICA IDENTITY FULL" in letter["error"] for letter in letters(table)] == [True, True]


def test_a_transport_with_no_keys_does_not_show_that_there_is_none(alluvium, table):
    log = alluvium.land([keyless("c", {"v": "a"}, 1)["value"]], table, "--cdc", "debezium", code=1)["log"]
    assert "--key" in log and count(table) == 0


def snapshot(ids, lsn, **fields):
    marks = ["true"] * (len(ids) - 1) + ["last"]
    return [change("r", {"id": id, **fields}, lsn, snapshot=mark) for id, mark in zip(ids, marks, strict=True)]


def notices(alluvium, table):
    return [notice["kind"] for notice in alluvium.status(table)["notices"]]


def test_the_metric_counts_a_notice_until_it_is_cured(alluvium, table):
    port = free_port()
    worker = alluvium.start("ingest", "-", table, *MIRROR, *PROMPTLY, "--metrics", f"127.0.0.1:{port}")

    def send(events, stale):
        worker.stdin.write(lines(events))
        worker.stdin.flush()
        pattern = r'^alluvium_notices\{.*kind="stale-rows".*\} (\d+)$'
        while_running([worker], lambda: re.findall(pattern, get(port, "/metrics")[1], re.MULTILINE) == stale)

    send([*snapshot([1, 2, 3], 10), *snapshot([1, 3], 20)], ["1"])
    send([change("d", {"id": 2}, 25), *snapshot([1, 3], 30)], ["0"])
    assert stop(worker).count("--snapshots replace") == 1


def test_a_snapshot_that_replaces_spares_later_changes_and_spans_runs(alluvium, table):
    options = (*MIRROR, "--snapshots", "replace")
    alluvium.land(snapshot([1, 2, 3, 4], 10), table, *options)
    again = snapshot([1, 3], 20)
    alluvium.land([again[0], change("c", {"id": 9}, 21)], table, *options)
    assert count(table) == 5
    alluvium.land(again[1:], table, *options)
    assert [row["id"] for row in rows(table)] == [1, 3, 9]


def test_an_added_default_is_cured_by_a_snapshot(alluvium, table):
    id, tier = {"type": "int32"}, {"type": "int32", "optional": False, "default": 22}
    alluvium.land([typed(change("c", {"id": 1}, 1), id=id)], table, *MIRROR)
    alluvium.land([typed(change("c", {"id": 2, "tier": 22}, 2), id=id, tier=tier)], table, *MIRROR)
    assert notices(alluvium, table) == ["added-default"]
    alluvium.land([typed(event, id=id, tier=tier) for event in snapshot([1, 2], 5, tier=22)], table, *MIRROR)
    assert notices(alluvium, table) == []


def test_a_snapshots_equal_rows_of_one_millisecond_all_land_once(alluvium, table):
    events = [keyless("r", {"v": v}, 7, snapshot="last" if v == "b" else "true") for v in "aaab"]
    for name in ("first", "replay"):
        alluvium.land(events, table, *MIRROR, "--name", name, "--flush-messages", 2)
    assert values(table) == ["a", "a", "a", "b"]


def test_a_row_is_found_after_its_number_has_widened(alluvium, table):
    alluvium.land([keyless("c", {"v": 1}, 1), keyless("c", {"v": 2}, 2)], table, *MIRROR)
    alluvium.land([keyless("c", {"v": 0.5}, 3), keyless("d", {"v": 1.0}, 4)], table, *MIRROR)
    assert values(table) == [0.5, 2]
