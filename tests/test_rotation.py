"""Which files continue one that has vanished, when all have the same text."""

import gzip
import os
import shutil

import pytest
from support.program import ROOT, lines, numbered
from support.readers import ids
from support.released import FILE

ROW = lines([{"id": 0}])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


@pytest.mark.parametrize(
    "names",
    [
        "day1.jsonl day2.jsonl day3.jsonl",
        "orders-2026-01-01.json orders-2026-01-02.json orders-2026-01-03.json.gz",
        "part.1 part.2 part.3",
        "part-1.json.gz part-2.json.gz part-3.json.gz",
        "2026-01-01/orders.json 2026-01-02/orders.json 2026-01-03/orders.json.gz",
        "app.log.2 app.log.1 app.log",
    ],
)
def test_files_with_equal_text_each_land(alluvium, table, folder, names):
    for name in names.split():
        write(folder / name, ROW)
        alluvium.ingest(folder, table)
        shutil.rmtree(folder)
    assert ids(table) == [0, 0, 0]


@pytest.mark.parametrize(
    "names",
    [
        "app.log app.log app.log.1 app.log.2.gz app.log.5.gz",
        "app.log app.1.log app.2.log.gz",
        "app.log app.log-20260101 app.log-20260101.gz",
        "app.log app-2026-01-01.log",
        "app.log app-2026-01-01T10-30-00.000.log.gz",
        "app.log old/app.log.1.gz old/app.log.2.gz",
        "app.log.1 app.log.2.gz",
        "x.jsonl x.jsonl.gz x.jsonl",
    ],
)
def test_a_file_with_the_name_or_a_rotation_of_it_continues(alluvium, table, folder, names):
    for step, name in enumerate(names.split(), 1):
        shutil.rmtree(folder)
        write(folder / name, lines(numbered(0, step)))
        assert alluvium.ingest(folder, table)["rows"] == 1
    assert ids(table) == list(range(step))
    assert alluvium.ingest(folder, table)["commits"] == 0


def test_dated_files_are_no_rotations_of_each_other_beside_an_undated_one(alluvium, table, folder):
    write(folder / "orders.json", lines([{"id": 1}]))
    for day in (10, 11):
        write(folder / f"orders-2026-01-{day}.json", ROW)
        alluvium.ingest(folder, table)
        (folder / f"orders-2026-01-{day}.json").unlink()
    assert ids(table) == [0, 0, 1]


def test_the_same_file_continues_under_any_name_and_its_equal_successor_lands(alluvium, table, folder):
    for _ in range(3):
        write(folder / "today", ROW)
        assert alluvium.ingest(folder, table)["rows"] == 1
        (folder / "today").rename(folder / "yesterday")
    assert alluvium.ingest(folder, table)["rows"] == 0
    assert ids(table) == [0, 0, 0]


def across_file_systems(old, new):
    shutil.copytree(old, new)
    shutil.rmtree(old)


@pytest.mark.parametrize("move", [os.rename, across_file_systems])
def test_a_folder_that_is_moved_continues(alluvium, table, folder, tmp_path, move):
    write(folder / "old/a", ROW)
    write(folder / "new/b", lines(numbered(1, 2)))
    alluvium.ingest(folder, table)
    move(folder, tmp_path / "moved")
    with (tmp_path / "moved/new/b").open("ab") as file:
        file.write(lines(numbered(2, 3)))
    alluvium.ingest("moved", table)
    assert ids(table) == [0, 1, 2]
    assert alluvium.ingest("moved", table)["commits"] == 0


def test_a_namesake_in_another_folder_lands_with_a_warning(alluvium, table, folder):
    write(folder / "monday/a", ROW)
    alluvium.ingest(folder, table)
    shutil.rmtree(folder)
    write(folder / "tuesday/a", ROW)
    assert "another file in another folder" in alluvium.ingest(folder, table)["log"]


def test_a_position_of_format_1_gains_its_identity_when_it_moves(alluvium, table, folder):
    shutil.copytree(ROOT / "tests/data/format-1/append", table, copy_function=shutil.copy)
    write(folder / "first", FILE)
    report = alluvium.ingest(folder, table)
    assert report["rows"] == 0 and "by its text alone" in report["log"]
    (folder / "first").unlink()
    write(folder / "second", FILE)
    assert alluvium.ingest(folder, table)["rows"] == 4


@pytest.mark.parametrize("names", ["day1 day2 day3", "app.log app.log app.log"])
def test_many_tables_each_get_the_rows_of_files_with_equal_text(alluvium, folder, tmp_path, names):
    text = lines({"topic": topic, "key": None, "value": {"id": 0}} for topic in "ab")
    command = [folder, "lake/{topic}", "--envelope", "keyed", "--flush-messages", 1]
    for day, name in enumerate(names.split()):
        write(folder / name, text)
        alluvium.ingest(*command)
        (folder / name).rename(folder / f"done{day}")
        assert alluvium.ingest(*command)["rows"] == 0
        (folder / f"done{day}").unlink()
    assert ids(tmp_path / "lake/a") == ids(tmp_path / "lake/b") == [0, 0, 0]


def test_a_file_that_was_replaced_by_its_copy_is_known_when_it_moves(alluvium, table, folder):
    write(folder / "a", ROW)
    alluvium.ingest(folder, table)
    shutil.move(shutil.copy(folder / "a", folder / "copy"), folder / "a")
    alluvium.ingest(folder, table)
    assert alluvium.ingest(folder, table)["commits"] == 0
    (folder / "a").rename(folder / "b")
    alluvium.ingest(folder, table)
    assert ids(table) == [0]


@pytest.mark.parametrize("keeps_time", [True, False])
def test_a_file_that_was_renamed_and_compressed_is_known_by_its_time(alluvium, table, folder, keeps_time):
    write(folder / "current", ROW)
    os.utime(folder / "current", (1000, 1000))
    alluvium.ingest(folder, table)
    (folder / "current").unlink()
    write(folder / "monday.gz", ROW)
    os.utime(folder / "monday.gz", (1000, 1000 if keeps_time else 2000))
    report = alluvium.ingest(folder, table)
    assert (report["rows"], "neither its name nor its time" in report["log"]) == (
        (0, False) if keeps_time else (1, True)
    )


def test_a_folder_that_leaves_a_link_in_its_place_continues(alluvium, table, folder, tmp_path):
    write(folder / "a", ROW)
    alluvium.ingest(folder, table)
    folder.symlink_to(folder.rename(tmp_path / "moved"))
    assert alluvium.ingest(folder, table)["rows"] == 0
