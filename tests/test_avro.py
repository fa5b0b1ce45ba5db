"""`--format avro`: container files, and messages framed for a schema registry."""

import io
import json
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pytest
from support import captures
from support.avro import CODECS, PASSWORD, SYNC, Registry, block, container, datum, framed, header, record
from support.kafka import Topic, member
from support.program import numbered
from support.readers import count, ids, letters, rows, types
from support.stream import encoded
from support.watch import PROMPTLY, stop, while_running

AVRO = ["--format", "avro"]
ID = record("Event", id="long")


@pytest.fixture
def topic(cluster):
    return Topic(cluster)


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture
def drain(alluvium, registry):
    def drain(*args):
        report = alluvium.ingest(*args, "--drain", *member(), "--schema-registry", registry.url)
        assert PASSWORD not in report["log"]
        return report

    return drain


@pytest.fixture
def file(tmp_path):
    return tmp_path / "events.avro"


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


@pytest.mark.parametrize("codec", CODECS)
def test_every_record_of_every_block_lands_once(alluvium, file, table, codec):
    file.write_bytes(container(ID, numbered(0, 500), numbered(500, 501), numbered(501, 900), codec=codec))
    assert alluvium.ingest(file, table, *AVRO)["rows"] == 900
    assert alluvium.ingest(file, table, *AVRO)["commits"] == 0
    assert ids(table) == list(range(900))


def test_a_growing_file_goes_on_where_it_stopped(alluvium, file, table):
    start, last = container(ID, numbered(0, 10)), block(ID, numbered(20, 30))
    grown = start + block(ID, numbered(10, 20))
    for data, landed in [(start, 10), (grown + last[:7], 20), (grown + last, 30)]:
        file.write_bytes(data)
        alluvium.ingest(file, table, *AVRO)
        assert ids(table) == list(range(landed))
    assert letters(table) == []


def test_a_pipe_lands_each_block_as_it_comes(alluvium, table):
    worker = alluvium.start("ingest", "-", table, *AVRO, *PROMPTLY)
    worker.stdin.write(header(ID, "deflate"))
    for start in (0, 10):
        worker.stdin.write(block(ID, numbered(start, start + 10), "deflate"))
        worker.stdin.flush()
        while_running([worker], lambda start=start: count(table) > start)
    log = worker.communicate(timeout=120)[1]
    assert (worker.returncode, ids(table)) == (0, list(range(20))), log


def test_avros_types_become_delta_types(alluvium, file, table):
    time, token = datetime(2026, 1, 1, 1, 2, 3, 4000, UTC), uuid.UUID(int=7)
    cases = {
        "id": ("int", 1, "integer"),
        "big": ("long", 2**62, "long"),
        "single": ("float", 1.5, "float"),
        "double": ("double", 0.1, "double"),
        "flag": ("boolean", True, "boolean"),
        "text": ("string", "2026-01-01T00:00:00Z", "string"),
        "blob": ("bytes", b"\0\xff", "binary"),
        "digest": ({"type": "fixed", "name": "Digest", "size": 2}, b"\xfe\x01", "binary"),
        "colour": ({"type": "enum", "name": "Colour", "symbols": ["RED", "BLUE"]}, "BLUE", "string"),
        "absent": (["null", "long"], None, "long"),
        "present": (["string", "null"], "here", "string"),
        "token": (logical("string", "uuid"), str(token), "string"),
        "price": (logical("bytes", "decimal", precision=12, scale=2), Decimal("-12.34"), "decimal(12,2)"),
        "day": (logical("int", "date"), date(1969, 12, 31), "date"),
        "millis": (logical("long", "timestamp-millis"), time, "timestamp"),
        "micros": (logical("long", "timestamp-micros"), time, "timestamp"),
        "list": ({"type": "array", "items": "int"}, [1, 2], ["integer"]),
        "counts": ({"type": "map", "values": "long"}, {"a": 1}, "map"),
        "inner": (record("Inner", n="long"), {"n": 1}, {"n": "long"}),
    }
    kinds, values, expected = ({name: case[index] for name, case in cases.items()} for index in range(3))
    out = io.BytesIO()
    fastavro.writer(out, record("Event", **kinds), [values])
    file.write_bytes(out.getvalue())
    alluvium.ingest(file, table, *AVRO)
    assert (types(table), rows(table)) == (expected, [values])


def test_a_union_of_several_types_is_a_string(alluvium, file, table):
    schema = record("Event", id="long", v=["null", "long", "string"])
    file.write_bytes(container(schema, [{"id": id, "v": v} for id, v in enumerate([None, 7, "seven"])]))
    alluvium.ingest(file, table, *AVRO)
    assert [row["v"] for row in rows(table)] == [None, "7", "seven"]


