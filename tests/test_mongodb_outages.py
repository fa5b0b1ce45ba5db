"""A MongoDB mirror through kills, elections, a short oplog, shards, and servers that refuse it."""

import contextlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pymongo
import pytest
from support import mongo
from support.program import wait_until
from support.readers import count, exists, letters
from support.servers import require

from harness.mongo import SMALL, mongod, two_shards
from harness.servers import free_port

SEEDS = range(int(os.environ.get("KILL_SEEDS", "2")))
SHORT_OPLOG = ["--oplogSize", "1", "--syncdelay", "1", "--setParameter", "periodicNoopIntervalSecs=1"]


@contextlib.contextmanager
def own(hosts, alluvium):
    with hosts as hosts, pymongo.MongoClient(hosts) as client:
        yield mongo.Mirrored(client, hosts, alluvium)
        alluvium.stop_all()


@contextlib.contextmanager
def meanwhile(work):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        running.result()


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_during_the_copy_and_the_stream_lose_nothing(shop, seed):
    rng, writer, keys = random.Random(seed), random.Random(seed), mongo.ids(60)
    for name in mongo.COLLECTIONS:
        shop[name].insert_many([{"_id": key, **mongo.user(rng)} for key in keys])

    def write():
        shop.transact(writer, 1)
        some = {"_id": {"$in": writer.sample(keys, 4)}}
        shop["users"].update_many(some, {"$inc": {"visits": 1}, "$set": {"name": writer.choice("abc")}})
        shop["staff"].delete_one({"_id": writer.choice(keys)})

    def commits():
        return len(list(shop.lake.glob("**/_delta_log/*.json")))

    options = ["--partition-by", "name", "--flush-messages", 60]
    with meanwhile(write):
        for _ in range(14):
            wanted, deadline = commits() + rng.randint(1, 12), time.monotonic() + rng.uniform(0.2, 3)
            worker = shop.follow(*options)
            wait_until(lambda: commits() >= wanted or time.monotonic() > deadline)  # noqa: B023
            time.sleep(rng.random() / 20)
            assert worker.poll() is None, shop.log.read_text()
            worker.kill()
            worker.wait()
    shop.drain("--partition-by", "name")
    shop.assert_mirrored(*mongo.COLLECTIONS)


def test_a_copy_resumes_among_ids_of_every_type(shop):
    shop["c"].insert_many([{"_id": key, "pad": "x" * 80} for key in mongo.ids(200)])
    for passed in [100, 500, 900]:
        worker = shop.follow("--flush-messages", 20)
        wait_until(lambda: exists(shop.lake / "c") and count(shop.lake / "c") > passed)  # noqa: B023
        worker.kill()
        worker.wait()
    assert shop.drain()["rows"] < 900
    shop.assert_mirrored("c")


def oldest(shop):
    return shop.database.client.local["oplog.rs"].find_one(sort=[("$natural", 1)])["ts"]


def make_noise(shop):
    shop.database.client.noise.c.replace_one({"_id": 1}, {"pad": os.urandom(60_000)}, upsert=True)
    time.sleep(0.1)


def roll_oplog(shop):
    now = shop.database.command("ping")["operationTime"]
    with meanwhile(lambda: make_noise(shop)):
        wait_until(lambda: oldest(shop) > now, "the oplog to roll")


def test_a_short_oplog_outlasts_neither_a_copy_nor_a_quiet_collection_and_its_loss_has_a_cure(alluvium, tmp_path):
    options = [*SHORT_OPLOG, "--oplogMinRetentionHours", str(6 / 3600), "--setParameter", "enableTestCommands=1"]
    with own(mongo.server(tmp_path / "mongo", *options), alluvium) as shop:
        shop["c"].insert_many([{"_id": n, "n": 0, "pad": "x" * 80} for n in range(2000)])
        slow = {"failCommands": ["find"], "blockConnection": True, "blockTimeMS": 400, "appName": "alluvium"}
        admin, started = shop.database.client.admin, shop.database.command("ping")["operationTime"]
        admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=slow)
        with meanwhile(
            lambda: (make_noise(shop), shop["c"].update_one({"_id": random.randrange(2000)}, {"$inc": {"n": 1}}))
        ):
            shop.drain("--flush-messages", 20, "--flush-interval", "500ms")
        assert oldest(shop) > started
        admin.command("configureFailPoint", "failCommand", mode="off")

        worker = shop.follow()
        shop.wait_until_mirrored(worker, "c")
        roll_oplog(shop)
        worker.kill()
        worker.wait()
        shop["c"].delete_one({"_id": 1})
        shop.drain()
        shop.assert_mirrored("c")

        shop["c"].delete_one({"_id": 2})
        roll_oplog(shop)
        for words in [shop.drain(code=1)["log"], str(alluvium.run("ingest", shop.url, shop.path, "--check", code=1))]:
            assert "the oplog no longer reaches back" in words and "--resync '*'" in words
        shop.drain("--resync", "*")
        shop.assert_mirrored("c")


