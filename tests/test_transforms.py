"""`--transform` and `--where`."""

import json
from datetime import UTC, date, datetime

import pytest
from support.captures import MIRROR
from support.changes import change
from support.kafka import Cluster, Topic, member
from support.program import numbered
from support.readers import exists, ids, letters, rows

SECONDS = 1767225600
NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)
ONE_OR_MANY_COMMITS = pytest.mark.parametrize("commits", [[], ["--flush-messages", 1]], ids=["one commit", "many"])


def transforms(*rules):
    return [part for rule in rules for part in ("--transform", rule)]


def values(table):
    return [{name: value for name, value in row.items() if name[0] != "_"} for row in rows(table)]


def test_kafka_delta_ingests_functions(alluvium, table):
    record = {"id": 1, "text": "żółw café", "s": SECONDS, "ms": SECONDS * 1000, "us": SECONDS * 10**6}
    cases = {
        "part": ("substr(text, `2`, `4`)", "łw c"),
        "rest": ("substr(text, `5`, `99`)", "café"),
        "from_s": ("epoch_seconds_to_iso8601(s)", NEW_YEAR),
        "from_ms": ("epoch_millis_to_iso8601(ms)", NEW_YEAR),
        "from_us": ("epoch_micros_to_iso8601(us)", NEW_YEAR),
        "micros": ("epoch_millis_to_micro(ms)", SECONDS * 10**6),
        "day": ("substr(epoch_seconds_to_iso8601(s), `0`, `10`)", date(2026, 1, 1)),
        "size": ("length(text)", 9),
    }
    rules = transforms(*(f"{name}: {expression}" for name, (expression, _) in cases.items()))
    alluvium.land([record], table, *rules, "--schema", "day date", "--partition-by", "day")
    assert rows(table) == [record | {name: value for name, (_, value) in cases.items()}]


def test_each_sees_the_original_a_destination_may_be_nested_and_null_writes_nothing(alluvium, table):
    rules = transforms("a: b", "b: a", "meta.from.a: a", "made.pair: {x: a}", "kept: absent", "never: absent")
    alluvium.land([{"id": 2**63 - 1, "a": 1, "b": 2, "kept": "yes", "meta": {"n": 0}}], table, *rules)
    nested = {"meta": {"n": 0, "from": {"a": 1}}, "made": {"pair": {"x": 1}}}
    assert rows(table) == [{"id": 2**63 - 1, "a": 2, "b": 1, "kept": "yes", **nested}]


def test_where_sees_the_original_and_what_it_skips_is_done_with(alluvium, table, tmp_path):
    records = [{"id": id, "kind": kind} for id, kind in enumerate(["a", "b", None, "a", "b"])]
    options = ["--where", "kind == 'a'", *transforms("kind: 'b'")]
    report = alluvium.land([*records, "broken"], table, *options)
    assert (ids(table), report["messages"], report["dead_letters"]) == ([0, 3], 6, 1)
    assert alluvium.ingest(next(tmp_path.glob("input-*")), table, *options)["messages"] == 0


def test_a_run_that_matches_nothing_is_no_failure(alluvium, table):
    report = alluvium.land(numbered(0, 3), table, "--where", "absent")
    assert (report["rows"], report["dead_letters"]) == (0, 0)


def test_a_dropped_field_can_be_read_and_is_stored_nowhere(alluvium, table):
    records = [{"id": 1, "card": "4111222233334444"}, {"id": "two", "card": "4111222233335555"}]
    options = [*transforms("last: substr(card, `12`, `4`)"), "--where", "card", "--drop", "card"]
    alluvium.land(records, table, *options, "--schema", "id long, last string", "--schema-changes", "reject")
    assert rows(table) == [{"id": 1, "last": "4444"}]
    assert len(letters(table)) == 1 and "41112222" not in repr(letters(table))


def test_a_transform_may_make_the_key(alluvium, table):
    records = [{"user": {"id": id}, "v": v} for id, v in [(1, "a"), (2, "b"), (1, "c"), (2, "skipped")]]
    alluvium.land(records, table, *transforms("id: user.id"), "--key", "id", "--where", "v != 'skipped'")
    assert [(row["id"], row["v"]) for row in rows(table)] == [(1, "c"), (2, "b")]


