"""Files that grow, are replaced or are rotated; pipes; signals."""

import gzip
import os
import shutil
import signal
import time

import pytest
from support.program import lines, numbered, wait_until
from support.readers import actions, count, delta, ids, letters, rows


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def append(path, data):
    with path.open("ab") as file:
        file.write(data if isinstance(data, bytes) else lines(data))


def test_a_file_that_grew_continues_and_a_half_written_line_waits(alluvium, table, logs):
    append(logs / "a", lines(numbered(0, 2)) + b'{"id": 2')
    assert "a:3: the last record is not finished" in alluvium.ingest(logs, table)["log"]
    assert alluvium.ingest(logs, table)["commits"] == 0
    append(logs / "a", b'2}\nbad\n{"id": 30}')
    assert alluvium.ingest(logs / "a", table)["rows"] == 2
    append(logs / "a", b'\n{"id": 40}\n')
    alluvium.ingest("logs/../logs/a", table)
    assert ids(table) == [0, 1, 22, 30, 40]
    assert [letter["position"] for letter in letters(table)] == ["4"]
    assert {txn["lastUpdated"] for txn in actions(table, "txn")} == {253_402_300_799_000}


def test_a_replaced_file_starts_over_even_at_the_same_size(alluvium, table, logs):
    for start in (10, 20):
        (logs / "a").write_bytes(lines([{"id": 0}, *numbered(start, start + 2)]))
        alluvium.ingest(logs, table)
    assert ids(table) == [0, 0, 10, 11, 20, 21]


def compress(old, new):
    new.write_bytes(gzip.compress(old.read_bytes()))
    old.unlink()


def copy_and_truncate(old, new):
    shutil.copy(old, new)
    os.truncate(old, 0)


@pytest.mark.parametrize("move", [os.rename, compress, copy_and_truncate])
def test_rotated_files_continue_under_their_new_names(alluvium, table, logs, move):
    for day in range(3):
        append(logs / "app.log", numbered(day * 4, day * 4 + 2))
        alluvium.ingest(logs, table, "--flush-messages", 1)
        append(logs / "app.log", numbered(day * 4 + 2, day * 4 + 4))
        for older in reversed(range(1, day + 1)):
            os.rename(logs / f"app.log.{older}", logs / f"app.log.{older + 1}")
        move(logs / "app.log", logs / "app.log.1")
    alluvium.ingest(logs, table)
    assert ids(table) == list(range(12))
    assert alluvium.ingest(logs, table)["commits"] == 0


def test_rotated_files_are_known_even_after_their_successors_were_read(alluvium, table, logs):
    for day in range(3):
        append(logs / "app.log", numbered(day * 2, day * 2 + 1))
        log = alluvium.ingest(logs / "app.log", table)["log"]
        assert (f"app.log.{day - 1}, whose last lines have not landed" in log) == (day > 0)
        append(logs / "app.log", numbered(day * 2 + 1, day * 2 + 2))
        os.rename(logs / "app.log", logs / f"app.log.{day}")
    alluvium.ingest(logs, table)
    assert ids(table) == list(range(6))


def test_a_copy_is_a_new_file_and_each_name_has_its_own_positions(alluvium, table, logs):
    append(logs / "a", numbered(0, 1))
    alluvium.ingest(logs, table)
    shutil.copy(logs / "a", logs / "b #1 100% é")
    assert alluvium.ingest(logs / "b #1 100% é", table)["rows"] == 1
    assert alluvium.ingest(logs, table)["rows"] == 0
    assert alluvium.ingest(logs, table, "--name", "other")["rows"] == 2


def test_a_folder_is_read_without_its_hidden_files_or_the_table_inside_it(alluvium, logs):
    (logs / "sub").mkdir()
    append(logs / "sub/a", numbered(0, 2))
    append(logs / ".DS_Store", b"\0\1")
    append(logs / "_SUCCESS", b"done")
    for expected in (2, 0):
        assert alluvium.ingest(logs, logs / "table")["rows"] == expected


def test_a_raw_line_that_grows_after_it_has_landed_is_named(alluvium, table, logs):
    said = []
    for part in (b"one\ntw", b"o\nthree", b"\r\nfour\n"):
        append(logs / "a", part)
        said.append(
            "a:2: the line landed before it was whole" in alluvium.ingest(logs, table, "--format", "raw")["log"]
        )
    assert said == [False, True, False]
    assert [row["value"] for row in rows(table, "value")] == [b"four", b"o", b"one", b"three", b"tw"]


def test_a_gzip_file_that_is_still_being_written_continues(alluvium, table, logs):
    packed = gzip.compress(lines(numbered(0, 5000)))
    append(logs / "a.gz", packed[: len(packed) // 2])
    assert "middle of its compressed data" in alluvium.ingest(logs, table)["log"]
    append(logs / "a.gz", packed[len(packed) // 2 :])
    assert alluvium.ingest(logs, table)["dead_letters"] == 0
    assert ids(table) == list(range(5000))


def test_positions_survive_another_engines_upkeep(alluvium, table, logs):
    append(logs / "a", numbered(0, 6))
    alluvium.ingest(logs, table, "--flush-messages", 2)
    delta(table).optimize.compact()
    delta(table).create_checkpoint()
    for entry in (table / "_delta_log").glob("*.json"):
        if int(entry.stem) < delta(table).version():
            entry.unlink()
    append(logs / "a", numbered(6, 7))
    alluvium.ingest(logs, table)
    assert ids(table) == list(range(7))


def test_writers_that_race_on_one_file_land_it_once(alluvium, table, logs):
    append(logs / "a", [line for n in range(100) for line in ({"id": n}, f"bad {n}")])
    writers = [alluvium.start("ingest", logs, table, "--flush-messages", size) for size in (6, 10, 14, 22)]
    assert [writer.communicate()[1].count(b"error") for writer in writers] == [0] * 4
    assert ids(table) == list(range(100))
    assert len(letters(table)) == 100


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_flushes_a_pipe(alluvium, table, stop):
    process = alluvium.start("ingest", "-", table, "--flush-messages", 3, "--flush-interval", "1h", bufsize=0)
    process.stdin.write(lines(numbered(0, 5)))
    wait_until(lambda: count(table) == 3)
    time.sleep(0.3)
    assert count(table) == 3, "what is left over must wait for its own flush"
    process.send_signal(stop)
    assert process.wait() == 0
    assert ids(table) == list(range(5))


def test_a_pipe_is_flushed_by_the_interval(alluvium, table):
    process = alluvium.start("ingest", "-", table, "--flush-interval", "50ms", bufsize=0)
    for total in (2, 4):
        process.stdin.write(lines(numbered(total - 2, total)))
        wait_until(lambda total=total: count(table) == total)
    process.communicate(b'{"id": ')
    assert [letter["bytes"] for letter in letters(table)] == [b'{"id":']


def test_a_pipes_first_line_lands_however_short(alluvium, table):
    process = alluvium.start("ingest", "-", table, "--format", "raw", "--flush-interval", "50ms", bufsize=0)
    process.stdin.write(b"a\n")
    assert wait_until(lambda: count(table)) == 1
