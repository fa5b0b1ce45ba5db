"""Mirroring a real replica set directly: documents, updates, collections and options."""

import json
import random
import re
from datetime import UTC, datetime

import bson
import pytest
from bson import Binary, Code, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp, json_util
from bson.raw_bson import RawBSONDocument
from support import mongo
from support.function import LANDED, SCHEDULED
from support.readers import exists, letters, rows, types

RANKS = {"_position", "_overlap", "_snapshot", "_arrival"}
EVERY_TYPE = {
    "int": 1,
    "long": Int64(2**53 + 1),
    "double": 2.0,
    "tiny": 1e-300,
    "endless": float("inf"),
    "decimal": Decimal128("1.50"),
    "date": datetime(1960, 1, 2, 3, 4, 5, 678000),
    "oid": ObjectId("65a000000000000000000001"),
    "binary": b"\x00\xff",
    "text": 'é "\\\n{"$numberInt":"1"}',
    "yes": True,
    "none": None,
    "nested": {"a": [1, None, 3], "b": {"bytes": Binary(b"x", 128), "at": datetime(2026, 1, 1)}},
    "items": [{"sku": "A"}, {"sku": "B", "n": 2}],
    "stamp": Timestamp(1, 2),
    "regex": Regex("^a", "i"),
    "code": Code("f()"),
    "ends": [MinKey(), MaxKey()],
}


def without_ranks(found):
    return repr([sorted((name, value) for name, value in row.items() if name not in RANKS) for row in found])


def test_copies_inserts_updates_and_debeziums_events_give_one_row(shop, alluvium, table):
    document = {"_id": 1, **EVERY_TYPE}
    shop["copied"].insert_one(document)
    shop["updated"].insert_one({**document, "int": 0})
    shop.database.create_collection("inserted")
    shop.drain()
    shop["inserted"].insert_one(document)
    shop["updated"].update_one({}, {"$inc": {"int": 1}})
    shop.drain()
    source = {"connector": "mongodb", "db": "shop", "collection": "c"}
    alluvium.land([{"op": "c", "after": mongo.exact(document), "source": source}], table, "--cdc", "debezium")
    shop.assert_mirrored("copied", "inserted", "updated")
    expected = rows(table, key="_id")
    for name in ["copied", "inserted", "updated"]:
        assert without_ranks(shop.rows(name)) == without_ranks(expected), name
        assert {n: t for n, t in types(shop.lake / name).items() if n not in RANKS}.items() <= types(table).items()
    assert (expected[0]["long"], expected[0]["binary"]) == (2**53 + 1, b"\x00\xff")
    assert expected[0]["date"] == EVERY_TYPE["date"].replace(tzinfo=UTC)


def test_a_copy_learns_of_fields_and_misfits_that_come_late(shop):
    late = [{"_id": 5000, "n": "many", "bytes": b"x"}, {"_id": 5001, "n": 1, "new": {"a": 1.5}}]
    shop["c"].insert_many([{"_id": n, "n": n} for n in range(3000)] + late)
    shop.drain()
    shop.assert_mirrored("c")
    assert types(shop.lake / "c")["bytes"] == "binary"
    assert {row["_id"]: row["new"] for row in shop.rows("c")}["5001"] == {"a": 1.5}


@pytest.mark.parametrize("options", [[], ["--drop", "nothing", "--reconfigure"], ["--transform", "more: visits"]])
def test_random_updates_are_completed_with_no_query(shop, options):
    rng = random.Random(1)
    for name in mongo.COLLECTIONS:
        shop[name].insert_many([{"_id": key, **mongo.user(rng)} for key in mongo.ids(4)])
    shop.drain(*options)
    for _ in range(3):
        shop.transact(rng, 30)
        shop.database.command("profile", 2)
        shop.drain(*options, "--flush-messages", 20)
        shop.database.command("profile", 0)
        assert not list(shop["system.profile"].find({"command.find": {"$exists": True}}))
        shop.assert_mirrored(*mongo.COLLECTIONS)


