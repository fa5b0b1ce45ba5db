"""Optimize, vacuum, and their schedule."""

import json
import os
import random
import shutil
import signal
import time
from datetime import UTC, datetime
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from deltalake import write_deltalake
from support.captures import MIRROR
from support.changes import TOAST, change
from support.function import LANDED
from support.program import lines, numbered, wait_until
from support.readers import actions, count, delta, exists, ids, letters, query, rows

KEYED = ["--key", "id"]
NOW = ["--retain", "0s", "--force"]


def files(table):
    return delta(table).file_uris()


def operations(table):
    return [info["operation"] for info in actions(table, "commitInfo")]


def age(table, days):
    """Moves every file's time back. The log's own times stay."""
    for path in Path(table).rglob("*"):
        os.utime(path, (path.stat().st_mtime - days * 86400,) * 2, follow_symlinks=False)


def test_small_files_are_packed_within_each_partition_and_no_data_changes(alluvium, table):
    records = [{"id": id, "p": [None, "a/b", "c"][id % 3], "s": {"x": [id]}} for id in range(30)]
    alluvium.land(records, table, "--partition-by", "p", "--flush-messages", 3)
    alluvium.land([{"id": 30, "p": "c", "new": 1}, {"id": 31, "p": "alone"}], table)
    before, version = rows(table), delta(table).version()
    assert "31 files" in alluvium.run("optimize", table).stdout
    assert rows(table) == before and len(files(table)) == 4
    assert not any(action["dataChange"] for action in actions(table, "add")[32:] + actions(table, "remove"))
    assert "Nothing" in alluvium.run("optimize", table).stdout and delta(table).version() == version + 1


def test_files_are_cut_at_the_target_and_then_left_alone(alluvium, table):
    rng = random.Random(0)
    alluvium.land([{"id": id, "t": rng.randbytes(500).hex()} for id in range(2000)], table, "--flush-messages", 50)
    alluvium.run("optimize", table, "--target-size", "200KiB")
    assert 4 <= len(files(table)) <= 8 and ids(table) == list(range(2000))
    good = {path for path in files(table) if os.path.getsize(path) >= 150 << 10}
    alluvium.run("optimize", table, "--target-size", "200KiB")
    assert good and good <= set(files(table))


def test_a_keyed_table_is_sorted_beyond_memory_and_keeps_its_markers(alluvium, table):
    keys = list(range(3000))
    random.Random(0).shuffle(keys)
    events = [change("c", {"id": id, "t": str(id) * 2000}, 1) for id in keys] + [change("d", {"id": 7}, 5)]
    alluvium.land(events, table, *MIRROR, "--flush-messages", 500)
    alluvium.run("optimize", table, "--memory", "128MiB")
    [path] = files(table)
    assert pyarrow.parquet.read_table(path)["id"].to_pylist() == [id for id in range(3000) if id != 7]
    later = [change("u", {"id": 7, "t": "late"}, 4), change("c", {"id": 9000, "t": TOAST}, 5)]
    alluvium.land([*later, change("u", {"id": 8, "t": TOAST, "n": 1}, 6)], table, *MIRROR)
    found = query(table, "select id, t from t where id in (7, 8, 9000) order by id").to_pylist()
    assert found == [{"id": 8, "t": "8" * 2000}, {"id": 9000, "t": "7" * 2000}]


def test_purge_and_vacuum_erase_deleted_data(alluvium, table):
    alluvium.land(numbered(0, 50, v="plain") + [{"id": 50, "v": "SECRET"}], table, *KEYED)
    alluvium.land([{"id": 50, "v": "plain"}], table, *KEYED)
    alluvium.run("optimize", table, "--purge", "--target-size", "1")
    alluvium.run("vacuum", table, *NOW)
    stored = [v for path in table.glob("*.parquet") for v in pyarrow.parquet.read_table(path)["v"].to_pylist()]
    assert stored == ["plain"] * 51 and not list(table.glob("*.bin"))