def test_a_damaged_block_costs_only_itself(alluvium, file, table):
    damaged = bytearray(block(ID, numbered(10, 20), "snappy"))
    damaged[8] ^= 0xFF
    file.write_bytes(container(ID, numbered(0, 10), codec="snappy") + damaged + block(ID, numbered(20, 30), "snappy"))
    assert alluvium.ingest(file, table, *AVRO)["dead_letters"] == 1
    assert ids(table) == [*range(10), *range(20, 30)]


def test_a_file_that_is_not_avro_is_named(alluvium, file, table):
    file.write_bytes(b'{"id": 1}\n')
    assert "avro" in alluvium.ingest(file, table, *AVRO, code=1)["log"].replace(file.name, "").lower()
    assert count(table) == 0


def test_a_message_may_be_a_container(alluvium, topic, table):
    topic.put([container(ID, numbered(0, 3), numbered(3, 5)), "broken", container(ID, numbered(5, 9), codec="deflate")])
    alluvium.ingest(topic, table, "--drain", *member(), *AVRO)
    assert (ids(table), [letter["bytes"] for letter in letters(table)]) == (list(range(9)), [b"broken"])


def test_schemas_evolve_and_each_is_fetched_once(drain, registry, topic, table):
    old, new = record("Event", id="long", gone="string"), record("Event", id="int", added=["null", "double"])
    for start in (0, 20):
        topic.put(registry.encode(old, numbered(start, start + 10, gone="a")))
        topic.put(registry.encode(new, numbered(start + 10, start + 20, added=0.5)))
    drain(topic, table, *AVRO, "--flush-messages", 7)
    shapes = [{"gone": "a", "added": None}, {"gone": None, "added": 0.5}]
    assert rows(table) == [{"id": id, **shapes[id // 10 % 2]} for id in range(40)]
    assert (registry.asked["1"], registry.asked["2"]) == (1, 1)


def test_a_bad_frame_is_a_dead_letter_and_a_redrive_lands_a_late_schema(alluvium, drain, registry, topic, table):
    good = registry.encode(record("Event", id="long", text="string"), numbered(0, 3, text="whole"))
    bad = [framed(2, b"\x06"), good[0][:-2], b"\0\0", b"broken"]
    topic.put([good[0], *bad[:2], good[1], *bad[2:], good[2]])
    drain(topic, table, *AVRO)
    assert (ids(table), [letter["bytes"] for letter in letters(table)]) == ([0, 1, 2], bad)
    assert PASSWORD not in repr(letters(table))
    assert registry.register(ID) == 2
    alluvium.run("redrive", table, *AVRO, "--schema-registry", registry.url)
    assert (ids(table), len(letters(table))) == ([0, 1, 2, 3], 3)


def test_a_record_that_does_not_fit_is_redriven_and_a_dropped_field_is_not_kept(
    alluvium, drain, registry, topic, table
):
    topic.put(registry.encode(ID, numbered(0, 1)))
    drain(topic, table, *AVRO)
    wider = record("Event", id="long", blob="bytes", card="string")
    topic.put(
        registry.encode(wider, numbered(1, 2, blob=b"\0\xff", card="41112222")) + registry.encode(ID, [{"id": 2}])
    )
    drain(topic, table, *AVRO, "--schema-changes", "reject", "--drop", "card")
    assert len(letters(table)) == 1 and "41112222" not in repr(letters(table))
    alluvium.run("redrive", table, *AVRO, "--schema-registry", registry.url, "--schema-changes", "add")
    assert rows(table) == [{"id": id, "blob": blob} for id, blob in enumerate([None, b"\0\xff", None])]


def test_an_outage_pauses_it_and_makes_no_dead_letters(alluvium, registry, topic, table):
    topic.put(registry.encode(ID, numbered(0, 5)))
    worker = alluvium.start("ingest", topic, table, *member(), *AVRO, "--schema-registry", registry.url, *PROMPTLY)
    while_running([worker], lambda: count(table) == 5)
    registry.outage = 503
    topic.put(registry.encode(record("Event", id="long", v="int"), numbered(5, 10, v=1)))
    while_running([worker], lambda: registry.asked["2"] >= 3)
    assert count(table) == 5
    registry.outage = None
    while_running([worker], lambda: count(table) >= 10)
    log = stop(worker)
    assert (ids(table), letters(table)) == (list(range(10)), [])
    assert "503" in log and PASSWORD not in log


def test_a_wrong_password_is_said_and_makes_no_dead_letters(alluvium, registry, topic, table):
    topic.put(registry.encode(ID, numbered(0, 5)))
    url = registry.url.replace(PASSWORD, f"{PASSWORD}-not")
    worker = alluvium.start("ingest", topic, table, *member(), *AVRO, "--schema-registry", url, *PROMPTLY)
    said = ""
    while "401" not in said:
        said += (line := worker.stderr.readline().decode())
        assert line, said
    alluvium.stop_all()
    assert PASSWORD not in said and (count(table), letters(table)) == (0, [])


def test_debeziums_avro_gives_the_databases_dump(drain, cluster, registry, tmp_path):
    events = captures.events("postgres-schemas")
    for name in {event["topic"] for event in events}:
        own = [event for event in events if event["topic"] == name]
        Topic(cluster, name).put(*([registry.convert(event[part]) for event in own] for part in ("value", "key")))
    drain(cluster.source("^pg[.].*"), "lake/{table}", *AVRO, "--cdc", "debezium")
    captures.check("postgres-schemas", tmp_path / "lake")


def test_debeziums_avro_names_an_unsigned_bigint(drain, registry, topic, table):
    unsigned = {"type": "long", "connect.parameters": {"__debezium.source.column.type": "BIGINT UNSIGNED"}}
    event = record("Envelope", after=record("Value", id="long", n=unsigned), op="string")
    topic.put(registry.encode(event, [{"after": {"id": 1, "n": -1}, "op": "c"}]))
    drain(topic, table, *AVRO, "--cdc", "debezium", "--key", "id")
    assert [row["n"] for row in rows(table)] == [Decimal(2**64 - 1)]


def test_framed_json_is_read_beside_plain_json(drain, registry, topic, table):
    id = registry.register({"type": "object"}, schemaType="JSON")
    topic.put([framed(id, encoded({"id": 0})), {"id": 1}, framed(id, json.dumps({"id": 2}, indent=2).encode())])
    assert drain(topic, table)["dead_letters"] == 0
    assert ids(table) == [0, 1, 2]


@pytest.mark.parametrize(
    ("schema", "claimed", "data"),
    [
        (ID, 0, b"\0"),
        (ID, 1, bytes(70 << 20)),
        (record("Event", items={"type": "array", "items": "null"}), 1, datum("long", 2**31 - 1) + b"\0"),
    ],
    ids=["a count of none", "a bomb", "endless nulls"],
)
def test_a_block_that_would_never_end_is_one_dead_letter(alluvium, file, table, schema, claimed, data):
    bad = datum("long", claimed) + datum("bytes", CODECS["zstandard"](data)) + SYNC
    file.write_bytes(header(schema, "zstandard") + bad + block(schema, [{"id": 1, "items": []}], "zstandard"))
    report = alluvium.ingest(file, table, *AVRO)
    assert (report["rows"], report["dead_letters"]) == (1, 1)


def test_types_with_one_name_in_two_namespaces_stay_apart(alluvium, file, table):
    a, b = record("a.Item", n="long"), record("Item", text="string") | {"namespace": "b"}
    schema = record("a.Event", id="long", first=a, second=b, third="Item", fourth="b.Item")
    value = {"id": 1, "first": {"n": 1}, "second": {"text": "x"}, "third": {"n": 2}, "fourth": {"text": "y"}}
    file.write_bytes(container(schema, [value]))
    alluvium.ingest(file, table, *AVRO)
    assert rows(table) == [value]


def test_a_schema_may_refer_to_other_subjects(drain, registry, topic, table):
    def referring(schema, **subjects):
        names = [{"name": f"shop.{name}", "subject": subject, "version": 1} for name, subject in subjects.items()]
        return registry.register(schema, references=names)

    money = record("shop.Money", cents="int")
    registry.subjects["shop/money"] = referring(money)
    registry.subjects["item"] = referring(record("shop.Item", price="Money"), Money="shop/money")
    order = record("Order", id="long", item="shop.Item", total="shop.Money")
    whole = record("Order", id="long", item=record("shop.Item", price=money), total="shop.Money")
    value = {"id": 1, "item": {"price": {"cents": 5}}, "total": {"cents": 7}}
    topic.put([framed(referring(order, Item=subject), datum(whole, value)) for subject in ("item", "gone")])
    drain(topic, table, *AVRO)
    assert rows(table) == [value] and '"gone", which the registry lacks' in letters(table)[0]["error"]
