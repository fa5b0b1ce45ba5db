"""Lands a queue, a stream and a database's changes on local servers. Run it with scripts/demo."""

import contextlib
import json
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3

from harness import servers
from harness.postgres import postgres

Record = dict[str, Any]

ORDERS, CLICKS = 100, 500
CUSTOMERS = ["ada", "grace", "edsger"]


@dataclass(frozen=True)
class Cloud:
    binary: Path
    folder: Path
    endpoints: dict[str, str]

    def client(self, service: str) -> Any:
        return boto3.client(
            service,
            endpoint_url=self.endpoints[service],
            region_name=servers.SEALED["AWS_REGION"],
            aws_access_key_id=servers.SEALED["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=servers.SEALED["AWS_SECRET_ACCESS_KEY"],
        )

    def start(self, words: str) -> subprocess.Popen[bytes]:
        print(f"\n$ alluvium {words}", flush=True)
        endpoints = {f"AWS_ENDPOINT_URL_{service.upper()}": url for service, url in self.endpoints.items()}
        return subprocess.Popen([self.binary, *shlex.split(words)], cwd=self.folder, env=servers.SEALED | endpoints)

    def alluvium(self, words: str) -> None:
        if code := self.start(words).wait():
            raise SystemExit(f"that exited with {code}")


@contextlib.contextmanager
def local_cloud(binary: Path, folder: Path) -> Iterator[Cloud]:
    """MinIO stands for S3, and ministack for both SQS and Kinesis."""
    with servers.minio(folder) as s3, servers.ministack(folder) as rest:
        yield Cloud(binary, folder, {"s3": servers.url(s3), "sqs": servers.url(rest), "kinesis": servers.url(rest)})


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def fill_stream(cloud: Cloud, name: str, records: list[tuple[Record, Record]]) -> None:
    """Each record comes after its key."""
    kinesis = cloud.client("kinesis")
    kinesis.create_stream(StreamName=name, ShardCount=2)
    kinesis.get_waiter("stream_exists").wait(StreamName=name, WaiterConfig={"Delay": 1})
    entries = [{"PartitionKey": json.dumps(key), "Data": json.dumps(value)} for key, value in records]
    kinesis.put_records(StreamName=name, Records=entries)


def queue(cloud: Cloud) -> None:
    heading(f"SQS: {ORDERS} orders, and one message that is not JSON")
    sqs = cloud.client("sqs")
    url = sqs.create_queue(QueueName="orders")["QueueUrl"]
    for number in range(ORDERS):
        order = {"id": number, "customer": CUSTOMERS[number % 3], "total": 9.5 + number}
        sqs.send_message(QueueUrl=url, MessageBody=json.dumps(order))
    sqs.send_message(QueueUrl=url, MessageBody="out of paper")
    cloud.alluvium("ingest sqs://orders s3://lake/orders --drain")
    cloud.alluvium("show s3://lake/orders --limit 5")
    cloud.alluvium("status s3://lake/orders")


def stream(cloud: Cloud) -> None:
    heading(f"Kinesis: {CLICKS} clicks on two shards")
    clicks = [{"id": n, "page": f"/item/{n % 7}", "at": f"2026-03-0{1 + n % 2}T08:00:00Z"} for n in range(CLICKS)]
    fill_stream(cloud, "clicks", [({"id": click["id"]}, click) for click in clicks])
    cloud.alluvium("ingest kinesis://clicks s3://lake/clicks --partition-by 'day=date(at)' --drain")
    cloud.alluvium("show s3://lake/clicks --limit 5")
    heading("Again: the positions are in the table, so nothing lands twice")
    cloud.alluvium("ingest kinesis://clicks s3://lake/clicks --drain")


def event(lsn: int, op: str, row: Record) -> tuple[Record, Record]:
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": "customers", "lsn": lsn}
    before, after = (row, None) if op == "d" else (None, row)
    return {"id": row["id"]}, {"before": before, "after": after, "source": source, "op": op}


def changes(cloud: Cloud) -> None:
    heading("Debezium's events through Kinesis: three customers sign up, grace upgrades and edsger is deleted")
    history = [("c", {"id": number, "name": name, "plan": "free"}) for number, name in enumerate(CUSTOMERS)]
    history += [("u", {"id": 1, "name": "grace", "plan": "pro"}), ("d", {"id": 2})]
    fill_stream(cloud, "shop", [event(lsn, op, row) for lsn, (op, row) in enumerate(history, 1)])
    cloud.alluvium("ingest kinesis://shop 's3://lake/{db}/{schema}/{table}' --cdc debezium --drain")
    cloud.alluvium("show s3://lake/shop/public/customers")


def mirror(cloud: Cloud) -> None:
    heading("PostgreSQL itself: its tables are copied, and then a worker follows its log")
    with postgres() as server, server.connect() as connection:

        def sql(statement: str) -> None:
            print(f"\npostgres=# {statement}", flush=True)
            connection.execute(statement)

        def stored() -> bool:
            query = "select bool_and(confirmed_flush_lsn >= %s) from pg_replication_slots"
            return bool(connection.execute(query, [end]).fetchall()[0][0])

        sql("create table plans (id int primary key, name text, price numeric(6, 2))")
        sql("insert into plans values (1, 'free', 0), (2, 'pro', 12), (3, 'team', 40)")
        ingest = f"ingest {server.url()} 's3://lake/live/{{schema}}/{{table}}'"
        cloud.alluvium(f"{ingest} --drain")
        with cloud.start(f"{ingest} --flush-interval 200ms") as worker:
            try:
                sql("alter table plans add currency text default 'EUR'")
                sql("update plans set price = 15 where name = 'pro'; delete from plans where name = 'team'")
                end = connection.execute("select pg_current_wal_lsn()").fetchall()[0][0]
                while worker.poll() is None and not stored():
                    time.sleep(0.1)
            finally:
                worker.terminate()
        cloud.alluvium("show s3://lake/live/public/plans")
        cloud.alluvium(ingest.replace("ingest", "detach"))


def bill(cloud: Cloud) -> None:
    heading("The bill: each run above priced its own requests. This is a month of 200 messages a second")
    cloud.alluvium("plan --rate 200 --size 1KiB --freshness 2m")


def main() -> None:
    # As exits, so that the servers are stopped on the way out.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    binary = Path(sys.argv[1]).resolve()
    if not binary.is_file():
        raise SystemExit(f"there is no program at {binary}; check ALLUVIUM_BINARY")
    heading("Starting MinIO and ministack on 127.0.0.1")
    with tempfile.TemporaryDirectory(prefix="alluvium-demo-") as folder, local_cloud(binary, Path(folder)) as cloud:
        for step in (queue, stream, mirror, changes, bill):
            step(cloud)
    heading("The servers are stopped, and their data is removed")


if __name__ == "__main__":
    main()
