"""`--hash`: one hash for a value wherever it comes from, and the value itself in no stored byte."""

import base64
import hmac
import json

import pytest
from support.changes import TOAST, change, document, line, typed
from support.readers import actions, letters, rows
from support.stored import holders

KEY = "0123456789abcdef" * 2
CDC = ["--cdc", "debezium", "--envelope", "keyed"]


def hashed(text):
    return hmac.new(KEY.encode(), str(text).encode(), "sha256").hexdigest()


@pytest.fixture(autouse=True)
def key(alluvium):
    alluvium.env["ALLUVIUM_HASH_KEY"] = KEY


def test_appended_values_are_hashed_at_any_depth_and_once(alluvium, table):
    options = ["--hash", "email,user.phones,n", "--schema", "id long not null, qty long", "--metadata"]
    records = [
        {"id": 1, "email": "secret-1", "user": {"phones": ["secret-2", None], "name": "a"}, "n": 1234567},
        {"id": 2, "email": "secret-3", "qty": {"a": 1}, "user": json.dumps({"phones": "secret-4"})},
        {"email": "secret-5", "n": 7654321},
        '{"id": 4, "email": "secret-6", ',
    ]
    said = alluvium.land(records, table, *options)["log"]
    said += alluvium.run("redrive", table, "--transform", "id: `3`").stderr
    first, _, third = rows(table)
    assert (first["email"], first["n"], first["user"]["phones"]) == (
        hashed("secret-1"),
        hashed(1234567),
        [hashed("secret-2"), None],
    )
    assert (third["email"], third["n"]) == (hashed("secret-5"), hashed(7654321))
    assert "secret" not in said and not holders(table, "secret", '"n":7654321', KEY)


def test_a_hashed_key_finds_its_row_in_changes_letters_the_feed_and_the_history(alluvium, tmp_path):
    lake = tmp_path / "lake"
    options = [
        *CDC,
        "--hash",
        "id,terms",
        "--change-feed",
        "on",
        "--history",
        lake / "h",
        "--schema",
        "n long not null",
    ]
    events = [
        *(change("c", {"id": f"secret-{n}", "terms": "secret" * 500, "n": 0}, n) for n in (1, 2, 3)),
        change("u", {"id": "secret-1", "terms": TOAST, "n": 1}, 4),
        change("d", {"id": "secret-2"}, 5),
        change("u", {"id": "secret-3", "terms": TOAST, "n": None}, 6),
    ]
    assert alluvium.land(events, lake / "t", *options, "--flush-messages", 2)["dead_letters"] == 1
    alluvium.run("redrive", lake / "t", "--transform", "n: `2`")
    assert {(row["id"], row["terms"], row["n"]) for row in rows(lake / "t")} == {
        (hashed(f"secret-{key}"), hashed("secret" * 500), n) for key, n in [(1, 1), (3, 2)]
    }
    assert not holders(lake, "secret")


def test_a_date_and_a_decimal_have_one_hash_from_debezium_a_letter_the_database_and_a_rewrite(
    alluvium, db, table, tmp_path
):
    decimal = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    fields = {
        "id": {"type": "int32"},
        "born": {"type": "int32", "name": "io.debezium.time.Date"},
        "pay": decimal,
        "n": {"type": "int32"},
    }
    row = {"born": 1, "pay": base64.b64encode((1250).to_bytes(2, "big")).decode()}
    events = [typed(change("c", {"id": n, **row, "n": n or None}, n + 1), **fields) for n in (0, 1)]
    hashing = ["--hash", "born,pay"]
    alluvium.land(events, table, *CDC, *hashing, "--schema", "n long not null")
    alluvium.run("redrive", table, "--transform", "n: `2`")
    alluvium.land(events, rewritten := tmp_path / "rewritten", *CDC)
    alluvium.run("rewrite", rewritten, *hashing)
    db(
        "create table t (id int primary key, born date, pay numeric(9, 2))",
        "insert into t values (0, '1970-01-02', 12.5)",
    )
    db.drain(*hashing)
    db("insert into t values (1, '1970-01-02', 12.5)")
    db.drain(*hashing)
    for place in [table, rewritten, db.table("t")]:
        assert [(row["born"], row["pay"]) for row in rows(place)] == [(hashed("1970-01-02"), hashed("12.5"))] * 2, place


def test_documents_and_their_partial_updates_are_hashed_once(alluvium, shop, table):
    options = ["--hash", "_id,user"]
    shop["c"].insert_many(
        [{"_id": "secret-1", "user": {"mail": "secret-2", "age": 4711}}, {"_id": 7, "n": 0}, {"_id": "7"}]
    )
    shop.drain(*options)
    shop["c"].update_one({"_id": "secret-1"}, {"$set": {"user.mail": "secret-3", "n": 1}})
    shop["c"].delete_one({"_id": "7"})
    shop.drain(*options)
    events = [
        document("c", "secret-1", after={"_id": "secret-1", "user": {"mail": "secret-2", "age": 4711}}),
        document("u", "secret-1", updated={"user.mail": "secret-3", "n": 1}),
        document("u", 7, updated={"n": 0}),
    ]
    alluvium.land(events, table, *CDC, *options)
    assert len(letters(table)) == 1
    for place in [shop.lake / "c", table]:
        row = rows(place, key="_id")[0]
        assert (row["_id"], row["user"]) == (
            f'"{hashed("secret-1")}"',
            {"mail": hashed("secret-3"), "age": hashed(4711)},
        )
        assert json.loads(row["_document"])["user"] == row["user"]
    assert shop.rows("c")[1]["_id"] == hashed(7) and len(shop.rows("c")) == 2
    assert not holders(shop.lake, "secret") and not holders(table, "secret")