@ONE_OR_MANY_COMMITS
@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("op != 'd'", {1: "out", 2: "in", 3: "in", 4: "in"}),
        ("source.lsn < `5`", {1: "in", 2: "out", 3: "in", 4: "in"}),
        ("after.v == 'in'", {1: "in", 2: "in", 3: "in", 4: "in"}),
        ("before == null", {1: "out", 2: "in", 3: "in", 4: "in"}),
        ("v == 'in'", {2: "in", 4: "in"}),
    ],
)
def test_where_filters_events_by_their_envelope_and_otherwise_rows(alluvium, table, where, expected, commits):
    steps = [("c", 1, "in"), ("c", 2, "out"), ("c", 3, "in"), ("c", 4, "in")]
    steps += [("u", 1, "out"), ("u", 2, "in"), ("d", 3, None)]
    events = [change(op, {"id": id, "v": v}, lsn) for lsn, (op, id, v) in enumerate(steps, 1)]
    assert alluvium.land(events, table, *MIRROR, "--where", where, *commits)["dead_letters"] == 0
    assert {row["id"]: row["v"] for row in rows(table)} == expected


def test_a_transform_of_a_change_sees_its_row(alluvium, table):
    events = [change("c", {"id": id, "v": "old"}, id) for id in (1, 2)]
    events += [change("u", {"id": 1, "v": "new"}, 3), change("d", {"id": 2}, 4)]
    assert alluvium.land(events, table, *MIRROR, *transforms("initial: substr(v, `0`, `1`)"))["dead_letters"] == 0
    assert values(table) == [{"id": 1, "v": "new", "initial": "n"}]


def test_a_failed_expression_is_a_dead_letter_that_a_redrive_transforms_once(alluvium, table):
    records = [{"id": 1, "v": "abc"}, {"id": 2, "v": 123}, {"id": 3, "v": 456}]
    alluvium.land(records, table, *transforms("v: join('', ['x', v])"))
    assert [letter["bytes"] for letter in letters(table)] == [b'{"id": 2, "v": 123}', b'{"id": 3, "v": 456}']
    alluvium.run("redrive", table, *transforms("v: join('', ['x', to_string(v)])"), "--where", "id < `3`")
    assert rows(table) == [{"id": 1, "v": "xabc"}, {"id": 2, "v": "x123"}]
    [left] = letters(table)
    assert left["bytes"] == b'{"id": 3, "v": 456}' and "--where" in left["error"]


def test_a_letter_says_when_a_failed_transform_has_lost_its_field(alluvium, table):
    rules = transforms("day: substr(ts, `0`, `10`)", "copy: other")
    alluvium.land([{"id": 1, "ts": "2026-01-01"}, {"id": 2, "ts": 5, "other": 7}], table, *rules, "--drop", "ts,other")
    [letter] = letters(table)
    assert "which --drop kept out of the letter" in letter["error"]
    assert json.loads(letter["bytes"]) == {"_alluvium_lost": {"day": ["ts"]}, "id": 2, "copy": 7}


@pytest.mark.parametrize(
    ("option", "text"),
    [("--where", "a =="), ("--transform", "a: b["), ("--transform", "a"), ("--transform", ": a")]
    + [("--transform", "a: no_such_function(b)")],
)
def test_a_bad_expression_is_wrong_usage(alluvium, table, option, text):
    assert option in alluvium.run("ingest", "-", table, option, text, stdin=b'{"b": 1}\n', code=2).stderr
    assert not exists(table)


def test_kafkas_metadata(alluvium, table):
    names = ["partition", "offset", "topic", "timestamp", "timestamp_type"]
    with Cluster() as cluster:
        topic = Topic(cluster, partitions=2)
        topic.put(numbered(0, 4), timestamp=SECONDS * 1000)
        rules = transforms(*(f"meta.{name}: kafka.{name}" for name in names))
        alluvium.ingest(topic, table, "--drain", *member(), *rules)
    found = rows(table)
    assert None not in {row["meta"].pop("timestamp_type") for row in found}
    shared = {"topic": "events", "timestamp": SECONDS * 10**6}
    assert found == [{"id": id, "meta": {"partition": id % 2, "offset": id // 2, **shared}} for id in range(4)]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("id == `1234567890123456789`", [1]),
        ("id != `1234567890123456789`", [0, 2]),
        ("id < `1234567890123456789`", [0]),
        ("!(id <= `1234567890123456789`)", [2]),
        ("contains(`[1234567890123456788]`, id)", [0]),
        ("[id] == `[1234567890123456790]`", [2]),
    ],
)
def test_comparisons_keep_every_digit(alluvium, table, condition, kept):
    first = 1234567890123456788
    alluvium.land([{"id": first + step} for step in range(3)], table, "--where", condition)
    assert ids(table) == [first + step for step in kept]


@pytest.mark.parametrize("expression", ["l[1::2147483647] || 'a'", '"l"[99999999999]'])
def test_an_index_that_would_overflow_is_refused(alluvium, table, expression):
    assert "too large" in alluvium.run("ingest", "-", table, *transforms(f"y: {expression}"), code=2).stderr