@pytest.mark.parametrize("vectors", ["on", "off"])
def test_changes_made_during_a_compaction_stay_made(alluvium, s3, remote, vectors):
    options = [*MIRROR, "--deletion-vectors", vectors]
    alluvium.land([change("c", {"id": id, "v": 0}, 1) for id in range(9)], remote, *options, "--flush-messages", 3)
    meanwhile = [change("u", {"id": 4, "v": 1}, 2)] + [change("d", {"id": id}, 2) for id in (0, 1, 2, 8)]
    s3.once(lambda request: request.is_commit, lambda: alluvium.land(meanwhile, remote, *options) and None)
    alluvium.run("optimize", remote)
    assert [(row["id"], row["v"]) for row in rows(remote)] == [(3, 0), (4, 1), (5, 0), (6, 0), (7, 0)]
    assert vectors == "off" or len(files(remote)) == 2


def test_a_compaction_finishes_beside_a_writer_that_never_pauses(alluvium, tmp_path, s3, remote):
    alluvium.land(numbered(0, 400, v=-1), remote, *KEYED, "--flush-messages", 100)
    originals, rng = set(files(remote)), random.Random(0)
    updates = [{"id": rng.randrange(400), "v": v} for v in range(100_000)]
    (tmp_path / "updates").write_bytes(lines(updates))
    s3.fault = lambda request: time.sleep(0.02)
    writer = alluvium.start("ingest", "updates", remote, *KEYED, "--flush-messages", 4)
    wait_until(lambda: delta(remote).version() > 5)
    assert "Optimized" in alluvium.run("optimize", remote).stdout and writer.poll() is None
    writer.terminate()
    assert writer.wait(120) == 0 and not originals & set(files(remote))
    found = {row["id"]: row["v"] for row in rows(remote)}
    assert count(remote) == 400
    assert found == dict.fromkeys(range(400), -1) | {row["id"]: row["v"] for row in updates[: max(found.values()) + 1]}


@pytest.mark.parametrize("command", [["optimize"], ["erase", "--match", "id=0"]], ids=["optimize", "erase"])
def test_a_large_commit_gets_in_between_those_of_an_appender_that_never_pauses(alluvium, tmp_path, s3, remote, command):
    def is_large(request):
        return request.is_commit and b'"remove"' in request.body

    alluvium.land(numbered(0, 40), remote, "--flush-messages", 10)
    (tmp_path / "more").write_bytes(lines(numbered(40, 100_000)))
    s3.fault = lambda request: time.sleep(0.4 if is_large(request) else 0.02 * (request.method == "PUT"))
    writer = alluvium.start("ingest", "more", remote, "--flush-messages", 2)
    wait_until(lambda: delta(remote).version() > 5)
    alluvium.run(command[0], remote, *command[1:])
    assert writer.poll() is None and 0 < sum(map(is_large, s3.requests)) < 30
    writer.terminate()
    assert writer.wait(120) == 0
    found = ids(remote)
    assert found == list(range(command[0] == "erase", found[-1] + 1))


