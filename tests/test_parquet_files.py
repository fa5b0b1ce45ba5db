"""What other engines need of our Parquet files, where only those engines would notice. See also scripts/engines."""

import json
import random

import pyarrow.parquet as pq
from support.checkpoints import start_from_a_checkpoint
from support.every_type import SCHEMA, comparable, records
from support.program import lines, numbered
from support.readers import actions, ids, rows


def test_float_bounds_follow_the_type_defined_order(alluvium, table):
    columns = {"zero": [0.0, 0.0], "minus_zero": [-0.0, -0.0], "plain": [2.0, -1.0], "nan": [1.0, "NaN"]}
    given = [{name: values[row] for name, values in columns.items()} for row in range(2)]
    for kind in "float", "double":
        alluvium.land(given, table / kind, "--schema", ", ".join(f"{name} {kind}" for name in columns))
        (add,) = actions(table / kind, "add")
        group = pq.read_metadata(table / kind / add["path"]).row_group(0)
        chunks = {group.column(index).path_in_schema: group.column(index).statistics for index in range(len(columns))}
        assert [chunk.null_count for chunk in chunks.values()] == [0] * len(columns)
        bounds = {"zero": [-0.0, 0.0], "minus_zero": [-0.0, 0.0], "plain": [-1.0, 2.0]}
        in_footer = {name: [chunk.min, chunk.max] for name, chunk in chunks.items() if chunk.has_min_max}
        stats = json.loads(add["stats"])
        in_log = {name: [low, stats["maxValues"][name]] for name, low in stats["minValues"].items()}
        assert comparable(in_footer) == comparable(in_log) == comparable(bounds)


def test_every_file_names_its_calendar_for_spark(alluvium, table):
    alluvium.land([*records(range(2)), "{broken"], table, "--schema", SCHEMA, "--flush-messages", 1)
    alluvium.run("optimize", table)
    files = list(table.rglob("*.parquet"))
    assert [pq.read_metadata(path).metadata[b"org.apache.spark.version"] for path in files] == [b"3.0.0"] * 4


def test_bytes_and_shorts_are_not_stored_as_differences_which_trino_cannot_read(alluvium, table):
    given = [{"a": low, "b": low * 256, "c": [low], "d": low} for low in (-128, 127)]
    alluvium.land(given, table, "--schema", "a byte, b short, c array<byte>, d integer")
    group = pq.read_metadata(table / actions(table, "add")[0]["path"]).row_group(0)
    is_delta = ["DELTA_BINARY_PACKED" in group.column(index).encodings for index in range(4)]
    assert is_delta == [False, False, False, True]


def test_a_checkpoint_has_its_removes_before_its_adds(alluvium, table):
    def upsert(start, stop):
        return lambda: alluvium.land(numbered(start, stop, round=stop), table, "--key", "id", "--flush-messages", 2)

    upsert(0, 6)()
    # The second is built on the first, whose removes are older than the new adds.
    for masked in 0, 2:
        checkpoint = start_from_a_checkpoint(table, upsert(masked, masked + 1))
        found = pq.read_table(checkpoint, columns=["add", "remove"]).to_pylist()
        files = [(kind, row[kind]["path"]) for row in found for kind in row if row[kind]]
        removes = masked // 2 + 1
        assert [kind for kind, _ in files] == ["remove"] * removes + ["add"] * (3 + removes)
        assert {path for _, path in files[:removes]} <= {path for _, path in files[removes:]}
    assert ids(table) == list(range(6))


def test_a_checkpoint_keeps_adds_that_pass_its_memory_in_order(alluvium, table):
    alluvium.land(numbered(0, 1), table)
    chance, (first,) = random.Random(1), actions(table, "add")
    # Random bytes do not compress, and these pass the 8 MiB that wait in memory.
    added = [first | {"path": f"{n}.parquet", "tags": {"noise": chance.randbytes(4000).hex()}} for n in range(2500)]
    removed = {"path": first["path"], "deletionTimestamp": first["modificationTime"], "dataChange": True}
    entry = [{"remove": removed}, *({"add": add} for add in added)]
    (table / f"_delta_log/{1:020}.json").write_bytes(lines(entry))
    checkpoint = start_from_a_checkpoint(table, lambda: alluvium.land(numbered(1, 2), table))
    found = pq.read_table(checkpoint, columns=["add", "remove"]).to_pylist(maps_as_pydicts="strict")
    remove, _, *older = (row["add"] or row["remove"] for row in found if row["add"] or row["remove"])
    assert remove["path"] == first["path"]
    assert [(add["path"], add["tags"]) for add in older] == [(add["path"], add["tags"]) for add in reversed(added)]


def test_short_strings_that_repeat_read_back_at_any_depth(alluvium, table):
    rng, words = random.Random(1), ["", "a", "a\0", "é", "fifteen letters", None]

    def record(id):
        # The later batches have too many words for a dictionary.
        word = rng.choice(words) if id < 20_000 else str(id % 100)
        inner = rng.choice([None, {"word": rng.choice(words), "list": rng.choices(words, k=id % 3)}])
        return {"id": id, "word": word, "inner": inner}

    given = [record(id) for id in range(40_000)]
    alluvium.land(given, table, "--schema", "id long, word string, inner struct<word: string, list: array<string>>")
    assert rows(table) == given
