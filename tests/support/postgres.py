"""A real PostgreSQL server, and random changes to it."""

import contextlib
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
from psycopg.rows import dict_row

from harness.postgres import postgres

from .debezium import of_postgres
from .servers import require

KEYS = {"orders": ["id"], "lines": ["order_id", "line"]}
# Few, so that transactions collide and keys are used again.
IDS = 60
TABLES = """
    create table orders (
        id bigint primary key, status text, total numeric(12, 2), is_paid boolean,
        due date, placed timestamptz, packed timestamp, terms text, scan bytea
    );
    alter table orders alter terms set storage external, alter scan set storage external;
    create table lines (order_id bigint, line integer, quantity integer, weight float8, primary key (order_id, line));
"""


@contextlib.contextmanager
def own_server(**settings):
    require("postgres", "PostgreSQL", "PostgreSQL's server")
    with postgres(deadlock_timeout="20ms", **settings) as started:
        yield started


@contextlib.contextmanager
def server():
    with own_server() as started:
        shop = Shop(started.port)
        shop.execute(TABLES)
        yield shop


class Shop:
    name = "postgres"

    def __init__(self, port):
        self.port = port
        self.columns = ["status", "total", "is_paid", "due", "placed", "packed", "terms", "scan"]
        self.connector = of_postgres(port, self.name)

    def connect(self):
        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", autocommit=True, row_factory=dict_row)

    def execute(self, statement):
        with self.connect() as connection:
            connection.execute(statement)

    def add_column(self):
        self.execute("alter table orders add column note text")
        self.columns = [*self.columns, "note"]

    def transact(self, rng, count):
        """Runs transactions of a few changes each. Some are rolled back, by choice or by a conflict."""
        conflicts = psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected
        with self.connect() as connection:
            for _ in range(count):
                with contextlib.suppress(*conflicts), connection.transaction(force_rollback=rng.random() < 0.1):
                    for _ in range(rng.randint(1, 5)):
                        connection.execute(*self.change(rng))
                        time.sleep(rng.random() / 100)

    def change(self, rng):
        key, other, line = rng.randrange(IDS), rng.randrange(IDS), rng.randrange(3)
        row = {name: value for name, value in order(rng).items() if name in self.columns}
        some = rng.sample(list(row), 2)
        insert = f"insert into orders (id, {', '.join(row)}) values (%s{', %s' * len(row)}) on conflict do nothing"
        update = f"update orders set {some[0]} = %s, {some[1]} = %s where id = %s"
        move = "update orders set id = %s where id = %s and not exists (select from orders where id = %s)"
        upsert = "insert into lines values (%s, %s, %s, %s) on conflict (order_id, line) do update set quantity = %s"
        changes = [
            *[(insert, [key, *row.values()])] * 2,
            *[(update, [row[some[0]], row[some[1]], key])] * 4,
            *[(move, [other, key, other])] * 2,
            ("update orders set total = total + 0.01 where id between %s and %s", [key, key + 3]),
            ("delete from orders where id = %s", [key]),
            *[(upsert, [key, line, other, rng.random(), other])] * 2,
            ("update lines set order_id = %s where order_id = %s", [other, key]),
            ("delete from lines where order_id = %s and line = %s", [key, line]),
        ]
        return rng.choice(changes)

    def dump(self, table):
        """The rows in order of key. A time with no zone is taken as UTC."""
        with self.connect() as connection:
            found = connection.execute(f"select * from {table} order by {', '.join(KEYS[table])}").fetchall()
        return [row | {"packed": row["packed"].replace(tzinfo=UTC)} if row.get("packed") else row for row in found]


def order(rng):
    moment = datetime(1960, 1, 1) + timedelta(microseconds=rng.randrange(3 * 10**15))
    values = {
        "status": rng.choice(["new", "paid", "envoyé", 'said "no"\n', ""]),
        "total": Decimal(rng.randrange(-(10**11), 10**11)) / 100,
        "is_paid": rng.random() < 0.5,
        "due": moment.date(),
        "placed": moment.replace(tzinfo=UTC),
        "packed": moment,
        # Most are long enough to be TOASTed.
        "terms": rng.randbytes(rng.choice([4, 1500, 1500])).hex(),
        "scan": rng.randbytes(rng.choice([4, 3000])),
        "note": f"note {rng.randrange(1000)}",
    }
    return {name: value if rng.random() < 0.9 else None for name, value in values.items()}