def test_vacuum_deletes_only_what_has_expired(alluvium, tmp_path, table):
    alluvium.land(numbered(0, 4, v="a"), table, *KEYED, "--flush-messages", 2)
    for v in "bc":
        alluvium.land([{"id": 0, "v": v}, {"id": 2, "v": v}], table, *KEYED)
    alluvium.run("optimize", table)
    write_deltalake(table / "nested", pyarrow.table({"id": [1]}))
    (tmp_path / "outside").mkdir()
    (table / "link").symlink_to(tmp_path / "outside")
    kept = ["_other/a.parquet", "p/_x/a.parquet", "notes.txt", "_alluvium/theirs", "link/a.parquet"]
    for name in [*kept, "orphan.parquet", "p=1/orphan.parquet", "deletion_vector_0.bin"]:
        (table / name).parent.mkdir(exist_ok=True, parents=True)
        (table / name).touch()
    age(table, 8)
    (table / "young.parquet").touch()

    listed = alluvium.run("vacuum", table, "--dry-run").stdout
    assert "Would delete 3 data files" in listed and f"{table}/p=1/orphan.parquet\n" in listed
    assert (table / "orphan.parquet").exists()
    assert "Deleted 3 data files" in alluvium.run("vacuum", table).stdout
    for version, v in [(1, "a"), (2, "b"), (3, "c")]:
        old = query(table, "select v from t", version=version)
        assert sorted(old["v"].to_pylist()) == sorted(["a", "a", v, v])

    assert "--force" in alluvium.run("vacuum", table, "--retain", "1h", code=1).stderr
    alluvium.run("vacuum", table, *NOW)
    assert len([path for path in table.iterdir() if path.suffix in (".parquet", ".bin")]) == 1
    assert all((table / name).exists() for name in kept) and ids(table / "nested") == [1] and count(table) == 4


def test_files_of_versions_inside_the_retention_outlast_a_checkpoint(alluvium, table):
    updates = [{"id": v % 150, "v": v} for v in range(210)]
    alluvium.land(numbered(0, 150, v=-1), table, *KEYED, "--flush-messages", 75)
    alluvium.land(updates, table, *KEYED, "--flush-messages", 2)
    age(table, 8)
    assert "Deleted 0 data files" in alluvium.run("vacuum", table).stdout
    assert query(table, "select v from t", version=40).num_rows == 150


def test_positions_ids_and_markers_survive_every_kind_of_upkeep(alluvium, tmp_path, table, queue, function):
    instance = function(DELTA_TABLE_URI=table, ALLUVIUM_CDC="debezium", ALLUVIUM_KEY="id")
    events = [change("d", {"id": 999}, 5)] + [change("c", {"id": id}, 9) for id in range(210)]
    (tmp_path / "in").write_bytes(lines(events))
    alluvium.ingest("in", table, *MIRROR, "--flush-messages", 1)
    (table / "_delta_log/.alluvium/ids-old.bin").touch()
    os.utime(table / "_delta_log/.alluvium/ids-old.bin", (0, 0))
    age(table, 32)
    queue.send([change("c", {"id": 500}, 9)["value"]])
    event = queue.trigger(1)
    assert instance.invoke(event) == LANDED

    alluvium.run("optimize", table)
    assert "1 note" in alluvium.run("vacuum", table).stdout
    assert min(path.name for path in table.glob("_delta_log/0*")).startswith(f"{200:020}")
    alluvium.land([change("c", {"id": 501}, 9)], table, *MIRROR)
    theirs = delta(table)
    theirs.optimize.compact()
    theirs.create_checkpoint()
    theirs.vacuum(0, enforce_retention_duration=False, dry_run=False, full=True)
    age(table / "_delta_log", 31)
    theirs.cleanup_metadata()

    version = delta(table).version()
    assert alluvium.ingest("in", table, *MIRROR)["messages"] == 0
    assert instance.invoke(event) == LANDED and delta(table).version() == version
    assert alluvium.land([change("c", {"id": 999}, 4)], table, *MIRROR)["outdated"] == 1
    assert ids(table) == [*range(210), 500, 501]


@pytest.mark.parametrize("command", [["optimize"], ["vacuum", *NOW]])
def test_a_kill_at_any_request_loses_nothing(alluvium, s3, remote, command):
    alluvium.land(numbered(0, 6, v=0) + [{"id": 1, "v": 1}, "bad"], remote, *KEYED, "--flush-messages", 3)
    if command[0] == "vacuum":
        alluvium.run("optimize", remote)
    expected = rows(remote)

    def steps():
        """Each run leaves more entries for the next to read, and a kill among those changes nothing."""
        return sum(request.method != "GET" or not request.path.endswith(".json") for request in s3.requests)

    for survived in range(60):
        s3.requests.clear()
        s3.fault = lambda request, limit=survived: alluvium.started[-1].kill() if steps() > limit else None
        code = alluvium.start(*command, remote).wait()
        assert rows(remote) == expected and len(letters(remote)) == 1
        if code == 0:
            break
    assert code == 0 and survived > 5 and len(files(remote)) == 1


