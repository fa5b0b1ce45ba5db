"""A change is never dropped as old, or applied as new, unless its input settles that."""

import json
import random
import time

import pytest
from support.captures import MIRROR
from support.changes import TOAST, change, document, line, mysql, with_before
from support.function import LANDED
from support.log import commit
from support.readers import ids, letters, rows

ONE_OR_MANY_COMMITS = pytest.mark.parametrize("commits", [[], ["--flush-messages", 1]], ids=["one commit", "many"])
HOUR = 3_600_000
NOON = 1_772_366_400_000


def values(table, column="v"):
    return {row["id"]: row[column] for row in rows(table)}


def row(id, v):
    return {"id": id, "v": v}


class Sender:
    """Each call is one commit of messages from a standard queue."""

    def __init__(self, instance):
        self.instance, self.count = instance, 0

    def __call__(self, *timed):
        records = []
        for sent, body in timed:
            self.count += 1
            times = dict.fromkeys(["SentTimestamp", "ApproximateFirstReceiveTimestamp"], str(sent))
            records.append({"messageId": f"m{self.count}", "body": json.dumps(body), "attributes": times})
        assert self.instance.invoke({"Records": records}) == LANDED


@pytest.fixture
def send(function, table):
    return Sender(function(DELTA_TABLE_URI=table, ALLUVIUM_CDC="debezium", ALLUVIUM_ENVELOPE="keyed"))


@pytest.fixture
def now():
    return time.time_ns() // 10**6


def postgres(op, id, v, lsn, at):
    return change(op, row(id, v), lsn, ts_ms=NOON + at)


def failed_over(op, id, v, lsn, at):
    """The new server's binlog is numbered lower than the old one's."""
    server, file = (2, 3) if at >= HOUR else (1, 900)
    return mysql(op, row(id, v), file, lsn, ts_ms=NOON + at, server_id=server)


def two_logs(event):
    old = [event("c", id, "old", 1000 + id, id * 1000) for id in range(1, 6)] + [event("d", 5, "", 1010, 9000)]
    steps = [("c", 6, "first"), ("u", 6, "second"), ("u", 1, "new"), ("d", 2, ""), ("c", 5, "new"), ("u", 1, "newer")]
    new = [event(op, id, v, 10 + n, HOUR + n // 2 * 1000) for n, (op, id, v) in enumerate(steps)]
    return old, new, {1: "newer", 3: "old", 4: "old", 5: "new", 6: "second"}


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize("event", [postgres, failed_over])
def test_a_log_that_starts_over_outranks_the_old_one_through_replays(alluvium, table, event, commits):
    old, new, expected = two_logs(event)
    assert "started over" in alluvium.land(old + new, table, *MIRROR, *commits)["log"]
    assert values(table) == expected
    alluvium.run("optimize", table)
    for replay in (old, new[:1], new[2:3]):
        report = alluvium.land(replay, table, *MIRROR, *commits)
        assert values(table) == expected and "started over" not in report["log"] and not letters(table)


@pytest.mark.parametrize("seed", range(4))
def test_a_queue_may_shuffle_two_logs_within_a_commit_and_the_new_one_across_commits(send, table, now, seed):
    old, new, expected = two_logs(failed_over)
    timed = list(enumerate(old + new, now))
    first, later = timed[: len(old) + 2], timed[len(old) + 2 :]
    for part in (first, later):
        random.Random(seed).shuffle(part)
    send(*first)
    for message in later + first:
        send(message)
    assert values(table) == expected and not letters(table)


def test_an_old_logs_last_changes_may_come_after_the_new_ones_first(alluvium, table):
    events = [postgres("c", 1, "old", 1000, 0), postgres("u", 1, "new", 20, HOUR + 5000)]
    events += [postgres("c", 2, "old", 1100, 1000), postgres("u", 2, "new", 10, HOUR)]
    alluvium.land(events, table, *MIRROR, "--flush-messages", 1)
    assert values(table) == {1: "new", 2: "new"}


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([change("t", None, 5, ts_ms=NOON + HOUR), postgres("c", 3, "new", 6, HOUR)], {3: "new"}),
        ([postgres("r", 1, "new", 5, HOUR), postgres("u", 2, "new", 6, HOUR + 1)], {1: "new", 2: "new"}),
        ([change("t", None, 2000, ts_ms=NOON + 5), postgres("c", 3, "new", 6, HOUR)], {3: "new"}),
        (
            [postgres("u", 1, "new", 5, HOUR), change("r", row(2, "read"), None), postgres("u", 2, "new", 6, HOUR)],
            {1: "new", 2: "new"},
        ),
    ],
    ids=["a truncate", "a snapshot", "below a truncate", "after a row with no position"],
)
def test_any_kind_of_change_shows_a_new_log(alluvium, table, later, expected, commits):
    alluvium.land([postgres("c", id, "old", 1000 + id, id) for id in (1, 2)], table, *MIRROR)
    alluvium.land(later, table, *MIRROR, *commits)
    assert values(table) == expected


