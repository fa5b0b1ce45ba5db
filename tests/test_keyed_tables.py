"""Keyed tables: plain `--key`, other writers and engines, requests, and paths that feed many tables."""

import json
from collections import Counter

import pyarrow
import pytest
from deltalake import write_deltalake
from support.captures import MIRROR
from support.changes import TOAST, change, line
from support.function import LANDED
from support.program import lines, numbered, wait_until
from support.readers import actions, count, delta, exists, ids, letters, query, rows, types

KEYED = ["--key", "id"]


def pairs(table):
    return [(row["id"], row["v"]) for row in rows(table)]


def test_the_last_message_for_a_key_wins(alluvium, table):
    alluvium.land([{"id": 1, "v": "a"}, {"id": 2, "v": "a"}, {"id": 1, "v": "b"}], table, *KEYED)
    alluvium.land([{"id": "2", "v": "c"}, {"v": "no key"}], table, *KEYED)
    assert pairs(table) == [(1, "b"), (2, "c")]
    assert list(types(table)) == ["id", "v", "_arrival"] and len(letters(table)) == 1
    alluvium.land([line({"id": 1}, None), line(2, None)], table, *KEYED, "--envelope", "keyed")
    assert rows(table) == []


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ([], 1, "pass --key"),
        (["--key", "v"], 1, "its key is"),
        (["--key", "id", "--drop", "id"], 2, "both"),
        (["--key", "id", "--format", "raw"], 2, "--format raw"),
    ],
)
def test_options_that_would_spoil_a_keyed_table_are_refused(alluvium, table, options, code, words):
    alluvium.land([{"id": 1, "v": "a"}], table, *KEYED)
    assert words in alluvium.run("ingest", "-", table, *options, code=code).stderr


@pytest.mark.parametrize("feature", ["delta.appendOnly"])
def test_a_table_that_forbids_upserts_is_refused(alluvium, table, feature):
    write_deltalake(table, pyarrow.table({"id": [1]}), configuration={feature: "true"})
    assert feature in alluvium.land([{"id": 1}], table, *KEYED, code=1)["log"]


@pytest.mark.parametrize(("options", "reader"), [([], 1), (["--deletion-vectors", "on"], 3)])
def test_another_engines_table_is_taken_over(alluvium, table, options, reader):
    for part in ([1, 2, 2], [3, 4]):
        columns = {"id": pyarrow.array(part, pyarrow.int32()), "v": ["old"] * len(part)}
        write_deltalake(table, pyarrow.table(columns), mode="append")
    alluvium.land([change("u", {"id": 2, "v": "new"}, 1)], table, *MIRROR, *options)
    assert pairs(table) == [(1, "old"), (2, "new"), (3, "old"), (4, "old")]
    assert delta(table).protocol().min_reader_version == reader
    assert len(actions(table, "remove")) == 1


def test_other_engines_may_work_between_our_commits(alluvium, table):
    options = [*MIRROR, "--deletion-vectors", "off", "--flush-interval", "50ms"]
    process = alluvium.start("ingest", "-", table, *options)

    def send(lsn, keys):
        process.stdin.write(lines(change("u", {"id": id, "v": f"v{lsn}"}, lsn) for id in keys))
        process.stdin.flush()
        wait_until(lambda: exists(table) and len(query(table, f"select * from t where v = 'v{lsn}'")) == len(keys))

    send(1, [1, 2, 3])
    send(2, [4, 5])
    delta(table).optimize.compact()
    send(3, [1, 4])
    delta(table).delete("id = 2")
    merged = delta(table).merge(pyarrow.table({"id": [3, 9], "v": ["m", "m"]}), "s.id = t.id", "s", "t")
    merged.when_matched_update({"v": "s.v"}).when_not_matched_insert({"id": "s.id", "v": "s.v"}).execute()
    send(4, [2, 3, 9])
    delta(table).restore(delta(table).version() - 1)
    send(5, [3])
    assert pairs(table) == [(1, "v3"), (3, "v5"), (4, "v3"), (5, "v2"), (9, "m")]


