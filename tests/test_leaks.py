"""A field in --drop, a table that is left out, and a URL's credentials reach no file and no message."""

import base64
import gzip
import json
import subprocess

import pyarrow.parquet
import pytest
from support.avro import Registry, container, datum, framed, record
from support.changes import TOAST, change, document, line, typed
from support.kafka import Topic, member
from support.program import BUILT, ROOT, lines
from support.readers import count, delta, ids, letters, rows

SECRET = "4111222233334444"
CARD = json.dumps({"id": 1, "card": SECRET})
DROP = ["--drop", "card"]
MIRROR = ["--cdc", "debezium", "--envelope", "keyed"]
APPENDED_OR_KEYED = pytest.mark.parametrize("keyed", [[], ["--key", "id"]], ids=["appended", "keyed"])


def leaves(value):
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value if isinstance(value, bytes) else str(value).encode()


def assert_nowhere(place, *said, secret=SECRET):
    """Searches the decoded contents of every file that was ever written under a place, and the messages."""
    files = [path for path in place.rglob("*") if path.is_file()]
    assert files
    found = {path: [path.read_bytes()] for path in files} | {"messages": list(leaves(said))}
    for path in files:
        if path.suffix == ".parquet":
            found[path] += leaves(pyarrow.parquet.ParquetFile(path).read().to_pylist())
    # Base64 spells a text in one of three ways, by where it starts.
    spellings = [secret.encode()] + [base64.b64encode(bytes(pad) + secret.encode())[4:-4] for pad in range(3)]
    for where, texts in found.items():
        for text in texts:
            assert not any(spelling in text.replace(b"\0", b"") for spelling in spellings), (where, text[:2000])
            assert not text.startswith(b"\x1f\x8b"), (where, "compressed bytes")


def feed(alluvium, table, text, *options, code=0):
    """Lands bytes from a file, and gives all that the run and `status` say."""
    (alluvium.folder / "in").write_bytes(text)
    done = alluvium.run("ingest", "in", table, *options, "--report", "report", code=code)
    return [done.stdout, done.stderr, (alluvium.folder / "report").read_text(), alluvium.run("status", table).stdout]


def assert_withheld(letter):
    assert letter["bytes"] == b"" and letter["size"] > 0 and "withheld" in letter["error"], letter


def b64(data):
    return base64.b64encode(data).decode()


UNSCRUBBABLE = {
    "cut short": CARD[:-2],
    "stray quote": f'{{"id":1,"note":"5" tall","card":"{SECRET}"}}',
    "escaped name": f'{{"id":1,"\\u0063AR\\u0044":"{SECRET}",}}',
    "no name": f'{{"id":1,"{SECRET}"}}',
    "framed avro": b"\0\0\0\0\1{" + SECRET.encode(),
    "python": f"{{'id': 1, 'card': '{SECRET}'}}",
    "csv": f"id1,{SECRET},x",
    "bare string": f'"{SECRET}"',
    "bare number": SECRET,
    "array": f'[1,"{SECRET}"]',
    "base64": b64(CARD.encode()),
    "base64 in a broken record": f'{{"id":1,"blob":"{b64(CARD.encode())}",}}',
    "broken inside a string": json.dumps(CARD[:-1]),
    "utf-16": CARD.encode("utf-16-le"),
    "latin-1": f'{{"n":"é","card":"{SECRET}"}}'.encode("latin-1"),
    "too deep": f'{{"card":"{SECRET}","a":{"[" * 200}{"]" * 200}}}',
    "misfit before the break": f'{{"id":{{"card":"{SECRET}"}},oops}}',
}


@APPENDED_OR_KEYED
@pytest.mark.parametrize("bad", UNSCRUBBABLE.values(), ids=UNSCRUBBABLE)
def test_a_broken_record_that_may_hold_the_field_keeps_its_place_and_size(alluvium, table, bad, keyed):
    bad = bad if isinstance(bad, bytes) else bad.encode()
    options = [*DROP, *keyed, "--schema", "id long not null"]
    assert_nowhere(table, feed(alluvium, table, b'{"id":0}\n' + bad + b'\n{"id":2}\n', *options))
    [letter] = letters(table)
    assert_withheld(letter)
    assert (ids(table), letter["position"], letter["size"]) == ([0, 2], "2", len(bad.removeprefix(b"\0\0\0\0\1")))


