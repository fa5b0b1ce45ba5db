"""Input as people have it."""

import gzip
import json
import zlib
from datetime import UTC, date, datetime

import pytest
import zstandard
from support.program import lines, numbered
from support.readers import ids, letters, rows

RECORDS = [{"id": n, "user_name": f"Zoë 😀 {n}", "geo": {"lat": n + 0.5}, "tags": ["a", "}\n{"]} for n in range(5)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
BYTES = CLEAN.encode()
LAYOUTS = {
    "crlf": CLEAN.replace("}\n", "}\r\n").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "blank lines": b"\n" + BYTES.replace(b"}\n", b"}\n\n \n"),
    "no final newline": BYTES.rstrip(),
    "pretty": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "array": json.dumps(RECORDS).encode(),
    "pretty array": json.dumps(RECORDS, indent=4).encode(),
    "nothing between": "".join(map(json.dumps, RECORDS)).encode(),
    "several on a line": lines([RECORDS[0], "".join(map(json.dumps, RECORDS[1:4])), RECORDS[4]]),
    "gzip members": gzip.compress(BYTES[:99]) + gzip.compress(BYTES[99:]),
    "padded gzip": gzip.compress(BYTES) + bytes(512),
    "zstd frames": zstandard.compress(BYTES[:99]) + zstandard.compress(BYTES[99:]),
    "gzipped utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "spaces in names": BYTES.replace(b"user_name", b"user name"),
    "dots in names": BYTES.replace(b"user_name", b"user.name"),
    "other case later": lines(RECORDS[:1])
    + lines(RECORDS[1:]).replace(b"user_name", b"USER Name").replace(b"lat", b"Lat"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_table(alluvium, table, tmp_path, layout):
    (tmp_path / "in").write_bytes(LAYOUTS[layout])
    assert alluvium.ingest("in", table, "--flush-messages", 2)["log"] == ""
    assert alluvium.ingest("in", table)["commits"] == 0
    assert rows(table) == RECORDS
    alluvium.ingest("-", "piped", stdin=LAYOUTS[layout])
    assert rows(tmp_path / "piped") == RECORDS


def test_a_large_one_line_array_is_read_in_pieces(alluvium, table, tmp_path):
    (tmp_path / "in").write_text(json.dumps(numbered(0, 20_000, text="x" * 1000)))
    assert alluvium.ingest("in", table)["dead_letters"] == 0
    assert ids(table) == list(range(20_000))


def test_usual_spellings_of_times_fill_a_typed_column(alluvium, table):
    times = ["2024-03-25 14:05:00", "2024/03/25 16:05+02:00", "Mon, 25 Mar 2024 14:05:00 GMT", 1711375500000]
    days = ["2024-03-25", "25.03.2024", "Mar 25, 2024", "2024-03-25T00:00:00Z"]
    records = [{"id": 1, "at": at, "day": day} for at, day in zip(times, days, strict=True)]
    alluvium.land(records, table, "--schema", "at timestamp, day date", "--time-unit", "ms")
    assert rows(table) == [{"id": 1, "at": datetime(2024, 3, 25, 14, 5, tzinfo=UTC), "day": date(2024, 3, 25)}] * 4


BAD = {
    '{"id": 7, "a": ': "ends before it is complete",
    '{"id": 7, "a": "cut': "ends before it is complete",
    '{"id": 7,}': "expected a field name",
    '{"id": 7}}': "more text after",
    '{"id": 7, "a": Nope}': "expected a value",
    "[1, 2]": "not a JSON object",
    "a stray line": "not a JSON object",
    '{"a":' * 129 + "1" + "}" * 129: "deeper than 128",
    '{"a":' + "[" * 200_000: "deeper than 128",
}


def test_a_bad_record_costs_only_itself(alluvium, table, tmp_path):
    text = lines([line for number, bad in enumerate(BAD) for line in ({"id": number}, bad)] + [{"id": 99}])
    (tmp_path / "in.jsonl").write_bytes(text + b'{"id": 7, "a": "\xff"}\n')
    report = alluvium.ingest("in.jsonl", table)
    assert rows(table) == [{"id": number} for number in [*range(len(BAD)), 99]]
    *kept, latin1 = letters(table)
    assert [(letter["bytes"].decode(), letter["source"], letter["position"]) for letter in kept] == [
        (bad.strip(), "in.jsonl", str(2 * number + 2)) for number, bad in enumerate(BAD)
    ]
    assert all(cause in letter["error"] for letter, cause in zip(kept, BAD.values(), strict=True))
    assert "UTF-8" in latin1["error"]
    assert "in.jsonl:2: not valid JSON" in report["log"]


def test_the_deepest_allowed_record_lands(alluvium, table):
    assert alluvium.land(['{"id":1,"a":' + '{"a":' * 127 + "1" + "}" * 128], table)["rows"] == 1
    assert ids(table) == [1]


@pytest.mark.parametrize("megabytes", [16.1, 40])
def test_a_record_above_16_mib_is_refused_and_its_neighbours_land(alluvium, table, tmp_path, megabytes):
    large = json.dumps({"id": 2, "text": "x" * int(megabytes * 2**20)})
    (tmp_path / "in.gz").write_bytes(gzip.compress(lines([{"id": 1}, large, {"id": 3}]), 1))
    alluvium.ingest("in.gz", table)
    assert alluvium.ingest("in.gz", table)["messages"] == 0
    assert ids(table) == [1, 3]
    [letter] = letters(table)
    assert (letter["position"], letter["size"]) == ("2", len(large))
    assert "16 MiB" in letter["error"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"id,name\n1,a\n", "--format raw"),
        (b'PAR1\x15\x04{"', "Parquet"),
        (b"PK\x03\x04", "zip"),
        (CLEAN.encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (CLEAN.encode("utf-16-be"), "UTF-16 with no byte order mark"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        (b"{'id': 1}\n", "starts with"),
        (gzip.compress(b"<xml/>", mtime=0), "XML"),
    ],
)
def test_a_file_in_the_wrong_format_gets_one_message_and_nothing_is_written(alluvium, table, tmp_path, content, words):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_bytes(BYTES)
    (tmp_path / "in/b.data").write_bytes(content)
    for source, name in [("in", "in/b.data"), ("-", "stdin")]:
        [message] = alluvium.run("ingest", source, table, code=1, stdin=content).stderr.splitlines()
        assert name in message
        assert words in message
    assert not table.exists()


def test_raw_keeps_each_line(alluvium, table):
    alluvium.ingest("-", table, "--format", "raw", stdin=b"a,b\r\n\n\xff{\nlast")
    assert rows(table, "value") == [{"value": b"a,b"}, {"value": b"last"}, {"value": b"\xff{"}]


def test_empty_input_makes_no_table(alluvium, table):
    assert alluvium.land([], table)["commits"] == 0
    assert not table.exists()


def test_sparse_lists_cannot_fill_the_memory(alluvium, table):
    wide = {"id": 0, "l": [{f"k{n}": 1 for n in range(500)}]}
    report = alluvium.land(
        [wide, *numbered(1, 60, l=[{}] * 100), {"id": 99, "l": [{}] * 300_000}], table, "--schema-changes", "add"
    )
    assert report["rows"] == 60
    assert "with their nulls" in report["log"]


def test_half_a_line_from_a_pipe_that_broke_off_does_not_land(alluvium, table):
    packer = zlib.compressobj(wbits=31)
    cut = gzip.compress(b"whole\nhal") + packer.compress(b"f\nunchecked\n") + packer.flush(zlib.Z_SYNC_FLUSH)
    alluvium.ingest("-", table, "--format", "raw", stdin=cut, code=1)
    assert rows(table) == [{"value": b"whole"}]


@pytest.mark.parametrize("keyed", [[], ["--key", "id"]], ids=["appended", "keyed"])
def test_a_name_or_a_partition_value_past_its_limit_costs_only_its_record(alluvium, table, keyed):
    records = [{"id": 1, "p": "x" * 4096, "n" * 1024: 1}, {"id": 2, "p": "x" * 4097}]
    records += [{"id": 3, "n" * 2**20: 1}, {"id": 4, "inner": {"a": 1, "n" * 1025: 1}}]
    alluvium.land(records, table, "--partition-by", "p", *keyed)
    assert ids(table) == [1]
    assert [letter["error"].split("longer than ")[1][:4] for letter in letters(table)] == ["4096", "1024", "1024"]


def test_a_record_that_is_large_for_the_memory_lands_with_a_warning(alluvium, table):
    records = numbered(0, 2, text="x" * 2**21)
    assert alluvium.land(records, table, "--memory", "128MiB")["log"].count("160MiB") == 1
    assert alluvium.land(records, table)["log"] == "" and ids(table) == [0, 0, 1, 1]