def test_a_compaction_just_before_our_commit_moves_the_masks(alluvium, s3, remote):
    alluvium.land(numbered(0, 6, v="a"), remote, *KEYED, "--flush-messages", 2)
    s3.once(lambda request: request.is_commit, lambda: delta(remote).optimize.compact() and None)
    s3.requests.clear()
    alluvium.land([{"id": 1, "v": "b"}], remote, *KEYED)
    assert pairs(remote) == [(id, "b" if id == 1 else "a") for id in range(6)]
    assert sum(request.method == "PUT" and request.path.endswith(".parquet") for request in s3.requests) == 1


def test_writers_that_race_for_the_same_new_keys_double_none(alluvium, tmp_path, table):
    for writer in range(4):
        events = [change("u", {"id": id, "v": (id + writer) % 4}, 1 + (id + writer) % 4) for id in range(60)]
        (tmp_path / f"{writer}.jsonl").write_bytes(lines(events))
    racing = [alluvium.start("ingest", f"{n}.jsonl", table, *MIRROR, "--flush-messages", 5) for n in range(4)]
    assert [process.wait() for process in racing] == [0] * 4
    assert pairs(table) == [(id, 3) for id in range(60)]


def test_a_steady_commit_is_three_puts_and_a_head(alluvium, s3, remote):
    updates = [{"id": id * 7 % 1000, "v": "b"} for id in range(200)]
    alluvium.land(numbered(0, 1000, v="a"), remote, *KEYED)
    s3.requests.clear()
    alluvium.land(updates, remote, *KEYED, "--flush-messages", 10)
    first = next(index for index, request in enumerate(s3.requests) if request.is_commit)
    assert Counter(request.kind for request in s3.requests[first + 1 :]) == {"put": 3 * 19, "head": 19}
    assert Counter(v for _, v in pairs(remote)) == {"a": 800, "b": 200}


def test_a_partial_update_reads_pages_and_not_files(alluvium, s3, remote):
    large = [change("c", {"id": id, "t": "".join(str(hash((id, n))) for n in range(50))}, 1) for id in range(6000)]
    alluvium.land(large, remote, *MIRROR)
    s3.requests.clear()
    alluvium.land([change("u", {"id": 4321, "t": TOAST, "n": 1}, 2)], remote, *MIRROR)
    ranges = [request.headers["range"] for request in s3.requests if request.kind == "get" and ".parq" in request.path]
    assert sum(int(text.split("-")[1]) - int(text[6:].split("-")[0]) for text in ranges) < 500_000
    assert rows(remote)[4321]["t"] == json.loads(large[4321]["value"])["after"]["t"]


def test_a_name_from_the_data_stays_under_the_path(alluvium, tmp_path):
    names = ["../escape", "/etc", "..", "_dead_letters", "a/b", "a b%2F", "é", ".hidden", "x\0y"]
    events = [change("c", {"id": 1}, 1, table=name) for name in [*names, "n" * 300]]
    assert alluvium.land(events, "deep/lake/{table}", *MIRROR)["dead_letters"] == 1
    lake = tmp_path / "deep" / "lake"
    made = [path.parent for path in tmp_path.rglob("_delta_log") if path.parent.name[0] != "_"]
    assert len(made) == len(names) and all(table.parent == lake and ids(table) == [1] for table in made)


def test_two_hundred_tables_are_fed_at_once(alluvium, tmp_path):
    events = [change("u", {"id": 1, "v": lsn}, lsn, table=f"t{n}") for lsn in (1, 2) for n in range(200)]
    alluvium.land(events, "lake/{schema}/{table}", *MIRROR, "--flush-messages", 200, "--memory", "128MiB")
    assert all(pairs(tmp_path / "lake" / "public" / f"t{n}") == [(1, 2)] for n in range(0, 200, 20))


@pytest.mark.parametrize("meanwhile", ["nothing", "rotated", "replaced"])
def test_tables_that_are_ahead_of_the_root_after_a_crash_get_each_row_once(alluvium, tmp_path, s3, remote, meanwhile):
    logs, command = tmp_path / "logs", ["logs", remote / "{topic}", "--envelope", "keyed"]
    logs.mkdir()
    (logs / "a").write_bytes(lines(line(None, {"id": id}, f"t{id % 2}") for id in range(10)))
    s3.fault = lambda request: 403 if request.is_commit and "_pipelines" in request.path else None
    alluvium.ingest(*command, "--flush-messages", 6, code=1)
    assert ids(remote / "t0") == [0, 2, 4]
    s3.fault = lambda request: None
    if meanwhile == "rotated":
        (logs / "a").rename(logs / "a.1")
    if meanwhile != "nothing":
        (logs / "a").write_bytes(lines([line(None, {"id": 20}, "t0")]))
    alluvium.ingest(*command, "--flush-messages", 1)
    expected = {"nothing": [0, 2, 4, 6, 8], "rotated": [0, 2, 4, 6, 8, 20], "replaced": [0, 2, 4, 20]}
    assert ids(remote / "t0") == expected[meanwhile]


