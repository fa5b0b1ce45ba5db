"""Each of PostgreSQL's types, from the copy, from the stream and through real Debezium."""

import json
from datetime import UTC, date, datetime

import pytest
from support import debezium
from support.readers import query, types

SETUP = """
    create extension hstore; create extension citext; create extension ltree;
    create type mood as enum ('sad', 'a, "b"'); create type pair as (a int, b text);
    create domain price as numeric(8, 2); create domain word as varchar(9);
"""
VALUES = {
    "bool": ["t", "f"],
    "int2": ["-32768", "7"],
    "int4": ["2147483647", "0"],
    "int8": ["-9223372036854775808", "1"],
    "oid": ["4294967295", "0"],
    "float4": ["0.1", "-3.4e38"],
    "float8": ["0.1", "5e-324"],
    "numeric(12,2)": ["-0.05", "1234567890.10"],
    "numeric(38,0)": ["9" * 38, "10000"],
    "numeric(38,37)": ["-9." + "9" * 37, "0"],
    "numeric(9,5)": ["0.00001", "1000"],
    "numeric(50,2)": ["1" * 45 + ".50", "0.10"],
    "numeric": ["1.501", "-12345678901234567890123456789012345678901234"],
    "money": ["-1234.56", "0.07"],
    "char(4)": ["ab", "é"],
    "varchar(9)": ["", "a\tb\\N"],
    "text": ['said "no"\n', "\\N"],
    "bytea": ["\\x00ff5c", ""],
    "bit(1)": ["1", "0"],
    "bit(12)": ["101000000001", "000000000011"],
    "varbit(20)": ["101", "1" * 20],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "00000000-0000-0000-0000-000000000000"],
    "json": ['{"a": [1, 2]}', "null"],
    "jsonb": ['{"b":1, "a":"é"}', '"x"'],
    "xml": ["<a>b</a>", "<b/>"],
    "date": ["1969-12-31", "2026-02-28"],
    "time": ["13:05:00.25", "00:00:00"],
    "timetz": ["01:05:00.25+05:30", "23:00:00-02"],
    "timestamp": ["1900-01-01 00:00:00.000001", "2026-01-01 12:00:00"],
    "timestamp(3)": ["2026-01-01 00:00:00.123", "infinity"],
    "timestamptz": ["2026-06-01 00:00:00.5+02", "-infinity"],
    "interval": ["1 year 2 months 3 days 04:05:06.78", "-1 day -00:00:01"],
    "inet": ["10.0.0.1", "::1/64"],
    "cidr": ["10.0.0.0/8", "10.0.0.1/32"],
    "macaddr": ["08:00:2b:01:02:03", "00:00:00:00:00:00"],
    "point": ["(1.5,-2)", "(0,0)"],
    "int4range": ["[1,5)", "empty"],
    "daterange": ["[2026-01-01,)", "empty"],
    "tsrange": ["[2026-01-01,2026-01-02)", "empty"],
    "hstore": ['a=>"1"', "b=>NULL"],
    "citext": ["Ab", "c"],
    "ltree": ["a.b", "c"],
    "mood": ['a, "b"', "sad"],
    "price": ["1.5", "-2"],
    "word": ["a", "b"],
    "int4[]": ["{1,NULL,3}", "{}"],
    "text[]": ['{"a,b","NULL",NULL,"\\\\ \\"",""}', "[0:1]={x,y}"],
    "numeric(6,2)[]": ["{1.5,-2}", "{}"],
    "float8[]": ["{0.1,1e300}", "{}"],
    "bool[]": ["{t,f}", "{}"],
    "date[]": ["{2026-01-01}", "{}"],
    "timestamptz[]": ['{"2026-01-01 00:00:00+00"}', "{}"],
    "uuid[]": ["{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}", "{}"],
    "bytea[]": ['{"\\\\x00ff"}', "{}"],
    "jsonb[]": ['{"{\\"a\\": 1}"}', "{}"],
    "mood[]": ["{sad}", "{}"],
}
VECTORS = {"vector(3)": ["[1,0.5,-2]", "[0,0,0]"], "halfvec(2)": ["[1,0.5]", "[0,0]"]}


def create(db, values):
    db(f"create table t (id int primary key, {', '.join(f'c{n} {kind}' for n, kind in enumerate(values))})")


def insert(db, values, first):
    table = [*zip(*values.values(), strict=True), [None] * len(values)]
    with db.connect() as connection:
        for number, row in enumerate(table, first):
            connection.execute(f"insert into t values (%s{', %s' * len(values)})", [number, *row])


