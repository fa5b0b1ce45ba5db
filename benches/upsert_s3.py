"""What a commit of updates costs on S3, in requests and bytes, on tables that Alluvium filled."""

from collections import Counter
from pathlib import Path

import billing
import changes
import data
import polars
import s3
from changes import COMMITS, UPDATES
from measure import ALLUVIUM, MIB, WORK, run, target

from harness import servers
from harness.proxy import Request
from harness.servers import SEALED

ROWS = 1_000_000
# The first and last commits are left out: one builds the index, and the other has no successor to overlap with.
STEADY = COMMITS - 2


def ingest(events: Path, table: s3.Table, port: int, options: list[str]) -> None:
    environment = SEALED | {"AWS_ENDPOINT_URL_S3": servers.url(port)}
    run([ALLUVIUM, "ingest", events, table.uri, "--cdc", "debezium", *options], environment)


def describe(requests: list[Request], per: int) -> str:
    return (
        f"{billing.describe(billing.tally(requests), per)};"
        f" {sum(request.read for request in requests) / per / MIB:.2f} MiB read,"
        f" {sum(request.written for request in requests) / per / MIB:.2f} MiB written"
    )


def update(table: s3.Table, snapshot: Path, updates: Path, options: list[str]) -> Counter[str]:
    """Fills the table, updates it in a new process, and gives the requests of the steady commits."""
    ingest(snapshot, table, table.port, options)
    sizes = polars.DataFrame(table.open().get_add_actions())["size_bytes"]
    with billing.counter(table.port) as counter:
        ingest(updates, table, counter.server_port, [*options, "--flush-messages", str(UPDATES)])
    requests, log = counter.requests, f"/{servers.BUCKET}/{table.name}/_delta_log/"
    ends = [
        end
        for end, request in enumerate(requests, 1)
        if request.kind == "put" and request.path.startswith(log) and request.path.endswith(".json")
    ]
    if len(ends) != COMMITS:
        raise SystemExit(f"{table.uri} took {len(ends)} commits, not {COMMITS}")
    steady = requests[ends[0] : ends[STEADY]]
    print(f"    the table                 {len(sizes)} files, {int(sizes.sum()) / MIB:.1f} MiB")
    print(f"    start-up and first commit {describe(requests[: ends[0]], 1)}")
    print(f"    a steady commit           {describe(steady, STEADY)}")
    return billing.tally(steady)


def cost() -> None:
    print(f"\nS3 requests for commits of {UPDATES:,} scattered updates to {ROWS:,} rows")
    with s3.minio() as port:
        print("  full rows, in one partition", flush=True)
        orders = s3.Table(port, "orders")
        snapshot, updates = (
            data.file(WORK, shape, ROWS) for shape in (changes.order_snapshot, changes.country_updates)
        )
        tally = update(orders, snapshot, updates, ["--key", "id", "--partition-by", "country"])
        changes.check_orders(orders.uri, orders.scan(), ROWS, changes.updated_orders(changes.in_one_country(ROWS)))
        target(
            f"{billing.describe(tally, STEADY)} (at most 3 PUT and 1 HEAD, and nothing else)",
            tally <= Counter(PUT=3 * STEADY, HEAD=STEADY),
        )

        print("  MongoDB's partial updates", flush=True)
        clicks = s3.Table(port, "clicks")
        snapshot, updates = (data.file(WORK, shape, ROWS) for shape in (changes.click_snapshot, changes.click_updates))
        update(clicks, snapshot, updates, ["--envelope", "keyed"])
        changes.check_clicks(clicks.uri, clicks.scan(), ROWS)