@pytest.mark.parametrize(
    "events",
    [
        [postgres("c", 2, "x", 50, 0), postgres("c", 1, "a", 10, 5), postgres("u", 1, "b", 11, 5)],
        [postgres("r", 1, "x", 50, 0), postgres("u", 1, "a", 10, 5), postgres("u", 1, "b", 11, 5)],
        [mysql("u", row(1, v), 7, pos, ts_ms=NOON + at, server_id=1) for v, pos, at in [("a", 4, 900), ("b", 9, 0)]],
    ],
    ids=["overlapping transactions", "one open during a snapshot", "a statement that waited for a lock"],
)
def test_times_out_of_order_in_one_log_are_no_new_log(alluvium, table, events):
    report = alluvium.land([*events, events[-2]], table, *MIRROR, "--flush-messages", 1)
    assert values(table)[1] == "b" and report["outdated"] == 1 and "started over" not in report["log"]


def test_another_server_whose_time_cannot_tell_makes_a_dead_letter(alluvium, table):
    events = [mysql("u", row(1, f"on {id}"), file, 4, ts_ms=NOON, server_id=id) for id, file in [(1, 900), (2, 3)]]
    alluvium.land(events, table, *MIRROR)
    assert values(table) == {1: "on 1"} and "another server" in letters(table)[0]["error"]
    alluvium.run("redrive", table, code=1)
    alluvium.run("redrive", table, "--force")
    assert values(table) == {1: "on 2"}


def test_sql_servers_changes_go_by_position(alluvium, table):
    def event(v, commit, own):
        return change("u", row(1, v), None, connector="sqlserver", commit_lsn=commit, change_lsn=own)

    events = [event("a", "00000027:00000ac0:0003", "00000027:00000758:0005")]
    events += [event(v, "00000028:00000010:0002", f"00000027:00000b00:000{n}") for v, n in [("b", 9), ("c", "a")]]
    assert alluvium.land(events[::-1], table, *MIRROR, "--flush-messages", 1)["outdated"] == 2
    assert values(table) == {1: "c"}


@pytest.mark.parametrize("is_unlisted", [False, True])
def test_a_replay_after_the_retention_brings_no_row_back(alluvium, table, now, is_unlisted):
    brief, made = [*MIRROR, "--delete-retention", "1ms"], change("c", {"id": 1}, 5, ts_ms=now - HOUR)
    alluvium.land([made, *(change("d", {"id": id}, 10, ts_ms=now - HOUR) for id in range(1, 1002))], table, *brief)
    if is_unlisted:
        alluvium.land([change("d", {"id": id}, 2) for id in range(2000, 3001)], table, *brief)
        alluvium.run("vacuum", table, "--retain", "0s", "--force")
    alluvium.land([made, change("c", {"id": 0}, 11, ts_ms=now - HOUR)], table, *brief)
    assert ids(table) == [0] and "--delete-retention" in letters(table)[0]["error"]
    alluvium.run("redrive", table, "--delete-retention", "1d")
    assert ids(table) == ([0, 1] if is_unlisted else [0]) and not letters(table)