def test_whole_numbers_are_one_id_whatever_their_type(shop):
    shop["c"].insert_many([{"_id": n} for n in range(4)] + [{"_id": 1.5}, {"_id": {"a": 1}}])
    shop.drain()
    for key in [0.0, Int64(1), Decimal128("2.0"), {"a": 1.0}]:
        shop["c"].replace_one({"_id": key}, {"_id": key, "n": 1})
    shop["c"].delete_one({"_id": 0})
    shop["c"].update_one({"_id": 2}, {"$inc": {"n": 1}})
    shop.drain()
    shop.assert_mirrored("c")
    assert [row["_id"] for row in shop.rows("c")] == ["1", "1.5", "2", "3", '{"a":1}']


def test_a_name_with_dots_is_told_from_a_path(shop):
    def named(name, value):
        return {"$replaceWith": {"$setField": {"field": {"$literal": name}, "input": "$$ROOT", "value": value}}}

    large = {"pad": "x" * 500}
    both = {"a": {"b": 1}, "a.b": 2, **large}
    shop["c"].insert_many([{"_id": 1, **both}, {"_id": 2, **both}, {"_id": 3, **both}, {"_id": 4, "x.y": 1, **large}])
    shop.drain()
    shop["c"].update_one({"_id": 1}, {"$set": {"a.b": 10}})
    shop["c"].update_one({"_id": 2}, [named("a.b", 20)])
    shop["c"].update_one({"_id": 3}, [named("a.b", 30), {"$set": {"a.b": 31}}])
    shop["c"].update_one({"_id": 4}, [named("x.y", "$$REMOVE"), named("p.q", {"r": 1})])
    shop.drain()
    shop.assert_mirrored("c")


def test_an_insert_whose_event_is_above_16_mib_is_read_from_the_collection(shop):
    shop["c"].insert_one({"_id": 1})
    shop.drain()
    shop["c"].insert_many([{"_id": 2}, {"_id": "k" * 8000, "pad": "p" * (2**24 - 9000)}])
    shop["c"].insert_one({"_id": 3})
    shop.drain("--memory", "1GiB")
    shop.assert_mirrored("c")


def test_an_update_whose_event_is_above_16_mib_is_read_from_the_collection(shop):
    long, options = "n" * 900, ["--schema", f"{'n' * 900} string"]
    shop["c"].insert_many([{"_id": 1, long: {f"f{n}": 0 for n in range(20_000)}, "pad": "p" * 10**6}, {"_id": 2}])
    shop.drain(*options)
    shop["c"].update_one({"_id": 2}, {"$set": {"n": 1}})
    changed = {"$map": {"input": {"$objectToArray": f"${long}"}, "in": {"k": "$$this.k", "v": 1}}}
    shop["c"].update_one({"_id": 1}, [{"$set": {long: {"$arrayToObject": changed}}}])
    shop["c"].update_one({"_id": 2}, {"$inc": {"n": 1}})
    shop.drain(*options)
    shop.assert_mirrored("c")
    shop["c"].update_one({"_id": 2}, {"$inc": {"n": 1}})
    shop.drain(*options)
    shop.assert_mirrored("c")


def test_drops_renames_and_new_collections_are_followed(shop):
    for name in "abc":
        shop[name].insert_many([{"_id": f"{name}{n}", "n": n} for n in range(5)])
    worker = shop.follow()
    shop.wait_until_mirrored(worker, *"abc")
    shop["a"].drop()
    shop["b"].rename("c", dropTarget=True)
    shop["new"].insert_one({"_id": 1})
    shop.wait_until_mirrored(worker, "a", "b", "c", "new")
    shop["a"].insert_one({"_id": "again"})
    shop["c"].aggregate([{"$match": {"n": {"$gt": 2}}}, {"$out": "new"}])
    shop["c"].rename("d")
    shop["d"].update_many({}, {"$inc": {"n": 1}})
    shop.wait_until_mirrored(worker, "a", "b", "c", "d", "new")
    shop.database.client.drop_database(shop.name)
    shop["d"].insert_one({"_id": "after"})
    shop.wait_until_mirrored(worker, "a", "b", "c", "d", "new")
    assert {path.name for path in shop.lake.iterdir()} == {"_pipelines", "a", "b", "c", "d", "new"}