@APPENDED_OR_KEYED
def test_bytes_that_are_free_of_the_field_or_can_be_freed_are_kept(alluvium, table, keyed):
    clean = ['{"id": 1, "note": "cut', '{"id": 1, "v": NaN, "w": [1, 2],}']
    assert_nowhere(table, feed(alluvium, table, lines([{"id": 0}, *clean, json.dumps(CARD)]), *DROP, *keyed))
    assert [letter["bytes"].decode() for letter in letters(table)] == [*clean, json.dumps('{"id": 1}')]


PIECES = {
    "name and value on two lines": f'{{"id":1 oops,"card":\n{SECRET}}}',
    "line end in a string": f'{{\n  "id": 1,\n  "note": "a\nb",\n  "card": {{\n    "n": "{SECRET}"\n  }}\n}}',
    "items": f'{{"id":"1" x,"card":[\n{{"n":"{SECRET}"}},\n{{"id":7,"n":"{SECRET}"}}\n]}}',
    "items cut short": f'{{"id":"1" x,"card":[\n  {{"id":7,"n":"{SECRET}"}},\n  {{"n":"{SECRET}',
    "stray bracket": f'{{"id":1,"card":[]{{"id":7,"n":"{SECRET}"}},{{"id":8,"n":"{SECRET}"}}]}}',
    "stray brace": f'{{"id":1,"card"{{:"{SECRET}"}}',
    "no start": f'  "id": 1,\n  "card": {{"id": 7, "n": "{SECRET}"}}\n}}',
}


@APPENDED_OR_KEYED
@pytest.mark.parametrize("broken", PIECES.values(), ids=PIECES)
@pytest.mark.parametrize("how", ["file", "small flushes", "one message"])
def test_no_piece_of_a_broken_record_holds_the_field(alluvium, table, broken, keyed, how):
    text = lines([{"id": 0}, broken, {"id": 2}])
    options = {"file": [], "small flushes": ["--flush-messages", 1], "one message": ["--envelope", "keyed"]}[how]
    text = lines([{"value": text.decode()}]) if how == "one message" else text
    assert_nowhere(table, feed(alluvium, table, text, *DROP, *keyed, *options))
    assert ids(table) == [0, 2] and letters(table)


def test_good_records_after_one_that_is_cut_inside_the_field_land(alluvium, table):
    good = [{"id": id, "card": {"n": SECRET}} for id in range(4)]
    text = lines([good[0], '{"id":9,"card":', good[1], '{"id":9,"card":[{"n":1},', good[2], good[3]])
    assert_nowhere(table, feed(alluvium, table, text, *DROP))
    assert ids(table) == [0, 1, 2, 3]


def test_a_damaged_field_does_not_cost_the_rest_of_an_array_on_one_line(alluvium, table):
    items = [json.dumps({"id": id, "card": {"n": SECRET}}) for id in range(9)]
    items[2] = items[2].replace('"}}', '"]]}')
    assert_nowhere(table, feed(alluvium, table, f"[{','.join(items)}]".encode(), *DROP))
    assert {0, 1, 4, 5, 6, 7, 8} <= set(ids(table))


def test_stopping_at_a_bad_record_does_not_quote_it(alluvium, table):
    said = feed(alluvium, table, lines([{"id": 0}, f"x,{SECRET}"]), *DROP, "--on-bad-record", "fail", code=1)
    assert "in:2" in said[1]
    assert_nowhere(table, said)