@pytest.mark.parametrize("clock", [0, 365 * 24 * HOUR], ids=["a later export", "a fast clock"])
def test_two_clocks_prove_no_order(alluvium, function, table, now, clock):
    alluvium.land([row(9, "first")], table, "--key", "id")
    commit(table, {"txn": {"appId": "alluvium.arrival#high", "version": 9 << 32 | (now + clock) * 1000 >> 32}})
    alluvium.land([row(1, "exported")], table, "--key", "id")
    send = Sender(function(DELTA_TABLE_URI=table, ALLUVIUM_KEY="id"))
    sent = now + 60_000 if clock else now - 60_000
    send((sent, row(1, "updated")), (sent + 2, row(2, "new")))
    send((sent + 1, row(2, "old")))
    [letter] = letters(table)
    assert "clock" in letter["error"] and values(table) == {1: "exported", 2: "new", 9: "first"}
    alluvium.run("redrive", table, code=1)
    alluvium.run("redrive", table, "--force")
    send((sent - 1, row(1, "older")))
    assert values(table)[1] == "updated" and not letters(table)


def test_a_fast_clock_does_not_stop_upkeep(alluvium, table, now):
    alluvium.land([{"id": 1}], table)
    commit(table, {"txn": {"appId": "alluvium.upkeep/vacuum/at", "version": now + 365 * 24 * HOUR}})
    assert ["vacuumed" in alluvium.land([{"id": id}], table)["log"] for id in (2, 3)] == [True, False]


def test_a_transaction_that_was_open_during_a_snapshot_wins_on_a_queue_too(send, table, now):
    send((now, change("r", row(1, "read"), 200)), (now + 3, change("u", row(2, "streamed"), 101)))
    send((now + 2, change("u", row(1, "streamed"), 100)), (now + 1, change("r", row(2, "read"), 200)))
    assert values(table) == {1: "streamed", 2: "streamed"}


@pytest.mark.parametrize("order", [(3, 4, 1, 2), (4, 2, 1, 3), (2, 4, 3, 1), (1, 4, 3, 2)])
def test_a_late_change_gives_its_large_value_to_the_partial_ones_that_overtook_it(send, table, now, order):
    sent = [("a0", "b0"), ("a1", "b1"), ("a2", TOAST), (TOAST, TOAST), (TOAST, TOAST)]
    for n in (0, *order):
        send((now + n, change("u", {"id": 1, "a": sent[n][0], "b": sent[n][1], "n": n}, 10 + n)))
    assert [(row["a"], row["b"], row["n"]) for row in rows(table)] == [("a2", "b1", 4)] and not letters(table)


def test_a_late_change_that_a_key_change_overtook_is_a_dead_letter(send, table, now):
    send((now, change("c", row(1, "old"), 10)))
    send((now + 2, change("d", {"id": 1}, 30)), (now + 3, change("c", row(2, TOAST), 30)))
    send((now + 1, change("u", row(1, "new"), 20)))
    assert "overtaken" in letters(table)[0]["error"]


def test_a_late_change_that_a_patch_overtook_is_a_dead_letter_until_a_whole_document_comes(alluvium, send, table, now):
    send((now, document("c", "a", after={"_id": "a", "x": 1})))
    send((now + 2, document("u", "a", updated={"y": 2})))
    send((now + 1, document("u", "a", updated={"x": 2})), (now - 1, document("u", "a", updated={"x": 0})))
    [letter] = letters(table)
    assert "--lookup" in letter["error"] and b'x\\": 2' in letter["bytes"]
    send((now + 3, document("u", "a", after={"_id": "a", "x": 2, "y": 2})))
    alluvium.run("redrive", table)
    assert not letters(table)


def in_transaction(*steps):
    """Each step is the row before and the row after. With different keys it is a delete and a create."""
    events = []
    for lsn, (before, after) in zip(range(2000, 9000, 100), steps, strict=False):
        source = {"sequence": f'["1500","{lsn}"]'}
        if before and after and before[0] == after[0]:
            events.append(with_before(change("u", row(*after), lsn, **source), row(*before)))
        else:
            events += [change(op, row(*image), lsn, **source) for op, image in [("d", before), ("c", after)] if image]
    return events