def test_dead_letters_are_packed_and_can_be_given_a_retention(alluvium, table):
    alluvium.land([{"id": 1}, "bad", "worse"], table, "--flush-messages", 1)
    alluvium.run("optimize", table)
    assert len(files(table / "_dead_letters")) == 1
    alluvium.run("vacuum", table, "--dead-letter-retention", "1h")
    assert len(letters(table)) == 2
    assert "Removed 2" in alluvium.run("vacuum", table, "--dead-letter-retention", "1ms").stdout
    assert letters(table) == []


def test_a_path_with_placeholders_covers_all_its_tables(alluvium, tmp_path):
    events = [change("c", {"id": id}, id, table=name) for id in (1, 2) for name in "ab"]
    alluvium.land(events, "lake/{db}/{table}", *MIRROR, "--flush-messages", 2)
    alluvium.run("optimize", "lake/{db}/{table}")
    assert [len(files(tmp_path / "lake" / "shop" / name)) for name in "ab"] == [1, 1]


def test_an_idle_worker_keeps_up_by_itself(alluvium, table):
    process = alluvium.start("ingest", "-", table, "--flush-messages", 1, "--optimize-every", "1s", "--vacuum-every=1s")
    process.stdin.write(lines([*numbered(0, 5), "bad", "worse"]))
    process.stdin.flush()
    wait_until(lambda: exists(table / "_dead_letters") and count(table / "_dead_letters") == 2)
    wait_until(lambda: len(files(table)) == len(files(table / "_dead_letters")) == 1)
    wait_until(lambda: "VACUUM START" in operations(table))
    process.stdin.close()
    assert process.wait() == 0 and ids(table) == list(range(5))


def test_many_writers_and_restarts_make_one_run_a_period_and_none_on_anothers_table(alluvium, table):
    write_deltalake(table, pyarrow.table({"id": [0]}))
    first = table / "_delta_log" / f"{0:020}.json"
    entries = [json.loads(line) for line in first.read_text().splitlines()]
    first.write_bytes(
        lines({"metaData": e["metaData"] | {"createdTime": 0}} if "metaData" in e else e for e in entries)
    )
    assert "upkeep is off" in alluvium.land(numbered(1, 2), table)["log"] and len(files(table)) == 2
    for _ in range(2):
        writers = [alluvium.start("ingest", "-", table, "--optimize-every=1h", "--vacuum-every=1h") for _ in range(3)]
        assert all(writer.communicate(b'{"id":5}') and writer.returncode == 0 for writer in writers)
    assert [operations(table).count(name) for name in ("OPTIMIZE", "VACUUM START")] == [1, 1]