def test_a_database_that_was_dropped_between_runs_is_followed(shop):
    shop["a"].insert_one({"_id": 1})
    shop.drain()
    for key in [2, 3]:
        shop.database.client.drop_database(shop.name)
        shop.drain()
        shop.assert_mirrored("a")
        shop["a"].insert_one({"_id": key})
        shop.database.client.drop_database(shop.name)
        shop["a"].insert_one({"_id": -key})
        shop.drain()
        shop.assert_mirrored("a")


def test_the_choice_of_collections_can_change(shop):
    shop["a"].insert_one({"_id": 1})
    shop["b"].insert_one({"_id": 1})
    shop.database.create_collection("view", viewOn="a")
    assert "view is left out: it is a view" in shop.drain()["log"]
    shop["b"].insert_one({"_id": 2})
    shop.drain()
    shop["b"].delete_one({"_id": 1})
    shop["a"].insert_one({"_id": 2})
    shop.drain("--exclude", "b", "--reconfigure")
    assert len(shop.rows("b")) == 2
    shop["tmp"].insert_one({"_id": 1})
    shop.drain("--include", "a,b", "--reconfigure")
    shop.assert_mirrored("a", "b")
    assert not exists(shop.lake / "tmp")


def test_a_resync_copies_only_what_it_names(shop):
    shop["a"].insert_many([{"_id": n} for n in range(3)])
    shop["b"].insert_one({"_id": 1})
    shop.drain()
    assert shop.drain("--resync", "a")["rows"] == 3
    shop.assert_mirrored("a", "b")
    assert "matches no mirrored collection" in shop.drain("--resync", "c", code=1)["log"]


def test_every_database_is_mirrored_when_the_url_names_none(shop, alluvium):
    shop["a"].insert_one({"_id": 1})
    words = [f"mongodb://{shop.hosts}", f"{shop.lake}/{{db}}/{{table}}", "--drain", "--include", f"{shop.name}.*"]
    alluvium.ingest(*words)
    shop["a"].update_one({}, {"$set": {"n": 1}})
    shop["b"].insert_one({"_id": 2})
    alluvium.ingest(*words)
    shop.lake /= shop.name
    shop.assert_mirrored("a", "b")


def test_an_update_whose_document_is_gone_or_was_left_out_is_no_error(shop):
    shop["c"].insert_many([{"_id": n, "n": 0} for n in range(3)])
    options = ["--where", "n > `0`"]
    shop["c"].insert_one({"_id": 9, "n": 1})
    shop.drain(*options)
    shop["c"].update_many({}, {"$inc": {"n": 1}})
    shop["c"].delete_one({"_id": 1})
    shop.drain(*options)
    shop.assert_mirrored("c")


def test_a_dropped_field_is_stored_nowhere(shop):
    shop["c"].insert_one(
        {"_id": 1, "card": "secret-1", "user": {"mail": "secret-2", "name": "a"}, "at": datetime(2026, 1, 1)}
    )
    options = ["--drop", "card,user.mail", "--partition-by", "day=date(at)"]
    shop.drain(*options)
    shop["c"].update_one({}, {"$set": {"card": "secret-3", "user.mail": "secret-4", "n": 1}})
    shop["c"].insert_one({"_id": 2, "card": "secret-5", "at": "soon"})
    shop.drain(*options)
    assert json.loads(shop.rows("c")[0]["_document"])["user"] == {"name": "a"}
    assert letters(shop.lake) and "secret" not in repr([shop.rows("c"), letters(shop.lake)])


def test_a_dead_letter_is_redriven_and_never_over_a_newer_document(shop, alluvium):
    shop["c"].insert_many([{"_id": n, "day": datetime(2026, 1, 1)} for n in range(3)])
    options = ["--partition-by", "d=date(day)"]
    shop.drain(*options)
    shop["c"].update_many({"_id": {"$gt": 0}}, {"$set": {"day": "soon"}})
    shop["c"].update_one({"_id": 0}, {"$set": {"more": 1}})
    assert shop.drain(*options)["dead_letters"] == 2
    shop["c"].update_one({"_id": 1}, {"$set": {"n": 1}})
    shop["c"].update_one({"_id": 1}, {"$set": {"day": datetime(2026, 2, 1)}})
    shop.drain(*options)
    alluvium.run("redrive", shop.path, "--transform", "day: '2026-03-01'")
    assert [(row["d"].month, row["n"]) for row in shop.rows("c")] == [(1, None), (2, 1), (3, None)]


