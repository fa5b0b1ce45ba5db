"""A real MongoDB replica set, and random changes to it."""

import re
import time
import uuid
from datetime import datetime, timedelta

import pymongo
from bson import Binary, Decimal128, Int64, ObjectId, json_util

from harness.mongo import SMALL, replica_set

from .program import wait_until
from .readers import exists, letters, query, rows
from .servers import require

COLLECTIONS = ["users", "staff"]


def server(folder, *options, **settings):
    """Gives the hosts of a replica set."""
    require("mongod", "MongoDB", "MongoDB's server")
    return replica_set(folder, *SMALL, *(options or ["--oplogSize", "256"]), **settings)


def ids(count):
    """`count` of each of eight types. Some differ only in their type."""
    kinds = [
        lambda n: ObjectId(f"65a{n:021x}"),
        lambda n: f"65a{n:021x}",
        lambda n: n,
        lambda n: str(n),
        lambda n: Int64(2**53 + n),
        lambda n: {"shop": "é", "number": n},
        lambda n: datetime(2026, 1, 1) + timedelta(milliseconds=n),
        lambda n: Binary.from_uuid(uuid.UUID(int=n)),
    ]
    return [kind(number) for number in range(count) for kind in kinds]


def plain(value):
    """Text that keeps types apart, except an Int from a Long, and ignores the order of fields."""
    return json_util.dumps(value, json_options=json_util.RELAXED_JSON_OPTIONS, sort_keys=True)


def id_in(text):
    """The id that a table's `_id` stands for."""
    return ObjectId(text) if re.fullmatch("[0-9a-f]{24}", text) else json_util.loads(text)


class Site:
    """A database of its own."""

    def __init__(self, client, url):
        self.name, self.url = f"site_{uuid.uuid4().hex[:8]}", url
        self.database = client[self.name]
        self.connector = {
            "connector.class": "io.debezium.connector.mongodb.MongoDbConnector",
            "mongodb.connection.string": url,
            "database.include.list": self.name,
            "capture.mode": "change_streams",
            "converter.schemas.enable": "false",
        }

    def transact(self, rng, count):
        """Runs transactions of a few changes each. Some are aborted, by choice or by a conflict."""
        with self.database.client.start_session() as session:
            for _ in range(count):
                try:
                    with session.start_transaction():
                        for _ in range(rng.randint(1, 5)):
                            self.database[rng.choice(COLLECTIONS)].bulk_write([change(rng)], session=session)
                            time.sleep(rng.random() / 100)
                        if rng.random() < 0.1:
                            session.abort_transaction()
                except pymongo.errors.PyMongoError as error:
                    if not error.has_error_label("TransientTransactionError"):
                        raise

    def partial_update(self, collection, key, **fields):
        """The event that Debezium would send for a `$set`."""
        source = {"connector": "mongodb", "db": self.name, "collection": collection, "ts_ms": 1767225600000, "ord": 1}
        description = {"removedFields": None, "updatedFields": plain(fields), "truncatedArrays": None}
        return {
            "topic": f"live.{self.name}.{collection}",
            "key": plain({"id": json_util.dumps(key)}),
            "value": plain({"op": "u", "after": None, "updateDescription": description, "source": source}),
        }


def exact(document):
    """Text that keeps every type, and the order of fields."""
    return json_util.dumps(document, json_options=json_util.CANONICAL_JSON_OPTIONS)


class Mirrored(Site):
    """A database that is mirrored directly."""

    def __init__(self, client, hosts, alluvium):
        super().__init__(client, f"mongodb://{hosts}")
        self.hosts, self.url, self.alluvium = hosts, f"{self.url}/{self.name}", alluvium
        self.lake, self.log = alluvium.folder / "lake", alluvium.folder / "worker.log"
        self.path = f"{self.lake}/{{table}}"

    def __getitem__(self, collection):
        return self.database[collection]

    def drain(self, *options, url=None, **expected):
        return self.alluvium.ingest(url or self.url, self.path, "--drain", *options, **expected)

    def follow(self, *options):
        with self.log.open("ab") as log:
            return self.alluvium.start("ingest", self.url, self.path, "--flush-interval", "100ms", *options, stderr=log)

    def rows(self, name):
        return rows(self.lake / name, key="_id")

    def differences(self, name, found):
        own = {exact(document) for document in self[name].find()}
        mirrored = [exact(json_util.loads(row["_document"])) for row in found]
        return sorted(own - set(mirrored)), sorted(set(mirrored) - own), len(mirrored) - len(own)

    def assert_mirrored(self, *names):
        for name in names:
            assert self.differences(name, self.rows(name)) == ([], [], 0), name
        assert not letters(self.lake)

    def wait_until_mirrored(self, worker, *names):
        def is_equal(name):
            assert worker.poll() is None, self.log.read_text()
            table = self.lake / name
            found = exists(table) and query(table, 'select "_document" from t').to_pylist()
            return found is not False and self.differences(name, found) == ([], [], 0)

        wait_until(lambda: all(map(is_equal, names)), f"the mirror of {names}")

    def queries(self):
        return self.database.client.admin.command("serverStatus")["metrics"]["commands"]["find"]["total"]


def user(rng):
    return {
        "name": rng.choice(["Ada", "Zoë", 'said "no"\n', ""]),
        "visits": rng.randrange(100),
        "bytes": Int64(rng.choice([7, 2**53 + rng.randrange(100)])),
        "score": rng.choice([2.0, rng.random()]),
        "balance": Decimal128(f"{rng.randrange(-9999, 9999)}.50"),
        "seen": datetime(1960, 1, 1) + timedelta(milliseconds=rng.randrange(3 * 10**12)),
        "friend": ObjectId(rng.randbytes(12)),
        "avatar": rng.randbytes(8),
        "address": {"city": rng.choice(["Paris", "Lima", None]), "geo": {"lat": rng.random(), "lon": rng.random()}},
        # Long items, or MongoDB would send a shortened array whole.
        "tags": [rng.randbytes(20).hex() for _ in range(rng.randrange(8))],
        "items": [{"sku": "A", "quantity": 1}, {"sku": "B", "quantity": rng.randrange(9)}],
    }


def change(rng):
    which, new = {"_id": rng.choice(ids(4))}, user(rng)
    some = rng.sample(sorted(new), 2)
    updates = [
        {"$set": {name: new[name] for name in some}},
        {"$set": {"address.geo.lat": rng.random(), f"added_{rng.randrange(3)}.at": new["seen"]}},
        # A number is an index in the first, perhaps past the end, and a field's name in the second.
        {"$set": {f"tags.{rng.randrange(10)}": "set", f"address.{rng.randrange(3)}": "floor"}},
        {"$unset": {rng.choice(["name", "score", "balance", "address.geo.lon", "address.geo", "tags.0"]): ""}},
        {"$inc": {"visits": 1, "bytes": 1, "items.1.quantity": 2}},
        {"$push": {"tags": "pushed", "items": {"sku": "C", "quantity": 3}}},
        {"$pop": {"tags": rng.choice([-1, 1])}},
        [{"$set": {"tags": {"$slice": ["$tags", rng.randint(2, 4)]}}}],
    ]
    whole = [pymongo.ReplaceOne(which, new, upsert=True)] * 2 + [pymongo.DeleteOne(which)]
    return rng.choice(whole + [pymongo.UpdateOne(which, update) for update in updates])