def by_type(table, values):
    """Each type's column type, and its values in order of key."""
    found, kinds = query(table, "select * from t order by id"), types(table)
    read = lambda name: found[name].to_pylist(maps_as_pydicts="strict")  # noqa: E731
    return {kind: (kinds[f"c{n}"], read(f"c{n}")) for n, kind in enumerate(values)}


def copied_and_streamed(db, values, *options):
    create(db, values)
    insert(db, values, 0)
    db.drain(*options)
    insert(db, values, 10)
    db.drain(*options)
    found = by_type(db.table("t"), values)
    for kind, (_, column) in found.items():
        assert repr(column[: len(column) // 2]) == repr(column[len(column) // 2 :]), kind
    return {kind: (column_type, column[: len(column) // 2 - 1]) for kind, (column_type, column) in found.items()}


def test_each_type_lands_as_it_does_through_debezium(db, alluvium, tmp_path):
    has_vectors = db("select from pg_available_extensions where name = 'vector'")
    values = VALUES | (VECTORS if has_vectors else {})
    db(SETUP + ("create extension vector" if has_vectors else ""))
    # The database's own styles must not matter.
    for setting in [
        "datestyle = 'German'",
        "timezone = 'Asia/Kolkata'",
        "extra_float_digits = -5",
        "bytea_output = escape",
    ]:
        db(f"alter database {db.name} set {setting}")
    direct = copied_and_streamed(db, values)
    db(f"alter database {db.name} reset all", "create table done (id int primary key)", "insert into done values (1)")
    with debezium.capture(tmp_path, debezium.of_postgres(db.server.port, db.name)) as capture:
        capture.wait_for('\\"last\\"')
        insert(db, values, 20)
        db("insert into done values (987654321)")
        capture.wait_for("987654321")
    alluvium.ingest(capture.events, "theirs/{table}", "--cdc", "debezium", "--envelope", "keyed")
    theirs = {
        kind: (column_type, column[-3:-1])
        for kind, (column_type, column) in by_type(tmp_path / "theirs/t", values).items()
    }
    assert {kind: (direct[kind], theirs[kind]) for kind in values if direct[kind] != theirs[kind]} == {}


@pytest.mark.parametrize("options", [[], ["--where", "id >= `0`"]])
def test_what_debezium_leaves_out_is_its_text(db, options):
    db(SETUP)
    values = {
        "pair": ["(1,)", "(,)"],
        "tsvector": ["a:1 b", ""],
        "circle": ["<(0,0),1>", "<(1,1),2>"],
        "box[]": ["{(1,1),(0,0);(2,2),(1,1)}", "{}"],
        "int4multirange": ["{[1,3)}", "{}"],
        "name": ["n", ""],
        '"char"': ["x", "y"],
        "pg_lsn": ["16/B374D848", "0/0"],
        "numeric": ["NaN", "-Infinity"],
        "float8": ["NaN", "-Infinity"],
        "date": ["infinity", "-infinity"],
        "timestamp": ["infinity", "0001-01-01"],
    }
    found = copied_and_streamed(db, values, *options)
    assert found.pop("box[]") == (["string"], [["(1,1),(0,0)", "(2,2),(1,1)"], []])
    assert found.pop("tsvector") == ("string", ["'a':1 'b'", ""])
    assert repr(found.pop("float8")) == "('double', [nan, -inf])"
    assert found.pop("date") == ("date", [date.max, date.min])
    assert found.pop("timestamp") == ("timestamp", [datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)])
    assert found == {kind: ("string", values[kind]) for kind in found}


def test_a_sparse_vector_is_a_struct(db):
    if not db("select from pg_available_extensions where name = 'vector'"):
        pytest.skip("this server has no pgvector")
    db("create extension vector")
    kind, column = copied_and_streamed(db, {"sparsevec(5)": ["{1:0.5,3:2}/5"]})["sparsevec(5)"]
    assert (kind, column) == (
        {"dimensions": "integer", "vector": "map"},
        [{"dimensions": 5, "vector": {"1": 0.5, "3": 2}}],
    )


def test_a_value_that_its_column_cannot_hold_is_rescued(db):
    values = {
        "numeric(5,2)": ["NaN"],
        "date": ["0044-03-15 BC"],
        "timestamptz": ["20000-01-01Z"],
        "int4[]": ["{{1},{2}}"],
    }
    copied_and_streamed(db, values)
    rescued = query(db.table("t"), "select _rescued_data from t where id % 10 = 0")["_rescued_data"].to_pylist()
    expected = {"c0": "NaN", "c1": "-735160 days since 1970", "c2": "568971820800000000 us since 1970"}
    assert list(map(json.loads, rescued)) == [expected | {"c3[0]": [1], "c3[1]": [2]}] * 2