def test_another_deployment_is_refused(shop, alluvium, tmp_path):
    with mongo.server(tmp_path / "mongo") as hosts, pymongo.MongoClient(hosts) as client:
        shop["c"].insert_one({"_id": 1})
        shop.drain()
        client[shop.name].c.insert_one({"_id": 2})
        url = f"mongodb://{hosts}/{shop.name}"
        assert "is not the one that has been mirrored" in shop.drain(url=url, code=1)["log"]
        shop.drain("--resync", "*", url=url)
        assert [row["_id"] for row in shop.rows("c")] == ["2"]


def test_an_election_is_ridden_out(alluvium, tmp_path):
    with own(mongo.server(tmp_path / "mongo", members=2), alluvium) as shop:
        shop["c"].insert_many([{"_id": n, "n": 0} for n in range(50)])
        worker = shop.follow()
        shop.wait_until_mirrored(worker, "c")
        client, first = shop.database.client, shop.database.client.primary
        with meanwhile(lambda: shop["c"].update_one({"_id": random.randrange(50)}, {"$inc": {"n": 1}})):
            client.admin.command("replSetStepDown", 60, secondaryCatchUpPeriodSecs=50)
            wait_until(lambda: client.primary not in (None, first), "an election")
        shop["c"].update_many({}, {"$inc": {"n": 1}})
        shop.wait_until_mirrored(worker, "c")


def test_two_documents_with_one_id_never_replace_each_other(alluvium, tmp_path):
    require("mongos", "MongoDB", "MongoDB's server")
    with own(two_shards(tmp_path), alluvium) as shop:
        admin, space = shop.database.client.admin, f"{shop.name}.c"
        admin.command("enableSharding", shop.name, primaryShard="a")
        admin.command("shardCollection", space, key={"zone.n": 1})
        admin.command("split", space, middle={"zone.n": 10})
        admin.command("moveChunk", space, find={"zone.n": 10}, to="b")

        def zones():
            return {row["_id"]: row["zone"]["n"] for row in shop.rows("c")}

        shop["c"].insert_many([{"_id": n, "zone": {"n": n % 20}, "pad": "x" * 80} for n in range(100)])
        shop["c"].insert_one({"_id": 1, "zone": {"n": 15}})
        assert shop.drain("--flush-messages", 20)["dead_letters"] == 1
        shop["c"].insert_one({"_id": 2, "zone": {"n": 15}})
        assert shop.drain()["dead_letters"] == 1
        assert all("another live document has its _id" in letter["error"] for letter in letters(shop.lake))
        alluvium.run("redrive", shop.path, "--discard")
        held = zones()
        shop["c"].delete_one({"_id": 1, "zone.n": held["1"]})
        shop["c"].delete_one({"_id": 2, "zone.n": 17 - held["2"]})
        for key, zone in [(3, 4), (5, 15), (16, 6)]:
            shop["c"].update_one({"_id": key, "zone.n": key}, {"$set": {"zone.n": zone}})
        shop.drain()
        shop.assert_mirrored("c")


@pytest.mark.parametrize("mode", ["--drain", "--check"])
def test_a_server_that_cannot_be_mirrored_gets_one_message(alluvium, tmp_path, mongo_hosts, mode):
    def refusal(url):
        done = alluvium.run("ingest", url, f"{tmp_path}/lake/{{table}}", mode, code=1)
        assert "hunter2" not in done.stderr + done.stdout and done.stderr.count("\n") == 1
        return done.stderr

    assert "cannot reach" in refusal(f"mongodb://127.0.0.1:{free_port()}/shop?serverSelectionTimeoutMS=200")
    assert "has no collection to mirror" in refusal(f"mongodb://{mongo_hosts}/mistyped")
    assert "does not parse" in refusal("mongodb://app:hunter2@@127.0.0.1:1/shop")
    with mongod(tmp_path / "alone", *SMALL) as port:
        assert "standalone server" in refusal(f"mongodb://127.0.0.1:{port}/shop")
    (key := tmp_path / "key").write_text("0123456789")
    key.chmod(0o600)
    with mongo.server(tmp_path / "guarded", "--keyFile", key, "--oplogSize", "64") as hosts:
        with pymongo.MongoClient(hosts, directConnection=True) as client:
            client.admin.command("createUser", "root", pwd="root", roles=["root"])
        with pymongo.MongoClient(hosts, username="root", password="root") as client:
            client.shop.c.insert_one({"_id": 1})
            client.shop.command("createUser", "app", pwd="hunter2", roles=[])
            assert "needs a user" in refusal(f"mongodb://{hosts}/shop")
            assert "refused the user or the password" in refusal(f"mongodb://app:hunter22@{hosts}/shop")
            assert '[{role: "read", db: "shop"}]' in refusal(f"mongodb://app:hunter2@{hosts}/shop")
            client.shop.command("grantRolesToUser", "app", roles=[{"role": "read", "db": "shop"}])
            alluvium.run("ingest", f"mongodb://app:hunter2@{hosts}/shop", f"{tmp_path}/lake/{{table}}", mode)
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "lake").rglob("*") if path.is_file())