EVENT = {"before": None, "after": json.loads(CARD), "op": "c", "source": {"db": "d", "query": f"insert {SECRET}"}}
WRAPPERS = {
    "sns": {"Type": "Notification", "Message": CARD},
    "records in sns": {"Type": "Notification", "Message": f'{{"Records":[{CARD}]}}'},
    "keyed": {"topic": "t", "key": SECRET, "value": CARD},
    "keyed object": {"topic": "t", "key": CARD, "value": json.loads(CARD)},
    "sqs trigger": {"Records": [{"eventSource": "aws:sqs", "body": CARD}]},
    "logs": {"messageType": "DATA_MESSAGE", "logEvents": [{"id": "1", "message": f"12:00 INFO {CARD}"}]},
    "connect": {"schema": {"fields": [{"field": "card", "default": SECRET}]}, "payload": json.loads(CARD)},
    "debezium": EVENT,
    "keyed debezium": line({"id": 1}, EVENT),
    "mongodb": document("u", "a", updated={"card.n": SECRET}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_that_lands_as_a_row_lacks_the_field(alluvium, table, wrapper):
    assert_nowhere(table, feed(alluvium, table, lines([wrapper]), *DROP))
    assert (count(table), letters(table)) == (1, [])


ENCODED = {
    "kinesis trigger": {"Records": [{"eventSource": "aws:kinesis", "kinesis": {"data": b64(CARD.encode())}}]},
    "compressed logs": {"awslogs": {"data": b64(gzip.compress(CARD.encode()))}},
    "broken in sns": {"Type": "Notification", "Message": CARD[:-1]},
}


@pytest.mark.parametrize("options", [[], ["--exclude", "x"]], ids=["appended", "chosen"])
def test_a_wrapper_that_cannot_be_scrubbed_is_a_letter(alluvium, table, options):
    assert_nowhere(table, feed(alluvium, table, lines([{"id": 0}, *ENCODED.values()]), *DROP, *options))
    assert (ids(table), len(letters(table))) == ([0], 3)
    for letter in letters(table):
        assert_withheld(letter)
        assert "names a field of --drop" in letter["error"]


@pytest.mark.parametrize("wrong", ["eventbridge", "records", "keyed", "cloudwatch-logs"])
@pytest.mark.parametrize("mode", [[], ["--cdc", "debezium"]], ids=["appended", "mirrored"])
def test_the_wrong_envelope_leaks_nothing(alluvium, table, wrong, mode):
    quoted = [json.dumps(CARD), {"Records": CARD, "logEvents": CARD}]
    text = lines([*WRAPPERS.values(), *ENCODED.values(), *quoted, {"topic": "t", "value": f"x,{SECRET}"}])
    # A run in which no record lands fails.
    (alluvium.folder / "in").write_bytes(text)
    run = alluvium.start("ingest", "in", table, "--envelope", wrong, *DROP, *mode)
    assert_nowhere(table, run.communicate(), alluvium.run("status", table).stdout)
    assert len(letters(table)) >= 10


@pytest.mark.parametrize("mode", [[], ["--cdc", "debezium"]], ids=["appended", "mirrored"])
def test_a_message_that_sns_lets_through_leaks_nothing(alluvium, table, mode):
    (alluvium.folder / "in").write_bytes(lines([*WRAPPERS.values(), *ENCODED.values(), {"Records": CARD}]))
    run = alluvium.start("ingest", "in", table, "--envelope", "sns", *DROP, *mode)
    assert_nowhere(table, run.communicate(), alluvium.run("status", table).stdout)


def test_a_redrive_with_the_right_envelope_lands_the_rest(alluvium, table):
    event = typed(
        change("c", {"id": 1, "name": SECRET, "day": 1}, 1), day={"type": "int32", "name": "io.debezium.time.Date"}
    )
    alluvium.land([event], table, "--cdc", "debezium", "--envelope", "sns", "--drop", "name", code=1)
    alluvium.run("redrive", table, *MIRROR)
    assert [(row["id"], str(row["day"])) for row in rows(table)] == [(1, "1970-01-02")]
    assert_nowhere(table)


def test_only_the_named_paths_leave_a_good_record(alluvium, table):
    kept = {"id": 1, "key": "k", "value": '{"card": 1}', "user": {"card": 2}, "text": 'say "card": no', "plain": "hi"}
    given = kept | {"prefs": f'[{{"b":  1.50, "card": "{SECRET}", "c": "\\u00e9"}}]'}
    assert_nowhere(table, alluvium.land([given], table, "--drop", "card,prefs.card,plain.card", "--reconfigure"))
    assert rows(table) == [kept | {"prefs": '[{"b":  1.50, "c": "\\u00e9"}]'}]


def test_a_path_goes_into_a_json_column(alluvium, table):
    report = alluvium.ingest(
        ROOT / "tests/data/cases/json-column-drop", table, *MIRROR, "--drop", "email,prefs.nl.email"
    )
    assert_nowhere(table, report, secret="user9@example.com")
    assert [(row["name"], row["prefs"]) for row in rows(table)] == [("Name 9", '{"n": 9, "nl": {}, "lang": "en"}')]


def test_a_changes_letter_lacks_the_statement_and_the_default(alluvium, table):
    row = {"id": 2, "card": SECRET, "prefs": CARD, "t": TOAST}
    partial = typed(
        change("u", row, 2, query=f"update t set x = '{SECRET}'"), card={"type": "string", "default": SECRET}
    )
    odd = line({"id": 3, "card": SECRET}, {"op": "x", "source": {}, "card": SECRET})
    events = [change("c", {"id": 1, "prefs": ""}, 1), partial, odd, change("c", {"id": 4, "prefs": CARD[:-1]}, 4)]
    assert_nowhere(table, feed(alluvium, table, lines(events), *MIRROR, "--drop", "card,prefs.card"))
    assert [bool(letter["bytes"]) for letter in letters(table)] == [True, True, False]
    alluvium.land([change("c", {"id": 2, "t": "long"}, 1)], table, *MIRROR, "--drop", "card,prefs.card")
    alluvium.run("redrive", table)
    assert [(row["id"], row["prefs"], row["t"]) for row in rows(table)] == [(1, "", None), (2, '{"id": 1}', "long")]


def test_no_mongodb_update_holds_the_field(alluvium, table):
    updates = [
        {"updated": {"items.0.pin": SECRET, "card.x": SECRET, "items.1": {"pin": SECRET}, "prefs": CARD}},
        {"patch": {"$v": 1, "$set": {"card": SECRET, "items.2.pin": SECRET}}, "filter": {"card": SECRET}},
        {"patch": {"card": SECRET, "items": [{"pin": SECRET}]}},
        {"patch": {"$push": {"items": {"$each": [{"pin": SECRET}]}}, "$inc": {"card": SECRET}}},
        {"patch": {"$v": 2, "diff": {"scard": {"u": {"n": SECRET}}}}},
        {"patch": {"$set": SECRET, "$rename": CARD}},
        {"updated": [SECRET]},
        {"after": CARD},
    ]
    # One document is there for each update, and one is not.
    events = [document("c", f"a{n}", after={"_id": f"a{n}"}) for n in range(len(updates))]
    events += [document("u", f"{id}{n}", **update) for n, update in enumerate(updates) for id in "ab"]
    assert_nowhere(table, feed(alluvium, table, lines(events), *MIRROR, "--drop", "card,items.pin,prefs.card,id"))
    first = letters(table)[0]
    assert json.loads(first["key"]) == {"id": '"b0"'} and b"items.1" in first["bytes"]


def test_a_documents_id_cannot_be_dropped(alluvium, table):
    events = [document("c", SECRET, after={"_id": SECRET})]
    log = alluvium.land(events, table, *MIRROR, "--drop", "_id", code=1)["log"]
    assert "--drop names _id" in log and SECRET not in log and not list(table.rglob("*.parquet"))


def test_a_key_and_attributes_lack_the_field(alluvium, cluster, table):
    topic, misfit = Topic(cluster), {"id": "x", "card": SECRET}
    headers = {"card": SECRET, "copy": f"of {SECRET}", "json": CARD, "trace": "abc"}
    bodies = [json.loads(CARD), misfit, misfit, misfit, CARD[:-1], gzip.compress(CARD.encode())[:-4]]
    topic.put(bodies, keys=["k", SECRET, CARD, "harmless", SECRET, SECRET], headers=headers)
    options = [*DROP, "--metadata", "--schema", "id long not null", "--drain", *member()]
    assert_nowhere(table, alluvium.ingest(topic, table, *options))
    assert rows(table)[0]["_source"]["attributes"] == {"json": '{"id": 1}', "trace": "abc"}
    assert [letter["key"] for letter in letters(table)] == [None, b'{"id": 1}', b"harmless", None, None]
    assert json.loads(letters(table)[0]["attributes"])["trace"] == "abc"


def test_a_tombstone_whose_key_is_withheld_stays_a_letter(alluvium, table):
    options = ["--envelope", "keyed", "--key", "id", "--schema", "id long", *DROP]
    said = feed(alluvium, table, lines([{"value": {"id": 1}}, {"key": f"x{SECRET}", "value": None}]), *options)
    alluvium.run("redrive", table, code=1)
    assert (ids(table), len(letters(table))) == ([1], 1)
    assert_nowhere(table, said)


def test_avro_that_is_not_read_is_withheld_and_stays_a_letter(alluvium, cluster, table):
    schema, topic = record("Event", id="long", card="string"), Topic(cluster)
    with Registry() as registry:
        [good] = registry.encode(schema, [json.loads(CARD)])
        topic.put(
            [good, good + b"x", framed(9, datum(schema, json.loads(CARD))), container(schema, [json.loads(CARD)])[:-3]]
        )
        options = ["--format", "avro", "--schema-registry", registry.url, *DROP]
        report = alluvium.ingest(topic, table, *options, "--drain", *member())
        alluvium.run("redrive", table, *options, code=1)
    assert_nowhere(table, report)
    assert (ids(table), len(letters(table))) == ([1], 3)
    for letter in letters(table):
        assert_withheld(letter)


@pytest.mark.parametrize("redrive", [[], ["--format", "raw"], ["--envelope", "sns"], ["--key", "id"]], ids=str)
def test_a_withheld_letter_stays_until_it_is_mended(alluvium, table, redrive):
    keyed = redrive if "--key" in redrive else []
    messages = [line({"id": 1}, {"id": 1}), {"key": '{"id": 1}', "value": CARD[:-1]}]
    alluvium.land(messages, table, "--envelope", "keyed", *DROP, *keyed)
    alluvium.run("redrive", table, *redrive, code=2 if "raw" in redrive else 1)
    [letter] = letters(table)
    assert_withheld(letter)
    assert (ids(table), letter["size"]) == ([1], len(CARD) - 1)

    delta(table / "_dead_letters").update({"bytes": "X'" + b'{"id": 2}'.hex() + "'"})
    alluvium.run("redrive", table, *keyed)
    assert (ids(table), letters(table)) == ([1, 2], [])


@APPENDED_OR_KEYED
def test_a_redrive_lands_no_row_without_what_was_to_come_from_the_field(alluvium, table, keyed):
    last = ["--transform", "last: substr(card, `12`, `4`)", *DROP]
    alluvium.land([json.loads(CARD), {"id": 2, "card": int(SECRET)}], table, *last, *keyed)
    for options in [[], last, ["--transform", "last: to_string(card)"], ["--transform", "last: absent"]]:
        assert '"last" needs ["card"]' in alluvium.run("redrive", table, *options, code=1).stderr
    alluvium.run("redrive", table, "--transform", "last: 'none'")
    assert [(row["id"], row["last"]) for row in rows(table)] == [(1, "4444"), (2, "none")]
    assert not [name for name in rows(table)[0] if "lost" in name]
    assert_nowhere(table)


def test_a_redrive_keeps_what_was_computed_from_the_field(alluvium, table):
    options = ["--transform", "has: card != null", "--transform", "n: length(card)", *DROP]
    alluvium.land([{"id": 0, "card": ""}], table, *options)
    alluvium.land([{"id": 1, "card": SECRET, "n": 0, "z": 1}], table, *options, "--schema-changes", "reject", code=1)
    alluvium.run("redrive", table, *options)
    assert [(row["has"], row["n"]) for row in rows(table)] == [(True, 0), (True, 16)]


def cut(event, before):
    return {**event, "value": event["value"][: event["value"].index(before)].rstrip()}


@pytest.mark.parametrize("choice", [["--exclude", "shop.audit"], ["--include", "shop.t"]], ids=["exclude", "include"])
@pytest.mark.parametrize("path", ["lake", "lake/{table}"])
def test_a_bad_event_of_a_table_that_is_left_out_is_not_kept(alluvium, tmp_path, choice, path):
    audit, own = change("c", {"id": 1, "v": SECRET}, 1, table="audit"), change("c", {"id": 2}, 2)
    untold = [{"value": cut(audit, '"source"')["value"]}, f"x,{SECRET}"]
    told = [cut(audit, '"op"'), {"value": cut(audit, '"op"')["value"]}, json.dumps(audit)[:-3]]
    told += [change("x", {"id": 1, "v": SECRET}, 1, table="audit"), audit, cut(audit, '"source"')]
    kept = [cut(own, '"op"'), cut(own, '"source"')]
    report = alluvium.land([own, *told, *kept, *untold], path, *MIRROR, *choice)
    assert_nowhere(tmp_path / "lake", report)
    assert [letter["bytes"].decode() for letter in letters(tmp_path / "lake")] == [e["value"] for e in kept] + ["", ""]


def test_a_bad_event_whose_topic_leaves_its_table_in_doubt_is_withheld(alluvium, table):
    events = [cut(change("c", {"id": 1, "v": SECRET}, 1, table=name), '"source"') for name in ["audit", "other"]]
    events[1]["value"] = events[1]["value"].replace(SECRET, "")
    assert_nowhere(table, feed(alluvium, table, lines(events), *MIRROR, "--exclude", "shop.audit", code=1))
    assert [letter["bytes"].decode() for letter in letters(table)] == ["", events[1]["value"]]


@pytest.mark.parametrize("mode", [[], ["--cdc", "debezium"]], ids=["appended", "mirrored"])
def test_a_table_is_left_out_even_if_its_envelope_is_not_opened(alluvium, table, mode):
    events = [change("c", {"id": 1, "v": SECRET}, 1, table="audit"), change("c", {"id": 2}, 2)]
    report = alluvium.land(events, table, *mode, "--exclude", "*.audit", code=1 if mode else 0)
    assert_nowhere(table, report)
    assert report["rows"] + report["dead_letters"] == 1


@pytest.mark.parametrize("messages", [1, 100])
def test_a_tables_own_drop_covers_its_bad_events_and_follows_a_tombstone(alluvium, tmp_path, messages):
    paid, other = (change("c", {"id": 1, "card": card}, 1, table=name) for name, card in [("t", SECRET), ("u", "ace")])
    unknown = change("x", {"id": 2, "card": SECRET}, 2)
    events = [line({"id": 5}, None), paid, unknown, cut(paid, '"op"'), json.dumps(paid)[:-3], other, cut(other, '"op"')]
    (tmp_path / "in").write_bytes(lines(events))
    (tmp_path / "run.toml").write_text(f"""
        [pipelines.p]
        source = "in"
        table = "lake/{{table}}"
        cdc = "debezium"
        envelope = "keyed"
        flush-messages = {messages}
        tables."shop.t".drop = ["card"]
    """)
    done = alluvium.run("run", "run.toml")
    assert_nowhere(tmp_path / "lake", done.stdout, done.stderr)
    assert (ids(tmp_path / "lake/t"), rows(tmp_path / "lake/u")[0]["card"]) == ([1], "ace")
    assert [bool(letter["bytes"]) for letter in letters(tmp_path / "lake")] == [True, False, False, True]


HOST = "127.0.0.1:9"
# Both halves are secret. No parser can take one for another host, since each URL is refused before any request.
CREDENTIALS = ["me:hunter2", "hunter2", *(f"me:hunter2{sign}swordfish" for sign in ["/", "@", "#", "?", " ", '"', ","])]


def assert_no_password(said):
    assert said and "hunter2" not in said and "swordfish" not in said, said


@pytest.mark.parametrize("address", [f"{who}@{HOST}/a.b" for who in CREDENTIALS] + [f"{HOST}/q?token=hunter2swordfish"])
def test_wrong_usage_repeats_no_urls_secrets(alluvium, tmp_path, address):
    url = f"https://{address}"
    for words in [
        [url],
        ["ingest", "-", "t", url],
        ["ingest", "-", "t", "--memory", url],
        ["ingest", "-", "t", f"--format={url}"],
        ["ingest", "-", "t", f"--metadata={url}"],
        ["ingest", "-", "t", "--from", f"@{url}"],
        ["ingest", "-", "t", "--dead-letters", url],
        *(["ingest", f"{scheme}://{address}/?", "t"] for scheme in ["sqs", "kinesis", "kafka", "https", "ftp"]),
        ["status", f"s3://{address}"],
        ["run", url],
    ]:
        assert_no_password(alluvium.run(*words, code=2).stderr)
    assert_no_password(alluvium.run("ingest", "-", "t", env={"ALLUVIUM_MEMORY": url}, code=2).stderr)

    for key, value in [("table", f"s3://{address}"), ("source", f"sqs://{address}"), ("format", url)]:
        entries = {"source": "-", "table": "t", key: value}
        (tmp_path / "f").write_text("[pipelines.p]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in entries.items()))
        assert_no_password(alluvium.run("run", "f", code=2).stderr)
    for variables in [{"DELTA_TABLE_URI": f"s3://{address}"}, {"DELTA_TABLE_URI": "t", "ALLUVIUM_FORMAT": url}]:
        started = subprocess.run([BUILT / "alluvium-lambda"], env=alluvium.environment(variables), capture_output=True)
        assert next(reversed(variables)) in started.stderr.decode()
        assert_no_password(started.stderr.decode())


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_errors_repeat_no_urls_secrets(alluvium, log_format):
    check = ["--check", "--log-format", log_format]
    runs = [("t", ["--schema-registry", f"http://me:hunter2@{HOST}/?token=swordfish"], {})]
    runs += [("t", ["--schema-registry", f"http://{HOST}/hunter2@{HOST}"], {})]
    for endpoint in [f'http://me:hunter2"x@{HOST}', f"http://{HOST}?token=swordfish", f"me:hunter2@{HOST}"]:
        runs += [("s3://lake/t", [], {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "false"})]
    for table, options, env in runs:
        log = alluvium.run("ingest", "-", table, *options, *check, env=env, code=1).stderr
        assert_no_password(log)
        assert log_format == "text" or json.loads(log)["level"] == "ERROR"


def test_the_suggested_redrive_has_no_password_and_rows_are_shown_as_they_are(alluvium, table):
    url = f"http://me:hunter2@{HOST}/?a=b"
    done = alluvium.run("ingest", "-", table, "--transform", f"u: '{url}'", stdin=b'{"id": 1}\nbad\n')
    assert "redrive" in done.stdout
    assert_no_password(done.stdout)
    assert json.loads(alluvium.run("show", table, "--json", env={"ALLUVIUM_LOOKUP": url}).stdout)["u"] == url


LAST_FOUR = ["--transform", "last: substr(card, `12`, `4`)"]


@pytest.mark.parametrize("commits", [[], ["--flush-messages", 1]], ids=["together", "apart"])
def test_an_events_expressions_read_its_dropped_fields(alluvium, table, commits):
    events = [change("c", {"id": id, "card": card, "n": 0}, id) for id, card in enumerate([SECRET, "test", SECRET])]
    events += [change("d", {"id": 2, "card": SECRET}, 3), change("u", {"id": 0, "card": SECRET, "n": TOAST}, 4)]
    options = [*MIRROR, *DROP, *LAST_FOUR, "--where", "card != 'test'", *commits]
    said = feed(alluvium, table, lines(events), *options)
    assert [(row["id"], row["n"], row["last"], "card" in row) for row in rows(table)] == [(0, 0, "4444", False)]
    assert_nowhere(table, said)


def test_an_event_that_lacks_a_dropped_field_for_an_expression_is_kept(alluvium, table):
    options = [*MIRROR, *DROP, "--transform", "first: card.kind", "--schema", "id long not null, n long"]
    events = [change("c", {"id": 1, "card": {"kind": "visa", "number": SECRET}}, 1)]
    events += [change("u", {"id": 1, "card": TOAST, "n": 1}, 2)]
    said = feed(alluvium, table, lines(events), *options)
    assert "leaves out the unchanged value" in letters(table)[0]["error"]
    alluvium.run("redrive", table, *DROP, "--transform", "first: card.kind", code=1)
    assert "kept out of the letter" in letters(table)[0]["error"]
    assert [(row["first"], row["n"]) for row in rows(table)] == [("visa", None)]
    assert_nowhere(table, said)


def test_an_expression_that_fails_on_an_events_dropped_field_does_not_quote_it(alluvium, table):
    events = [change("c", {"id": 1, "card": 1}, 1), change("c", {"id": 2, "card": SECRET}, 2)]
    said = feed(alluvium, table, lines(events), *MIRROR, *DROP, "--transform", "size: abs(card)")
    assert (ids(table), len(letters(table))) == ([1], 1)
    assert_nowhere(table, said)


def test_an_expression_cannot_read_a_documents_dropped_field(alluvium, table):
    event = document("c", 1, after={"_id": 1, "card": SECRET})
    said = alluvium.land([event], table, *MIRROR, *DROP, *LAST_FOUR, code=1)["log"]
    assert "MongoDB's partial updates" in said and SECRET not in said


@pytest.mark.parametrize("text", [json.dumps(CARD), str({"card": SECRET}), f"1,{SECRET}"])
def test_a_file_in_the_wrong_format_is_not_quoted(alluvium, table, text):
    said = alluvium.land([text], table, *DROP, code=1)["log"]
    assert "does not hold JSON objects" in said and SECRET not in said


@pytest.mark.parametrize("is_keyed", [True, False], ids=["keyed", "bare"])
@pytest.mark.parametrize("order", [1, -1], ids=["wanted first", "excluded first"])
def test_a_line_that_two_tables_share_is_neither_lost_nor_kept_whole(alluvium, table, order, is_keyed):
    events = [change("c", {"id": 2}, 2), change("c", {"id": 1, "v": SECRET}, 1, table="audit")][::order]
    first, second = (json.dumps(event) if is_keyed else event["value"] for event in events)
    good = change("c", {"id": 3}, 3)
    text = lines([good if is_keyed else good["value"], first[: first.index("source")] + second])
    options = MIRROR if is_keyed else ["--cdc", "debezium", "--key", "id"]
    assert_nowhere(table, feed(alluvium, table, text, *options, "--exclude", "public.audit"))
    [letter] = letters(table)
    assert_withheld(letter)


def test_a_letters_key_does_not_repeat_a_dropped_value_under_another_name(alluvium, table):
    sent = [{"key": {"k": key}, "value": {"id": None, "card": SECRET}} for key in (SECRET, "other")]
    assert_nowhere(table, feed(alluvium, table, lines(sent), "--envelope", "keyed", "--key", "id", *DROP, code=1))
    assert [letter["key"] and json.loads(letter["key"]) for letter in letters(table)] == [None, {"k": "other"}]


def test_a_path_into_an_object_with_bare_names_is_withheld(alluvium, table):
    assert_nowhere(table, feed(alluvium, table, lines([{"id": 1}, {"p": f"{{card: {SECRET}}}"}]), "--drop", "p.card"))


@pytest.mark.parametrize(("pattern", "code"), [("audit", 0), ("aud*", 1)])
def test_a_tables_bare_name_leaves_it_out_or_stops_the_run(alluvium, tmp_path, pattern, code):
    events = [change("c", {"id": 1, "v": SECRET}, 1, table="audit"), change("c", {"id": 2}, 2)]
    report = alluvium.land(events, "lake/{table}", *MIRROR, "--exclude", pattern, code=code)
    assert not (tmp_path / "lake/audit").exists()
    assert "'*.aud*'" in report["log"] if code else ids(tmp_path / "lake/t") == [2]
