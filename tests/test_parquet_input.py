"""Parquet as input, in the types that Spark, pandas and Athena write."""

import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest
from support.readers import ids, letters, query, rows, types

NOON = datetime(2024, 2, 1, 12, tzinfo=UTC)
POINT = pa.struct([("x", pa.int32()), ("at", pa.timestamp("ms", "UTC"))])
# Each column's Arrow type, a value, its Delta type, and the value read back if that differs.
COLUMNS = {
    "tiny": (pa.int8(), -3, "byte"),
    "unsigned": (pa.uint32(), 2**32 - 1, "long"),
    "huge": (pa.uint64(), 2**64 - 1, "decimal(20,0)"),
    "single": (pa.float32(), 1.5, "float"),
    "double": (pa.float64(), float("inf"), "double"),
    "truth": (pa.bool_(), True, "boolean"),
    "price": (pa.decimal128(12, 2), Decimal("12.50"), "decimal(12,2)"),
    "text": (pa.large_string(), "2024-02-01", "string"),
    "category": (pa.dictionary(pa.int8(), pa.string()), "007", "string"),
    "bytes": (pa.binary(), b"\xff\x00", "binary"),
    "fixed": (pa.binary(2), b"ab", "binary"),
    "day": (pa.date32(), date(2024, 2, 1), "date"),
    "utc": (pa.timestamp("us", "UTC"), NOON, "timestamp"),
    "nanos": (pa.timestamp("ns", "Europe/Oslo"), NOON, "timestamp"),
    "naive": (pa.timestamp("ms"), NOON, "timestamp"),
    "clock": (pa.time64("us"), time(12, 30), "string", "12:30:00"),
    "list": (pa.list_(pa.int64()), [1, None], ["long"]),
    "points": (pa.large_list(POINT), [{"x": 1, "at": NOON}], [{"x": "integer", "at": "timestamp"}]),
    "point": (POINT, {"x": 1, "at": None}, {"x": "integer", "at": "timestamp"}),
    "map": (pa.map_(pa.int32(), pa.string()), [(1, "a")], "map"),
}


@pytest.fixture
def save(tmp_path):
    def save(columns, **options):
        path = tmp_path / f"input-{len(list(tmp_path.glob('*.parquet')))}.parquet"
        pyarrow.parquet.write_table(pa.table(columns), path, **options)
        return path

    return save


@pytest.mark.parametrize("options", [[], ["--key", "id"], ["--where", "id > `0`"], ["--partition-by", "day"]])
def test_each_type_keeps_its_values(alluvium, save, table, options):
    columns = {name: pa.array([value, None], kind) for name, (kind, value, *_) in COLUMNS.items()}
    alluvium.ingest(save({"id": [1, 2], "nothing": [None, None], **columns}), table, *options)
    assert {name: types(table)[name] for name in COLUMNS} == {name: it[2] for name, it in COLUMNS.items()}
    first, second = query(table, "select * from t order by id").select(list(COLUMNS)).to_pylist()
    assert first == {name: it[3] if it[3:] else it[1] for name, it in COLUMNS.items()}
    assert second == dict.fromkeys(COLUMNS)


def test_int96_keeps_times_that_nanoseconds_cannot_hold(alluvium, save, table):
    times = [datetime(1, 1, 1, tzinfo=UTC), NOON, datetime(9999, 12, 31, tzinfo=UTC)]
    columns = {"id": [0, 1, 2], "at": times, "all": [[it] for it in times]}
    alluvium.ingest(save(columns, use_deprecated_int96_timestamps=True, store_schema=False), table)
    assert [(row["at"], *row["all"]) for row in rows(table)] == [(it, it) for it in times]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4"])
def test_each_codec_is_read(alluvium, save, table, codec):
    alluvium.ingest(save({"id": range(100)}, compression=codec, row_group_size=30), table)
    assert ids(table) == list(range(100))


def test_a_codec_that_is_not_read_is_named(alluvium, save, table):
    assert "Brotli" in alluvium.run("ingest", save({"id": [1]}, compression="brotli"), table, code=1).stderr


@pytest.mark.parametrize("options", [["--format", "parquet"], []])
def test_a_pipe_is_read(alluvium, save, table, options):
    done = alluvium.ingest("-", table, *options, stdin=save({"id": [1, 2]}).read_bytes(), code=0 if options else 1)
    assert ids(table) == [1, 2] if options else "--format parquet" in done["log"]


def test_a_file_lands_once_and_a_rewritten_one_again(alluvium, save, table):
    path = save({"id": range(50)})
    for _ in range(2):
        alluvium.ingest(path, table, "--flush-messages", 20)
        path.touch()
    save({"id": range(50, 120)}).replace(path)
    save({"id": pa.array([], pa.int64())})
    alluvium.ingest("*.parquet", table)
    assert ids(table) == list(range(120))


def test_columns_follow_later_files(alluvium, save, table):
    alluvium.ingest(save({"id": pa.array([1], pa.int32()), "a b": ["x"], "s": [{"p": 1}]}), table)
    alluvium.ingest(save({"s": [{"q": "y"}], "id": [2**40], "new": [1.5]}), table)
    alluvium.land([{"id": 3, "a b": "z"}], table)
    found = [(row["id"], row["s"], row["new"]) for row in rows(table)]
    assert found == [(1, {"p": 1, "q": None}, None), (3, None, None), (2**40, {"p": None, "q": "y"}, 1.5)]


def test_a_misfit_is_rescued_and_a_row_without_its_key_is_a_dead_letter(alluvium, save, table):
    alluvium.ingest(
        save({"id": [1, None, 1, 2], "n": ["1", "2", "3", "x"]}), table, "--key", "id", "--schema", "n long"
    )
    assert [(row["id"], row["n"]) for row in rows(table)] == [(1, 3), (2, None)]
    assert "x" in rows(table)[1]["_rescued_data"]
    assert [letter["position"] for letter in letters(table)] == ["row 2"]


def test_a_damaged_file_is_named_and_never_panics(alluvium, save, tmp_path):
    path, chance = save({"id": range(200), "s": [[f"{it}"] for it in range(200)]}, compression="none"), random.Random(0)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert path.name in alluvium.run("ingest", path, tmp_path / "short", code=1).stderr
    for number in range(15):
        damaged = bytearray(whole)
        for _ in range(6):
            damaged[chance.randrange(4, len(whole) - 8)] = chance.randrange(256)
        path.write_bytes(damaged)
        run = alluvium.start("ingest", path, tmp_path / str(number))
        log = run.communicate()[1].decode()
        assert "panicked" not in log and (run.returncode == 0 or (run.returncode == 1 and path.name in log)), log