def test_a_bare_key_deletes_its_hashed_row(alluvium, table):
    events = [line(None, {"id": "secret"}), line(None, {"id": "other"}), {"topic": "t", "key": "secret", "value": None}]
    alluvium.land(events, table, "--envelope", "keyed", "--key", "id", "--hash", "id")
    assert [row["id"] for row in rows(table)] == [hashed("other")]


def test_a_table_refuses_a_run_without_its_fields_or_with_another_key(alluvium, table):
    record, short, other = (
        [{"id": 1, "email": "a", "name": "b"}],
        {"ALLUVIUM_HASH_KEY": "short"},
        {"ALLUVIUM_HASH_KEY": "x" * 32},
    )
    assert "at least 32 bytes" in alluvium.run("ingest", "-", table, "--hash", "email", code=2, env=short).stderr
    assert (
        "neither read nor set"
        in alluvium.run("ingest", "-", table, "--hash", "email", "--where", "email", code=2).stderr
    )
    assert "email" in alluvium.land(record, table, "--hash", "emial", code=1)["log"]
    alluvium.land(record, table, "--hash", "email")
    for options, env, words in [
        ([], None, "--hash email"),
        (["--reconfigure", "--name", "other"], None, "--hash email"),
        (["--hash", "email"], other, "another ALLUVIUM_HASH_KEY"),
        (["--hash", "email,name"], None, "alluvium rewrite"),
    ]:
        assert words in alluvium.land(record, table, *options, env=env, code=1)["log"]
    assert len(rows(table)) == 1


def test_a_rewrite_converts_a_table_its_documents_and_its_history(alluvium, tmp_path):
    lake = tmp_path / "lake"
    options = [*CDC, "--history", lake / "h", "--change-feed", "on"]
    alluvium.land([document("c", 1, after={"_id": 1, "mail": "secret", "age": 4711})], lake / "t", *options)
    for _ in range(2):
        alluvium.run("rewrite", lake / "t", "--hash", "mail,age")
    assert "--hash" in alluvium.land([document("u", 1, updated={"n": 1})], lake / "t", *options, code=1)["log"]
    alluvium.land([document("u", 1, updated={"n": 1})], lake / "t", *options, "--hash", "mail,age")
    for row in rows(lake / "t") + rows(lake / "h"):
        inside = json.loads(row["_document"])
        assert (row["mail"], row["age"]) == (inside["mail"], inside["age"]) == (hashed("secret"), hashed(4711))
    alluvium.run("vacuum", lake / "t", "--retain", "0s", "--force")
    assert all("_delta_log" in path for path in holders(lake, "secret"))


def test_a_files_hashed_fields_add_up(alluvium, tmp_path, table):
    (tmp_path / "in").write_text('{"email": "secret-1", "phone": "secret-2"}\n')
    text = f'[defaults]\nhash = ["email"]\n[pipelines.p]\nsource = "in"\ntable = "{table}"\nhash = ["phone"]\n'
    (tmp_path / "all.toml").write_text(text)
    alluvium.run("run", "all.toml")
    assert rows(table) == [{"email": hashed("secret-1"), "phone": hashed("secret-2")}]


def test_a_renamed_column_is_hashed_once_in_the_table_and_in_its_history(alluvium, tmp_path, table):
    options = ["--key", "id", "--history", tmp_path / "history"]
    alluvium.land([{"id": 1, "a": "secret"}], table, *options)
    for change_of_columns in (["--rename", "a=b"], ["--hash", "b"], ["--rename", "b=c"], ["--hash", "c"]):
        alluvium.run("rewrite", table, *change_of_columns)
    alluvium.land([{"id": 2, "c": "secret"}], table, *options, "--hash", "a,b,c")
    assert [row["c"] for row in rows(table) + rows(tmp_path / "history")] == [hashed("secret")] * 4


def test_postgresqls_renames_and_defaults_never_bare_a_hashed_column(db):
    db("create table t (id text primary key, email text)", "insert into t values ('secret-1', 'secret-2')")
    db.drain("--hash", "id,email")
    db("alter table t rename id to uid; alter table t rename email to mail")
    assert "--hash uid" in db.drain("--hash", "id,email", "--reconfigure", code=1)["log"]
    db.drain("--hash", "id,email,uid,mail")
    assert [(row["uid"], row["mail"]) for row in rows(db.table("t"))] == [(hashed("secret-1"), hashed("secret-2"))]
    db("alter table t add phone text default 'secret-3'")
    db.drain("--hash", "id,email,uid,mail,phone")
    db("alter table t rename mail to address; alter table t rename to u")
    assert "--hash address" in db.drain("--hash", "id,email,uid,mail,phone", code=1)["log"]
    assert not holders(db.lake, "secret")


def test_a_hashed_id_is_in_no_position_and_no_range_of_a_copy(shop):
    shop["users"].insert_many([{"_id": f"secret-{n:03}"} for n in range(300)])
    shop.drain("--hash", "_id", "--flush-messages", "50")
    shop["users"].insert_many([{"_id": f"secret-{n}"} for n in range(300, 330)])
    shop.drain("--hash", "_id", "--flush-messages", "5")
    assert len(shop.rows("users")) == 330 and not holders(shop.lake, "secret", "bounds")
    halves = [(txn["version"] & 0xFFFFFFFF).to_bytes(4) for txn in actions(shop.lake / "_pipelines", "txn")]
    assert not {b"secr", b"ecre", b"cret", b"ret-"} & set(halves)
