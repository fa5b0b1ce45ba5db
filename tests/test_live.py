"""Real PostgreSQL and MongoDB, through real Debezium, into a program that is killed on the way.

A seed fixes what each client tries. How their transactions interleave is up to the databases, so a
failed test's events.jsonl, which stays in its folder, is the way to repeat it.
"""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pymongo
import pytest
from bson import json_util
from support import debezium, mongo, postgres
from support.program import wait_until
from support.readers import letters, rows

from harness.servers import free_port

TABLES = ["lake/{db}/{table}", "--cdc", "debezium", "--envelope", "keyed"]
CLIENTS = 4
END = "the last change"


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


@pytest.fixture
def shop():
    with postgres.server() as shop:
        yield shop


@pytest.fixture
def site(mongo_hosts):
    with pymongo.MongoClient(mongo_hosts) as client:
        yield mongo.Site(client, f"mongodb://{mongo_hosts}/?replicaSet=rs0")


def at_once(database, rng, transactions):
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(database.transact, random.Random(rng.random()), transactions) for _ in range(CLIENTS)]
    for client in clients:
        client.result()


def land_or_die(alluvium, lake, events, rng):
    """Kills a run soon after its first few commits, and tells whether it was done by then."""

    def commits():
        return len(list(lake.glob("*/*/_delta_log/*.json")))

    enough = commits() + rng.randrange(6)
    process = alluvium.start("ingest", events, *TABLES, "--flush-messages", rng.choice([1, 7, 30, 100]))
    wait_until(lambda: commits() >= enough or process.poll() is not None, "a commit")
    time.sleep(rng.random() / 20)
    process.kill()
    log = process.communicate()[1].decode()
    assert process.returncode in (0, -signal.SIGKILL) and "panicked" not in log, log
    return process.returncode == 0


def mirror(alluvium, lake, capture, workload):
    """Lands the events again and again while `workload` runs, and then until the one that holds END has landed."""
    rng, kills = random.Random(0), 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(workload)
        while not running.done():
            kills += capture.has("\n") and not land_or_die(alluvium, lake, capture.events, rng)
            time.sleep(0.1)
    running.result()
    capture.wait_for(END)
    wait_until(lambda: capture.events.read_bytes().endswith(b"\n"), "a whole line")
    for _ in range(15):
        kills += not land_or_die(alluvium, lake, capture.events, rng)
    alluvium.ingest(capture.events, *TABLES, "--flush-messages", 100)
    assert kills >= 5
    assert [letter["error"] for letter in letters(lake)] == []


def assert_same_rows(lake, shop, name):
    found = sorted(rows(lake / shop.name / name), key=lambda row: [row[column] for column in postgres.KEYS[name]])
    own = ("_position", "_overlap", "_snapshot", "_arrival")
    assert [{column: row[column] for column in row if column not in own} for row in found] == shop.dump(name)


def assert_same_documents(lake, site, name):
    found, expected = rows(lake / site.name / name, "_id"), list(site.database[name].find())
    assert len(found) == len(expected)
    assert {
        mongo.plain(mongo.id_in(row["_id"])): (
            mongo.plain(json_util.loads(row["_document"])),
            row["name"],
            row["visits"],
        )
        for row in found
    } == {mongo.plain(user["_id"]): (mongo.plain(user), user.get("name"), user["visits"]) for user in expected}


def test_postgres_is_mirrored_through_kills(alluvium, lake, shop, tmp_path):
    rng = random.Random(1)

    def workload():
        # The snapshot is taken amid transactions.
        while not capture.has("\n"):
            at_once(shop, rng, 5)
        at_once(shop, rng, 60)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(at_once, shop, rng, 80)
            time.sleep(0.3)
            shop.add_column()
        running.result()
        shop.execute(f"insert into orders (id, note) values (-1, '{END}')")

    at_once(shop, rng, 20)
    with debezium.capture(tmp_path, shop.connector) as capture:
        mirror(alluvium, lake, capture, workload)
        assert capture.has("__debezium_unavailable_value")
    for name in postgres.KEYS:
        assert_same_rows(lake, shop, name)


