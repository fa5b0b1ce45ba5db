"""Dead letters and `redrive`."""

import shlex

import pytest
from support.program import lines, numbered
from support.readers import count, delta, ids, letters, rows


def reject(alluvium, table, records, *options):
    alluvium.land([{"id": 0}], table)
    return alluvium.land(records, table, "--schema-changes", "reject", *options, code=1)


def test_a_redrive_lands_each_letter_once_after_the_cause_is_fixed(alluvium, table):
    report = reject(alluvium, table, [*numbered(1, 4, extra=True), "junk"])
    assert "every message was a dead letter" in report["log"]
    before = letters(table)

    assert "failed again" in alluvium.run("redrive", table, "--schema-changes", "reject", code=1).stderr
    version = delta(table).version()
    assert "3 rows would land" in alluvium.run("redrive", table, "--dry-run").stdout
    assert delta(table).version() == version

    alluvium.run("redrive", table, "--flush-messages", 2)
    alluvium.run("redrive", table, code=1)
    assert rows(table) == [{"id": 0, "extra": None}, *numbered(1, 4, extra=True)]
    [left] = letters(table)
    assert left["redriven"] > left["time"]
    assert left | {"id": None, "redriven": None} == before[-1] | {"id": None}

    assert "Discarded 1 dead letter" in alluvium.run("redrive", table, "--discard").stdout
    assert letters(table) == []
    assert "No dead letters" in alluvium.run("redrive", table).stdout


def test_since_and_until_choose_letters_by_time(alluvium, table):
    reject(alluvium, table, numbered(1, 4, extra=1), "--flush-messages", 1)
    middle = letters(table)[1]["time"].isoformat()
    alluvium.run("redrive", table, "--since", middle, "--until", middle)
    assert ids(table) == [0, 2]
    alluvium.run("redrive", table, "--since", "1h")
    assert ids(table) == [0, 1, 2, 3]


