"""A PostgreSQL database of a test's own, and its mirror."""

import uuid
from collections import Counter
from datetime import UTC, datetime

from psycopg import sql
from psycopg.rows import dict_row

from .program import wait_until
from .readers import exists, letters, query, rows

OURS = {"_position", "_overlap", "_snapshot", "_arrival", "_row"}
QUICK = ["--flush-interval", "100ms"]
# Long enough to be kept out of its row.
LARGE = "(select string_agg(md5(random()::text || n), '') from generate_series(1, 200) n)"


def comparable(row):
    def plain(value):
        return value.replace(tzinfo=UTC) if isinstance(value, datetime) and not value.tzinfo else value

    return tuple(sorted((name, repr_of(plain(value))) for name, value in row.items() if name not in OURS))


def repr_of(value):
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    return tuple(value) if isinstance(value, list) else value


class Database:
    def __init__(self, server, alluvium):
        self.server, self.alluvium, self.name = server, alluvium, f"shop_{uuid.uuid4().hex[:8]}"
        self.url, self.lake = server.url(self.name), alluvium.folder / "lake"
        self.path = f"{self.lake}/{{schema}}/{{table}}"
        with server.connect() as connection:
            connection.execute(f"create database {self.name}")

    def drop(self):
        self.alluvium.stop_all()
        with self.server.connect() as connection:
            slots = "from pg_replication_slots where database = %s"
            connection.execute(f"select pg_terminate_backend(active_pid) {slots}", [self.name])
            wait_until(lambda: not connection.execute(f"select {slots} and active", [self.name]).fetchall())
            connection.execute(f"select pg_drop_replication_slot(slot_name) {slots}", [self.name])
            connection.execute(f"drop database {self.name} with (force)")

    def connect(self):
        return self.server.connect(self.name, row_factory=dict_row)

    def __call__(self, *transactions):
        """Runs each text as one transaction, and gives the last one's rows."""
        with self.connect() as connection:
            for statements in transactions:
                cursor = connection.execute(statements)
            return cursor.fetchall() if cursor.description is not None else None

    def value(self, select):
        return next(iter(self(select)[0].values()))

    def slot(self, column):
        return self.value(f"select {column} from pg_replication_slots where database = '{self.name}' and not temporary")

    def drain(self, *options, url=None, **expected):
        return self.alluvium.ingest(url or self.url, self.path, "--drain", *options, **expected)

    def follow(self, *options, url=None):
        """Starts a worker, which logs to `self.log`."""
        self.log = self.alluvium.folder / "worker.log"
        with self.log.open("ab") as log:
            return self.alluvium.start("ingest", url or self.url, self.path, *QUICK, *options, stderr=log)

    def table(self, name):
        return self.lake / "public" / name

    def differences(self, name, read=rows):
        """The rows that only the database has, and those that only the mirror has."""
        with self.connect() as connection:
            own = connection.execute(sql.SQL("select * from {}").format(sql.Identifier(name))).fetchall()
        own, mirrored = Counter(map(comparable, own)), Counter(map(comparable, read(self.table(name))))
        return list(own - mirrored), list(mirrored - own)

    def assert_mirrored(self, *names):
        for name in names:
            assert self.differences(name) == ([], []), name
        assert not letters(self.lake)

    def wait_until_mirrored(self, worker, *names):
        def is_equal(name):
            assert worker.poll() is None, self.log.read_text()
            read = lambda table: query(table, "select * from t").to_pylist()  # noqa: E731
            return exists(self.table(name)) and self.differences(name, read) == ([], [])

        wait_until(lambda: all(map(is_equal, names)), f"the mirror of {names}")