DEFERRED = {
    "a swap": ([((1, "a"), (2, "a")), ((2, "b"), (1, "b"))], {1: "b", 2: "a"}),
    "there and back": ([((1, "a"), (2, "a")), ((2, "a"), (5, "a"))], {2: "b", 5: "a"}),
    "an insert before the delete": ([(None, (2, "x")), ((2, "b"), None)], {1: "a", 2: "x"}),
    "an update in between": ([((1, "a"), (2, "a")), ((2, "b"), (2, "c")), ((2, "c"), (3, "c"))], {2: "a", 3: "c"}),
    "two shifts": (
        [((1, "a"), (2, "a")), ((2, "b"), (3, "b")), ((2, "a"), (3, "a")), ((3, "b"), (4, "b"))],
        {3: "a", 4: "b"},
    ),
    "equal rows": ([((1, "a"), (1, "b")), ((1, "b"), (2, "b")), ((2, "b"), (3, "b"))], {2: "b", 3: "b"}),
}


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize("case", DEFERRED)
def test_a_deferrable_key_may_have_two_rows_for_a_while(alluvium, table, case, commits):
    steps, expected = DEFERRED[case]
    alluvium.land([change("c", row(id, v), 1000 + id) for id, v in [(1, "a"), (2, "b")]], table, *MIRROR)
    for _ in ("once", "replayed"):
        alluvium.land(in_transaction(*steps), table, *MIRROR, *commits)
        assert values(table) == expected


@ONE_OR_MANY_COMMITS
def test_a_create_that_overtakes_a_delete_displaces_nothing(alluvium, table, commits):
    events = in_transaction(((1, "a"), None), (None, (1, "b")), ((1, "b"), None))
    alluvium.land([change("c", row(1, "a"), 1000), *events[1:], events[0]], table, *MIRROR, *commits)
    assert rows(table) == []


def test_keys_that_differ_below_a_microsecond_stay_apart(alluvium, tmp_path, table):
    fine = [{"at": f"2024-03-25T14:05:00.00000000{n}Z", "id": n} for n in (1, 2)]
    alluvium.land(fine, table, "--key", "at")
    assert ids(table) == [1, 2]
    alluvium.land([{"at": "2024-03-25T14:05:00.000000000Z", "id": 0}], "coarse", "--key", "at")
    assert "finer than a microsecond" in alluvium.land(fine, "coarse", "--key", "at", code=1)["log"]
    assert ids(tmp_path / "coarse") == [0]


def test_a_key_that_loses_a_column_or_is_dropped_replaces_no_row(alluvium, table):
    alluvium.land([change("c", {"id": 1, "part": 1, "v": "a"}, 1, key={"id": 1, "part": 1})], table, *MIRROR)
    events = [change("u", {"id": 1, "part": 2, "v": "b"}, 2)]
    events += [change(op, {"id": 1, "part": 1, "v": "c"}, lsn) | {"key": None} for op, lsn in [("c", 3), ("d", 4)]]
    assert alluvium.land(events, table, *MIRROR, code=1)["dead_letters"] == 3
    assert values(table) == {1: "a"} and all("primary key" in letter["error"] for letter in letters(table))


def test_options_that_would_hide_a_key_are_refused(alluvium, table):
    event = line({"email": "SECRET"}, {"email": "SECRET", "n": 1})
    log = alluvium.land([event], table, *MIRROR, "--drop", "email", code=1)["log"]
    assert "in the key" in log and "SECRET" not in log and not table.exists()
    log = alluvium.land([document("c", "a", after={"_id": "a", "n": 1})], table, *MIRROR, "--key", "n", code=1)["log"]
    assert "leave out --key" in log


@ONE_OR_MANY_COMMITS
def test_a_deletes_dummy_values_are_not_taken_for_a_displaced_row(alluvium, table, commits):
    steps = [("c", 0, None), ("c", 5, "x"), ("d", 0, None)]
    events = [change(op, {"id": 1, "n": n, "v": v}, lsn) for lsn, (op, n, v) in enumerate(steps, 1)]
    alluvium.land([change("c", {"id": 2, "n": 1, "v": "y"}, 0), *events], table, *MIRROR, *commits)
    assert ids(table) == [2]


def test_an_event_from_the_future_hides_no_failover(alluvium, table, now):
    times = {1: now + 24 * HOUR, 2: now - HOUR}
    alluvium.land([change("c", row(id, "old"), 100 + id, ts_ms=at) for id, at in times.items()], table, *MIRROR)
    report = alluvium.land([change("u", row(2, "new"), 5, ts_ms=now)], table, *MIRROR, code=1)
    assert report["outdated"] == 0 and "dated in the future" in letters(table)[0]["error"]
    alluvium.run("redrive", table, "--force")
    assert values(table) == {1: "old", 2: "new"}