def test_redrives_that_race_land_each_letter_once(alluvium, table):
    reject(alluvium, table, numbered(1, 3000, extra=1))
    racers = [alluvium.start("redrive", table, "--flush-messages", size) for size in (200, 1100, 1500)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert ids(table) == list(range(3000))
    assert letters(table) == []


def test_letters_that_a_crash_left_unpublished_are_published_at_start_up(alluvium, table):
    alluvium.land([{"id": 1}, "bad 1", "bad 2"], table, "--flush-messages", 1)
    (table / "_dead_letters/_delta_log" / f"{1:020}.json").unlink()
    assert len(letters(table)) == 1
    for _ in range(2):
        alluvium.land([], table)
        assert [letter["bytes"] for letter in letters(table)] == [b"bad 1", b"bad 2"]


def test_tables_that_share_dead_letters_redrive_only_their_own(alluvium, table, tmp_path):
    shared = ["--dead-letters", tmp_path / "shared"]
    reject(alluvium, table, numbered(1, 2, extra=1), *shared)
    reject(alluvium, tmp_path / "other", numbered(2, 3, extra=1), *shared)
    alluvium.run("redrive", table, *shared)
    assert ids(table) == [0, 1]
    assert count(tmp_path / "shared") == 1
    assert "something else" in alluvium.run("ingest", "-", table, "--dead-letters", "other", code=1).stderr


def test_fail_stops_before_the_bad_record_and_goes_on_once_it_is_mended(alluvium, table, tmp_path):
    (tmp_path / "in").write_bytes(lines([*numbered(0, 2), '{"id": 2', *numbered(3, 5)]))
    for _ in range(2):
        assert "in:3:" in alluvium.ingest("in", table, "--on-bad-record", "fail", code=1)["log"]
        assert ids(table) == [0, 1]
    (tmp_path / "in").write_bytes(lines(numbered(0, 5)))
    alluvium.ingest("in", table, "--on-bad-record", "fail")
    assert ids(table) == list(range(5))
    assert letters(table) == []


def test_a_redrive_reads_times_in_the_unit_that_they_came_with(alluvium, table):
    options = ["--schema", "at timestamp, id long", "--time-unit", "ms", "--schema-changes", "reject"]
    alluvium.land([{"at": 1711360800000, "id": 1}, {"at": 1711360800000, "id": "x"}], table, *options)
    alluvium.run("redrive", table)
    assert [row["at"].year for row in rows(table)] == [2024, 2024]


def test_a_letter_whose_envelope_did_not_open_has_no_dropped_fields(alluvium, table):
    alluvium.land(['{"records":[{"a":1,"card":"SECRET"}]}'], table, "--envelope", "records", "--drop", "card", code=1)
    assert [letter["bytes"] for letter in letters(table)] == [b'{"records":[{"a":1}]}']


def test_dead_letters_are_not_kept_where_a_vacuum_would_delete_them(alluvium, table):
    assert "vacuum" in alluvium.run("ingest", "-", table, "--dead-letters", table / "dead", code=1).stderr


def test_a_message_of_countless_records_is_one_dead_letter(alluvium, table):
    messages = [{"value": "x\n" * 300_000}, {"value": {"id": 1}}]
    report = alluvium.land(messages, table, "--envelope", "keyed")
    assert (report["rows"], report["dead_letters"]) == (1, 1) and "split it" in letters(table)[0]["error"]


@pytest.mark.parametrize("keyed", [[], ["--key", "id"]], ids=["appended", "keyed"])
@pytest.mark.parametrize("mending", [[], ["--transform", "total: amuont"], ["--envelope", "sns"]])
def test_a_letter_that_fails_again_keeps_the_fields_that_the_redrive_drops(alluvium, table, keyed, mending):
    alluvium.land([{"id": 0}], table, *keyed)
    alluvium.land([{"id": 1, "amount": 4.5, "z": 1}], table, *keyed, "--schema-changes", "reject", code=1)
    [before] = letters(table)
    alluvium.run("redrive", table, *mending, "--drop", "amount", "--schema-changes", "reject", code=1)
    assert [letter["bytes"] for letter in letters(table)] == [before["bytes"]]


def test_a_redrive_of_some_tables_keeps_the_others_letters(alluvium, tmp_path):
    def send(value, *options, **expected):
        piped = lines([{"topic": topic, "value": value} for topic in "ab"])
        alluvium.run("ingest", "-", "lake/{topic}", "--envelope", "keyed", *options, stdin=piped, **expected)

    send({"id": 0})
    send({"id": 1, "extra": 1}, "--schema-changes", "reject", code=1)
    assert "--include" in alluvium.run("redrive", "lake/{topic}", "--include", "a", "--discard", code=2).stderr
    alluvium.run("redrive", "lake/{topic}", "--include", "a")
    assert [ids(tmp_path / "lake" / topic) for topic in "ab"] == [[0, 1], [0]]
    assert [letter["topic"] for letter in letters(tmp_path / "lake")] == ["b"]
    alluvium.run("redrive", "lake/{topic}")
    assert (ids(tmp_path / "lake/b"), letters(tmp_path / "lake")) == ([0, 1], [])
    assert "no Delta table" in alluvium.run("redrive", "nowhere/{topic}", code=1).stderr


def test_a_redrive_finds_where_the_table_last_sent_its_letters(alluvium, table):
    reject(alluvium, table, [{"id": 1, "extra": 1}], "--dead-letters", "elsewhere")
    alluvium.run("redrive", table)
    assert ids(table) == [0, 1]


def test_the_suggested_redrive_makes_the_same_rows_as_the_run(alluvium, table):
    options = ["--transform", "n: epoch_millis_to_micro(n)", "--transform", "s: 'a b'", "--drop", "x,y", "--metadata"]
    alluvium.land([{"id": 0, "n": 1}], table, *options)
    piped = lines([{"id": 1, "n": 2, "extra": 1}])
    said = alluvium.run("ingest", "-", table, *options, "--schema-changes", "reject", stdin=piped, code=1).stdout
    alluvium.run(*shlex.split(said.split("once fixed:  alluvium")[1]))
    assert [(row["n"], row["s"], bool(row["_source"])) for row in rows(table)] == [
        (1000, "a b", True),
        (2000, "a b", True),
    ]