def test_an_insert_that_waited_for_its_key_outlives_the_delete_that_freed_it(alluvium, lake, shop, tmp_path):
    """PostgreSQL logs a row before it checks the key, so the insert commits last, yet has the lower lsn."""
    shop.execute("insert into orders (id) values (0)")
    with debezium.capture(tmp_path, shop.connector) as capture, ThreadPoolExecutor(1) as pool:
        capture.wait_for("\n")
        with shop.connect() as first, first.transaction():
            first.execute("insert into orders (id, status) values (1, 'first')")
            second = pool.submit(shop.execute, f"insert into orders (id, status) values (1, '{END}')")
            wait_until(lambda: first.execute("select from pg_locks where not granted").rowcount, "the second insert")
            first.execute("delete from orders where id = 1")
        second.result()
        capture.wait_for(END)
    alluvium.ingest(capture.events, *TABLES, "--flush-messages", 1)
    assert_same_rows(lake, shop, "orders")


def test_mongodb_is_mirrored_from_partial_updates_through_kills(alluvium, lake, site, tmp_path):
    rng = random.Random(2)

    def workload():
        at_once(site, rng, 150)
        site.database.users.insert_one(mongo.user(rng) | {"name": END})

    for name in mongo.COLLECTIONS:
        site.database[name].insert_many(mongo.user(rng) | {"_id": key} for key in mongo.ids(3))
    with debezium.capture(tmp_path, site.connector) as capture:
        # MongoDB's snapshot is not of one moment, so changes amid it would need --lookup.
        wait_until(lambda: capture.has("\n") and capture.events.read_text().count("\n") == 48, "the snapshot")
        mirror(alluvium, lake, capture, workload)
        assert capture.has(r"\"truncatedArrays\":[{")
    for name in mongo.COLLECTIONS:
        assert_same_documents(lake, site, name)


def unseen_updates(site, keys):
    """Stores documents, and gives only the event of each one's last update."""
    rng = random.Random(3)
    site.database.users.insert_many(mongo.user(rng) | {"_id": key, "visits": 1000} for key in keys)
    return [site.partial_update("users", key, visits=1000) for key in keys]


def test_lookup_fetches_the_documents_that_the_table_lacks_in_batches(alluvium, lake, site):
    events = unseen_updates(site, mongo.ids(40))
    site.database.command("profile", 2)
    assert alluvium.land(events, *TABLES, "--lookup", site.url)["dead_letters"] == 0
    site.database.command("profile", 0)
    assert 1 <= site.database.system.profile.count_documents({"ns": f"{site.name}.users"}) <= 10
    assert_same_documents(lake, site, "users")


def test_a_document_that_is_gone_by_its_lookup_gives_no_row_and_no_dead_letter(alluvium, lake, site):
    events = unseen_updates(site, mongo.ids(2))
    site.database.users.delete_many({"_id": {"$in": mongo.ids(1)}})
    alluvium.land(events, *TABLES, "--lookup", site.url)
    assert letters(lake) == []
    assert_same_documents(lake, site, "users")


def test_without_lookup_such_updates_are_dead_letters_that_name_it(alluvium, lake, site):
    events = unseen_updates(site, mongo.ids(1))
    # Exit code 1, as every message is a dead letter.
    alluvium.land(events, *TABLES, code=1)
    assert ["--lookup" in letter["error"] for letter in letters(lake)] == [True] * len(events)


def test_check_fails_on_an_unreachable_lookup_and_keeps_its_password(alluvium, tmp_path):
    (tmp_path / "events.jsonl").touch()
    url = f"mongodb://reader:opensesame@127.0.0.1:{free_port()}/?serverSelectionTimeoutMS=500"
    done = alluvium.run("ingest", "events.jsonl", *TABLES, "--lookup", url, "--check", code=1)
    said = done.stdout + done.stderr
    assert "lookup" in said and "opensesame" not in said