def test_many_tables_share_their_dead_letters_and_one_redrive(alluvium, tmp_path):
    events = [change("c", {"id": id, f"c{id}": 1}, id, table=name) for id in (1, 2) for name in "ab"]
    alluvium.land([*events, "not json"], "lake/{table}", *MIRROR, "--schema-changes", "reject", "--flush-messages", 2)
    assert len(letters(tmp_path / "lake")) == 3
    assert alluvium.reported("redrive", "lake/{table}", *MIRROR)["rows"] == 2
    assert ids(tmp_path / "lake" / "a") == ids(tmp_path / "lake" / "b") == [1, 2]
    alluvium.run("redrive", "lake/{table}", *MIRROR, "--discard")
    assert letters(tmp_path / "lake") == []


@pytest.mark.parametrize(("path", "words"), [("lake/{table}", "--cdc"), ("lake/{tabel}", "not a placeholder")])
def test_a_placeholder_that_cannot_be_filled_is_refused(alluvium, path, words):
    assert words in alluvium.run("ingest", "-", path, code=2).stderr


def test_changes_come_through_sqs_and_lambda(alluvium, queue, function, remote):
    def send(*changes):
        queue.send([event["value"] for event in changes])

    send(change("u", {"id": 1, "v": "new"}, 9), change("c", {"id": 1, "v": "old"}, 1), change("c", {"id": 2}, 2))
    alluvium.ingest(queue, remote / "{table}", "--cdc", "debezium", *KEYED, "--drain")
    send(change("d", {"id": 2}, 3), change("c", {"id": 1}, 4, table="other"))
    instance = function(DELTA_TABLE_URI=remote / "{table}", ALLUVIUM_CDC="debezium", ALLUVIUM_KEY="id")
    event = queue.trigger(2)
    assert instance.invoke(event) == instance.invoke(event) == LANDED
    assert pairs(remote / "t") == [(1, "new")] and count(remote / "other") == 1
    assert delta(remote / "other").version() == 0


@pytest.mark.parametrize(
    ("event", "options", "left"),
    [(line({"id": 1}, None), [*KEYED, "--envelope", "keyed"], [2]), (line({"id": 1}, None), MIRROR, [2])]
    + [(change("t", None, 1), MIRROR, [])],
)
def test_a_takeover_may_start_with_a_delete(alluvium, table, event, options, left):
    write_deltalake(table, pyarrow.table({"id": [1, 2]}))
    alluvium.land([event], table, *options)
    assert ids(table) == left


def test_a_mistyped_key_is_mended_by_a_redrive(alluvium, table):
    alluvium.land(numbered(0, 2), table, "--key", "nope", code=1)
    alluvium.run("redrive", table, *KEYED)
    assert ids(table) == [0, 1]


def test_the_last_record_of_one_queue_message_wins(alluvium, queue, table):
    queue.send([lines({"id": 1, "v": v} for v in range(1500)).decode()])
    alluvium.ingest(queue, table, *KEYED, "--drain")
    assert pairs(table) == [(1, 1499)]


def test_a_flush_of_sparse_records_is_cut_to_what_their_nulls_leave_room_for(alluvium, table):
    given = [{"id": id % 3000, f"field{id % 900}": id} for id in range(4000)]
    report = alluvium.land(given, table, "--key", "id", "--memory", "128MiB")
    # As columns they take 27 MiB, and as text 0.1 MiB.
    assert report["commits"] > 4
    found = [
        {name: value for name, value in row.items() if name[0] != "_" and value is not None} for row in rows(table)
    ]
    assert found == sorted(given[1000:], key=lambda record: record["id"])