def test_the_function_does_what_is_due_on_a_scheduled_event(alluvium, table, function):
    alluvium.land(numbered(0, 4), table, "--flush-messages", 1)
    event = {"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}}
    assert function(DELTA_TABLE_URI=table).invoke(event) == LANDED and len(files(table)) == 4
    assert function(DELTA_TABLE_URI=table, ALLUVIUM_OPTIMIZE_EVERY="1ms").invoke(event) == LANDED
    assert len(files(table)) == 1 and ids(table) == [0, 1, 2, 3]


def test_an_empty_partition_value_stays_empty(alluvium, table):
    for id in range(2):
        write_deltalake(table, pyarrow.table({"id": [id], "p": [""]}), partition_by=["p"], mode="append")
    alluvium.run("optimize", table)
    # Polars reads it as null, before and after.
    assert query(table, "select p from t")["p"].to_pylist() == ["", ""] and len(files(table)) == 1


def test_vacuum_cleans_a_partition_whose_column_starts_with_an_underscore(alluvium, table):
    alluvium.land([{"id": id, "_p": "a"} for id in range(2)], table, "--partition-by", "_p", "--flush-messages", 1)
    alluvium.run("optimize", table)
    alluvium.run("vacuum", table, *NOW)
    assert len(list(Path(table).glob("_p=a/*.parquet"))) == 1 and ids(table) == [0, 1]


def test_vacuum_finds_dead_letters_that_are_kept_elsewhere(alluvium, table, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"id": 1}\nbad\n')
    alluvium.ingest("in.jsonl", table, "--dead-letters", tmp_path / "letters")
    assert count(str(tmp_path / "letters")) == 1
    alluvium.run("vacuum", table, "--dead-letter-retention", "0s")
    assert count(str(tmp_path / "letters")) == 0


@pytest.mark.parametrize("name", ["delta.deletedFileRetentionDuration", "delta.logRetentionDuration"])
def test_vacuum_refuses_a_retention_that_it_cannot_read(alluvium, table, name):
    write_deltalake(table, pyarrow.table({"id": [0]}), configuration={name: "interval 30 days"})
    entry = Path(table) / "_delta_log" / f"{0:020}.json"
    entry.write_text(entry.read_text().replace("interval 30 days", "a while"))
    assert name in alluvium.run("vacuum", table, code=1).stderr


def test_a_file_that_may_await_its_commit_outlasts_any_retention(alluvium, table):
    write_deltalake(
        table, pyarrow.table({"id": [0]}), configuration={"delta.deletedFileRetentionDuration": "interval 0 hours"}
    )
    [replaced] = table.glob("*.parquet")
    write_deltalake(table, pyarrow.table({"id": [1]}), mode="overwrite")
    (table / "uploaded.parquet").touch()
    alluvium.run("vacuum", table)
    assert (table / "uploaded.parquet").exists() and not replaced.exists()


def test_sparks_int96_times_survive_a_compaction(alluvium, table):
    times = [datetime(year, 12, 31, tzinfo=UTC) for year in (1, 2024, 9999)]
    for id, time_ in enumerate(times):
        write_deltalake(table, pyarrow.table({"id": [id], "at": [time_], "all": [[time_]]}), mode="append")
    for path in table.glob("*.parquet"):
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(path), path, use_deprecated_int96_timestamps=True)
    alluvium.run("optimize", table)
    assert rows(table) == [{"id": id, "at": at, "all": [at]} for id, at in enumerate(times)]


def test_a_scheduled_vacuum_publishes_the_letters_of_a_writer_that_died(alluvium, table):
    worker = alluvium.start("ingest", "-", table, "--flush-messages", 1, "--vacuum-every", "500ms")
    worker.stdin.write(lines([{"id": 0}]))
    worker.stdin.flush()
    wait_until(lambda: count(table))
    worker.send_signal(signal.SIGSTOP)
    alluvium.land([{"id": 1}, "junk"], table, "--name", "other")
    shutil.rmtree(table / "_dead_letters/_delta_log")
    worker.send_signal(signal.SIGCONT)
    assert wait_until(lambda: letters(table))[0]["bytes"] == b"junk"


def test_vacuum_removes_what_a_killed_write_left(alluvium, table):
    alluvium.land([{"id": 0}], table)
    for name in ["old.parquet#1", "notes.txt#1"]:
        (table / name).touch()
    age(table, 8)
    (table / "young.parquet#1").touch()
    assert "Deleted 1 data file" in alluvium.run("vacuum", table).stdout
    assert sorted(path.name for path in table.glob("*#1")) == ["notes.txt#1", "young.parquet#1"]


def test_a_killed_commits_staging_file_expires_with_its_version(alluvium, table):
    alluvium.land(numbered(0, 210), table, "--flush-messages", 1)
    left = table / "_delta_log" / f"{1:020}.json#1"
    left.touch()
    age(table, 40)
    alluvium.run("vacuum", table)
    assert not left.exists() and count(table) == 210