def test_text_that_is_not_utf8_is_a_dead_letter(shop):
    damaged = bson.encode({"_id": 1, "name": "caf?"}).replace(b"?", b"\xe9")
    shop["c"].insert_many([RawBSONDocument(damaged), {"_id": 2}])
    assert shop.drain()["dead_letters"] == 1
    assert "not UTF-8" in letters(shop.lake)[0]["error"] and [row["_id"] for row in shop.rows("c")] == ["2"]


def test_a_mirror_that_debezium_filled_is_continued(shop, alluvium):
    source = {"connector": "mongodb", "db": shop.name, "collection": "c"}
    events = [{"op": "c", "after": json_util.dumps({"_id": n}), "source": source} for n in range(2)]
    alluvium.land(events, shop.path, "--cdc", "debezium")
    shop["c"].insert_many([{"_id": 1, "n": 1}, {"_id": 2}])
    shop.drain()
    shop.assert_mirrored("c")


def test_a_check_a_dry_run_and_the_status_describe_the_mirror(shop, alluvium):
    shop["c"].insert_one({"_id": 1, "name": "Ada"})
    checked = alluvium.run("ingest", shop.url, shop.path, "--check")
    assert re.search("collections to mirror: 1, left out: 0; the oplog's window is about", str(checked))
    assert "Ada" in str(alluvium.run("ingest", shop.url, shop.path, "--dry-run"))
    assert not exists(shop.lake / "c")
    shop.drain()
    pipeline = alluvium.status(shop.lake / "c")["pipelines"]["default"]
    assert pipeline["database"]["oplog_left_seconds"] > 0 and pipeline["database"]["tables_to_copy"] == 0


def test_a_file_runs_it_with_options_for_one_collection(shop, alluvium):
    shop["a"].insert_one({"_id": 1, "card": "x"})
    shop["b"].insert_one({"_id": 1, "card": "x"})
    (file := alluvium.folder / "p.toml").write_text(
        f'[pipelines.shop]\nsource = "{shop.url}"\ntable = "{shop.path}"\ndrain = true\n'
        '[pipelines.shop.tables."a"]\ndrop = ["card"]\n'
    )
    alluvium.run("run", file)
    shop.assert_mirrored("b")
    assert "card" not in repr(shop.rows("a"))


def test_the_function_spreads_a_copy_over_invocations_and_then_drains(shop, function):
    shop["c"].insert_many([{"_id": n, "pad": "x" * 80} for n in range(2000)])
    variables = {"ALLUVIUM_FLUSH_MESSAGES": 20, "AWS_LAMBDA_FUNCTION_TIMEOUT": 9}
    instance = function(DELTA_TABLE_URI=shop.path, ALLUVIUM_SOURCE=shop.url, **variables)
    assert instance.drain((shop.lake / "c").exists) > 1
    shop["c"].update_one({"_id": 7}, {"$set": {"n": 1}})
    assert instance.invoke(SCHEDULED) == LANDED
    shop.assert_mirrored("c")


def test_stored_documents_are_fetched_from_s3_once(shop, s3, remote, alluvium):
    rng = random.Random(1)
    shop["c"].insert_many([{"_id": n, "n": 0, "pad": rng.randbytes(200).hex()} for n in range(5000)])
    alluvium.ingest(shop.url, remote, "--drain")
    for key in range(40):
        shop["c"].update_one({"_id": key}, {"$inc": {"n": 1}})
    s3.take()
    assert alluvium.ingest(shop.url, remote, "--drain", "--flush-messages", 2)["commits"] >= 20
    assert len([it for it in s3.take() if it.kind == "get" and it.path.endswith(".parquet")]) < 10
